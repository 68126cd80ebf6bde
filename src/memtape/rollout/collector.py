"""The one collector: it acts for whichever streams are waiting, and records what follows."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from memtape.errors import Error
from memtape.rollout.actor import Actor
from memtape.rollout.envs import Envs, Report, placed
from memtape.rollout.limit import Limits
from memtape.rollout.outcomes import Finished
from memtape.settings.sections import RolloutSettings
from memtape.state.columns import BadRow
from memtape.tape.tape import Tape


class Rollout(NamedTuple):
    """Each policy's tape and ended episodes, and the environments' own counts."""

    tapes: dict[str, Tape | None]
    steps: int
    episodes: int
    finished: dict[str, list[Finished]]
    state_bytes: int
    restarts: int = 0


class Collector:
    """Training, evaluation and recording all play through it.

    Args:
        seed: of the first episodes.

    Attributes:
        reports: the latest tick's, whose waiting streams have not acted yet.
    """

    def __init__(
        self, envs: Envs, actors: Mapping[str, Actor], limit: Limits, seed: int | None = None
    ) -> None:
        self.envs, self.actors, self.limit, self._seed = envs, actors, limit, seed
        self.reports: dict[str, Report] = {}
        self._ended = False

    @torch.no_grad()
    def collect(self, rollout: RolloutSettings) -> Rollout:
        """Episodes that the rollout cuts go on in the next."""
        envs, before, ended = self.envs, self.envs.steps, self.envs.episodes
        restarts = envs.restarts
        self.begin(self._seed)
        self._seed, whole, acted = None, rollout.steps == "episode", 0
        goal = before + max(rollout.min_steps, 0 if whole else envs.count * int(rollout.steps))
        while (whole and envs.running) or envs.steps < goal or acted < rollout.min_agent_steps:
            if not envs.running:
                self._take(envs.reset(None))
            if rollout.min_agent_steps:
                acted += sum(len(report.waiting) for report in self.reports.values())
            self.tick(restart=not whole)
        if rollout.overrun:
            self._overrun(envs.steps + envs.count * rollout.overrun, ended + envs.count)
        self.limit.check()
        tapes = {name: self.actors[name].cut(report) for name, report in self.reports.items()}
        counts = envs.steps - before, envs.episodes - ended
        return Rollout(tapes, *counts, self.finished(), self.limit.used, envs.restarts - restarts)

    def _overrun(self, steps: int, episodes: int) -> None:
        """Go on to a tick that ends an episode, once `episodes` have ended, but not past `steps`.

        Episodes of one length end together, so none of them is cut.
        """
        envs = self.envs
        while envs.steps < steps and not (self._ended and envs.episodes >= episodes):
            self.tick(restart=True)

    def finished(self) -> dict[str, list[Finished]]:
        """Each policy's episodes that have ended since this was last asked."""
        found = {}
        for name, actor in self.actors.items():
            found[name], actor.finished = actor.finished, []
        if scripts := self.envs.scripts:
            found |= scripts.finished
            scripts.finished = {name: [] for name in scripts.finished}
        return found

    def begin(self, seed: int | None) -> None:
        """Take the weights as they are now, and start episodes if none is running."""
        for actor in self.actors.values():
            actor.streams.compile()
        if not self.envs.running:
            self._take(self.envs.reset(seed))

    def tick(self, restart: bool) -> None:
        """Act once. Without `restart`, an environment that ends stops."""
        actions = {}
        for name, report in self.reports.items():
            try:
                if len(report.waiting):
                    actions[name] = self.actors[name].act(report)
            except BadRow as bad:
                raise Error(placed(bad, self.envs.locate(name))) from None
        self.limit.tick()
        before = self.envs.episodes
        self._take(self.envs.step(actions, restart=restart))
        self._ended = self.envs.episodes > before

    def _take(self, reports: dict[str, Report]) -> None:
        self.reports = reports
        for name, report in reports.items():
            self.actors[name].settle(report)
