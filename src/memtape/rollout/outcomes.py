"""What is kept of an episode that has ended."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Finished(NamedTuple):
    """One agent's episode. `info` holds the numbers in its last info."""

    total: float
    length: int
    env: int
    info: Mapping[str, float] = {}


def mean_infos(infos: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Each name's mean, over the infos that give it a finite number."""
    columns = defaultdict(list)
    for info in infos:
        for name, value in info.items():
            if math.isfinite(value):
                columns[name].append(value)
    return {name: sum(values) / len(values) for name, values in columns.items()}
