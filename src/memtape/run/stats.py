"""A run's counts, and its latest episodes."""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from memtape.learn.group import ProcessGroup
from memtape.rollout.collector import Rollout
from memtape.rollout.outcomes import mean_infos
from memtape.run.names import Names
from memtape.run.result import UNSCALED, Result

#: Episodes in the running mean.
WINDOW = 100
Episode = tuple[float, float]
_COUNTS = "iteration", "steps", "episodes"
#: The mean return is noted again when the steps have grown by this factor.
_SPACING = 1.2


class Stats:
    """Under `rollout.trial`, a trial takes an episode's place, with the means of its episodes.

    Attributes:
        steps, episodes: those of the environments, however many agents act in them.
        recent: the return and length of each policy's last `WINDOW` agent episodes.
        infos: the numbers in those episodes' last infos.
        began: the steps that had been taken when the present task began.
        competes: whether the agents that learn play against each other; None until that shows.
        history: the steps, mean return and its standard error, at growing distances.
    """

    def __init__(
        self, policies: Sequence[str], learning: Sequence[str], trial: int, scripts: Sequence[str]
    ) -> None:
        self.iteration = self.steps = self.episodes = self.restarts = 0
        self._learning = learning
        self._trials = dict.fromkeys(policies, trial) | dict.fromkeys(scripts, 1)
        self.competes: bool | None = None
        self.forget_returns()

    def forget_returns(self) -> None:
        """They were earned on another task."""
        self.began = self.steps
        self.recent: dict[str, deque[Episode]] = {n: deque(maxlen=WINDOW) for n in self._trials}
        self.infos: dict[str, deque[Any]] = {n: deque(maxlen=WINDOW) for n in self._trials}
        self.names, self.history = Names(), list[Sequence[float]]()
        #: For a run that does not play while it learns, the latest evaluation gives the returns.
        self.evaluation: Result | None = None

    def add(self, rollout: Rollout, group: ProcessGroup) -> None:
        latest = {name: rollout.finished.get(name, [])[-WINDOW:] for name in self.recent}
        infos = {name: [one.info for one in own] for name, own in latest.items()}
        sizes, text = [0] * group.size, b""
        if group.size > 1 and any(map(any, infos.values())):
            sizes[group.rank] = len(text := json.dumps(infos).encode())
        counts = np.array([rollout.steps, rollout.episodes, rollout.restarts, *sizes])
        steps, episodes, restarts, *sizes = group.sum(counts).tolist()
        members = _gather(text, sizes, group) if group.size > 1 else [infos]
        self.iteration += 1
        self.steps += steps
        self.episodes += episodes
        self.restarts += restarts
        for name, own in latest.items():
            # Each member fills its own column, so that the sum interleaves their latest episodes.
            table, filled = np.zeros((WINDOW, group.size, 3)), [(*one[:2], 1) for one in own]
            table[WINDOW - len(own) :, group.rank] = np.reshape(filled, (-1, 3))
            table = group.sum(table) / self._trials[name]
            rows, ranks = table[..., 2].nonzero()
            self.recent[name].extend(map(tuple, table[rows, ranks, :2].tolist()))
            self.infos[name].extend(
                self.names.admit(members[rank][name][row - WINDOW]) if members[rank] else {}
                for row, rank in zip(rows.tolist(), ranks.tolist(), strict=True)
            )
        due = not self.history or self.steps >= _SPACING * self.history[-1][0]
        if due and len(self.episode_returns) >= WINDOW // 10:
            self.history.append(self.mark())

    def mark(self) -> list[float]:
        """An entry of `history`, for now."""
        returns = self.episode_returns
        return [self.steps, float(np.mean(returns)), standard_error(returns)]

    @property
    def mean_return(self) -> float | None:
        """Over the policies that learn. None until an episode has ended."""
        return _mean(self.episode_returns)

    @property
    def returns(self) -> dict[str, float | None]:
        """Each policy's mean return."""
        if self.evaluation is not None:
            return self.evaluation.returns
        return {name: _mean([total for total, _ in own]) for name, own in self.recent.items()}

    @property
    def score(self) -> float | None:
        """The mean return, once it is over a full window of episodes."""
        full = all(len(self.recent[name]) == WINDOW for name in self._learning)
        return self.mean_return if full or self.evaluation is not None else None

    @property
    def episode_returns(self) -> tuple[float, ...]:
        if self.evaluation is not None:
            return self.evaluation.episode_returns
        return tuple(total for name in self._learning for total, _ in self.recent[name])

    @property
    def episode_lengths(self) -> tuple[float, ...]:
        if self.evaluation is not None:
            return self.evaluation.episode_lengths
        return tuple(length for name in self._learning for _, length in self.recent[name])

    @property
    def info(self) -> dict[str, float]:
        if self.evaluation is not None:
            return self.evaluation.info
        return mean_infos(info for name in self._learning for info in self.infos[name])

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _COUNTS} | {
            "recent": {name: list(own) for name, own in self.recent.items()},
            "infos": {name: list(own) for name, own in self.infos.items() if any(own)},
            "names": [sorted(self.names.known), self.names.refused],
            "history": list(self.history),
            "began": self.began,
            "competes": self.competes,
            "restarts": self.restarts,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.iteration, self.steps, self.episodes = (int(state[name]) for name in _COUNTS)
        self.began, self.competes = state.get("began", 0), state.get("competes")
        self.restarts = state.get("restarts", 0)
        for name in self.recent:
            self.recent[name] = deque(map(tuple, state["recent"].get(name, ())), WINDOW)
            self.infos[name] = deque(state.get("infos", {}).get(name, ()), WINDOW)
        self.names, self.history = Names(*state.get("names", ())), list(state.get("history", ()))

    def metrics(self) -> dict[str, Any]:
        lengths = [length for name in self._learning for _, length in self.recent[name]]
        metrics = {name: getattr(self, name) for name in _COUNTS}
        metrics |= {"mean_return": self.mean_return, "mean_length": _mean(lengths)}
        info = self.info if self.names.known else {}
        metrics |= {f"info/{key}": mean for key, mean in info.items()}
        if UNSCALED in info:
            metrics["unscaled_return"] = info[UNSCALED]
        for name, mean in self.returns.items() if len(self.recent) > 1 else ():
            metrics[f"{name}/mean_return"] = mean
            metrics |= {f"{name}/info/{k}": x for k, x in mean_infos(self.infos[name]).items()}
        return metrics


def standard_error(samples: Sequence[float]) -> float:
    return float(np.std(samples) / len(samples) ** 0.5)


def _gather(text: bytes, sizes: list[int], group: ProcessGroup) -> list[Any]:
    """What each member's JSON `text` holds, or None where it is empty."""
    table = np.zeros((group.size, max(sizes)), np.uint8)
    table[group.rank, : len(text)] = np.frombuffer(text, np.uint8)
    rows = group.sum(table) if any(sizes) else table
    return [json.loads(row[:n].tobytes() or "null") for row, n in zip(rows, sizes, strict=True)]


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None
