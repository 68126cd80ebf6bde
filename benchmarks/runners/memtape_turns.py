"""For each line of input, does that piece of work and prints its steps per CPU second.

The line `peak` prints the process's peak memory instead. Apart from the export, this uses only what
the first release had, so that it runs on any version.
"""

import functools
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import memtape as mt
from benchmarks import workloads as w
from benchmarks.measurement import Measurement
from benchmarks.runners import meter, own_models

OBSERVATIONS = np.random.default_rng(0).normal(0, 0.1, (200, 2)).astype(np.float32)


class OwnEncoder(mt.Encoder):
    """The default encoder, written as a user would."""

    output_size = w.W1_ENCODER

    def __init__(self, input_size: int) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(input_size, self.output_size)

    def forward(self, features: Any, observation: Any, views: Any) -> Any:
        return self.layer(features).tanh()


class ExtraLoss(mt.Loss):
    """Its gradient passes through the whole trunk."""

    def forward(self, batch: Any) -> Any:
        return 1e-3 * batch.recalled.square().mean()


def start(name: str) -> Any:
    own = name in ("default", "own encoder", "extra loss", "learned start")
    memory: Any = own_models.MEMORIES.get(name) or {"kind": "lstm" if own else name, "size": 64}
    return mt.PPO(
        "memtape/StatelessCartPole-v0",
        memory=memory | ({"learned_start": True} if name == "learned start" else {}),
        model={
            "encoder": OwnEncoder if name == "own encoder" else [w.W1_ENCODER],
            "previous_action": False,
        },
        rollout={"envs": w.W1_ENVS, "steps": w.W1_STEPS},
        ppo=w.UPDATES | {"losses": [ExtraLoss] if name == "extra loss" else []},
        threads=1,
    )


def _further(run: Any, steps: int) -> int:
    before = run.metrics.get("steps", 0)
    return run.train(before + steps).steps - before


def training(name: str) -> Callable[[], int]:
    """One W1 iteration."""
    return functools.partial(_further, start(name), 1)


def learning(learner: str) -> Callable[[], int]:
    """An iteration of `Auto` or `DQN` with its defaults, once it has begun to learn."""
    run = getattr(mt, learner)("memtape/CueRecall-v0", env_args={"length": 30}, threads=1)
    while not run.iterate().get("updates"):
        pass
    return functools.partial(_further, run, 1)


def recalling(case: str) -> Callable[[], int]:
    """A turn on cue recall. `case` has the episodes' length, the iterations, and the edges."""
    length, iterations, *edges = case.split()
    run = mt.PPO(
        "memtape/CueRecall-v0",
        env_args={"length": int(length)},
        memory={"kind": "graph", "size": w.W2_FEATURES, "layers": 2, "edges": edges},
        model={"encoder": [w.W2_FEATURES]},
        rollout={"envs": w.W2_EPISODES, "steps": w.HORIZON_ROLLOUT_STEPS},
        ppo=w.UPDATES,
        threads=1,
    )
    steps = w.W2_EPISODES * w.HORIZON_ROLLOUT_STEPS
    _further(run, 2 * steps)  # Only the second iteration reads nodes from an earlier rollout.
    return functools.partial(_further, run, int(iterations) * steps)


class ReplayedViews(gym.vector.VectorEnv):
    """What random play saw in MiniGrid's DoorKey, shown again."""

    metadata = {"autoreset_mode": "SameStep"}
    #: The CPU time of all steps, which no rate counts.
    seconds = 0.0

    def __init__(self, count: int) -> None:
        env, views = gym.make("minigrid:MiniGrid-DoorKey-8x8-v0"), []
        env.reset(seed=0)
        for action in np.random.default_rng(0).integers(7, size=4000):
            observation, _, terminated, truncated, _ = env.step(action)
            views.append(observation["image"])
            if terminated or truncated:
                env.reset()
        spaces: Any = env.observation_space
        self.single_observation_space, self.single_action_space = spaces["image"], env.action_space
        self.num_envs, self._views, self._starts = count, np.array(views), 100 * np.arange(count)

    def reset(self, **_: Any) -> Any:
        self._time = 0
        return self._views[self._starts], {}

    def step(self, actions: Any) -> Any:
        began = time.process_time()
        self._time += 1
        over = np.full(self.num_envs, self._time % 100 == 0)
        views = self._views[(self._starts + self._time) % len(self._views)]
        step = views, 1.0 * over * (actions == 2), over, over & False, dict[str, Any]()
        ReplayedViews.seconds += time.process_time() - began
        return step


def viewing(learner: str) -> Callable[[], int]:
    """One iteration of `Auto` or `PPO` on MiniGrid's view."""
    count = 16 if learner == "Auto" else 32
    run = getattr(mt, learner)(ReplayedViews, env_args={"count": count}, threads=1)
    return functools.partial(_further, run, 1)


def acting(name: str) -> Callable[[], int]:
    """One episode of `agent.act`."""
    agent = start(name).agent()

    def play() -> int:
        agent.reset()
        return len([agent.act(observation) for observation in OBSERVATIONS])

    return play


def exported(name: str) -> Callable[[], int]:
    """The same episode in ONNX Runtime."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        start(name).agent().export(f"{folder}/policy.onnx")
        session = onnxruntime.InferenceSession(f"{folder}/policy.onnx", options)
    first = {
        port.name: np.zeros(
            [n if isinstance(n, int) else 0 for n in port.shape],
            np.int64 if "int64" in port.type else np.float32,
        )
        for port in session.get_inputs()
        if port.name.startswith("state.")
    }
    wanted = ["action", *(f"next_{name}" for name in first)]

    def play() -> int:
        state = first
        for observation in OBSERVATIONS:
            _, *values = session.run(wanted, {"observation": observation, **state})
            state = dict(zip(first, values, strict=True))
        return len(OBSERVATIONS)

    return play


def first_update() -> Measurement:
    """Seconds from launch to the end of the default's first iteration."""
    return meter.solved(training("default")())


_KINDS = {"act": acting, "onnx": exported, "recall": recalling, "view": viewing, "learn": learning}


def main() -> None:
    warnings.simplefilter("ignore", mt.Diagnostic)  # The policy is frozen on purpose.
    works: dict[str, Callable[[], int]] = {}
    for line in map(str.strip, sys.stdin):
        if line == "peak":
            print(meter.peak_mib(), flush=True)
            continue
        if line not in works:
            kind, _, rest = line.partition(" ")
            works[line] = _KINDS[kind](rest) if kind in _KINDS else training(line)
        began = time.process_time() - ReplayedViews.seconds
        print(works[line]() / (time.process_time() - ReplayedViews.seconds - began), flush=True)


if __name__ == "__main__":
    main()
