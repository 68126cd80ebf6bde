"""Turns saved results into the generated parts of `docs/performance.md` and the README."""
