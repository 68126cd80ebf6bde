"""Turns saved results into the generated part of `docs/performance.md`."""
