"""Observations, actions and masks as arrays, and back."""
