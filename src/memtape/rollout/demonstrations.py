"""Episodes that were played elsewhere, as tapes. Each is read and checked when it is needed."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from memtape.envs import MASK_KEY
from memtape.errors import Error
from memtape.policy.policy import Policy
from memtape.rollout.envs import as_rewards, final_legal
from memtape.settings import names
from memtape.spaces.masks import legal_actions, masks_of_batch
from memtape.spaces.paths import children_of, dotted, leaves_of
from memtape.state.columns import BadRow, Columns, to_device
from memtape.tape.tape import Following, Tape

_FORM = 'a list of dicts with "observations" and "actions", or a Minari dataset'


class Demonstrations:
    """`data` is the setting, and `masks` is `rollout.masks`.

    Episodes that are `replayed` need rewards, and a truncated one gets what followed it.
    """

    def __init__(self, data: str, policy: Policy, masks: str, replayed: bool = False) -> None:
        self._policy, self._masks, self._replayed = policy, masks, replayed
        episodes = self._episodes = names.given[data] if data in names.given else _open(data)
        if isinstance(episodes, Mapping) or not hasattr(episodes, "__getitem__"):
            raise Error(f"data is a {type(episodes).__name__}; give {_FORM}")
        if not len(episodes):
            raise Error("data has no episodes; give at least one")
        if hasattr(episodes, "action_space"):
            _require_same_spaces(episodes, policy)
        # What is in memory already is checked at once.
        for index in range(len(self) if isinstance(episodes, list | tuple) else 1):
            self.read(index)

    def __len__(self) -> int:
        return len(self._episodes)

    def read(self, index: int) -> Tape:
        try:
            episode = self._episodes[index]
            episode = episode if isinstance(episode, Mapping) else _fields(episode)
            columns = self._columns(episode)
            following = self._following(episode, columns) if self._replayed else None
        except BadRow as bad:
            raise Error(f"episode {index} of the data, step {bad.index}: {bad}") from None
        except (Error, OSError) as error:
            raise Error(f"episode {index} of the data: {error}") from None
        count = len(columns["step"])
        return Tape(
            columns | {"episode": np.full(count, index)}, np.array([count]), None, following
        )

    def _following(self, episode: Mapping[str, Any], columns: Columns) -> Following | None:
        policy, count = self._policy, len(columns["step"])
        if columns["terminated"][-1]:
            return None
        final = _by_step(episode["observations"], policy.observation_space, "observations")[count:]
        if not final:
            raise Error(
                "it does not terminate, so its value goes on from a final observation; add that"
            )
        try:
            inputs = to_device(policy.observations.from_list(final), policy.device)
        except BadRow as bad:
            raise BadRow(count, str(bad)) from None
        legal = final_legal(policy, self._masks_of(episode, final, count, count))
        legal = np.zeros((1, policy.actions.logits), bool) if legal is None else legal
        return Following(np.array([count - 1]), inputs, None, legal)

    def _columns(self, episode: Mapping[str, Any]) -> Columns:
        policy = self._policy
        for key in ("observations", "actions"):
            if episode.get(key) is None:
                raise Error(f'it has no "{key}"; give {_FORM}')
        given = _by_step(episode["actions"], policy.actions.space, "actions")
        count = len(given)
        if not count:
            raise Error("it has no steps; remove it")
        observations = _by_step(episode["observations"], policy.observation_space, "observations")
        observations = _fit(observations, count, "observations", final=True)
        actions, features = policy.actions.from_list(given)
        rewards = np.zeros(count)
        if episode.get("rewards") is not None:
            rewards = as_rewards(
                _fit(_by_step(episode["rewards"], None, "rewards"), count, "rewards")
            )
        elif self._replayed or "previous_reward" in policy.extras:
            reader = "learner" if self._replayed else "model"
            raise Error(f'it has no "rewards", which the {reader} reads; add them')
        before = {"previous_action": features, "previous_reward": rewards[:, None]}
        inputs = policy.observations.from_list(observations)
        for name in policy.extras:
            inputs[name] = np.pad(before[name][:-1].astype(np.float32), ((1, 0), (0, 0)))
        last, never = np.arange(count) == count - 1, np.zeros(count, bool)
        stopped = bool(np.any(episode.get("terminations", not np.any(episode.get("truncations")))))
        return {
            "env": np.full(count, -1),
            "step": np.arange(count),
            "inputs": to_device(inputs, policy.device),
            "choices": None,
            "action": actions,
            "legal": self._legal(episode, observations, actions),
            "reward": rewards,
            "terminated": last & stopped,
            "truncated": last & (not stopped),
            "cut": never,
        }

    def _masks_of(self, episode: Mapping[str, Any], seen: list[Any], count: int, first: int) -> Any:
        """The mask or None for each of `seen`, the observations from the step `first` on."""
        infos = episode.get("infos")
        given = episode.get("masks", infos.get(MASK_KEY) if isinstance(infos, Mapping) else None)
        if given is None or self._masks in ("none", "observation"):
            given = [None] * count
        given = _by_step(given, None, "masks")
        _fit(given, count, "masks", final=True)
        given = [*given, None][first : first + len(seen)]
        return masks_of_batch(seen, given, len(seen), self._masks in ("auto", "observation"))

    def _legal(self, episode: Mapping[str, Any], observations: list[Any], taken: Any) -> Any:
        actions, count = self._policy.actions, len(taken)
        masks = self._masks_of(episode, observations, count, 0)
        if all(mask is None for mask in masks):
            return np.empty((count, 0), bool)
        legal = legal_actions(actions, masks)
        chosen = taken[:, : actions.choices].astype(np.int64) + actions.offsets[:-1]
        if not (allowed := np.take_along_axis(legal, chosen, 1).all(1)).all():
            raise BadRow(
                int(allowed.argmin()),
                'the action is one that its mask forbids; mend it, or set rollout.masks = "none"',
            )
        return legal


def _fields(episode: Any) -> dict[str, Any]:
    if not hasattr(episode, "observations"):
        raise Error(f"it is a {type(episode).__name__}; give {_FORM}")
    keys = "observations", "actions", "rewards", "terminations", "infos"
    return {key: getattr(episode, key) for key in keys if hasattr(episode, key)}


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
        raise BadRow(
            min(len(values), count),
            f"there are {count} actions but {len(values)} {name}; give one for each action{more}",
        )
    return values[:count]


def require_minari() -> None:
    if not all(map(importlib.util.find_spec, ("minari", "h5py"))):
        raise Error("Minari datasets need the minari package; pip install 'memtape[minari]'")


def _open(data: str) -> Any:
    if data.startswith("<"):
        raise Error(
            "the run learned from episodes that were given in Python, which its folder does not "
            "hold; give them again, as in mt.BC.resume(run, data=episodes)"
        )
    require_minari()
    from minari import MinariDataset
    from minari.dataset.minari_storage import MinariStorage
    from minari.storage import get_dataset_path

    folder = Path(data) if Path(data).is_dir() else get_dataset_path(data)
    if not folder.is_dir():
        raise Error(
            f"data is {data}, which is no folder and no Minari dataset on this machine; correct "
            "it, or fetch the dataset first with `minari download`"
        )
    folder = folder / "data" if (folder / "data").is_dir() else folder
    try:
        # To find spaces that are not stated, Minari would call whatever the dataset names.
        if (
            not {"observation_space", "action_space"}
            <= MinariStorage.read_raw_metadata(folder).keys()
        ):
            raise ValueError("it does not state its spaces")
        return MinariDataset(folder)
    except (ValueError, KeyError, OSError, AssertionError, ImportError) as error:
        raise Error(
            f"cannot read {data} as a Minari dataset ({error}); give a folder that `memtape "
            "record` or Minari wrote"
        ) from error


def _require_same_spaces(dataset: Any, policy: Policy) -> None:
    """An observation's bounds may differ, as may its parts that the model leaves out."""
    needed = [("observation", part.path, part.space) for part in policy.observations.parts]
    needed += [("action", leaf.path, leaf.space) for leaf in policy.actions.leaves]
    for kind, path, ours in needed:
        theirs: Any = dict(leaves_of(getattr(dataset, f"{kind}_space"), ())).get(path)
        same = type(theirs) is type(ours) and theirs.shape == ours.shape
        keys = ["n", "nvec", "start", *(["low", "high"] if kind == "action" else [])]
        for key in keys if same else ():
            same = same and np.allclose(getattr(theirs, key, 0), getattr(ours, key, 0))
        if not same:
            raise Error(
                f"from episode 0, step 0 on, the data's {dotted((kind, *path))} is "
                f"{theirs or 'absent'}, but the environment's is {ours}; use the environment that "
                "the data was recorded in"
            )
