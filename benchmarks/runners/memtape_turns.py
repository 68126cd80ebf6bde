"""For each line of input, does that piece of work and prints its steps per CPU second.

It uses only what the first release had, so that it runs on any version.
"""

import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import memtape as mt
from benchmarks import workloads as w
from benchmarks.measurement import Measurement
from benchmarks.runners import meter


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
    memory = {"kind": "lstm" if own else name, "size": 64}
    return mt.PPO(
        "memtape/StatelessCartPole-v0",
        memory=memory | ({"learned_start": True} if name == "learned start" else {}),
        model={
            "encoder": OwnEncoder if name == "own encoder" else [w.W1_ENCODER],
            "previous_action": False,
        },
        rollout={"envs": w.W1_ENVS, "steps": w.W1_STEPS},
        ppo={
            "epochs": w.EPOCHS,
            "minibatches": w.MINIBATCHES,
            "lr": w.FROZEN_LR,
            "losses": [ExtraLoss] if name == "extra loss" else [],
        },
        threads=1,
    )


def training(name: str) -> Callable[[], int]:
    """One W1 iteration."""
    run = start(name)

    def iterate() -> int:
        before = run.metrics.get("steps", 0)
        return run.train(before + 1).steps - before

    return iterate


def acting(name: str) -> Callable[[], int]:
    """One episode of `agent.act`."""
    agent = start(name).agent()
    observations = np.random.default_rng(0).normal(0, 0.1, (200, 2)).astype(np.float32)

    def play() -> int:
        agent.reset()
        return len([agent.act(observation) for observation in observations])

    return play


def first_update() -> Measurement:
    """Seconds from launch to the end of the default's first iteration."""
    return meter.solved(training("default")())


def main() -> None:
    warnings.simplefilter("ignore", mt.Diagnostic)  # The policy is frozen on purpose.
    works: dict[str, Callable[[], int]] = {}
    for line in map(str.strip, sys.stdin):
        if line not in works:
            works[line] = (acting if line.startswith("act ") else training)(
                line.removeprefix("act ")
            )
        began = time.process_time()
        print(works[line]() / (time.process_time() - began), flush=True)


if __name__ == "__main__":
    main()
