"""Playing episodes, and writing them as a Minari dataset."""

import contextlib
import copy
import dataclasses
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from memtape.envs import MASK_KEY
from memtape.errors import Error
from memtape.rollout.demonstrations import require_minari
from memtape.rollout.masking import plain_source
from memtape.run.evaluate import evaluate
from memtape.run.result import Result
from memtape.spaces.actions import Actions
from memtape.spaces.masks import legal_actions
from memtape.store.atomic import writing
from memtape.store.checkpoint import Checkpoint


def record(
    saved: Checkpoint, out: Path, episodes: int, *, greedy: bool, overwrite: bool, progress: bool
) -> Result:
    """The episodes are those of an evaluation. `out` appears whole, or not at all."""
    require_minari()
    replaces = (out / "data" / "metadata.json").is_file()
    if out.exists() and not (replaces and overwrite) and (out.is_file() or any(out.iterdir())):
        fix = ", or replace its dataset with --overwrite" if replaces else ""
        raise Error(f"{out} is not empty; choose another folder{fix}")
    # Raw observations are seen only around plain environments in this process.
    rollout = dataclasses.replace(saved.settings.rollout, processes=0, native=False)
    saved = dataclasses.replace(
        saved, settings=dataclasses.replace(saved.settings, rollout=rollout)
    )
    with writing(out):
        out.resolve().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=out.resolve().parent) as scratch:
            writer = _Writer(Path(scratch, "data"), _dataset_id(out), episodes, saved)
            seed = saved.settings.seed
            result = evaluate(
                saved, episodes, greedy=greedy, seed=seed, progress=progress, wrap=writer.wrap
            )
            out.mkdir(exist_ok=True)
            if replaces:
                shutil.move(out / "data", Path(scratch, "old"))
            shutil.move(Path(scratch, "data"), out / "data")
    return result


def _dataset_id(out: Path) -> str:
    """Minari wants a name and a version."""
    name = re.sub(r"[^\w-]", "_", out.resolve().name)
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"


class _Writer:
    """Writes each episode as it ends, so that a dataset may be larger than memory."""

    def __init__(self, folder: Path, name: str, episodes: int, saved: Checkpoint) -> None:
        self._folder, self._name, self._episodes = folder, name, episodes
        self.settings, self._count = saved.settings, 0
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

        self._folder.mkdir()
        try:
            both = env.observation_space, env.action_space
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
            observations=_stack(self.observation_space, observations),
            actions=_stack(self.action_space, actions),
            rewards=np.array([np.ravel(reward)[0] for reward in rewards], np.float64),
            terminations=np.array(terminations, bool),
            truncations=np.array(truncations, bool),
            infos=kept,
        )
        self._played += 1


def _numbers(info: dict[Any, Any]) -> dict[str, Any]:
    kinds = int, float, np.generic, np.ndarray
    found = {str(key): value for key, value in info.items() if isinstance(value, kinds)}
    return {key: value for key, value in found.items() if np.asarray(value).dtype.kind in "biuf"}


def _stack(space: Any, values: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _stack(child, [v[key] for v in values]) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_stack(child, [v[i] for v in values]) for i, child in enumerate(space))
    return list(values) if isinstance(space, spaces.Text) else np.array(values)
