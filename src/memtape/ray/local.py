"""A Ray on this machine that contacts nothing outside it.

Left alone, Ray finds its own address by way of a public DNS server, and asks the cloud providers'
metadata addresses who hosts it, even with usage statistics and the dashboard off. It skips the
first outside multi-node mode, and the second if the home folder holds a cluster file.
"""

import contextlib
import logging
import os
import secrets
import signal
import site
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from memtape.errors import Error
from memtape.kernels.threads import available_cores
from memtape.rollout.processes import UNINTERRUPTED

#: What names the home folder: on POSIX systems, and on Windows.
_HOMES = "HOME", "USERPROFILE"
_SWITCHES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # At Ray's own niceness of 15, any other busy process starves the workers for minutes.
    "RAY_worker_niceness": "0",
    # Each of these would start processes that one machine has no use for.
    "RAY_enable_worker_prestart": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
}


@contextlib.contextmanager
def local_ray(**options: Any) -> Iterator[None]:
    """Run a Ray on the loopback address for the block. `options` go to `ray.init`."""
    if ray.is_initialized():
        raise Error("Ray is already running in this process; use it, or call ray.shutdown() first")
    # Ray's own services get the scratch home. Workers run users' code, and get the real one.
    runtime = dict(options.pop("runtime_env", None) or {})
    runtime["env_vars"] = dict.fromkeys(_HOMES, str(Path.home())) | runtime.get("env_vars", {})
    options = {"num_cpus": available_cores(), "include_dashboard": False} | options
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="memtape-ray-"))
        try:
            with confined(Path(home)):
                start_ray(address="local", runtime_env=runtime, **options)
            stack.callback(_start_reaper(home).communicate)
            yield
        finally:
            ray.shutdown()
            AuthenticationTokenLoader.instance().reset_cache()


def _start_reaper(home: str) -> subprocess.Popen[bytes]:
    """Ray's processes are those that were started with its scratch home, and their children."""
    ids = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.environ().get("HOME") == home:
                ids += [str(process.pid) for process in [child, *child.children(recursive=True)]]
    # As a script it does not import Ray.
    command = [sys.executable, "-P", str(Path(__file__).with_name("reaper.py")), home, *ids]
    return subprocess.Popen(command, stdin=subprocess.PIPE, **UNINTERRUPTED)


@contextlib.contextmanager
def confined(home: Path) -> Iterator[None]:
    """Processes that Ray starts in the block stay on this machine. `home` is an empty folder."""
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    variables, multi_node = dict(os.environ), ray_constants.ENABLE_RAY_CLUSTER
    os.environ.update(_SWITCHES, PYTHONUSERBASE=site.getuserbase())
    os.environ.update(dict.fromkeys(_HOMES, str(home)))
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & variables.keys():
        # Ray would keep its token in the home folder, which its services and workers do not share.
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    AuthenticationTokenLoader.instance().reset_cache()
    ray_constants.ENABLE_RAY_CLUSTER = False  # It was read when Ray was imported.
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = multi_node
        for name in os.environ.keys() - variables:
            del os.environ[name]
        os.environ.update(variables)


def start_ray(**options: Any) -> None:
    """`ray.init`, quietly, and without the SIGTERM handler that it would leave behind."""
    with contextlib.ExitStack() as stack:
        handler = signal.getsignal(signal.SIGTERM)
        if handler is not None and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, handler)
        ray.init(**{"logging_level": logging.ERROR} | options)
