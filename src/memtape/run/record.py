"""Playing episodes, and writing them as a Minari dataset."""

import contextlib
import copy
import dataclasses
import os
import re
import shutil
import string
import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from memtape.envs import MASK_KEY
from memtape.errors import Error
from memtape.rollout.datasets import require_minari
from memtape.rollout.masking import plain_source
from memtape.run.evaluate import RECORDING, evaluate
from memtape.run.result import Result
from memtape.run.signals import deferred
from memtape.settings.resolve import policies_of
from memtape.spaces.actions import Actions
from memtape.spaces.masks import legal_actions
from memtape.spaces.observations import Observations
from memtape.spaces.paths import leaves_of
from memtape.spaces.text import MOST_CHARACTERS, is_text
from memtape.store.atomic import writing
from memtape.store.checkpoint import Checkpoint


def record(
    saved: Checkpoint, out: Path, episodes: int, *, greedy: bool, overwrite: bool, progress: bool
) -> Result:
    """`out` appears whole, or not at all."""
    require_minari()
    data, aside, name = out / "data", out / ".replaced", _dataset_id(out)
    if aside.is_dir() and not data.exists():  # A kill came between the two renames below.
        aside.rename(data)
    replaces = (data / "metadata.json").is_file()
    if out.exists() and not (replaces and overwrite) and (out.is_file() or any(out.iterdir())):
        fix = ", or replace its dataset with --overwrite" if replaces else ""
        raise Error(f"{out} is not empty; choose another folder{fix}")
    # Raw observations are seen only around plain environments in this process.
    rollout = dataclasses.replace(saved.settings.rollout, processes=0, native=False, restarts=0)
    settings = dataclasses.replace(saved.settings, rollout=rollout)
    saved = dataclasses.replace(saved, settings=settings)
    with writing(out):
        out.resolve().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=out.resolve().parent) as scratch:
            writer = _Writer(Path(scratch, "data"), name, episodes, saved)
            how: Any = {"seed": settings.seed, "stream": RECORDING, "wrap": writer.wrap}
            result = evaluate(saved, episodes, greedy=greedy, progress=progress, **how)
            with deferred(False):
                out.mkdir(exist_ok=True)
                _swap(Path(scratch, "data"), data, aside)
    return result


def _swap(new: Path, place: Path, aside: Path) -> None:
    """What is at `place` goes only once `new` is there."""
    shutil.rmtree(aside, ignore_errors=True)
    try:
        if place.exists():
            place.rename(aside)
        new.rename(place)
    finally:
        if aside.exists() and not place.exists():
            aside.rename(place)
    shutil.rmtree(aside, ignore_errors=True)


def _dataset_id(out: Path) -> str:
    """Minari lists a dataset by its place in its folder, and fails on a place that is no id."""
    from minari.dataset.minari_dataset import parse_dataset_id

    root = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
    root, place = root.resolve(), out.resolve()
    name = re.sub(r"[^\w-]", "_", place.name)
    name = name if re.search(r".-v\d+$", name) else f"{name}-v0"
    if not place.is_relative_to(root):
        return name
    try:
        parse_dataset_id(found := place.relative_to(root).as_posix())
    except (ValueError, TypeError):
        raise Error(
            f"{out} is among Minari's datasets, which could no longer be listed with that name; "
            f"use letters, digits, - and _, and end in a version, as in --out {root / name}"
        ) from None
    return found


class _Writer:
    """Writes each episode as it ends, so that a dataset may be larger than memory."""

    def __init__(self, folder: Path, name: str, episodes: int, saved: Checkpoint) -> None:
        self._folder, self._name, self._episodes = folder, name, episodes
        self.settings, self._count = saved.settings, 0
        self._model: Any = next(iter(policies_of(saved.settings).values())).model
        self._storage: Any = None

    def wrap(self, env: Any) -> gym.Env[Any, Any]:
        if not isinstance(env, gym.Env):
            raise Error(
                f"a Minari dataset holds one agent's episodes, but this is a {type(env).__name__}; "
                "record in a plain Gymnasium environment, given with --env"
            )
        self._storage = self._storage or self._create(env)
        self._count += 1
        return _Recording(env, self, self._count - 1)

    def _create(self, env: gym.Env[Any, Any]) -> Any:
        import minari
        from minari.dataset.minari_storage import MinariStorage
        from minari.serialization import serialize_space

        self._folder.mkdir(exist_ok=True)
        self.space, model = env.observation_space, self._model
        try:
            try:
                serialize_space(self.space)
            except NotImplementedError:  # The parts that the model reads may still fit.
                self.space = _with_text(Observations(self.space, model.keys, model.drop_keys).space)
            both = self.space, env.action_space
            for key in (key for space in both for path, _ in leaves_of(space, ()) for key in path):
                if not (type(key) is int or _is_key(key)):
                    raise Error(f"Minari could not read back the key {key!r}; rename it")
            storage = MinariStorage.new(self._folder, *both, jpeg_encoding=False)
        except NotImplementedError as error:
            raise Error(f"Minari cannot hold its spaces ({error}); use a wrapper") from None
        about = {"dataset_id": self._name, "minari_version": minari.__version__}
        about["algorithm_name"] = f"memtape {self.settings.algorithm}"
        with contextlib.suppress(TypeError, ValueError):  # It is optional, and has to be JSON.
            about |= {"env_spec": env.spec.to_json()} if env.spec else {}
        storage.update_metadata(about)
        return storage

    def add(self, env: int, played: int, **columns: Any) -> None:
        from minari.data_collector import EpisodeBuffer

        if played * self._count + env < self._episodes:
            self._storage.update_episodes([EpisodeBuffer(**columns)])
            if self._storage.total_episodes == 1:
                self._read_back()

    def _read_back(self) -> None:
        import minari

        try:
            minari.MinariDataset(self._folder)[0]
        except Exception as error:
            raise Error(
                f"Minari cannot read back an episode of it ({error!r}); simplify its spaces with "
                "a wrapper"
            ) from error


class _Recording(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any], writer: _Writer, number: int) -> None:
        super().__init__(env)
        self._writer, self._number, self._played = writer, number, 0
        self._masks = plain_source(env, writer.settings.rollout.masks)

    def reset(self, **options: Any) -> Any:
        self._seen: list[Any] = []
        self._steps: list[Any] = []
        return self._see(*self.env.reset(**options), over=False)

    def step(self, action: Any) -> Any:
        taken = copy.deepcopy(action)
        observation, *outcome, info = self.env.step(action)
        self._steps.append((taken, *outcome))
        self._see(observation, info, over=any(outcome[1:]))
        if any(outcome[1:]):
            self._write()
        return observation, *outcome, info

    def _see(self, observation: Any, info: Any, over: bool) -> Any:
        mask = None if over else self._masks.find(observation, info)
        # An environment may write its next observation into the same buffer.
        self._seen.append(copy.deepcopy((observation, _numbers(info), mask)))
        return observation, info

    def _write(self) -> None:
        observations, infos, masks = zip(*self._seen, strict=True)
        actions, rewards, terminations, truncations = zip(*self._steps, strict=True)
        # Minari wants an entry for every step, all of one shape.
        kept = {
            key: np.array([info[key] for info in infos])
            for key, first in infos[0].items()
            if all(key in info and np.shape(info[key]) == np.shape(first) for info in infos)
        }
        if any(mask is not None for mask in masks):
            kept[MASK_KEY] = legal_actions(Actions(self.action_space), masks).astype(np.int8)
        self._writer.add(
            self._number,
            self._played,
            observations=_stack(self._writer.space, observations),
            actions=_stack(self.action_space, actions),
            rewards=np.array([np.ravel(reward)[0] for reward in rewards], np.float64),
            terminations=np.array(terminations, bool),
            truncations=np.array(truncations, bool),
            infos=kept,
        )
        self._played += 1


def _with_text(space: Any) -> Any:
    """Minari knows no other space of text than `Text`."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _with_text(child)) for key, child in space.items()])
    is_other = is_text(space) and not isinstance(space, spaces.Text)
    return (
        spaces.Text(MOST_CHARACTERS, min_length=0, charset=string.printable) if is_other else space
    )


def _numbers(info: dict[Any, Any]) -> dict[str, Any]:
    kinds = int, float, np.generic, np.ndarray
    found = {str(k).replace("/", "."): x for k, x in info.items() if isinstance(x, kinds)}
    return {k: x for k, x in found.items() if _is_key(k) and np.asarray(x).dtype.kind in "biuf"}


def _is_key(key: Any) -> bool:
    """Whether HDF5 takes it for a name, and not for a path."""
    return isinstance(key, str) and key not in ("", ".") and "/" not in key


def _stack(space: Any, values: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _stack(child, [v[key] for v in values]) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_stack(child, [v[i] for v in values]) for i, child in enumerate(space))
    return list(values) if isinstance(space, spaces.Text) else np.array(values)
