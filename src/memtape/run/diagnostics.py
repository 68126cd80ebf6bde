"""Noticing, while training, what is known to keep a policy from learning."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from memtape.policy.actions import Actions
from memtape.settings.sections import Settings

#: The value head pulls this many times harder than the policy head, for `_PATIENCE` iterations.
_SWAMPING = 100.0
#: Entropy under this share of its first value counts as collapsed.
_COLLAPSE = 0.02
#: A mean KL divergence over an iteration's updates, for each part of the action.
_SPIKE = 0.5
#: The share of `rollout.state_limit_bytes` from which growth is worth a word.
_FULL = 0.5
_PATIENCE = 10
_TRAIL = 1000


class Diagnostics:
    """Each finding is given once for each policy."""

    def __init__(self, settings: Settings, spaces: Mapping[str, tuple[Any, Any]]) -> None:
        self._settings = settings
        self._actions = {name: Actions(space) for name, (_, space) in spaces.items()}
        self._said: set[tuple[str, str]] = set()
        self._streaks: dict[tuple[str, str], int] = defaultdict(int)

    def review(self, metrics: Mapping[str, Any]) -> Iterator[str]:
        return iter(())
