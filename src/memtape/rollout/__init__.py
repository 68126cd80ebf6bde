"""Adapters for each kind of environment, and the one collector that fills a tape from them."""
