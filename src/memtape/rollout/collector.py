"""The one collector: it acts for whichever streams are waiting, and records what follows."""

from collections.abc import Mapping

import numpy as np
import torch

from memtape.errors import Error
from memtape.rollout.actor import Actor
from memtape.rollout.envs import Envs, Report
from memtape.rollout.limit import StateLimit
from memtape.settings.sections import RolloutSettings
from memtape.state.columns import BadRow
from memtape.tape.tape import Tape


class Collector:
    def __init__(
        self, envs: Envs, actors: Mapping[str, Actor], rollout: RolloutSettings, seed: int
    ) -> None:
        self.envs, self.actors, self._steps = envs, actors, rollout.steps
        self.limit = StateLimit(rollout.state_limit_bytes, actors)
        self._seed: int | None = seed
        self._reports: dict[str, Report] = {}

    @torch.no_grad()
    def collect(self) -> dict[str, Tape | None]:
        """One rollout, as a tape for each policy. Episodes that it cuts go on in the next."""
        envs = self.envs
        for actor in self.actors.values():
            actor.streams.refresh()
        if not envs.running:
            self._take(envs.reset(self._seed))
            self._seed = None
        whole = self._steps == "episode"
        goal = np.inf if self._steps == "episode" else envs.steps + envs.count * self._steps
        while envs.running and envs.steps < goal:
            actions = {
                name: self._act(name, report)
                for name, report in self._reports.items()
                if len(report.waiting)
            }
            self.limit.check()
            self._take(envs.step(actions, restart=not whole))
        return {name: self.actors[name].cut(report) for name, report in self._reports.items()}

    def _act(self, name: str, report: Report) -> np.ndarray:
        try:
            return self.actors[name].act(report)
        except BadRow as bad:
            raise Error(f"{self.envs.locate(name, bad.index)}: {bad}") from None

    def _take(self, reports: dict[str, Report]) -> None:
        self._reports = reports
        for name, report in reports.items():
            self.actors[name].settle(report)
