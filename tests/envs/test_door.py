import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode

import memtape as mt

DOOR = "memtape/Door-v0"


@pytest.mark.parametrize("length", [1, 7])
@pytest.mark.parametrize(("take_key", "total"), [(True, 1.0), (False, 0.6)])
def test_giving_up_the_first_reward_opens_the_door(length, take_key, total):
    env = gym.make(DOOR, length=length)
    check_env(env.unwrapped)
    observation, rewards, ended = env.reset(seed=0)[0], [], False
    while not ended:
        action = (observation[2] > 0) ^ (take_key and observation[0] == 1)
        observation, reward, ended, _, _ = env.step(int(action))
        rewards.append(reward)
    assert len(rewards) == length + 1 and rewards[0] == (0 if take_key else 0.1)
    assert sum(rewards) == pytest.approx(total)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_the_vector_task_plays_what_the_plain_one_plays(mode):
    native = gym.make_vec(DOOR, 3, "vector_entry_point", autoreset_mode=mode, length=4)
    plain = gym.make_vec(DOOR, 3, "sync", vector_kwargs={"autoreset_mode": mode}, length=4)
    np.testing.assert_array_equal(native.reset(seed=5)[0], plain.reset(seed=5)[0])
    for actions in np.random.default_rng(0).integers(2, size=(40, 3)):
        for a, b in zip(native.step(actions)[:4], plain.step(actions)[:4], strict=True):
            np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("length", [0, 2.5, "9"])
def test_a_wrong_length_is_refused(length):
    with pytest.raises(mt.Error, match="whole number"):
        gym.make(DOOR, length=length)
