"""The one collector: it acts for whichever streams are waiting, and records what follows."""

from collections.abc import Mapping

import numpy as np
import torch

from memtape.errors import Error
from memtape.rollout.envs import Envs, Report
from memtape.rollout.limit import StateLimit
from memtape.rollout.track import Track
from memtape.settings.sections import RolloutSettings
from memtape.tape.columns import Misfit
from memtape.tape.tape import Tape


class Collector:
    def __init__(
        self, envs: Envs, tracks: Mapping[str, Track], rollout: RolloutSettings, seed: int
    ) -> None:
        self.envs, self.tracks, self._steps = envs, tracks, rollout.steps
        self.limit = StateLimit(rollout.state_limit_bytes, tracks)
        self._seed: int | None = seed
        self._reports: dict[str, Report] = {}

    @torch.no_grad()
    def collect(self) -> dict[str, Tape | None]:
        """One rollout, as a tape for each policy. Episodes that it cuts go on in the next."""
        envs = self.envs
        for track in self.tracks.values():
            track.streams.refresh()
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
        return {name: self.tracks[name].cut(report) for name, report in self._reports.items()}

    def _act(self, name: str, report: Report) -> np.ndarray:
        try:
            return self.tracks[name].act(report)
        except Misfit as misfit:
            raise Error(f"{self.envs.locate(name, misfit.index)}: {misfit}") from None

    def _take(self, reports: dict[str, Report]) -> None:
        self._reports = reports
        for name, report in reports.items():
            self.tracks[name].settle(report)
