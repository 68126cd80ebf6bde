"""One update by two workers with very different episodes, against one learner with both tapes."""

from unittest import mock

import numpy as np
from torch import distributed

from memtape.learn.ppo import learner as ppo
from memtape.ray.backend import MeetInFile
from memtape.ray.group import DistributedGroup
from memtape.run.trainer import Trainer
from memtape.settings.resolve import resolve
from memtape.tape.tape import Tape


def compare_with_joined(rank, folder):
    """Call it in two processes."""
    MeetInFile(backend="gloo", file=str(folder / "meeting")).meet(rank, 2)
    return {"long and short": _compare(1, [3, 60]), "too few segments": _compare(3, [3, 60], True)}


def _compare(minibatches, lengths, lopsided=False):
    group = DistributedGroup()
    settings = resolve(
        {
            "env": "memtape/CueRecall-v0",
            "env_args": {"length": lengths[group.rank]},
            "model": {"previous_reward": True},
            "rollout": {"envs": 1 if lopsided and not group.rank else 12, "steps": "episode"},
            "ppo": {"minibatches": minibatches, "entropy": 0.01, "kl_penalty": 0.2},
        }
    )
    ours, alone = Trainer(settings, group), Trainer(settings)
    start = ours.state().tensors
    tape = ours.collect().tapes["default"]
    plan = ppo.plan(tape.lengths, minibatches, settings.ppo.epochs, np.random.default_rng(0), group)
    ours.generator = np.random.default_rng(0)
    ours.learn({"default": tape})

    shared = [None, None]
    distributed.all_gather_object(shared, (tape, plan))
    (first, first_plan), (second, second_plan) = shared
    # The one learner's minibatches are the two workers' put together.
    joined = [
        (
            np.concatenate([a, len(first.lengths) + b]),
            first.lengths[a].sum() + second.lengths[b].sum(),
        )
        for (a, _), (b, _) in zip(first_plan, second_plan, strict=True)
    ]
    with mock.patch.object(ppo, "plan", (lambda *_: joined) if minibatches > 1 else ppo.plan):
        alone.learn({"default": Tape.join([first, second])})

    after, expected = ours.state().tensors, alone.state().tensors
    learned = [name for name in after if name.startswith("default/")]
    return {
        "steps": [len(first), len(second)],
        "moved": max(_gap(after[n], start[n]) for n in learned if "policy.actor" in n),
        "gap": max(_gap(after[name], expected[name]) for name in learned),
    }


def _gap(a, b):
    return float((a - b).abs().max())
