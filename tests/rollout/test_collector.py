"""What the tape holds, and that learning sees what acting saw."""

import functools
import gc
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.tapes import (
    BARE,
    MEMORIES,
    Counter,
    by_env,
    collect,
    column,
    replay_gaps,
    sharpen,
    start,
)
from support.worlds import Clock, Sampled

from memtape.learn import returns
from memtape.learn.ppo.targets import bootstraps
from memtape.state.tree import count_bytes
from memtape.tape.segments import Segments

BOX = spaces.Box(-1, 1, (3,))


def values_of(policy, observations):
    """The values along one episode, from a single call."""
    inputs = {"observation": torch.tensor(observations, dtype=torch.float32)}
    with torch.no_grad():
        return policy(inputs, Segments([len(observations)]), policy.initial_state(1)).values.numpy()


@pytest.mark.parametrize("bptt_steps", [None, 3])
@pytest.mark.parametrize("memory", MEMORIES)
def test_replay_matches_acting_over_three_rollouts(memory, bptt_steps):
    trainer = start(
        lambda: Sampled(BOX, lengths=(17, 22)),
        envs=3,
        memory=memory,
        model={"previous_reward": True},
        ppo={"bptt_steps": bptt_steps},
    )
    tapes = collect(sharpen(trainer), 4)
    assert tapes[2].starts.max() >= 16
    assert max(tape.lengths.max() for tape in tapes) == (bptt_steps or 8)
    for tape in tapes:
        assert len(tape) == 24
        assert max(replay_gaps(trainer.policies["default"], tape)) < 1e-5


@pytest.mark.parametrize("memory", MEMORIES)
def test_asking_for_a_bootstrap_value_advances_no_state(memory):
    def play(steps, rollouts):
        env = functools.partial(Sampled, BOX, lengths=(7, 14))
        trainer = start(env, steps=steps, memory=memory, model={"critic": "separate"})
        tapes = collect(trainer, rollouts)
        for tape in tapes:
            tape.columns["bootstrap"] = bootstraps(tape, trainer.policies["default"])[:, 0]
        return tapes

    halves, whole = play(6, 2), play(12, 1)
    for name in ("value", "action", "reward"):
        np.testing.assert_allclose(by_env(halves, name), by_env(whole, name), atol=1e-6)
    assert [cut[5] for cut in by_env(halves, "cut")] == [True, True]
    np.testing.assert_allclose(
        np.array(by_env(halves, "bootstrap"))[:, 5], np.array(by_env(whole, "value"))[:, 6], 0, 1e-6
    )


@pytest.mark.parametrize("truncates", [True, False])
def test_the_last_target_bootstraps_from_the_final_observation_of_a_time_limit(truncates):
    trainer = start(lambda: Clock((10,), truncates), envs=1, steps=35, model=BARE)
    (tape,) = collect(trainer)
    columns, observations = tape.columns, column([tape], "observation")
    assert np.flatnonzero(columns["truncated" if truncates else "terminated"]).tolist() == [
        9,
        19,
        29,
    ]
    values, after = column([tape], "value"), bootstraps(tape, trainer.policies["default"])[:, 0]
    advantages = returns.advantages(columns["reward"], values, after, tape.last, 0.9, 0.8)
    for episode, last in enumerate((9, 19, 29)):
        final = [episode, 10, columns["action"][last, 0] + 1]
        seen = np.vstack([observations[last - 9 : last + 1], final])
        following = values_of(trainer.policies["default"], seen)[-1]
        assert abs(following) > 1e-3
        target = advantages[last] + values[last]
        assert target == pytest.approx(10 + 0.9 * following * truncates, abs=1e-5)
    rewards = columns["reward"] + 100 * (np.arange(35) >= 10)
    changed = returns.advantages(rewards, values, after, tape.last, 0.9, 0.8)
    assert (changed[:10] == advantages[:10]).all() and (changed[10:] != advantages[10:]).all()


def test_whole_episodes_are_one_for_each_environment():
    trainer = start(lambda: Clock((1, 4, 9), by_seed=True), envs=3, steps="episode")
    for tape in collect(trainer, 3):
        assert sorted(tape.lengths) == [1, 4, 9] and not tape.starts.any()
        assert np.flatnonzero(tape.columns["terminated"]).tolist() == list(tape.offsets[1:] - 1)
        assert not tape.columns["cut"].any()


def test_a_memory_sees_real_steps_only():
    episodes = []
    trainer = start(lambda: Sampled(BOX, episodes=episodes), memory=Counter, model=BARE)
    calls = trainer.policies["default"].actor.memory.calls
    assert trainer.collector and not calls
    for _ in range(3):
        trainer.iterate()
    real = {(t, *x.tolist()) for log in episodes for t, x in enumerate(log["observation"])}
    seen = [(row[-1], *row[:-1]) for y, _ in calls for row in y.tolist()]
    assert len(seen) >= 2 * 48 and set(seen) <= real


@pytest.mark.parametrize(
    ("memory", "space"),
    [("stack+attention+lstm", BOX), ("stack", spaces.Sequence(BOX, stack=True))],
)
def test_memory_use_stays_flat_in_episodes_that_never_end(memory, space):
    class Endless(Sampled):
        def step(self, action):
            self.log = {name: [] for name in self.log}
            return super().step(action)

    trainer = start(lambda: Endless(space, lengths=(10**9, 10**9)), steps=20, memory=memory)
    streams = trainer.collector.actors["default"].streams

    def measure():
        trainer.iterate()
        sys._clear_type_cache()  # It holds thousands of attribute names before it is full.
        gc.collect()
        # Python's tracer sees objects and NumPy's arrays, but not PyTorch's own buffers.
        tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor and not x.is_sparse]
        buffers = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
        return tracemalloc.get_traced_memory()[0] + sum(buffers.values())

    for _ in range(3):
        trainer.iterate()
    tracemalloc.start()
    try:
        sizes = [measure() for _ in range(9)]
    finally:
        tracemalloc.stop()
    assert streams.steps.tolist() == [240, 240]
    assert count_bytes(streams.state) < 20_000
    # A log's spare room comes and goes, so the peaks are compared. Keeping one 64-wide row a
    # step would add 60,000 bytes, and one array a tick 13,000.
    assert max(sizes[-3:]) - max(sizes[:3]) < 10_000


@pytest.mark.parametrize("key", ["min_steps", "min_agent_steps"])
@pytest.mark.parametrize(("steps", "wanted"), [("episode", 30), (4, 22), (20, 40)])
def test_a_rollout_goes_on_until_it_has_enough_steps(key, steps, wanted):
    trainer = start(
        lambda: Clock((5,)), steps=steps, rollout={key: 21}, ppo={"minibatch_steps": 10}
    )
    metrics = trainer.iterate()
    assert (metrics["steps"], metrics["updates"]) == (wanted, 4 * (wanted // 10))
    assert metrics["replay_error"] < 1e-5
