"""An asynchronous EnvPool, which answers for the first `batch_size` environments that are ready.

It waits for ever unless so many are at work. So one that has stopped plays on, off the tape.
"""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import optree

from memtape.errors import EnvError
from memtape.rollout.drivers import ACT, SOLE_AGENT, Event, ending
from memtape.rollout.host import Outcome, blame
from memtape.rollout.infos import info_of
from memtape.rollout.masking import MaskSource
from memtape.rollout.normalizers import Normalizers, set_normalizers

#: EnvPool's own bookkeeping, which would otherwise be averaged as metrics.
_NO_METRICS = "env_id", "players", "elapsed_step"


class Pool:
    """What `Host` offers."""

    is_async = True

    def __init__(self, pool: Any, masks: str) -> None:
        self._pool, self._masks, self.close = pool, MaskSource(masks), pool.close
        self._batch, self._all = pool.config["batch_size"], set(range(pool.num_envs))
        #: Each one's latest action. It is sent again where the pool needs one and no policy does.
        self._sent = dict.fromkeys(self._all, pool.single_action_space.sample())
        #: Those that owe an answer, those whose answers count, and those yet to show a first step.
        self._owing, self._live, self._new = set[int](), set[int](), set[int]()
        #: An ending waits here for the reset that follows it, since `Host` gives both at once.
        self._endings: dict[int, Event] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._live)

    def spaces(self) -> dict[Any, tuple[Any, Any]]:
        return {SOLE_AGENT: (self._pool.single_observation_space, self._pool.single_action_space)}

    def normalizers(self) -> Normalizers:
        return {}

    def normalize(self, saved: Normalizers, frozen: bool, needed: Collection[str]) -> None:
        set_normalizers(self._pool, saved, frozen, needed)

    def reset(self, seed: int | None) -> list[Outcome]:
        """A pool takes its seed only when it is made."""
        while self._owing:  # A reset must not meet a step that is under way.
            self._send(sorted(self._all - self._owing)[: max(self._batch - len(self._owing), 0)])
            self._receive()
        self._pool.async_reset()
        self._owing, self._live, self._new = (set(self._all) for _ in range(3))
        self._endings = {}
        return self.step({}, True)

    def step(self, actions: Mapping[int, Mapping[Any, Any]], restart: bool) -> list[Outcome]:
        """The answers are of whichever environments are ready."""
        self._sent |= {env: given[SOLE_AGENT] for env, given in actions.items()}
        self._send(list(actions))
        outcomes: list[Outcome] = []
        while self._live and not outcomes:
            answers, unasked = self._receive(), []
            for env, answer in answers.items():
                outcome = self._outcome(env, restart, *answer) if env in self._live else None
                outcomes += [outcome] if outcome else []
                unasked += [] if outcome and env in self._live else [env]
            self._send(unasked)
        return outcomes

    def _outcome(
        self, env: int, restart: bool, seen: Any, reward: Any, stopped: Any, cut: Any, info: Any
    ) -> Outcome | None:
        if stopped or cut:
            self._endings[env] = ending(self._masks, SOLE_AGENT, reward, stopped, seen, info)
            return None
        ended = [self._endings.pop(env)] if env in self._endings else []
        if ended and not restart:
            self._live.remove(env)
            return env, ended, True
        earned = 0.0 if ended or env in self._new else reward
        self._new.discard(env)
        waits = SOLE_AGENT, ACT, earned, seen, self._masks.find(seen, info)
        return env, [*ended, waits], bool(ended)

    def _send(self, envs: Sequence[int]) -> None:
        if envs:
            actions = optree.tree_map(lambda *x: np.stack(x), *(self._sent[env] for env in envs))
            self._pool.send(actions, np.array(envs, np.int32))
            self._owing.update(envs)

    def _receive(self) -> dict[int, tuple[Any, ...]]:
        try:
            *batches, info = self._pool.recv()
        except Exception as error:
            raise blame(error, "the pool", "in a step") from error
        envs, rest = info["env_id"].tolist(), {k: info[k] for k in info if k not in _NO_METRICS}
        if len(batches[1]) != len(envs):
            raise EnvError("the pool has several players in an environment; use PettingZoo's game")
        self._owing.difference_update(envs)
        rows = (optree.tree_map(operator.itemgetter(k), batches) for k in range(len(envs)))
        return {env: (*next(rows), info_of(k, rest)) for k, env in enumerate(envs)}
