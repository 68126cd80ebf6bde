"""Running one iteration, and keeping what each policy was called with."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from memtape.learn.learner import Learner
from memtape.policy.policy import Output, Policy
from memtape.run.trainer import Trainer
from memtape.state.columns import Columns
from memtape.state.tree import Tree, select
from memtape.tape.segments import Segments
from memtape.tape.tape import Tape


class Call(NamedTuple):
    inputs: Columns
    segments: Segments
    output: Output


@dataclasses.dataclass
class Seen:
    """Attributes:
    oldest: the state of the episode that got furthest, after `age` steps.
    streams: how many episodes can run at once.
    """

    policy: Policy
    learner: Learner | None
    acting: Call | None = None
    learning: Call | None = None
    tape: Tape | None = None
    oldest: Tree = None
    age: int = 0
    streams: int = 0


def watch(trainer: Trainer) -> dict[str, Seen]:
    seen, hooks = {}, []
    for name, policy in trainer.policies.items():
        seen[name] = Seen(policy, trainer.learners.get(name))
        hooks.append(policy.register_forward_hook(functools.partial(_note, seen[name])))
    with trainer.working():
        if trainer.offline:
            trainer.collector.collect(trainer.settings.rollout)
        rollout = trainer.collect()
        trainer.learn(rollout.tapes)
    for hook in hooks:
        hook.remove()
    for name, own in seen.items():
        own.tape = rollout.tapes.get(name)
        if own.acting is not None:
            own.streams = len(trainer.collector.actors[name].streams.steps)
    return seen


def _note(seen: Seen, policy: Policy, arguments: Any, output: Output) -> None:
    call = Call(arguments[0], arguments[1], output)
    if torch.is_grad_enabled():
        seen.learning = seen.learning or call
    if not call.segments.keep_state:  # Learning, or asking for a bootstrap value.
        return
    seen.acting = seen.acting or call
    furthest = int(call.segments.starts.argmax())
    if call.segments.starts[furthest] >= seen.age:
        seen.age = int(call.segments.starts[furthest]) + 1
        seen.oldest = select(output.state, np.array([furthest]))
