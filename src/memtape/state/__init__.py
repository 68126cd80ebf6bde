"""Recurrent state for a batch of episodes: its kinds of leaf, and operations on whole trees."""
