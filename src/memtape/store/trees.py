"""Trees of tensors, such as an agent's state, without pickle."""

import collections
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from memtape.errors import Error
from memtape.settings import tagged
from memtape.state.leaf import Leaf
from memtape.state.log import Log
from memtape.state.ragged import Ragged
from memtape.state.sparse import Sparse
from memtape.state.tree import PerEpisode, describe, named_leaves
from memtape.store.atomic import write_whole
from memtape.store.migrate import tree_from_format_1
from memtape.store.storage import pack, unpack

_LEAVES: dict[str, Any] = {kind.__name__: kind for kind in (Log, Ragged, Sparse, PerEpisode)}
_LAYOUTS = {str(kind): kind for kind in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)}


def write_tree(path: Path, tree: Any) -> None:
    tensors, data = encode_tree(tree)
    write_whole(path, pack(tensors, {"tree": data}))


def read_tree(path: Path) -> Any:
    tensors, data, version = unpack(path)
    if "tree" not in data:
        raise Error(f"{path} is not an agent's state; give a file that agent.save_state wrote")
    return decode_tree(tensors, tree_from_format_1(data["tree"]) if version == 1 else data["tree"])


def encode_tree(tree: Any) -> tuple[dict[str, Tensor], Any]:
    """Copies of its tensors, and the rest as JSON."""
    tensors: dict[str, Tensor] = {}
    return tensors, tagged.encode(tree, functools.partial(_other, tensors), "state")


def decode_tree(tensors: Mapping[str, Tensor], data: Any) -> Any:
    builders: dict[str, Any] = {
        "tensor": lambda parts: tensors[parts[0]],
        "numpy": lambda parts: parts[0].numpy()[()] if parts[1] else parts[0].numpy(),
        "sparse": lambda parts: _sparse(*parts),
        "leaf": lambda parts: _LEAVES[parts[0]]._from_contents(parts[1]),
        # A tuple with the same fields, since a file must not choose a class to build.
        "named": lambda parts: collections.namedtuple(*parts)(**parts[1]),
    }
    return tagged.decode(data, builders)


def _other(tensors: dict[str, Tensor], value: Any, path: str) -> tuple[str, Any]:
    """The tag and contents of `value`. Tensors go into `tensors`."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return "numpy", [torch.tensor(np.array(value)), isinstance(value, np.generic)]
    if isinstance(value, Tensor) and value.layout == torch.strided:
        name = str(len(tensors))
        tensors[name] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return "tensor", [name]
    if isinstance(value, Tensor) and str(value.layout) in _LAYOUTS:
        coo = value.to_sparse_coo()
        parts = coo._indices(), coo._values(), list(coo.shape)
        return "sparse", [*parts, coo.is_coalesced(), str(value.layout)]
    if type(value) in _LEAVES.values():
        return "leaf", [type(value).__name__, value._contents()]
    if optree.is_namedtuple_instance(value):
        return "named", [type(value).__name__, value._asdict()]
    raise Error(
        f"{path} is a {type(value).__name__}, which only pickle could save; keep state in tensors, "
        "arrays, numbers, text, dicts, lists, tuples and sets"
    )


def _sparse(indices: Tensor, values: Tensor, shape: Any, coalesced: bool, layout: str) -> Tensor:
    coo = torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=coalesced, check_invariants=True
    )
    return coo.to_sparse(layout=_LAYOUTS[layout])


def require_fitting_state(own: dict[str, Any], given: Any) -> None:
    """Raise unless `given` could be the state of the agent whose state is `own`."""
    if not isinstance(given, dict) or given.keys() != own.keys():
        raise Error(f"an agent's state is a dict of {', '.join(own)}; take it from agent.state")
    needed, found = (
        {path: _form(leaf) for path, leaf in named_leaves(state | {"random": None})}
        for state in (own, given)
    )
    for path in [*needed, *found]:
        if needed.get(path) != found.get(path):
            raise Error(
                f"{path} is {found.get(path, 'absent')}, but this agent's is "
                f"{needed.get(path, 'absent')}; use the state of an agent with the same settings"
            )


def _form(leaf: Any) -> str:
    if isinstance(leaf, Log):
        return f"a Log with the window {leaf.window}"
    if isinstance(leaf, Tensor | np.ndarray):
        return f"{leaf.dtype} {list(leaf.shape[1:])} for each environment"
    return f"a {type(leaf).__name__}" if isinstance(leaf, Leaf) else describe(leaf)
