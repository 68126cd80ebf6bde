"""Compiled CPU kernels, each behind a function that also has a plain PyTorch path."""
