"""Gymnasium spaces as JSON, so that a policy can be rebuilt without its environment."""

from typing import Any

import numpy as np
from gymnasium import spaces

from memtape.settings.saved import to_json
from memtape.spaces.state import state_of, with_state


def encode(space: Any, bounds: bool = True, exact: bool = False) -> Any:
    """Unless `exact`, only what a policy depends on, which is all that format 1 kept."""

    def inner(child: Any) -> Any:
        return encode(child, bounds, exact)

    def tail(*items: Any) -> Any:
        return items if exact else ()

    if space is None:
        return None
    if exact and (state := state_of(space)) is not None:
        return ["With state", inner(with_state(space, None)), inner(state)]
    if isinstance(space, spaces.Box):
        limits = (_bound(space.low), _bound(space.high)) if bounds else ()
        bounded = map(_bound, (space.bounded_below, space.bounded_above))
        return ["Box", *limits, list(space.shape), str(space.dtype), *tail(*bounded)]
    if isinstance(space, spaces.Discrete):
        return ["Discrete", int(space.n), int(space.start), *tail(str(space.dtype))]
    if isinstance(space, spaces.MultiDiscrete):
        return ["MultiDiscrete", space.nvec.tolist(), space.start.tolist(), str(space.dtype)]
    if isinstance(space, spaces.MultiBinary):
        return ["MultiBinary", np.asarray(space.n).tolist()]
    if isinstance(space, spaces.Dict):
        return ["Dict", [[to_json(key), inner(child)] for key, child in space.items()]]
    if isinstance(space, spaces.Tuple):
        return ["Tuple", list(map(inner, space))]
    if isinstance(space, spaces.Sequence):
        return ["Sequence", inner(space.feature_space), space.stack]
    if isinstance(space, spaces.Graph):
        return ["Graph", inner(space.node_space), inner(space.edge_space)]
    if isinstance(space, spaces.Text):
        return ["Text", space.max_length, *tail(space.min_length, list(space.character_list))]
    if isinstance(space, spaces.OneOf) and exact:
        return ["OneOf", list(map(inner, space.spaces))]
    # The policy could not have been built if it read such a part.
    shape, dtype = getattr(space, "shape", None), getattr(space, "dtype", None)
    return ["Unused", *tail(to_json(shape), None if dtype is None else np.dtype(dtype).str)]


def decode(data: Any) -> Any:
    match data:
        case None:
            return None
        case ["With state", seen, state]:
            return with_state(decode(seen), decode(state))
        case ["Box", low, high, shape, dtype, *bounded]:
            box = spaces.Box(_filled(low, shape, dtype), _filled(high, shape, dtype), shape, dtype)
            if bounded:  # Integers cannot hold the infinity from which Box tells these.
                below, above = (_filled(flags, shape, bool)[()] for flags in bounded)
                box.bounded_below, box.bounded_above = below, above
            return box
        case ["Discrete", count, start, *dtype]:
            return spaces.Discrete(count, start=start, dtype=dtype[0] if dtype else np.int64)
        case ["MultiDiscrete", counts, start, dtype]:
            return spaces.MultiDiscrete(counts, dtype, start=start)
        case ["MultiBinary", shape]:
            return spaces.MultiBinary(shape)
        case ["Dict", children]:
            return spaces.Dict([(_key(key), decode(child)) for key, child in children])
        case ["Tuple", children]:
            return spaces.Tuple(map(decode, children))
        case ["OneOf", children]:
            return spaces.OneOf(map(decode, children))
        case ["Sequence", item, stack]:
            return spaces.Sequence(decode(item), stack=stack)
        case ["Graph", nodes, edges]:
            return spaces.Graph(decode(nodes), decode(edges))
        case ["Text", length]:
            return spaces.Text(length, min_length=0)
        case ["Text", length, least, characters]:
            return spaces.Text(length, min_length=least, charset=characters)
        case ["Unused", *form]:
            return spaces.Space(*form)
    raise ValueError(f"unknown space {data!r:.80}")


def _key(data: Any) -> Any:
    return tuple(map(_key, data)) if isinstance(data, list) else data


def _filled(values: Any, shape: list[int], dtype: Any) -> Any:
    array = np.array(values, dtype)
    return array.reshape(shape) if array.ndim else np.full(shape, array)


def _bound(values: Any) -> Any:
    is_uniform = values.size and (values == values.flat[0]).all()
    return values.flat[0].item() if is_uniform else values.tolist()
