"""Serves W1 iterations, one for each name on standard input, and prints steps per CPU second.

It uses only what the first release had, so that it runs on any version.
"""

import sys
import time
import warnings
from typing import Any

import torch

import memtape as mt
from benchmarks import workloads as w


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


def main() -> None:
    warnings.simplefilter("ignore", mt.Diagnostic)  # The policy is frozen on purpose.
    runs: dict[str, Any] = {}
    for name in map(str.strip, sys.stdin):
        run = runs[name] = runs.get(name) or start(name)
        before, began = run.metrics.get("steps", 0), time.process_time()
        steps = run.train(before + 1).steps - before
        print(steps / (time.process_time() - began), flush=True)


if __name__ == "__main__":
    main()
