"""Training on Ray: `workers = N` on Ray Train, and `memtape.ray.tune` for sweeps."""

import importlib.util

from memtape.errors import Error

if importlib.util.find_spec("ray") is None:
    raise Error("this needs Ray, which is not installed; pip install 'memtape[ray]'")

from memtape.ray.local import local_ray

__all__ = ["local_ray"]
