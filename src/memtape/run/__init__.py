"""Training runs, and what is made from them."""
