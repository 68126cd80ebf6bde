"""Action masks, in the forms that environments give them, as a flag for each logit."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import optree
from gymnasium import spaces

from memtape.envs import mask_in
from memtape.spaces.actions import Actions, Array
from memtape.spaces.joint import JointActions
from memtape.state.columns import BadRow


def legal_actions(actions: Actions, masks: Sequence[Any]) -> Array:
    """`[n, logits]` from masks in the form that `Space.sample` takes, or flat, or None."""
    if isinstance(actions, JointActions):
        return actions.join(legal_actions(actions.parts, masks))
    legal = np.ones((len(masks), actions.logits), bool)
    for index, mask in enumerate(() if _read_flat(actions, masks, legal) else masks):
        try:
            _read_mask(actions, mask, legal[index])
        except (TypeError, ValueError, KeyError, IndexError) as error:
            raise BadRow(
                index,
                f"the action mask {mask!r} does not fit {actions.space} ({error}); give it in the "
                "form that the space's sample(mask=...) takes. If a wrapper has changed the "
                'actions, choose another source with rollout.masks, or set it to "none"',
            ) from None
    if actions.choices:
        stuck = ~np.logical_or.reduceat(legal, actions.offsets[:-1], 1).all(1)
        if stuck.any():
            raise BadRow(
                int(stuck.argmax()),
                "the action mask leaves no legal action; allow one, or end the episode",
            )
    return legal


def first_legal(actions: Actions, mask: Any) -> list[int]:
    """The lowest index that `mask` allows for each choice."""
    legal = legal_actions(actions, [mask])[0]
    return [int(legal[low:high].argmax()) for low, high in pairwise(actions.offsets)]


def masks_of_batch(observations: Any, given: Any, count: int, observed: bool) -> Sequence[Any]:
    """A mask or None for each observation: the `given` one, or if `observed` the observation's."""
    given = _split(given, count)
    if len(given) != count or not observed:
        return given
    is_each = isinstance(observations, list)
    found = map(mask_in, observations) if is_each else _split(mask_in(observations), count)
    return [own if mask is None else mask for mask, own in zip(given, found, strict=True)]


def is_same_mask(mask: Any, observed: Any) -> bool:
    """Whether reading `observed` does as well as being given `mask`."""
    if mask is None or mask is observed:
        return True
    sides = [optree.tree_leaves(side) for side in (mask, observed)]
    return len(sides[0]) == len(sides[1]) and all(map(np.array_equal, *sides))


def _split(batch: Any, count: int) -> Sequence[Any]:
    leaves, structure = optree.tree_flatten(batch)
    # A tuple is the parts of one batch, or else a mask for each, as from `envs.call`.
    is_each = isinstance(batch, tuple) and any(np.ndim(leaf) < 2 for leaf in leaves)
    if isinstance(batch, list) or is_each:
        return batch
    rows = [structure.unflatten(row) for row in zip(*leaves, strict=True)]
    return rows if leaves else [None] * count


def _read_flat(actions: Actions, masks: Sequence[Any], legal: Array) -> bool:
    """The usual case at once: every mask is an array with a flag for each logit."""
    shape = (actions.logits,)
    if not all(isinstance(mask, np.ndarray) and mask.shape == shape for mask in masks):
        return False
    flags = np.array(masks).reshape(legal.shape)
    if flags.dtype == object or (flags.astype(bool) != flags).any():
        return False
    legal[:] = flags
    return True


def _read_mask(actions: Actions, mask: Any, legal: Array) -> None:
    nested = isinstance(actions.space, spaces.Dict | spaces.Tuple)
    if nested and _is_flat(mask):
        legal[:] = _flags(np.asarray(mask), len(legal))
        return
    for leaf in actions.leaves:
        part = mask
        for key in leaf.path:
            part = None if part is None else part[key]
        if part is None:
            continue
        if not leaf.sizes:
            raise ValueError("a continuous action takes None")
        flat = np.concatenate([np.ravel(array) for array in optree.tree_leaves(part)])
        if isinstance(leaf.space, spaces.MultiBinary) and len(flat) == len(leaf.sizes):
            # 0 and 1 force the bit; 2 frees it.
            if not np.isin(flat, (0, 1, 2)).all():
                raise ValueError("it holds something other than 0, 1 and 2")
            # Booleans cannot say 2, so True frees the bit.
            flat = np.stack([(flat != 1) | (flat.dtype == bool), flat != 0], 1)
        start, stop = actions.offsets[leaf.columns.start], actions.offsets[leaf.columns.stop]
        legal[start:stop] = _flags(flat, stop - start)


def _is_flat(mask: Any) -> bool:
    if isinstance(mask, list | tuple):
        return all(map(np.isscalar, mask))
    return hasattr(mask, "shape") and mask.dtype != object


def _flags(mask: Array, count: int) -> Array:
    flags = mask.astype(bool).ravel()
    if len(flags) != count:
        raise ValueError(f"it has {len(flags)} entries where {count} are needed")
    if (flags != mask.ravel()).any():
        raise ValueError("it holds something other than 0 and 1")
    return flags
