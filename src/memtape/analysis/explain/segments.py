"""A rollout's segments as text, and what follows from them."""

import math

import numpy as np

from memtape.analysis.explain.text import Section
from memtape.analysis.explain.watch import Seen
from memtape.errors import counted
from memtape.tape.tape import Tape

_WIDTH, _LANES = 64, 8
_ENDS = {"terminated": "|", "truncated": "!", "cut": ">"}


def drawing(tape: Tape) -> Section:
    """A line for each environment, with its segments in the order of the tape."""
    lane = "env" if tape.columns["env"][0] >= 0 else "episode"  # Demonstrations have none.
    envs, lasts = tape.columns[lane][tape.offsets[:-1]], tape.offsets[1:] - 1
    shown = np.unique(envs)[:_LANES]
    scale = math.ceil(max(tape.lengths[envs == env].sum() for env in shown) / _WIDTH)
    rows = []
    for env in shown:
        own = np.flatnonzero(envs == env)
        ends = np.cumsum(tape.lengths[own])
        line = ["-"] * math.ceil(ends[-1] / scale)
        for segment, end in zip(own, ends, strict=True):
            marks = (mark for name, mark in _ENDS.items() if tape.columns[name][lasts[segment]])
            line[(end - 1) // scale] = next(marks, ":")
        lengths = " ".join(map(str, tape.lengths[own][:5])) + " ..." * (len(own) > 5)
        rows.append([f"{lane} {env}", "".join(line), lengths])
    hidden = len(np.unique(envs)) - len(shown)
    return [
        f"{counted(len(tape), 'step')} in {counted(len(tape.lengths), 'segment')}, with no "
        f"padding. A character is {counted(scale, 'step')}.",
        [*rows, *([["", f"and {hidden} more", ""]] if hidden else [])],
        "| terminated   ! truncated   > goes on in the next rollout   : gradient cut",
    ]


def reach(seen: Seen) -> str:
    """The encoder's views and a stack come before the memory, so their steps add to its own."""
    trunk = seen.policy.actor
    views = [view for view in (*trunk.views.values(), trunk.stack) if view is not None]
    if trunk.memory.reach is None or any(view._shifts is None for view in views):
        return "the whole episode, across rollouts and updates"
    viewed = max((-int(np.min(view._shifts)) for view in views), default=0)  # type: ignore[arg-type]
    back = trunk.memory.reach + viewed
    extras = " and ".join(name.replace("_", " ") for name in trunk.extras)
    text = f"{counted(back, 'step')} back, across rollouts and updates" if back else "this step"
    return text + (f", plus the {extras}" if extras else "")
