"""An agent's state as a file, without pickle."""

import collections
from pathlib import Path
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from memtape.errors import Error
from memtape.state.leaf import Leaf
from memtape.state.log import Log
from memtape.state.ragged import Ragged
from memtape.state.sparse import Sparse
from memtape.state.tree import PerEpisode, describe, named_leaves
from memtape.store.atomic import write_whole
from memtape.store.storage import pack, unpack

_LEAVES: dict[str, Any] = {kind.__name__: kind for kind in (Log, Ragged, Sparse, PerEpisode)}
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_LAYOUTS = {str(kind): kind for kind in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)}


def write_tree(path: Path, tree: Any) -> None:
    tensors: dict[str, Tensor] = {}
    data = _encode(tree, tensors, "state")
    write_whole(path, pack(tensors, {"tree": data}))


def read_tree(path: Path) -> Any:
    tensors, data = unpack(path)
    if "tree" not in data:
        raise Error(f"{path} is not an agent's state; give a file that agent.save_state wrote")
    return _decode(data["tree"], tensors)


def _encode(value: Any, tensors: dict[str, Tensor], path: str) -> Any:
    """JSON in which every list is a tag and its contents. Tensors go into `tensors`."""

    def inner(item: Any, key: Any = None) -> Any:
        return _encode(item, tensors, path if key is None else f"{path}.{key}")

    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return ["array", inner(torch.tensor(np.array(value))), isinstance(value, np.generic)]
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Tensor) and value.layout == torch.strided:
        name = str(len(tensors))
        tensors[name] = value.detach().clone(memory_format=torch.contiguous_format)
        return ["tensor", name]
    if isinstance(value, Tensor) and str(value.layout) in _LAYOUTS:
        coo = value.to_sparse_coo()
        parts = inner(coo._indices()), inner(coo._values()), list(coo.shape)
        return ["sparse", *parts, coo.is_coalesced(), str(value.layout)]
    if type(value) in _LEAVES.values():
        return ["leaf", type(value).__name__, inner(value._contents())]
    if isinstance(value, dict):
        return ["dict", [[inner(key), inner(item, key)] for key, item in value.items()]]
    if optree.is_namedtuple_instance(value):
        return ["named", type(value).__name__, inner(value._asdict())]
    if type(value) in _SEQUENCES.values():
        return [type(value).__name__, [inner(item, i) for i, item in enumerate(value)]]
    raise Error(
        f"{path} is a {type(value).__name__}, which only pickle could save; keep state in tensors, "
        "arrays, numbers, text, dicts, lists, tuples and sets"
    )


def _decode(data: Any, tensors: dict[str, Tensor]) -> Any:
    def inner(item: Any) -> Any:
        return _decode(item, tensors)

    match data:
        case ["tensor", name]:
            return tensors[name]
        case ["array", values, scalar]:
            return inner(values).numpy()[()] if scalar else inner(values).numpy()
        case ["sparse", indices, values, shape, coalesced, layout]:
            coo = torch.sparse_coo_tensor(
                inner(indices), inner(values), shape, is_coalesced=coalesced, check_invariants=True
            )
            return coo.to_sparse(layout=_LAYOUTS[layout])
        case ["leaf", kind, contents]:
            return _LEAVES[kind]._from_contents(inner(contents))
        case ["dict", pairs]:
            return {inner(key): inner(item) for key, item in pairs}
        case ["named", name, fields]:
            # A tuple with the same fields, since a file must not choose a class to build.
            values = inner(fields)
            return collections.namedtuple(name, values)(**values)
        case [kind, items]:
            return _SEQUENCES[kind](map(inner, items))
    return data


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
