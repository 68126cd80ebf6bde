"""The replay report's figures come from the saved results."""

from benchmarks.replay import page, scores
from benchmarks.replay.__main__ import PAGE


def test_the_tables_are_those_of_results_from_todays_defaults():
    text = PAGE.read_text()
    assert page.rewritten(text, scores.load()) == text, "run python -m benchmarks.replay --only"
