"""Differentiable operations on unpadded segments."""
