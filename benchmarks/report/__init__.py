"""Turns saved results into `results/speed.md`, and the headline figures of the manual."""
