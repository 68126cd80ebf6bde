"""A whole step as one kernel, against the policy's modules in plain PyTorch."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces

import memtape as mt
from memtape.kernels import jit
from memtape.policy.policy import Policy
from memtape.policy.streams import Streams
from memtape.settings.resolve import resolve

pytestmark = pytest.mark.usefixtures("poisoned")

OBSERVED = spaces.Dict(place=spaces.Box(-1, 1, (3,)), card=spaces.Discrete(4))
ACTIONS = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))])
#: More than the kernel takes at a time.
SLOTS = 41
TRACED = [
    {"memory": "none"},
    {"memory": {"kind": "lstm", "size": 17, "layers": 2, "learned_start": True}},
    {"memory": {"kind": "gru", "size": 5}, "model": {"encoder": [], "previous_reward": True}},
    {"memory": {"kind": "mingru", "size": 19, "layers": 2}},
    {"memory": {"kind": "lru", "size": 9}},
    {"memory": {"kind": "ffm", "size": 11}},
    {"memory": {"kind": "attention", "size": 18, "layers": 2, "window": 3}},
    {"memory": {"kind": "attention", "size": 6, "window": 1}},
    {"memory": {"kind": "hybrid", "size": 10, "window": "episode"}},
    {"memory": {"kind": "graph", "size": 9}},
    {"memory": {"kind": "graph", "size": 18, "edges": ["back:3", "first"], "aggregate": "mean"}},
    {"memory": {"kind": "stack", "frames": 1}},
    {"memory": "stack+lstm", "model": {"critic": "separate", "critic_memory": "hybrid"}},
    {"memory": "gru+attention", "model": {"activation": "elu", "policy_head": [7]}},
    {"memory": "hybrid", "model": {"critic": "separate", "critic_memory": "lru"}},
]


def build(settings):
    settings = resolve({"env": "unused"} | settings)
    torch.manual_seed(0)
    return Policy(OBSERVED, ACTIONS, settings.model, settings.memory)


@torch.no_grad()
def play(policy, compiles):
    """Some slots step, begin anew and forget, while the weights change."""
    streams, generator, found = (
        Streams(policy, np.random.default_rng(0)),
        np.random.default_rng(1),
        [],
    )
    streams.grow(SLOTS)
    OBSERVED.seed(0)
    for tick in range(24):
        if tick % 8 == 0:
            for weight in policy.parameters():
                weight += torch.from_numpy(generator.normal(0, 0.02, weight.shape)).float()
            compiles and streams.compile()
        slots = np.flatnonzero(generator.random(SLOTS) < (0.5 if tick % 2 else 1))
        seen = policy.observations.from_list([OBSERVED.sample() for _ in slots])
        found.append(streams.act(slots, seen, forget=tick >= 21).outputs)
        streams.record_reward(slots, generator.normal(size=len(slots)))
        streams.restart(slots[generator.random(len(slots)) < 0.05])
    return streams, found


@pytest.mark.parametrize("settings", TRACED, ids=str)
def test_it_acts_as_the_modules_do(settings):
    policy = build(settings)
    with jit.eager():
        _, expected = play(copy.deepcopy(policy), compiles=False)
    streams, found = play(policy, compiles=True)
    assert streams.is_traced
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_snapshot_is_not_overwritten():
    agent = mt.Auto("memtape/Door-v0").agent()
    observations = np.random.default_rng(0).uniform(-1, 1, (40, 4)).astype(np.float32)

    def probabilities(rows):
        return [(agent.act(row, 1.0), agent.probabilities())[1] for row in rows]

    probabilities(observations[:5])
    state = agent.state
    first = probabilities(observations[5:])
    agent.state = state
    np.testing.assert_array_equal(probabilities(observations[5:]), first)


@pytest.mark.parametrize("kind", ["attention", "graph", "hybrid", "lru"])
def test_the_state_of_another_size_never_reaches_the_kernel(kind):
    small, large = (
        mt.PPO("CartPole-v1", memory={"kind": kind, "size": size}).agent() for size in (8, 64)
    )
    small.act(np.zeros(4))
    with pytest.raises((mt.Error, ValueError), match=r"shape|float32"):
        large.state = small.state
        large.act(np.zeros(4))
