"""The scheduling example: small by default, whole with `-m slow`."""

import pytest


def test_it_runs(example):
    assert example("scheduling").main(steps=1, episodes=2).keys() == {10, 30}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_it_nears_smiths_rule_on_both_queues(example, seed):
    module = example("scheduling")
    for room, found in module.main(seed).items():
        assert found > 1.1 * module.by_rule(module.smith, room)
