"""How far a memory reads, and how far its gradient goes, are two things."""

import numpy as np
import pytest
import torch
from support.tapes import whole_batch

from memtape.run.trainer import Trainer
from memtape.settings.resolve import resolve


def collect(edges, steps, rollouts, **ppo):
    """The last of `rollouts` tapes of one 1,000-step episode, with updates between them."""
    settings = {
        "env": "memtape/CueRecall-v0",
        "env_args": {"length": 1000},
        "memory": {"kind": "graph", "edges": edges},
        "rollout": {"envs": 1, "steps": steps},
        "ppo": ppo,
    }
    trainer = Trainer(resolve(settings))
    assert all(trainer.iterate()["replay_error"] < 1e-5 for _ in range(rollouts - 1))
    tape, policy = trainer.collect().tapes["default"], trainer.policies["default"]
    batch = whole_batch(tape, policy)
    return policy, batch.inputs, batch.segments, batch.state


def test_step_999_reads_node_0_across_seven_cuts_and_updates():
    policy, inputs, segments, state = collect(["back:1", "first"], 128, 8)
    (row,) = np.flatnonzero(segments.steps == 999)
    assert segments.starts[segments.index[row]] == 896

    def output_with_changed_node(node):
        log = state["actor"]["nodes"][0]
        rows = log.rows().values.clone()
        if node is not None:
            rows[node] += 1
        changed = type(log)(len(log)).append(rows, log.lengths)
        actor = state["actor"] | {"nodes": [changed, *state["actor"]["nodes"][1:]]}
        return policy(inputs, segments, {"actor": actor}).recalled[row]

    assert torch.equal(output_with_changed_node(None), output_with_changed_node(1))
    assert (output_with_changed_node(None) - output_with_changed_node(0)).abs().max() > 0.1


@pytest.mark.parametrize(
    ("edges", "bptt_steps", "reached"),
    [
        (["back:1", "first"], None, [0, 997, 998, 999]),
        (["back:1"], None, [997, 998, 999]),
        (["back:1", "first"], 128, [997, 998, 999]),
    ],
)
def test_the_steps_that_the_gradient_of_step_999_reaches(edges, bptt_steps, reached):
    policy, inputs, segments, state = collect(edges, "episode", 1, bptt_steps=bptt_steps)
    observations = inputs["observation"].requires_grad_()
    policy(inputs, segments, state).parameters[segments.steps == 999, 0].sum().backward()
    assert sorted(segments.steps[observations.grad.any(1).numpy()]) == reached
