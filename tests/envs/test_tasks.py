"""The built-in tasks."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode

import memtape as mt

CARTPOLE, RECALL = "memtape/StatelessCartPole-v0", "memtape/CueRecall-v0"
MAZE = "memtape/TMaze-v0"
TASKS = [
    (CARTPOLE, {}),
    (CARTPOLE, {"max_episode_steps": 11}),
    (RECALL, {"length": 1}),
    (RECALL, {"length": [1, 6]}),
    (RECALL, {"length": (2, 9), "max_episode_steps": 5}),
    (MAZE, {"length": 1}),
    (MAZE, {"length": 4}),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "args"), TASKS)
def test_gymnasiums_checker_passes(name, args):
    check_env(gym.make(name, **args).unwrapped)


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize(("name", "args"), TASKS)
def test_the_vector_task_plays_what_the_plain_one_plays(name, args, mode):
    native = gym.make_vec(name, 3, "vector_entry_point", autoreset_mode=mode, **args)
    plain = gym.make_vec(name, 3, "sync", vector_kwargs={"autoreset_mode": mode}, **args)
    assert (native.observation_space, native.action_space) == (
        plain.observation_space,
        plain.action_space,
    )
    np.testing.assert_array_equal(native.reset(seed=5)[0], plain.reset(seed=5)[0])
    plain.action_space.seed(0)
    episodes = 0
    for _ in range(80):
        actions = plain.action_space.sample()
        (*found, info), (*expected, wanted) = native.step(actions), plain.step(actions)
        assert found[0] in native.observation_space
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(a, b, atol=1e-7)
        ended = expected[2] | expected[3]
        episodes += ended.sum()
        if ended.any() and mode is AutoresetMode.SAME_STEP:
            finals = np.stack(wanted["final_obs"][ended])
            np.testing.assert_allclose(info["final_obs"][ended], finals, atol=1e-7)
        if ended.any() and mode is AutoresetMode.DISABLED:
            a, b = (env.reset(options={"reset_mask": ended})[0] for env in (native, plain))
            np.testing.assert_allclose(a, b, atol=1e-7)
    assert episodes >= 6


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("balances", [False, True])
def test_the_dynamics_are_those_of_cartpole_v1(seed, balances):
    ours, theirs = gym.make(CARTPOLE), gym.make("CartPole-v1")
    full = theirs.reset(seed=seed)[0]
    np.testing.assert_array_equal(ours.reset(seed=seed)[0], full[::2])
    generator, outcome = np.random.default_rng(seed), [0, False, False]
    while not any(outcome[1:]):
        action = int(full @ [0.1, 0.5, 10, 2] > 0 if balances else generator.integers(2))
        # An inverted pendulum magnifies rounding, so each step starts from the same place.
        ours.unwrapped._physics[0] = theirs.unwrapped.state
        (seen, *found, _), (full, *outcome, _) = ours.step(action), theirs.step(action)
        np.testing.assert_allclose(ours.unwrapped._physics[0], theirs.unwrapped.state, atol=1e-12)
        np.testing.assert_allclose(seen, full[::2], atol=1e-7)
        assert found == outcome
    assert outcome[1:] == [not balances, balances]
    assert ours.spec.reward_threshold == theirs.spec.reward_threshold


def test_only_naming_the_first_symbol_at_the_last_step_is_paid():
    env, lengths, cues = gym.make(RECALL, length=[1, 4]), set(), set()
    for seed in range(60):
        seen, rewards, terminated = [env.reset(seed=seed)[0]], [], False
        cue, wrong = int(seen[0][:4].argmax()), seed % 2
        while not terminated:
            observation, reward, terminated, truncated, _ = env.step((cue + wrong) % 4)
            seen.append(observation)
            rewards.append(reward)
            assert not truncated
        rows, rest = np.array(seen[:-1]), [0] * (len(rewards) - 1)
        assert rewards == [*rest, 1 - wrong] and (rows[:, :4].sum(1) == 1).all()
        assert rows[:, 4:].T.tolist() == [[1, *rest], [*rest, 1]]
        lengths.add(len(rewards))
        cues.add(cue)
    assert lengths == {1, 2, 3, 4} and cues == {0, 1, 2, 3}


def maze_by_hand(length, arm, actions):
    """Each step's observation and reward, on a map of the open cells."""
    cells = {(x, 0) for x in range(length)} | {(length, y) for y in (-1, 0, 1)}
    x = y = 0
    for time, action in enumerate(actions, 1):
        dx, dy = [(1, 0), (0, 1), (-1, 0), (0, -1)][action]
        if (x + dx, y + dy) in cells:
            x, y = x + dx, y + dy
        reward = float(y == arm) if time == length + 1 else -(x < time) / length
        yield [1, y] if x == length else [0, 0], reward


@pytest.mark.parametrize("length", [1, 2, 3])
def test_every_walk_through_the_maze_follows_the_map(length):
    env, returns, arms = gym.make(MAZE, length=length), [], set()
    for seed, actions in enumerate(itertools.product(range(4), repeat=length + 1)):
        start, arm = env.reset(seed=seed)[0].tolist()
        played = [env.step(action) for action in actions]
        assert [(step[0].tolist(), step[1]) for step in played] == list(
            maze_by_hand(length, arm, actions)
        )
        assert start == 0 and [step[2] for step in played] == [False] * length + [True]
        arms.add(arm)
        returns.append(sum(step[1] for step in played))
    assert arms == {-1, 1} and min(returns) == -1 and max(returns) <= 1


@pytest.mark.parametrize("seed", range(4))
def test_walking_and_turning_to_the_cue_earns_1(seed):
    env = gym.make(MAZE)
    turn = 1 if env.reset(seed=seed)[0][1] > 0 else 3
    assert [env.step(action)[1] for action in [0] * 100 + [turn]] == [0] * 100 + [1]


@pytest.mark.parametrize("name", [RECALL, MAZE])
@pytest.mark.parametrize("length", [0, -1, 2.5, "long", [3], [5, 2], [1, 2, 3], None, np.inf])
def test_a_bad_length_is_refused(name, length):
    for make in (gym.make, gym.make_vec):
        with pytest.raises(mt.Error, match="length is"):
            make(name, length=length)
