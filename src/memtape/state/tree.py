"""Operations on a tree whose leaves hold a value for each episode, or for each step."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import optree
import torch
from torch import Tensor

from memtape.errors import ContractError
from memtape.indexing import Indices, take, to_device
from memtape.state.leaf import Leaf

#: Nested dicts, lists and tuples of tensors and `Leaf`s.
Tree = Any


class PerEpisode(Leaf):
    """A tree of its own for each episode, of any shapes: the state of a `Cell`."""

    def __init__(self, trees: Sequence[Any]) -> None:
        self._trees = list(trees)
        self._stacked: Tree = None

    @classmethod
    def over(cls, stacked: Tree, count: int) -> Self:
        """Of tensors `[count, ...]` that a kernel keeps writing to. Reading it gives copies."""
        found = cls([None] * count)
        found._stacked = stacked
        return found

    @property
    def trees(self) -> list[Any]:
        return self._trees if self._stacked is None else self._select(np.arange(len(self)))._trees

    def __len__(self) -> int:
        return len(self._trees)

    def __repr__(self) -> str:
        return f"PerEpisode({self.trees})"

    def _select(self, episodes: Indices) -> Self:
        if self._stacked is None:
            return type(self)([self._trees[i] for i in episodes.tolist()])
        leaves, form = optree.tree_flatten(self._stacked)
        trees = [form.unflatten([x[i].clone() for x in leaves]) for i in episodes.tolist()]
        return type(self)(trees)

    @classmethod
    def _concat(cls, parts: Sequence[Self]) -> Self:
        return cls([tree for part in parts for tree in part.trees])

    def _bytes(self) -> int:
        return count_bytes([self._trees, self._stacked])

    def _contents(self) -> Any:
        return self.trees

    @classmethod
    def _from_contents(cls, contents: Any) -> Self:
        return cls(contents)


def stacked(tree: Tree) -> Tree:
    """With the trees of each `PerEpisode` as one, of tensors `[episodes, ...]`."""

    def stack(leaf: Any) -> Any:
        if not isinstance(leaf, PerEpisode):
            return leaf
        return optree.tree_map(lambda *rows: torch.stack(rows), *leaf.trees)

    return optree.tree_map(stack, tree)


def select(tree: Tree, episodes: Indices) -> Tree:
    def select_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return take(leaf, episodes)
        return leaf[episodes] if isinstance(leaf, np.ndarray) else leaf._select(episodes)

    return optree.tree_map(select_leaf, tree)


def concat(trees: Sequence[Tree]) -> Tree:
    def concat_leaves(*parts: Any) -> Any:
        if isinstance(parts[0], Tensor):
            return torch.cat(parts)
        return (
            np.concatenate(parts) if isinstance(parts[0], np.ndarray) else parts[0]._concat(parts)
        )

    if len(trees) > 1 and type(trees[0]) is np.ndarray:
        return np.concatenate(trees)
    return trees[0] if len(trees) == 1 else optree.tree_map(concat_leaves, *trees)


def put(tree: Tree, episodes: Indices, new: Tree) -> Tree:
    """A copy of `tree` in which `episodes` hold the values of `new`."""

    def put_leaf(leaf: Any, rows: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.index_copy(0, to_device(episodes, leaf.device), rows)
        return leaf._put(episodes, rows)

    return optree.tree_map(put_leaf, tree, new)


def count_bytes(tree: Tree, *, snapshot: bool = False) -> int:
    """The size of `tree`; for a `snapshot`, without what it shares with the live state."""
    return sum(leaf_bytes(leaf, snapshot) for leaf in optree.tree_leaves(tree))


def leaf_bytes(leaf: Any, snapshot: bool = False) -> int:
    if isinstance(leaf, Tensor):
        dense = leaf.layout is torch.strided
        return leaf.nbytes if dense else leaf._nnz() * (8 * leaf.ndim + leaf.itemsize)
    if isinstance(leaf, Leaf):
        return 0 if snapshot and leaf._shared else leaf._bytes()
    return getattr(leaf, "nbytes", 0)


def named_leaves(tree: Tree, root: str = "state") -> Iterator[tuple[str, Any]]:
    """Each leaf with a readable path, such as `state.layers[0]`."""
    paths, leaves, _ = optree.tree_flatten_with_path(tree)
    for path, leaf in zip(paths, leaves, strict=True):
        keys = (f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
        yield root + "".join(keys), leaf


def map_contents(function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    """`tree` rebuilt with `function` applied to every tensor inside it. This copies histories."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Leaf):
            return leaf._from_contents(map_contents(function, leaf._contents()))
        return function(leaf) if isinstance(leaf, Tensor) else leaf

    return optree.tree_map(visit, tree)


def describe(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        layout = "" if leaf.layout == torch.strided else "sparse "
        return f"{layout}{str(leaf.dtype).removeprefix('torch.')} {list(leaf.shape)}"
    return type(leaf).__name__ + (f" of {len(leaf)}" if isinstance(leaf, Leaf) else "")


def require_same_form(before: Tree, after: Tree, episodes: int, owner: str) -> None:
    """Raise unless `after` can stand in one batch with `before`."""
    old, old_structure = optree.tree_flatten(before)
    new, new_structure = optree.tree_flatten(after)
    if old_structure != new_structure:
        raise ContractError(
            f"{owner} got a state of the form {old_structure} but returned {new_structure}; keep "
            "the form of initial_state, or write an mt.Cell, whose state may take any form"
        )
    for i, (a, b) in enumerate(zip(old, new, strict=True)):
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            same = a.shape == b.shape and a.dtype is b.dtype and a.shape[:1] == (episodes,)
            same = same and b.layout is torch.strided
        else:
            same = type(a) is type(b) and isinstance(a, Leaf) and len(a) == len(b) == episodes
        if not same:
            path = list(named_leaves(before))[i][0]
            raise ContractError(
                f"{owner}: {path} went in as {describe(a)} and came out as {describe(b)}, for "
                f"{episodes} episodes. A leaf is a dense tensor [{episodes}, ...] that keeps its "
                "shape and dtype, or a Ragged, Log or Sparse; make initial_state match, or write "
                "an mt.Cell, whose state may take any shape"
            )


def fingerprint(tree: Tree) -> int:
    """63 bits that tell trees with other values apart."""
    digest = hashlib.blake2b(digest_size=8)
    for leaf in optree.tree_leaves(tree):
        if isinstance(leaf, Leaf):
            leaf = np.array(fingerprint(leaf._contents()))
        array = leaf.numpy(force=True) if isinstance(leaf, Tensor) else np.asarray(leaf)
        # As float32, in which format 2 kept every float.
        digest.update((array.astype(np.float32) if array.dtype == np.float64 else array).tobytes())
    return int.from_bytes(digest.digest()) >> 1
