"""One forward and backward pass of a bare memtape memory."""

from collections.abc import Callable
from typing import Any

import torch

import memtape as mt
from benchmarks.measurement import Measurement
from benchmarks.runners import meter
from benchmarks.workloads import W2_EPISODES, W2_FEATURES


def forward_backward(memory: dict[str, Any], steps: int) -> Measurement:
    """Seconds of a pass over W2's episodes, each of `steps` steps."""
    module = mt.make_memory(memory, input_size=W2_FEATURES)

    def prepare(length: int) -> Callable[[], None]:
        x = torch.randn(W2_EPISODES * length, W2_FEATURES, requires_grad=True)

        def work() -> None:
            x.grad = None
            # Built anew each pass, so that nothing cached on them escapes the clock.
            segments = mt.Segments([length] * W2_EPISODES, keep_state=False)
            y, _ = module(x, segments, module.initial_state(W2_EPISODES))
            y.sum().backward()

        return work

    return meter.pass_seconds(prepare, steps)
