"""Plain environments, and vector environments in every mode, fill the same tape."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from support.tapes import BARE, Counter, by_env, collect, column, contents, start
from support.worlds import Clock, Sampled, vector

import memtape as mt

MODES = ["NEXT_STEP", "SAME_STEP", "DISABLED"]
every_mode = pytest.mark.parametrize("mode", MODES)
every_kind = pytest.mark.parametrize("kind", ["sync", "shared", "piped"])


def play(env, rollouts=3, **settings):
    trainer = start(env, **settings)
    try:
        return collect(trainer, rollouts), trainer
    finally:
        trainer.close()


@every_mode
@every_kind
@pytest.mark.parametrize("truncates", [False, True])
def test_the_filler_step_reaches_nothing(mode, kind, truncates):
    make = functools.partial(Clock, (2,), truncates, copies_final=mode == "SAME_STEP")
    settings = {"steps": 5, "memory": Counter, "model": BARE}
    expected, plain = play(make, **settings)
    tapes, trainer = play(vector(make, 2, mode, kind), **settings)
    assert contents(tapes) == contents(expected)
    assert set(column(tapes, "reward")) == {1, 2}
    calls, wanted = (t.policies["default"].actor.memory.calls for t in (trainer, plain))
    assert [y.tolist() for y, _ in calls] == [y.tolist() for y, _ in wanted]


@every_mode
def test_statistics_and_counts_hold_real_steps_only(mode):
    trainer = start(vector(functools.partial(Clock, (2,)), 2, mode), steps=6)
    metrics = trainer.iterate()
    assert (metrics["steps"], metrics["episodes"], metrics["mean_return"]) == (12, 6, 3)
    count, mean, _ = trainer.policies["default"].scaler._by_name["observation"].moments
    assert (count[1], mean[1]) == (12, 0.5)


@every_mode
@every_kind
@pytest.mark.parametrize("steps", [7, "episode"])
@pytest.mark.parametrize("lengths", [(1, 3, 6), (1,), (4,)])
def test_every_step_follows_from_its_recorded_action(mode, kind, steps, lengths):
    make = functools.partial(Clock, lengths, True, by_seed=True, copies_final=True)
    tapes, _ = play(vector(make, 3, mode, kind), 4, envs=3, steps=steps)
    if steps == "episode":
        for tape in tapes:
            assert tape.columns["env"][tape.offsets[:-1]].tolist() == [0, 1, 2]
            assert tape.columns["truncated"].sum() == 3 and set(tape.lengths) <= set(lengths)
    names = "observation", "step", "action", "reward", "truncated"
    for seen, step, action, reward, truncated in zip(
        *(by_env(tapes, n) for n in names), strict=True
    ):
        assert (seen[:, 1] == step).all() and (reward == step + 1).all()
        assert (seen[1:, 2] == np.where(truncated, 0, action[:, 0] + 1)[:-1]).all()
        assert (step[1:] == np.where(truncated, 0, step + 1)[:-1]).all()


@every_mode
@every_kind
def test_the_first_whole_episodes_equal_those_of_plain_environments(mode, kind):
    make = functools.partial(Sampled, spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (2,)))
    settings = {"envs": 3, "steps": "episode"}
    tapes, _ = play(vector(make, 3, mode, kind), 1, **settings)
    assert len(set(tapes[0].lengths)) > 1
    assert contents(tapes) == contents(play(make, 1, **settings)[0])


@every_mode
def test_nested_and_variable_size_observations_equal_those_of_plain_environments(mode):
    space = spaces.Dict(
        items=spaces.Sequence(spaces.Discrete(3, start=1)),
        graph=spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
        pair=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3])]),
    )
    actions = spaces.Dict(a=spaces.Discrete(2, start=3), b=spaces.Tuple([spaces.MultiBinary(2)]))
    make = functools.partial(Sampled, space, actions, (3, 3))
    assert contents(play(vector(make, 2, mode))[0]) == contents(play(make)[0])


def test_a_reused_buffer_does_not_change_a_final_observation():
    reused, copied = (functools.partial(Clock, (3,), True, copies_final=c) for c in (False, True))
    assert contents(play(reused)[0]) == contents(play(copied)[0])


def test_gymnasiums_native_cartpole_gives_no_filler_step():
    tapes, _ = play("CartPole-v1", envs=4, steps=40)
    assert column(tapes, "terminated").any() and (column(tapes, "reward") == 1).all()
    starts = column(tapes, "observation")[column(tapes, "step") == 0]
    assert np.abs(starts).max() <= 0.05


def test_the_native_task_fills_the_tape_of_the_plain_one():
    native, plain = (
        play("memtape/CueRecall-v0", env_args={"length": [1, 5]}, rollout={"native": native})[0]
        for native in (True, False)
    )
    assert contents(native) == contents(plain)


def test_a_vector_environment_keeps_its_own_count():
    with pytest.raises(mt.Error, match=r"rollout.envs is 3, but .* a vector of 2"):
        play(vector(Clock, 2, "NEXT_STEP"), envs=3)


@every_mode
def test_info_may_be_a_list(mode):
    make = vector(functools.partial(Clock, (2,), True, copies_final=True), 2, mode)
    listed = play(lambda: gym.wrappers.vector.DictInfoToList(make()))[0]
    assert contents(listed) == contents(play(make)[0])


@pytest.mark.parametrize("lengths", [(1,), (1, 3)])
def test_a_wrapper_that_refuses_partial_resets_gets_none(lengths):
    make = vector(functools.partial(Clock, lengths, by_seed=True), 2, "NEXT_STEP", "piped")
    tapes, _ = play(lambda: gym.wrappers.vector.NormalizeObservation(make()), 4, steps="episode")
    assert (column(tapes, "reward") == column(tapes, "step") + 1).all()
    assert column(tapes, "terminated").sum() == 8
