import os
from pathlib import Path

import pytest
from support.loopback import loopback_only  # noqa: F401

from memtape.ray import local_ray


@pytest.fixture(scope="module")
def cluster(loopback_only):  # noqa: F811
    """One Ray for a module's tests. Its workers can import `support`."""
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    runtime = {"env_vars": {"PYTHONPATH": path}}
    with local_ray(num_cpus=2, log_to_driver=False, runtime_env=runtime):
        yield
