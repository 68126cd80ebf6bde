"""How sure a mean over seeds is."""

from typing import Any

import numpy as np


def mean_and_margin(values: Any) -> tuple[Any, Any]:
    """The mean over axis 0, and half the width of its 95% Student's t interval; None for one."""
    values = np.asarray(values, float)
    count = len(values)
    if count < 2:
        return values.mean(0), None
    from scipy.special import stdtrit

    return values.mean(0), stdtrit(count - 1, 0.975) * values.std(0, ddof=1) / np.sqrt(count)
