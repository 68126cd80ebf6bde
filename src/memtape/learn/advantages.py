"""Generalised advantage estimation (Schulman et al. 2015, arXiv 1506.02438) on a tape."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from memtape.compiler import kernel
from memtape.state.columns import Columns

Doubles = NDArray[np.float64]


def last_steps(columns: Columns) -> NDArray[np.bool_]:
    """The steps whose successor is not the next row."""
    return columns["terminated"] | columns["truncated"] | columns["cut"]


def estimate(columns: Columns, rewards: Doubles, gamma: float, gae_lambda: float) -> Doubles:
    """A_t = δ_t + γλ A_{t+1}, with δ_t = r_t + γ V_{t+1} − V_t.

    The sum ends at every last step. V_{t+1} is then 0 after a termination, and the recorded
    bootstrap after a truncation or a cut.
    """
    last, values = last_steps(columns), columns["value"]
    following = np.where(last, columns["bootstrap"], np.roll(values, -1)).astype(np.float64)
    return discounted_sums(rewards + gamma * following - values, last, gamma * gae_lambda)


@kernel
def discounted_sums(terms: Doubles, last: Any, discount: float) -> Doubles:
    sums, running = np.empty(len(terms)), 0.0
    for n in range(len(terms) - 1, -1, -1):
        running = sums[n] = terms[n] + (0.0 if last[n] else discount * running)
    return sums
