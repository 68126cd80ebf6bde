"""A trainer whose iterations run on Ray Train workers."""

import atexit
import contextlib
import dataclasses
import warnings
from typing import Any

from memtape.errors import Diagnostic, Error
from memtape.ray.cluster import connected
from memtape.ray.crew import Crew, WorkerLost
from memtape.run.trainer import Trainer
from memtape.settings.sections import Settings
from memtape.store.buffers import Buffers, saves_buffers
from memtape.store.checkpoint import State

#: Launches in a row that may die without finishing an iteration.
_ATTEMPTS = 3


class RayTrainer:
    """The driver keeps the state after every iteration, so a worker's death costs only one.

    Ray and the workers start at the first iteration, and again after `close`.
    """

    def __init__(self, settings: Settings) -> None:
        if settings.device.lower() not in ("cpu", "cuda"):
            raise Error(
                f"device is {settings.device!r}, but Ray chooses workers' GPUs; set cpu or cuda"
            )
        # A trainer that never iterates: it finds mistakes before Ray starts, and holds the state.
        here = dataclasses.replace(settings.rollout, processes=0)
        self._copy = Trainer(dataclasses.replace(settings, device="cpu", rollout=here))
        self._copy.close()
        rollout = dataclasses.replace(settings.rollout, envs=self._copy.settings.rollout.envs)
        self.settings = dataclasses.replace(settings, rollout=rollout)
        self.spaces, self.stats = self._copy.spaces, self._copy.stats
        self.policies = self._copy.policies
        self._connection: contextlib.ExitStack | None = None
        self._crew: Crew | None = None
        #: As the workers last sent them, and whether they have changed since.
        self._buffers, self._stale = self._copy.buffers(), False

    def iterate(self) -> dict[str, Any]:
        try:
            metrics, state = self._iterate()
        except BaseException:
            self.close()
            raise
        self._copy.restore(state)
        self._stale = saves_buffers(self.settings)
        return metrics

    def _iterate(self) -> tuple[dict[str, Any], State]:
        if self._connection is None:
            self._connection = contextlib.ExitStack()
            self._connection.enter_context(connected(self.settings))
            # After Ray's own handler, so as to run before it.
            atexit.register(self.close)
        for attempt in range(1, _ATTEMPTS + 1):
            self._crew = self._crew or Crew(self.settings, self.state(), self._buffers)
            try:
                return self._crew.iterate()
            except WorkerLost as lost:
                self._dismiss()
                cause = str(lost)
            if attempt < _ATTEMPTS:
                message = f"a worker died; all start again from step {self.stats.steps:,}"
                warnings.warn(message, Diagnostic, stacklevel=2)
        raise Error(
            f"workers died {_ATTEMPTS} times in a row; look for a crash in the environment, or for "
            f"too little memory. Ray Train reports: {cause}"
        )

    def state(self) -> State:
        return self._copy.state()

    def restore(self, state: State) -> None:
        self._copy.restore(state)
        self.buffers()
        self._dismiss()

    def buffers(self) -> Buffers:
        if self._stale and self._crew is not None:
            with contextlib.suppress(WorkerLost):  # The next iteration starts new workers.
                self._buffers, self._stale = self._crew.buffers() or self._buffers, False
            if self._stale:
                self._dismiss()
        return self._buffers if saves_buffers(self.settings) else {}

    def refill(self, buffers: Buffers) -> None:
        self._buffers = buffers or self._buffers

    def _dismiss(self) -> None:
        crew, self._crew = self._crew, None
        if crew is not None:
            crew.close()

    def close(self) -> None:
        """Stop the workers, and Ray if memtape started it. The weights and counts stay."""
        atexit.unregister(self.close)
        connection, self._connection = self._connection, None
        with connection or contextlib.ExitStack():
            try:
                self.buffers()
            finally:
                self._dismiss()
