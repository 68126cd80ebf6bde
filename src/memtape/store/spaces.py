"""Gymnasium spaces as JSON, so that a policy can be rebuilt without its environment."""

from typing import Any

import numpy as np
from gymnasium import spaces


def encode(space: Any, bounds: bool = True) -> Any:
    if space is None:
        return None
    if isinstance(space, spaces.Box):
        limits = (_bound(space.low), _bound(space.high)) if bounds else ()
        return ["Box", *limits, list(space.shape), str(space.dtype)]
    if isinstance(space, spaces.Discrete):
        return ["Discrete", int(space.n), int(space.start)]
    if isinstance(space, spaces.MultiDiscrete):
        return ["MultiDiscrete", space.nvec.tolist(), space.start.tolist(), str(space.dtype)]
    if isinstance(space, spaces.MultiBinary):
        return ["MultiBinary", np.asarray(space.n).tolist()]
    if isinstance(space, spaces.Dict):
        return ["Dict", [[key, encode(child, bounds)] for key, child in space.items()]]
    if isinstance(space, spaces.Tuple):
        return ["Tuple", [encode(child, bounds) for child in space]]
    if isinstance(space, spaces.Sequence):
        return ["Sequence", encode(space.feature_space, bounds), space.stack]
    if isinstance(space, spaces.Graph):
        return ["Graph", encode(space.node_space, bounds), encode(space.edge_space, bounds)]
    if isinstance(space, spaces.Text):
        return ["Text", space.max_length]
    return ["Unused"]  # The policy could not have been built if it read such a part.


def decode(data: Any) -> Any:
    match data:
        case None:
            return None
        case ["Box", low, high, shape, dtype]:
            low, high = (np.broadcast_to(np.array(b, dtype), shape).copy() for b in (low, high))
            return spaces.Box(low, high, tuple(shape), dtype)
        case ["Discrete", count, start]:
            return spaces.Discrete(count, start=start)
        case ["MultiDiscrete", counts, start, dtype]:
            return spaces.MultiDiscrete(counts, dtype, start=start)
        case ["MultiBinary", shape]:
            return spaces.MultiBinary(shape)
        case ["Dict", children]:
            return spaces.Dict(
                [(tuple(k) if isinstance(k, list) else k, decode(child)) for k, child in children]  # type: ignore[misc]
            )
        case ["Tuple", children]:
            return spaces.Tuple(map(decode, children))
        case ["Sequence", item, stack]:
            return spaces.Sequence(decode(item), stack=stack)
        case ["Graph", nodes, edges]:
            return spaces.Graph(decode(nodes), decode(edges))
        case ["Text", length]:
            return spaces.Text(length, min_length=0)
        case ["Unused"]:
            return spaces.Space()
    raise ValueError(f"unknown space {data!r:.80}")


def _bound(values: Any) -> Any:
    return (
        values.flat[0].item()
        if values.size and (values == values.flat[0]).all()
        else values.tolist()
    )
