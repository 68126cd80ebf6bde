"""One forward and backward pass of `mt.Auto`'s policy with a pointer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

import memtape as mt
from benchmarks.measurement import Measurement
from benchmarks.runners import meter
from memtape.agent.policies import build_policy
from memtape.policy.distribution import log_prob_entropy, masked
from memtape.settings.resolve import DEFAULT_POLICY, resolve

STEPS, FEATURES = 256, 8


def forward_backward(usual: int, most: int) -> Measurement:
    """Seconds of a pass over steps with the `usual` count of items, and one with the `most`."""
    both = spaces.Sequence(spaces.Box(0, 1, (FEATURES,)), stack=True), spaces.Discrete(most)
    settings = resolve(mt.preset("auto", env="unused", model={"pointer": True}))
    policy = build_policy(settings, DEFAULT_POLICY, both)

    def prepare(steps: int) -> Callable[[], None]:
        counts = [most if steps == STEPS else 2] + [usual if steps == STEPS else 2] * (steps - 1)
        seen: Any = policy.observations.from_list([np.random.rand(n, FEATURES) for n in counts])

        def work() -> None:
            segments = mt.Segments([8] * (steps // 8), keep_state=False)
            output = policy(seen, segments, policy.initial_state(len(segments)))
            legal = torch.from_numpy(policy.legal(seen, None))
            logits = masked(policy.actions, output.parameters, legal)
            log_prob, _ = log_prob_entropy(policy.actions, logits, torch.zeros(steps, 1))
            (log_prob + output.values).sum().backward()

        return work

    return meter.pass_seconds(prepare, STEPS)
