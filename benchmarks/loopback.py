"""Keeps Ray on this machine.

By default Ray finds its own address by way of a public DNS server, and asks the cloud providers'
metadata addresses who hosts it, even with usage statistics off. It skips the first outside
multi-node mode, and the second when the home folder holds a cluster file naming a provider.
"""

import os
from pathlib import Path

_CLUSTER_FILE = "ray_bootstrap_config.yaml"
_SWITCHES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def confine(home: Path) -> dict[str, str]:
    """Make the scratch folder `home` a home for Ray, and return the variables to run it with."""
    (home / _CLUSTER_FILE).write_text("provider: {type: local}\n")
    return {**_SWITCHES, "HOME": str(home), "RAY_TMPDIR": str(home)}


def require_confined() -> None:
    """Refuse to go on in a process that was started without `confine`'s variables."""
    switched = all(os.environ.get(name) == value for name, value in _SWITCHES.items())
    if not (switched and (Path.home() / _CLUSTER_FILE).exists()):
        raise RuntimeError(
            "Ray would contact outside addresses from this process; "
            "start RLlib's runners through benchmarks.launch"
        )
