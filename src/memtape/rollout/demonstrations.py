"""Episodes that were played elsewhere, as tapes. Only those in use are in memory."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import optree
from gymnasium import spaces

from memtape.errors import Error
from memtape.policy.policy import Policy
from memtape.rollout.datasets import jpeg_fault, open_dataset, require_same_spaces
from memtape.rollout.envs import as_rewards, final_legal, note_masks
from memtape.rollout.logs import FIELDS, masks_in, part_of, spans_of
from memtape.spaces.masks import legal_actions, masks_of_batch
from memtape.spaces.paths import children_of
from memtape.state.columns import BadRow, Columns, tree_to_device
from memtape.tape.tape import Following, Tape

_FORM = 'a list of dicts with "observations" and "actions", or a Minari dataset'
_Log = Mapping[str, Any]
#: Actions vary if no number is this correlated with its last value, in so many logs and steps.
_REPEATING, _LOGS, _STEPS = 0.25, 32, 2048


class _Place(NamedTuple):
    """Where an episode is in the data."""

    log: int
    #: Its first step, its end, and the steps of the whole log.
    span: tuple[int, int, int]
    stopped: bool
    #: Whether its last step has to serve as the observation that its value goes on from.
    short: bool


class Demonstrations:
    """`data` is the setting, and `masks` is `rollout.masks`.

    Episodes that are `replayed` need rewards, and a truncated one gets what followed it.
    """

    def __init__(self, data: str, policy: Policy, masks: str, replayed: bool = False) -> None:
        self._policy, self._masks, self._replayed = policy, masks, replayed
        logs = self._logs = open_dataset(data)
        if isinstance(logs, Mapping) and "actions" in logs:
            logs = self._logs = [dict(logs)]  # An .npz file would read its arrays at each use.
        if isinstance(logs, Mapping) or not hasattr(logs, "__getitem__"):
            raise Error(f"data is a {type(logs).__name__}; give {_FORM}")
        if hasattr(logs, "action_space"):
            require_same_spaces(logs, policy)
        self._places = [place for index in range(len(logs)) for place in self._split(index)]
        if not self._places:
            raise Error("data has no episodes; give at least one")
        # What is in memory already is checked at once.
        for index in range(len(self) if isinstance(logs, list | tuple) else 1):
            self.read(index)
        self._fault = jpeg_fault(logs, policy) if hasattr(logs, "storage") else None

    def __len__(self) -> int:
        return len(self._places)

    def require_faithful(self) -> None:
        """Call this before learning from it."""
        if self._fault:
            raise Error(self._fault)

    def _log(self, index: int) -> _Log:
        if isinstance(log := self._logs[index], Mapping):
            return log
        if not hasattr(log, "observations"):
            raise Error(f"it is a {type(log).__name__}; give {_FORM}")
        return {key: getattr(log, key) for key in FIELDS if hasattr(log, key)}

    def _split(self, index: int) -> list[_Place]:
        with _naming(index, 0):
            log = self._log(index)
            for key in ("observations", "actions"):
                if log.get(key) is None:
                    raise Error(f'it has no "{key}"; give {_FORM}')
            if not (count := len(_by_step(log["actions"], self._policy.actions.space, "actions"))):
                raise Error("it has no steps; remove it")
            spans, space = spans_of(log, count), self._policy.observation_space
            seen = _by_step(log["observations"], space, "observations")
            _fit(seen, count, "observations", final=True)
            for key, own in {"rewards": None, "next_observations": space}.items():
                if log.get(key) is not None:
                    _fit(_by_step(log[key], own, key), count, key)
        places = []
        for start, end, stopped in spans:
            has_final = log.get("next_observations") is not None or len(seen) > end == count
            short = self._replayed and not (stopped or has_final)
            if end - start > short:
                places.append(_Place(index, (start, end, count), stopped, short))
        return places

    def read(self, index: int) -> Tape:
        log, span, stopped, short = self._places[index]
        start, end, steps = span
        space, acts = both = self._policy.observation_space, self._policy.actions.space
        with _naming(log, start):
            episode = part_of(self._log(log), span, both) if end - start < steps else self._log(log)
            taken = _by_step(episode["actions"], acts, "actions")
            shown = _by_step(episode["observations"], space, "observations")
            count, final = len(taken) - short, []
            seen = _fit(shown, count, "observations", final=True)
            if self._replayed and not stopped:
                after = episode.get("next_observations")
                final = shown[count:] or _by_step(after, space, "next_observations")[-1:]
            columns = self._columns(episode, seen, taken[:count], stopped)
            masks = self._masks_of(episode, seen + final, count, short)
            columns["legal"] = self._legal(masks[:count], seen, columns)
            following = self._following(final, masks[count:], count) if final else None
        columns["episode"] = np.full(count, index)
        return Tape(columns, np.array([count]), None, following)

    def _following(self, final: list[Any], masks: Any, count: int) -> Following:
        policy = self._policy
        try:
            inputs = tree_to_device(policy.observations.from_list(final), policy.device)
        except BadRow as bad:
            raise BadRow(count, str(bad)) from None
        legal = policy.legal(inputs, final_legal(policy, masks), acts=False)
        legal = np.zeros((1, policy.actions.logits), bool) if legal is None else legal
        return Following(np.array([count - 1]), inputs, None, legal)

    def _columns(self, episode: _Log, seen: list[Any], taken: list[Any], stopped: bool) -> Columns:
        policy, count = self._policy, len(taken)
        actions = policy.actions.from_list(taken)
        features, rewards = policy.actions.features(actions), np.zeros(count)
        if episode.get("rewards") is not None:
            rewards = as_rewards(_by_step(episode["rewards"], None, "rewards")[:count])
        elif self._replayed or "previous_reward" in policy.extras:
            reader = "learner" if self._replayed else "model"
            raise Error(f'it has no "rewards", which the {reader} reads; add them')
        before = {"previous_action": features, "previous_reward": rewards[:, None]}
        inputs = policy.observations.from_list(seen)
        for name in policy.extras:
            inputs[name] = np.pad(before[name][:-1].astype(np.float32), ((1, 0), (0, 0)))
        last = np.arange(count) == count - 1
        return {
            "env": np.full(count, -1),
            "step": np.arange(count),
            "inputs": tree_to_device(inputs, policy.device),
            "choices": None,
            "action": actions,
            "reward": rewards,
            "terminated": last & stopped,
            "truncated": last & (not stopped),
            "cut": np.zeros(count, bool),
        }

    def _masks_of(self, episode: _Log, seen: list[Any], count: int, short: bool) -> Any:
        """The mask or None for each of `seen`: `count` observations, and perhaps a final one."""
        given = masks_in(episode)
        if given is None or self._masks in ("none", "observation"):
            given = [None] * count
        given = _by_step(given, None, "masks")
        given = given[: count + 1] if short else given
        _fit(given, count, "masks", final=True)
        given = [*given, None][: len(seen)]
        return masks_of_batch(seen, given, len(seen), self._masks in ("auto", "observation"))

    def _legal(self, masks: Any, observations: list[Any], columns: Columns) -> Any:
        actions, taken, legal = self._policy.actions, columns["action"], None
        if has_masks := any(mask is not None for mask in masks):
            legal = legal_actions(actions, masks)
            note_masks(self._policy, masks, observations)
        if (legal := self._policy.legal(columns["inputs"], legal)) is None:
            return np.empty((len(taken), 0), bool)
        chosen = taken[:, : actions.choices].astype(np.int64) + actions.offsets[:-1]
        if not (allowed := np.take_along_axis(legal, chosen, 1).all(1)).all():
            text = 'the action is one that its mask forbids; mend it, or set rollout.masks = "none"'
            past = "the action points past the last item; mend it"
            raise BadRow(int(allowed.argmin()), text if has_masks else past)
        return legal


@contextlib.contextmanager
def _naming(index: int, first: int) -> Iterator[None]:
    try:
        yield
    except BadRow as bad:
        raise Error(f"episode {index} of the data, step {first + bad.index}: {bad}") from None
    except (Error, OSError) as error:
        raise Error(f"episode {index} of the data: {error}") from None


def actions_vary(data: str) -> bool:
    """Whether repeating the previous action would be a poor way to predict the next."""
    logs, runs = open_dataset(data), []
    space, logs = getattr(logs, "action_space", None), [logs] if isinstance(logs, Mapping) else logs
    try:
        for log in map(logs.__getitem__, range(min(len(logs), _LOGS))):
            steps = _by_step(log["actions"] if isinstance(log, Mapping) else log.actions, space, "")
            rows = (np.concatenate([*map(np.ravel, optree.tree_leaves(x))]) for x in steps[:_STEPS])
            runs.append(np.array([*rows], np.float64))
        variance, changes = np.concatenate(runs).var(0), [np.diff(x, axis=0) for x in runs]
    except (ValueError, TypeError, LookupError, AttributeError):  # Reading it says what is wrong.
        return False
    squares = np.square(np.concatenate(changes))
    varies = squares.sum(0) >= 2 * (1 - _REPEATING) * variance * len(squares)
    return bool(squares.any() and varies.all())


def _by_step(values: Any, space: Any, name: str) -> list[Any]:
    """An entry for each step, from those or from a dict or tuple of sequences, as Minari has."""
    keyed = isinstance(values, Mapping)
    if keyed or (isinstance(space, spaces.Tuple) and type(values) is tuple):
        keys = list(values) if keyed else range(len(values))
        inner = dict(children_of(space)) if isinstance(space, spaces.Dict | spaces.Tuple) else {}
        parts = [_by_step(values[key], inner.get(key), f"{name}.{key}") for key in keys]
        if len(sizes := sorted({len(part) for part in parts})) > 1:
            raise BadRow(
                sizes[0],
                f"the parts of {name} have from {sizes[0]} to {sizes[-1]} entries; give each one "
                "entry a step",
            )
        steps = zip(*parts, strict=True)
        return [dict(zip(keys, step, strict=True)) for step in steps] if keyed else list(steps)
    if isinstance(values, str) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        raise Error(f"{name} is a {type(values).__name__}; give a sequence with one entry a step")
    return list(values.numpy(force=True) if hasattr(values, "detach") else values)


def _fit(values: list[Any], count: int, name: str, final: bool = False) -> list[Any]:
    if len(values) not in (count, count + final):
        more = ", and at most a final one" if final else ""
        text = f"there are {count} actions but {len(values)} {name}; give one for each action{more}"
        raise BadRow(min(len(values), count), text)
    return values[:count]
