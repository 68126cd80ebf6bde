"""A trainer whose iterations run on Ray Train workers."""

import atexit
import contextlib
import dataclasses
import pickle
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from memtape.agent.attributes import is_same
from memtape.errors import Diagnostic, Error
from memtape.learn.adam import following
from memtape.policy.contract import Spaces
from memtape.ray.cluster import connected
from memtape.ray.worker_group import WorkerGroup, WorkerLost
from memtape.run.trainer import Trainer
from memtape.settings.names import pinning
from memtape.settings.sections import Settings
from memtape.store.buffers import Buffers, saves_buffers
from memtape.store.checkpoint import State

#: Launches in a row that may die without finishing an iteration.
_ATTEMPTS = 3


class RayTrainer:
    """The driver keeps the state after every iteration, so a worker's death costs only one.

    Ray and the workers start at the first iteration, and again after `close`.
    """

    def __init__(self, settings: Settings, orders: Mapping[str, Spaces]) -> None:
        if settings.device.lower() not in ("cpu", "cuda"):
            raise Error(
                f"device is {settings.device!r}, but Ray chooses workers' GPUs; set cpu or cuda"
            )
        # A trainer that never iterates: it finds mistakes before Ray starts, and holds the state.
        rollout = dataclasses.replace(settings.rollout, processes=0)
        here = dataclasses.replace(settings, device="cpu", rollout=rollout)
        self._copy = Trainer(here, orders=orders)
        self._copy.close()
        rollout = dataclasses.replace(settings.rollout, envs=self._copy.settings.rollout.envs)
        self.settings = dataclasses.replace(settings, rollout=rollout)
        self.spaces, self.stats = self._copy.spaces, self._copy.stats
        self.policies, self.in_use = self._copy.policies, self._copy.in_use
        self.live, self.state = self._copy.live, self._copy.state
        #: The policies' tensors and records, as the workers have them.
        self._known: tuple[dict[str, Any], Any] = {}, None
        self._connection: contextlib.ExitStack | None = None
        self._crew: WorkerGroup | None = None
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
        self._known = state.tensors, self._records()
        return metrics

    def _iterate(self) -> tuple[dict[str, Any], State]:
        for edit in (name for own in self.live().edits.values() for name in own.names()):
            raise Error(
                f"{edit} was replaced after the model was built, which workers cannot follow; make "
                "that change in a class of your own, or set workers = 0"
            )
        if self._connection is None:
            self._connection = contextlib.ExitStack()
            self._connection.enter_context(connected(self.settings))
            # After Ray's own handler, so as to run before it.
            atexit.register(self.close)
        for attempt in range(1, _ATTEMPTS + 1):
            if self._crew is None:
                state = self.state()
                with pinning(self.live().pinned):
                    self._crew = WorkerGroup(self.settings, self.spaces, state, self._buffers)
                self._known = state.tensors, self._records()
            try:
                self._send_edits(self._crew)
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

    def _send_edits(self, crew: WorkerGroup) -> None:
        """Pass on what the user has done to `policies`, which are the driver's copies."""
        for learner in self._copy.learners.values():
            with following(learner):  # It refuses what no worker could follow.
                pass
        tensors, records = {}, self._records()
        for name, policy in self.policies.items():
            for key, x in policy.state_dict(prefix=f"{name}/policy.").items():
                if not torch.equal(x, self._known[0][key]):
                    tensors[key] = x.numpy()
        if tensors or not is_same(records, self._known[1]):
            crew.order(("edit", tensors, pickle.dumps(records)))
            self._known = self._known[0], records

    def _records(self) -> dict[str, Any]:
        """Less the samples, which no user edits."""
        return {name: own | {"sample": None} for name, own in self._copy.records().items()}

    def change_task(self, env_args: dict[str, Any]) -> None:
        self._copy.change_task(env_args)
        self._copy.close()
        self._dismiss()
        self._buffers, self._stale = self._copy.buffers(), False
        self.settings = dataclasses.replace(self.settings, env_args=env_args)
        self.spaces = self._copy.spaces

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
