"""The memory contract, its checker, and the built-in memories."""
