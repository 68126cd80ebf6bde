"""Finding a Ray to train on, and making sure that the workers fit."""

import contextlib
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from urllib.parse import urlsplit

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from memtape.errors import Error
from memtape.kernels.threads import available_cores
from memtape.ray.local import local_ray, start_ray
from memtape.settings.sections import Settings


class _Shared:
    """The Ray that memtape started or joined. The last run to leave it ends it."""

    lock = threading.RLock()
    stack = contextlib.ExitStack()
    runs = 0


@contextlib.contextmanager
def connected(settings: Settings) -> Iterator[None]:
    """Use the Ray that is running in this process, or else join or start one for the block."""
    with _Shared.lock:
        if ray.is_initialized():
            _require_same_cluster(settings.ray_address)
        elif settings.ray_address is None:
            _require_cores(settings)
            # Train would print a worker's error several times over; the driver shows it once.
            _Shared.stack.enter_context(local_ray(log_to_driver=False))
        else:
            _join(settings.ray_address, settings.ray_timeout_seconds)
            _Shared.stack.callback(ray.shutdown)
        _Shared.runs += 1
    try:
        yield
    finally:
        with _Shared.lock:
            _Shared.runs -= 1
            if not _Shared.runs:
                _Shared.stack.close()


def resources(settings: Settings) -> dict[str, float]:
    """What one worker reserves."""
    cpus = {"CPU": float(max(settings.threads or 1, settings.rollout.processes))}
    return cpus | ({"GPU": 1.0} if settings.device.lower() != "cpu" else {})


def on_loopback() -> bool:
    """Whether every node is this machine, since no other could reach the head."""
    host, _ = _resolve(ray.get_runtime_context().gcs_address)
    return host.startswith("127.") or host == "::1"


def require_room(settings: Settings) -> None:
    """Ray Train would wait for ever. Asking for a placement also lets a cluster scale up."""
    each, seconds = resources(settings), settings.ray_timeout_seconds
    group = placement_group([each] * settings.workers)
    try:
        if not group.wait(seconds):
            free, whole = ray.available_resources(), ray.cluster_resources()
            needs = " and ".join(f"{count:g} {name}" for name, count in each.items())
            has = " and ".join(f"{free.get(n, 0):g} of {whole.get(n, 0):g} {n}" for n in each)
            raise Error(
                f"Ray could not place {settings.workers} workers of {needs} each within "
                f"{seconds:g} s, with {has} free; lower workers, add nodes, or raise "
                "ray_timeout_seconds"
            )
    finally:
        remove_placement_group(group)


def _require_cores(settings: Settings) -> None:
    needed, cores = settings.workers * resources(settings)["CPU"], available_cores()
    if needed > cores:
        raise Error(
            f"{settings.workers} workers need {needed:g} cores, but this machine has {cores}; "
            "lower workers, or join a cluster with ray_address"
        )


def _require_same_cluster(address: str | None) -> None:
    current = ray.get_runtime_context().gcs_address
    if address not in (None, "auto") and _resolve(address) != _resolve(current):
        raise Error(
            f"ray_address is {address}, but this process is connected to the Ray at {current}; "
            "leave ray_address out, or call ray.shutdown() first"
        )


def _resolve(address: str | None) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or parts.path:
        raise Error(
            f"ray_address is {address!r}; give the head node's host:port, such as 10.0.0.1:6379, "
            "or auto. Ray Train does not run through a ray:// client"
        )
    return ("127.0.0.1" if host == "localhost" else host), port


def _join(address: str, seconds: float) -> None:
    _require_answer(address, seconds)
    try:
        start_ray(address=address, log_to_driver=False)
    except Exception as error:
        ray.shutdown()
        raise Error(
            f"cannot join the Ray cluster at {address}: {error}. Run memtape on one of its nodes, "
            "with the same versions of Ray and Python"
        ) from error


def _require_answer(address: str, seconds: float) -> None:
    """`ray.init` retries for many minutes, and cannot be told to stop, so a process asks first."""
    problem = None
    try:
        if address != "auto":
            socket.create_connection(_resolve(address), seconds).close()
        command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "health-check", "--address"]
        check = subprocess.run([*command, address], capture_output=True, text=True, timeout=seconds)
        if check.returncode:
            problem = (check.stderr.strip().splitlines() or ["its health check failed"])[-1]
    except (subprocess.TimeoutExpired, TimeoutError):
        problem = f"no answer within ray_timeout_seconds = {seconds:g}"
    except OSError as error:
        problem = error.strerror or str(error)
    if problem is not None:
        raise Error(
            f"cannot reach a Ray cluster at {address}: {problem}. Start one with `ray start "
            "--head`, or leave ray_address out to train on this machine"
        )
