"""The shapes of a call, and of the state."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from memtape.analysis.explain.text import Section, shape, size
from memtape.analysis.explain.watch import Call, Seen
from memtape.errors import counted
from memtape.state.log import Log
from memtape.state.sparse import Sparse
from memtape.state.tree import PerEpisode, count_bytes, describe, named_leaves


def calls(seen: Seen) -> Section:
    columns = {"acting": seen.acting, "learning (a minibatch)": seen.learning}
    shapes = {title: _shapes(seen, call) for title, call in columns.items() if call is not None}
    if not shapes:
        return ["None of its agents acted in the first rollout."]
    names = next(iter(shapes.values()))
    return [
        "Rows are real steps, back to back. Acting is the same call with one step a segment.",
        [["", *shapes], *([name, *(own[name] for own in shapes.values())] for name in names)],
    ]


def _shapes(seen: Seen, call: Call) -> dict[str, str]:
    lengths, trunk = call.segments.lengths, seen.policy.actor
    low, high, rows = lengths.min(), lengths.max(), lengths.sum()
    span = counted(high, "step") if low == high else f"{low:,} to {high:,} steps"
    views = named_leaves(dict(call.segments.views), "view")
    return {
        "segments": f"{len(lengths):,} of {span}",
        **{name: shape(column) for name, column in call.inputs.items()},
        **{path: shape(leaf) for path, leaf in views},
        "encoder input": f"float32 [{rows}, {trunk.input_size}]",
        "memory input x": f"float32 [{rows}, {trunk.encoded_size}]",
        "memory output": shape(call.output.recalled),
        "action parameters": shape(call.output.parameters),
        **{name: shape(x.squeeze(1)) for name, x in call.output.heads.items()},
    }


def state(seen: Seen) -> Section:
    rows = [row for *row, _ in _leaves(seen)]
    if not rows:
        return ["There is none."]
    return [f"Of one episode, after {counted(seen.age, 'step')}:", rows]


def growth(seen: Seen) -> float:
    """The bytes that one episode's state gains with each step, for as long as it lasts."""
    return sum(rate for *_, rate in _leaves(seen))


def _leaves(seen: Seen) -> Iterator[tuple[str, str, str, float]]:
    starts = dict(named_leaves(seen.policy.initial_state(1)))
    for path, leaf in named_leaves(seen.oldest):
        if isinstance(leaf, Tensor):
            yield path, describe(leaf[0]), f"fixed, {size(leaf.nbytes)}", 0
        elif isinstance(leaf, Log) and leaf.window is not None:
            yield path, _log(leaf), f"grows until it keeps {counted(leaf.window, 'old row')}", 0
        elif isinstance(leaf, PerEpisode):
            before = dict(named_leaves(starts[path].trees[0], path))
            for inner, value in named_leaves(leaf.trees[0], path):
                rate = (count_bytes(value) - count_bytes(before.get(inner))) / seen.age
                form, was = describe(value), describe(before.get(inner))
                how = "as at step 0" if form == was else f"was {was}; {_rate(rate)}"
                yield inner, form, how, max(rate, 0)
        else:
            rate = (count_bytes(leaf) - count_bytes(starts[path])) / seen.age
            if isinstance(leaf, Sparse):
                form = f"Sparse {leaf.shapes[0].tolist()}, {leaf.values.lengths[0]} entries"
            else:
                form = _log(leaf) if isinstance(leaf, Log) else f"Ragged {describe(leaf.values)}"
            yield path, form, _rate(rate), max(rate, 0)


def _log(log: Log) -> str:
    held = int(np.sum(log.lengths - log.first))
    return f"Log of {counted(held, 'row')}" + (f", {describe(log.rows()[0][0])}" if held else "")


def _rate(rate: float) -> str:
    return f"grows by {size(rate)} a step" if rate > 0 else "has not grown"
