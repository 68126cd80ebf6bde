"""Noticing, while training, what is known to keep a policy from learning."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from memtape.learn.algorithms import learner_class
from memtape.learn.learner import scheduled
from memtape.policy.policy import Policy
from memtape.run.names import MOST_NAMES, Names
from memtape.settings.sections import Settings
from memtape.spaces.actions import Actions
from memtape.spaces.pointers import pointer_hint

#: The share of `rollout.state_limit_bytes` from which growth is worth a word.
_FULL = 0.5

Metrics = Mapping[str, Any]


class Diagnostics:
    """Each finding is given once for each policy."""

    def __init__(self, settings: Settings, policies: Mapping[str, Policy]) -> None:
        self._limit, self._state_bytes = settings.rollout.state_limit_bytes, math.inf
        learner = learner_class(settings.algorithm)
        self._trends = {
            f"{name}/" * (len(policies) > 1): learner.diagnostics(
                settings, Actions(x.actions.space)
            )
            for name, x in policies.items()
        }
        self._hints = [pointer_hint(x.could_point) for x in policies.values() if x.could_point]
        self._algorithm = settings.algorithm
        self._lr = getattr(settings, settings.algorithm).lr
        self._said: set[str] = set()

    def review(self, metrics: Metrics, target: float | None, *names: Names) -> Iterator[str]:
        """What is new after this iteration. `target` is the return that the run is to reach."""
        for title, text in self._findings(metrics, target, names):
            if title not in self._said:
                self._said.add(title)
                yield f"{title} at step {metrics['steps']:,}: {text}"

    def _findings(
        self, metrics: Metrics, target: float | None, names: Iterable[Names]
    ) -> Iterator[tuple[str, str]]:
        for text in self._hints:
            yield "a Discrete action stands beside a list", text
        rates = [rate for key, rate in metrics.items() if key.rpartition("/")[2] == "lr"]
        # A schedule may begin at 0.
        if 0 in rates and not scheduled(self._lr, metrics["steps"]):
            key = f"{self._algorithm}.lr"
            why = "has reached 0" if isinstance(self._lr, list) else "is 0"
            text = f"{key} {why}, so these steps teach nothing. Set it anew, as in --{key} 3e-4"
            yield "the learning rate is 0", text
        for refused in filter(None, (own.refused for own in names)):
            text = (
                f"only the first {MOST_NAMES} names from infos, and from callbacks, are logged, so "
                f"{refused!r} and later ones are left out. Report fewer"
            )
            yield "too many names of metrics", text
        before, used = self._state_bytes, metrics["state_bytes"]
        self._state_bytes = used
        if used > max(_FULL * self._limit, 1.02 * before):
            text = (
                f"it holds {used:,} bytes, and training stops at rollout.state_limit_bytes = "
                f"{self._limit:,}. Raise that, lower rollout.envs, or bound the memory with "
                "memory.window or back:K edges"
            )
            yield "state is growing toward its limit", text
        for prefix, trends in self._trends.items():
            own = {k.removeprefix(prefix): v for k, v in metrics.items() if k.startswith(prefix)}
            whose = f" in the policy {prefix[:-1]}" if prefix else ""
            for title, text in trends.add({**metrics, **own}, target):
                yield title + whose, text
