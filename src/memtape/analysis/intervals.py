"""How sure a mean over seeds is."""

from typing import Any

import numpy as np


def mean_and_margin(values: Any) -> tuple[Any, Any]:
    """The mean over axis 0, and half the width of its 95% Student's t interval; None for one."""
    values = np.asarray(values, float)
    count = len(values)
    if count < 2:
        return values.mean(0), None
    return values.mean(0), _quantile(count - 1) * values.std(0, ddof=1) / np.sqrt(count)


def _quantile(freedom: int) -> float:
    """With t = √ν tan θ, the density of θ is proportional to cos^(ν − 1) θ."""
    edges = np.linspace(0, np.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp(0.95 * mass[-1], mass, edges[1:])))
