"""A trained policy at work, and its export."""
