"""Batches, with and without context."""

import functools
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.games import Turns
from support.tapes import MEMORIES, collect, start, whole_batch
from support.worlds import Clock, Sampled

import memtape as mt
from memtape.tape.episodes import Episodes

LEARNED = [
    {"kind": "lstm", "learned_start": True},
    {"kind": "graph", "edges": ["first", "salient:2", "topk:2", "nearest:1"]},
]


def everything(episodes, policy, **options):
    return episodes.batch(np.arange(len(episodes.lengths)), policy.initial_state, **options)


def gradient_of(memory, steps):
    """Of one loss for each step of two episodes of 300 steps, with frozen weights."""
    trainer = start("memtape/CueRecall-v0", steps=steps, env_args={"length": 300}, memory=memory)
    policy, episodes, seen = trainer.policies["default"], Episodes(math.inf), []
    while len(seen) < 600:
        episodes.add(*collect(trainer))
        batch = everything(episodes, policy)
        output, first = policy.replay(batch), batch["episode"] < 2
        weights = torch.tensor(np.cos(batch["step"] + 7 * batch["env"]) * first)
        ((output.values + 50 * output.parameters[:, 0]).tanh() * weights).sum().backward()
        seen += batch["step"][first].tolist()
        episodes.retire()
    assert sorted(seen) == sorted(2 * list(range(300)))
    return torch.cat([p.grad.flatten() for p in policy.parameters()])


@pytest.mark.parametrize("memory", [*MEMORIES, *LEARNED], ids=str)
def test_context_gives_the_gradient_of_whole_episodes(memory):
    cut, whole = gradient_of(memory, 128), gradient_of(memory, "episode")
    assert (cut - whole).abs().max() < 1e-4 * whole.abs().max()


def test_without_context_the_gradient_differs(monkeypatch):
    whole = gradient_of("gru", "episode")
    monkeypatch.setattr(math, "inf", 0)
    assert (gradient_of("gru", 128) - whole).abs().max() > 1e-3 * whole.abs().max()


@pytest.mark.parametrize("context", [1, 5, 6, 12, math.inf])
@pytest.mark.parametrize("env", ["alone", "turns"])
def test_context_reaches_back_to_the_nearest_kept_state(context, env):
    alone = functools.partial(Sampled, spaces.Box(-1, 1, (3,)), lengths=(1, 30))
    turns = functools.partial(Turns, "abbbbacababbbbbca", True)
    trainer = start(alone if env == "alone" else turns, envs=3, steps=5, memory="attention")
    policy, episodes, cuts = trainer.policies["default"], Episodes(context), {}
    for tape in collect(trainer, 12):
        episodes.add(tape)
        for episode, step in zip(tape.episodes, tape.starts, strict=True):
            cuts.setdefault(episode, []).append(step)
        batch = everything(episodes, policy)
        firsts = np.cumsum(batch.lengths) - batch.lengths
        assert batch.segments.starts.tolist() == [
            max(cut for cut in cuts[episode] if cut <= max(step - context, 0))
            for episode, step in zip(batch["episode"][firsts], batch["step"][firsts], strict=True)
        ]
        with torch.no_grad():
            found = policy.replay(batch).values
        np.testing.assert_allclose(found, batch["outputs"]["value"][:, 0], atol=1e-5)
        episodes.retire()


def test_a_batch_without_context_encodes_only_its_own_steps():
    trainer = start(lambda: Clock((20,)))
    batch = whole_batch(collect(trainer, 2)[1], trainer.policies["default"])
    assert batch.scored is None and batch.segments.starts.tolist() == [8, 8]


def test_a_cue_in_an_earlier_rollout_is_trained():
    reached = []

    class Watching(mt.Encoder):
        output_size = 8

        def __init__(self, input_size):
            super().__init__()
            self.layer = torch.nn.Linear(input_size, 8)

        def forward(self, features, observation, views):
            x = self.layer(features)
            if x.requires_grad:
                x.register_hook(lambda dx: reached.append((len(dx), bool(dx[0].any()))))
            return x

    trainer = start(
        lambda: Clock((40,)),
        envs=1,
        memory={"kind": "graph", "edges": ["first"]},
        model={"encoder": Watching},
        ppo={"context": "episode", "epochs": 1},
    )
    assert max(trainer.iterate()["replay_error"] for _ in range(6)) < 1e-5
    assert reached == [(rows, True) for rows in (8, 16, 24, 32, 40, 8)]


def test_context_counts_against_the_limit_unless_it_is_bounded():
    def run(context):
        rollout = {"state_limit_bytes": 20_000}
        trainer = start(lambda: Clock((10**6,)), rollout=rollout, ppo={"context": context})
        return [trainer.iterate()["state_bytes"] for _ in range(25)]

    assert len(set(run(16)[3:])) == 1
    with pytest.raises(mt.Error, match=r"context hold .*state_limit_bytes = 20,000.*ppo\.context"):
        run("episode")


@pytest.mark.parametrize(
    ("settings", "other"),
    [({"steps": "episode"}, "rollout.steps"), ({"ppo": {"bptt_steps": 4}}, "ppo.bptt_steps")],
)
def test_context_is_refused_beside_what_would_undo_it(settings, other):
    with pytest.raises(mt.Error, match=f"ppo.context.*{other}"):
        start(Clock, **settings | {"ppo": {"context": 8} | settings.get("ppo", {})})
