"""Rewrite the README's figures from the result files."""

from benchmarks.report import headlines

headlines.write()
