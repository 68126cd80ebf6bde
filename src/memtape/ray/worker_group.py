"""One launch of the workers on Ray Train, as the driver sees it."""

import contextlib
import os
import pickle
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from typing import Any

import cloudpickle
import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer

from memtape.errors import Error
from memtape.policy.contract import Spaces
from memtape.ray.backend import MeetInFile
from memtape.ray.cluster import on_loopback, require_room, resources
from memtape.ray.mailbox import Mailbox
from memtape.ray.worker import BUFFERS, DRIVER, FAILED, ITERATED, pack, unpack, work
from memtape.settings.given import given_in
from memtape.settings.sections import Settings
from memtape.store.buffers import Buffers
from memtape.store.checkpoint import State

_POLL_SECONDS = 0.2
#: How long idle workers get to close their environments, and Ray Train to wind up.
_GRACE_SECONDS = 20.0
#: How long a worker may wait for the slowest one's rollout.
_SUM_SECONDS = 24 * 3600


class WorkerLost(Exception):
    """A worker died, and Ray Train has stopped the others."""


class WorkerGroup:
    """Workers that start from `state`. Ray Train's `fit` blocks, so it runs in a thread."""

    def __init__(
        self, settings: Settings, spaces: Mapping[str, Spaces], state: State, buffers: Buffers
    ) -> None:
        try:
            pickled = cloudpickle.dumps((settings, given_in(settings), spaces))
        except Exception as error:
            raise Error(
                f"cannot send the settings to the workers ({error}); make what cannot be pickled "
                "inside the environment or model, or define the class in a module"
            ) from error
        require_room(settings)
        self._settings, self._busy = settings, False
        self._workers: list[Any] = []
        self._failure: BaseException | None = None
        self._mailbox: Any = Mailbox.remote()  # type: ignore[attr-defined]
        self._letter = self._mailbox.fetch.remote(DRIVER)
        config = {
            "mailbox": self._mailbox,
            "settings": pickled,
            "state": pack(state),
            "buffers": pickle.dumps(buffers),
            "path": [os.path.abspath(entry) for entry in sys.path],
            "folder": os.getcwd(),
        }
        self._deadline = time.monotonic() + settings.ray_timeout_seconds
        self._thread = threading.Thread(target=self._fit, args=(config,), daemon=True)
        self._thread.start()

    def _fit(self, config: dict[str, Any]) -> None:
        count, each = self._settings.workers, resources(self._settings)
        gpu = "GPU" in each
        backend = "cpu:gloo,cuda:nccl" if gpu else "gloo"
        meeting = TorchConfig(backend=backend, timeout_s=_SUM_SECONDS)
        # The run folder is the driver's, so Train has nothing to keep.
        with tempfile.TemporaryDirectory(prefix="memtape-train-") as scratch:
            try:
                if on_loopback():
                    meeting = MeetInFile(**vars(meeting), file=os.path.join(scratch, "meeting"))
                scaling = ScalingConfig(num_workers=count, use_gpu=gpu, resources_per_worker=each)
                failures = FailureConfig(max_failures=0, controller_failure_limit=1)
                TorchTrainer(
                    work,
                    train_loop_config=config | {"meeting": meeting},
                    torch_config=meeting,
                    scaling_config=scaling,
                    run_config=RunConfig(storage_path=scratch, failure_config=failures),
                ).fit()
            except BaseException as failure:
                self._failure = failure

    def iterate(self) -> tuple[dict[str, Any], State]:
        """The metrics of one iteration of the whole group, and the state after it."""
        self._busy = True
        self.order(True)
        while True:
            kind, content = self._receive()
            if kind == ITERATED:
                self._busy = False
                return content[0], unpack(content[1])
            self._workers.append(content)

    def buffers(self) -> Buffers | None:
        """Every worker's replay buffers, or None if an iteration was broken off."""
        if self._busy:
            return None
        self._busy, shares = True, dict[int, Any]()
        self.order((BUFFERS,))
        while len(shares) < self._settings.workers:
            _, (rank, pickled) = self._receive()
            shares[rank] = pickle.loads(pickled)
        self._busy = False
        return {name: [shares[rank][name][0] for rank in sorted(shares)] for name in shares[0]}

    def order(self, message: Any) -> None:
        """Tell each worker to iterate (True), to end (False), or a tuple with a name first."""
        posted = self._mailbox.post.remote(list(range(self._settings.workers)), message)
        if isinstance(message, tuple):  # It may be large, and the next order would overtake it.
            try:
                ray.get(posted)
            except ray.exceptions.RayError as error:
                raise WorkerLost(str(error)) from error

    def _receive(self) -> tuple[str, Any]:
        while True:
            running = self._thread.is_alive()
            try:
                kind, content = ray.get(self._letter, timeout=_POLL_SECONDS)
                self._letter = self._mailbox.fetch.remote(DRIVER)
                if kind == FAILED:
                    raise content
                return kind, content
            except ray.exceptions.GetTimeoutError:
                pass
            except ray.exceptions.RayError as error:  # The mailbox went down with a node.
                raise WorkerLost(str(error)) from error
            if not running:
                raise WorkerLost(str(self._failure or "the workers lost touch with each other"))
            missing = self._settings.workers - len(self._workers)
            if missing and time.monotonic() > self._deadline:
                raise Error(
                    f"{missing} of {self._settings.workers} workers did not start within "
                    f"ray_timeout_seconds = {self._settings.ray_timeout_seconds:g}; see that every "
                    "node has memtape installed and is not overloaded, or raise it"
                )

    def close(self) -> None:
        """Workers in the middle of an iteration may be waiting for one that has left it."""
        if not ray.is_initialized():
            return
        with contextlib.suppress(ray.exceptions.RayError):
            if not self._busy:
                self.order(False)
                self._thread.join(_GRACE_SECONDS)
            # A worker that is still starting finds no mailbox, and ends.
            for actor in (self._mailbox, *self._workers):
                ray.kill(actor)
        self._thread.join(_GRACE_SECONDS)
