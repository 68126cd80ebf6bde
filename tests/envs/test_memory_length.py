"""bsuite's memory length task."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import memtape as mt

TASK = "memtape/MemoryLength-v0"


@pytest.mark.filterwarnings("error")
def test_it_shows_the_bits_twice_and_asks_for_one_at_the_end():
    env, paid = gym.make(TASK, length=4, bits=3).unwrapped, set()
    check_env(env)
    for seed in range(20):
        seen, results = [env.reset(seed=seed)[0]], []
        for _ in range(5):
            observation, *result, _ = env.step(1)
            seen.append(observation)
            results.append(result)
        times, queries, bits = np.split(np.array(seen[:5]), [1, 2], 1)
        assert times.ravel().tolist() == [1, 1, 0.75, 0.5, 0.25] and not queries[:4].any()
        assert (abs(bits[0]) == 1).all() and (bits[1] == bits[0]).all() and not bits[2:].any()
        query = int(queries[4, 0])
        assert results == [[0, False, False]] * 4 + [[bits[0, query], True, False]]
        paid.add((query, results[-1][0]))
    assert len(paid) == 6


def test_the_vector_task_plays_what_the_plain_one_plays():
    sides = [
        gym.make_vec(TASK, 3, mode, length=2, bits=2) for mode in ("vector_entry_point", "sync")
    ]
    np.testing.assert_equal(*(side.reset(seed=1) for side in sides))
    for actions in np.random.default_rng(0).integers(2, size=(20, 3)):
        np.testing.assert_equal(*(side.step(actions) for side in sides))


@pytest.mark.parametrize("args", [{"length": 0}, {"length": 1.5}, {"bits": "2"}])
def test_bad_arguments_are_refused(args):
    with pytest.raises(mt.Error, match="whole number"):
        gym.make(TASK, **args)
