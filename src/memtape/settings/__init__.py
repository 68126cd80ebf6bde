"""Typed settings and their files. Nothing here imports PyTorch."""
