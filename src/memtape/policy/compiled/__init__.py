"""A policy on the kernels, as far as its parts are compiled."""
