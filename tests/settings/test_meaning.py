"""A setting means the same however it is written, and a hint never changes a value's meaning."""

import pytest

import memtape as mt
from memtape.settings.resolve import resolve


@pytest.mark.parametrize("algorithm", ["dqn", "sac", "bc"])
@pytest.mark.parametrize("case", [str.upper, str.title])
def test_letter_case_changes_no_default(algorithm, case):
    values = {"env": "A-v0"} | ({"data": "a-v0"} if algorithm == "bc" else {})
    assert resolve(values | {"algorithm": case(algorithm)}) == resolve(
        values | {"algorithm": algorithm}
    )


def test_letter_case_changes_nothing_over_a_preset():
    found = [
        mt.preset("auto", env="A-v0", rollout={"steps": word}) for word in ("episode", "Episode")
    ]
    assert resolve(found[0]) == resolve(found[1])


@pytest.mark.parametrize(
    ("algorithm", "key", "value"),
    [
        ("ppo", "learning_rate", "lin_0.00123"),
        ("ppo", "target_kl", 0.0123),
        ("ppo", "num_workers", 123),
        ("dqn", "buffer_size", 123),
        ("dqn", "n_steps", 123),
        ("dqn", "target_update_interval", 123),
        ("sac", "ent_coef", "auto_0.123"),
    ],
)
def test_a_hint_repeats_no_value_that_would_mean_something_else(algorithm, key, value):
    with pytest.raises(mt.Error, match=key) as refusal:
        resolve({"env": "A-v0", "algorithm": algorithm, key: value})
    assert "123" not in str(refusal.value)


def test_more_steps_stretch_a_presets_falling_rate():
    usual = mt.preset("t-maze")
    assert usual["ppo"]["lr"][-1] == [usual["steps"], 0]
    assert mt.preset("t-maze", steps=3 * usual["steps"])["ppo"]["lr"][-1] == [3 * usual["steps"], 0]
