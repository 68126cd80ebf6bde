"""The core's arithmetic limit, from a large single-precision matrix product."""

import numpy as np
import torch

from benchmarks.measurement import Measurement
from benchmarks.runners import meter

SIDE = 1024


def gflops(library: str) -> Measurement:
    """GFLOP/s of the product in `library`, "numpy" or "torch"."""
    arrays = np.random.default_rng(0).random((3, SIDE, SIDE), dtype=np.float32)
    if library == "numpy":
        times = meter.seconds(lambda: np.matmul(arrays[0], arrays[1], out=arrays[2]))
    else:
        left, right, product = torch.from_numpy(arrays)
        times = meter.seconds(lambda: torch.mm(left, right, out=product))
    rates = [2 * SIDE**3 / spent / 1e9 for spent in times]
    return Measurement(samples=rates, peak_mib=meter.peak_mib())
