"""A training run: its loop, evaluation and diagnostics."""
