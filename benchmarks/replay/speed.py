"""The buffer's size and cost, and replayed steps a second beside the peers. Times are CPU time."""

import functools
import statistics
import subprocess
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import memtape as mt
from benchmarks.replay.peers import ACTIONS, OBSERVED, SIZE, STORED
from memtape.tape.tape import Tape

#: The episodes in a batch, and their steps.
SHAPES = (32, 16), (8, 64), (32, 64), (4, 256)
ROUNDS, UPDATES = 7, 6


class Spaces(gym.Env[Any, Any]):
    """It is never played."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (OBSERVED,))
    action_space = gym.spaces.Discrete(ACTIONS)


def _learner(episodes: int, length: int, **dqn: Any) -> Any:
    """With `episodes` random episodes of `length` steps in its buffer."""
    run = mt.DQN(Spaces, memory={"size": SIZE}, rollout={"envs": 1}, dqn=dqn, threads=1)
    learner = run._trainer.learners["default"]
    _fill(learner.episodes, episodes, length)
    return learner


def _fill(buffer: Any, episodes: int, length: int) -> None:
    steps = np.tile(np.arange(length), STORED)
    never = np.zeros(len(steps), bool)
    for _ in range(episodes // STORED):
        columns = {
            "episode": np.arange(STORED).repeat(length),
            "step": steps,
            "inputs": {"observation": torch.randn(len(steps), OBSERVED)},
            "action": np.random.randint(ACTIONS, size=(len(steps), 1)).astype(np.float32),
            "reward": np.random.randn(len(steps)),
            "legal": np.empty((len(steps), 0), bool),
            "terminated": steps == length - 1,
            "truncated": never,
        }
        buffer.add(Tape(columns, np.full(STORED, length)))
        buffer.retire()


def _seconds(work: Callable[[], object], count: int = 1) -> float:
    began = time.process_time()
    for _ in range(count):
        work()
    return time.process_time() - began


def buffer() -> dict[str, Any]:
    """By episode length: at 1M steps, the bytes over the data's and a batch's cost over 100k's."""
    found = {}
    for length in (10, 100, 1000):
        small, large = _learner(100_000 // length, length), _learner(0, length)
        tracemalloc.start()
        _fill(large.episodes, 1_000_000 // length, length)
        used = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        # The least that it could be: float32 observations and rewards, and a byte each for the
        # action and the end.
        data = large.episodes.steps * (4 * OBSERVED + 4 + 1 + 1)
        draws = [
            functools.partial(
                own.episodes.sample,
                max(512 // length, 4),
                np.random.default_rng(0),
                own.policy.initial_state,
            )
            for own in (large, small)
        ]
        times = [[_seconds(draw, 100) for draw in draws] for _ in range(ROUNDS)]
        cost = statistics.median(a / b for a, b in times)
        found[str(length)] = {"bytes": round(used / data, 3), "cost": round(cost, 3)}
    return found


def peers(python: Path) -> dict[str, Any]:
    """By shape, each side's median steps a second, from turns in one run. The first is dropped."""
    command = [python, Path(__file__).with_name("peers.py")]
    found = {}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:
        assert peer.stdin is not None and peer.stdout is not None
        for episodes, length in SHAPES:
            ours = {name: _learner(STORED, length, optimizer=name) for name in ("adam", "soap")}
            times: dict[str, list[float]] = {name: [] for name in (*ours, "torchrl", "tianshou")}
            arguments = UPDATES, episodes, episodes * length, 1e-3, np.random.default_rng(0)
            for _ in range(ROUNDS + 1):
                for name, own in times.items():
                    if name in ours:
                        own.append(_seconds(functools.partial(ours[name]._learn, *arguments)))
                    else:
                        print(name, episodes, length, UPDATES, file=peer.stdin, flush=True)
                        own.append(float(peer.stdout.readline()))
            found[f"{episodes} × {length}"] = {
                name: round(UPDATES * episodes * length / statistics.median(own[1:]))
                for name, own in times.items()
            }
    return found
