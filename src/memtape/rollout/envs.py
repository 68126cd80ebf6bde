"""What the collector asks of a set of environments, whatever their kind."""

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from memtape.envs import mask_in
from memtape.errors import EnvError
from memtape.indexing import Indices
from memtape.policy.policy import Policy
from memtape.rollout.drivers import SOLE_AGENT, Where
from memtape.rollout.normalizers import Normalizers, needed_by
from memtape.rollout.outcomes import Finished
from memtape.rollout.states import apart
from memtape.spaces.masks import legal_actions
from memtape.state.columns import BadRow, Columns

#: Gives the name of an agent's policy.
Route = Callable[[Any], str]
NO_SLOTS = np.zeros(0, np.int64)


class Report(NamedTuple):
    """What one tick brought the streams of one policy, to be taken in this order."""

    paid: Indices = NO_SLOTS
    #: For the last action of each slot in `paid`.
    rewards: NDArray[np.float64] = np.zeros(0)
    terminated: Indices = NO_SLOTS
    truncated: Indices = NO_SLOTS
    #: The last observations of the slots in `truncated`.
    finals: Columns = {}
    #: Their legal actions, as `final_legal` gives them.
    final_legal: Any = None
    #: The slots that need an action, with their environments, observations and legal actions.
    waiting: Indices = NO_SLOTS
    envs: Indices = NO_SLOTS
    observations: Columns = {}
    legal: Any = None
    #: The numbers in the last info of each slot in `terminated`, then in `truncated`, by names such
    #: as "episode/r". It is empty if none of them has a number.
    infos: list[dict[str, float]] = []
    #: By slot, for those that end: rewards before their first action. Only returns count them.
    unearned: dict[int, float] = {}
    #: The episodes of agents whose game ended before their first turn.
    unplayed: list[Finished] = []
    #: The slots whose environment failed before it answered their last action.
    lost: Indices = NO_SLOTS


class Envs(ABC):
    """Attributes:
    spaces: each agent's observation and action space.
    steps, episodes: how many the environments have taken and finished.
    running: whether any environment is in an episode.
    is_uneven: whether an environment may leave a tick unanswered.
    """

    spaces: dict[Any, tuple[Any, Any]]
    count: int
    steps = episodes = restarts = 0
    running = is_uneven = False
    #: The `Scripts` that play some of the agents, if any do.
    scripts: Any = None
    #: What holds the environments: a `Host`, or something that offers the same.
    _host: Any

    def normalizers(self) -> Normalizers:
        return self._host.normalizers()

    def normalize(self, saved: Normalizers, frozen: bool, needed: Collection[str]) -> None:
        """As `set_normalizers`."""
        self._host.normalize(saved, frozen, needed)

    def normalize_for(self, policies: Iterable[Policy], frozen: bool) -> None:
        """Give the wrappers the statistics that `policies` were trained behind."""
        for policy in policies:
            if saved := policy.normalizers:
                self.normalize(saved, frozen, needed_by(saved, policy.extras))

    def bind(self, policies: Mapping[str, Policy], route: Route, scripts: Any = None) -> None:
        """Say which policies there are, and which an agent follows. This serves a sole agent."""
        self._name = route(SOLE_AGENT)
        self._policy = policies[self._name]

    @abstractmethod
    def reset(self, seed: int | None) -> dict[str, Report]:
        """Begin an episode in every environment."""

    @abstractmethod
    def step(self, actions: Mapping[str, Any], restart: bool) -> dict[str, Report]:
        """Answer each policy's waiting slots. Without `restart`, an environment that ends stops."""

    @abstractmethod
    def locate(self, policy: str) -> Where:
        """Where the waiting slots of `policy` are."""

    def close(self) -> None:
        self._host.close()


def place(env: int, agent: Any, step: int) -> str:
    who = "" if agent == SOLE_AGENT else f", agent {agent!r}"
    return f"environment {env}{who}, step {step} of its episode"


def placed(bad: BadRow, where: Where) -> str:
    return f"{place(*where(bad.index))}: {bad}"


def reward_at(reward: Any, env: int, agent: Any, step: int) -> float:
    return located(as_rewards, [reward], lambda _: (env, agent, step)).item()


def located(convert: Callable[[Any], Any], batch: Any, where: Where) -> Any:
    """`convert(batch)`, with a bad entry named by where it came from."""
    try:
        return convert(batch)
    except BadRow as bad:
        raise EnvError(placed(bad, where)) from None


def request(policy: Policy, seen: Sequence[Any], masks: Sequence[Any], where: Where) -> Columns:
    """A report's `observations` and `legal`, from those of each waiting stream."""
    seen, states = apart(seen)
    fields = {
        "observations": located(lambda x: policy.observations.from_list(x, states), seen, where)
    }
    if set(map(type, masks)) != {NoneType}:
        fields["legal"] = located(functools.partial(legal_actions, policy.actions), masks, where)
        note_masks(policy, masks, seen)
    return fields


def note_masks(policy: Policy, masks: Sequence[Any], observations: Sequence[Any]) -> None:
    policy.note_masks(masks, map(mask_in, observations))


def final_legal(policy: Policy, masks: Sequence[Any]) -> Any:
    """None if there is no mask. No action follows these, so a bad one only allows nothing."""
    if all(mask is None for mask in masks):
        return None
    legal = np.zeros((len(masks), policy.actions.logits), bool)
    for index, mask in enumerate(masks):
        with contextlib.suppress(BadRow):
            legal[index] = mask is not None and legal_actions(policy.actions, [mask])[0]
    return legal


def last_infos(numbers: Sequence[dict[str, float] | None]) -> list[dict[str, float]]:
    return [own or {} for own in numbers] if any(numbers) else []


def as_rewards(values: Any) -> NDArray[np.float64]:
    try:
        rewards = np.array(values, np.float64).reshape(len(values))
        if math.hypot(*rewards.tolist()) < 1e30:
            return rewards
    except (TypeError, ValueError):
        pass
    numbers = []
    for index, value in enumerate(values):
        number = np.ravel(value)
        if number.size != 1 or number.dtype.kind not in "biuf" or not abs(float(number[0])) < 1e30:
            raise BadRow(index, f"the reward is {value}; return one finite number")
        numbers.append(number[0])
    return np.array(numbers, np.float64)
