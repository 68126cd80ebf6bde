"""One step of a user's `Cell`, whose state is dense tensors that keep their shape or grow."""

import operator
from collections.abc import Mapping
from typing import Any

import optree
import torch
from torch import Tensor

from memtape.memory.export.carry import Carry, refusal
from memtape.state.tree import describe, named_leaves


def step_cell(cell: Any, x: Tensor, views: Mapping[str, Any], carry: Carry, name: str) -> Tensor:
    start = cell.initial_state()
    owner = f"the memory {type(cell).__name__}"
    starts = _dense_leaves(start, name, owner)
    # An empty tensor is taken to grow along its empty axes.
    for path, leaf in starts.items():
        if not leaf.numel():
            carry.growing[path] = [axis for axis, size in enumerate(leaf.shape) if not size]
    state = optree.tree_structure(start).unflatten(
        carry.before.setdefault(path, leaf) if path in carry.growing else carry.get(path, leaf)
        for path, leaf in starts.items()
    )
    seen = [{key: views[key] for key in cell.views}] if cell.views else []
    first = operator.itemgetter(0)
    if cell.batched:
        y, state = cell.step(x, optree.tree_map(operator.itemgetter(None), state), *seen)
        state = optree.tree_map(first, state)
    else:
        y, state = cell.step(x[0], state, *optree.tree_map(first, seen))
    after = _dense_leaves(state, name, owner)
    for path in starts.keys() | after.keys():
        old, new = starts.get(path), after.get(path)
        if old is None or new is None or (path not in carry.growing and old.shape != new.shape):
            raise refusal(
                owner,
                f"{path} goes from {describe(old)} to {describe(new)}; keep its shape, or start it "
                "empty along the axis that grows",
            )
    carry.after |= after
    return y.view(1, -1)


def _dense_leaves(state: Any, name: str, owner: str) -> dict[str, Tensor]:
    leaves = {}
    for path, leaf in named_leaves(state, name):
        if not isinstance(leaf, Tensor) or leaf.layout != torch.strided:
            raise refusal(owner, f"{path} is a {describe(leaf)}; keep state in dense tensors")
        leaves[path.replace("[", ".").replace("]", "")] = leaf
    return leaves
