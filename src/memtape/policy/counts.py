"""What each discrete action has brought in this episode, as an offset to its own logit.

A dense head has to learn "do not repeat this" or "repeat what paid" for each action apart. Here
one rule serves them all, and the memory's output sets its weights at each step.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memtape import ops
from memtape.indexing import Indices, take
from memtape.memory.contract import Memory
from memtape.ops.linear import Dense
from memtape.ops.steps import per_step
from memtape.ops.switch import Switch
from memtape.state.tree import Tree
from memtape.tape.segments import Segments
from memtape.tape.views import View

_ACTION, _REWARD = "counted_action", "counted_reward"
#: The weights are this many times a layer's output, so that a rule can become firm in few updates.
GAIN = 4.0


class ActionCounts(Memory):
    """Appends the offsets to its input. The state is each action's count and sum of rewards."""

    views = {_ACTION: View("action", -1), _REWARD: View("reward", -1)}

    def __init__(self, input_size: int, logits: int) -> None:
        super().__init__()
        self.logits, self.output_size = logits, input_size + logits
        self.rule = Dense(input_size, 3, gain=0.01)
        self.switch = Switch("action counts", "lookup", logits)
        self.keep = nn.Buffer(torch.ones(2 * logits), persistent=False)
        # Long after every action could have been tried, sampled episodes no longer show what an
        # untried one is worth. Greedy play would then meet weights that were never trained.
        steps = torch.arange(32.0 * logits)[:, None]
        self.fades = nn.Buffer((steps / (-2 * logits)).exp(), persistent=False)

    def initial_state(self, episodes: int) -> Tree:
        return self.rule.weight.new_zeros(episodes, 2 * self.logits)

    def forward(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        if not self.switch:
            return torch.cat([x, self.switch.zeros(x)], 1), state
        return self._count(x, segments, state)

    def _count(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        offsets, _, after = self._offsets(x, segments, state)
        return torch.cat([x, offsets], 1), after

    def _fade(self, steps: Indices) -> Tensor:
        return take(self.fades, np.minimum(steps, len(self.fades) - 1))

    def _latest(self, segments: Segments) -> tuple[Tensor, Tensor]:
        """The latest action, as one-hot, and its reward."""
        return segments.views[_ACTION][:, : self.logits], segments.views[_REWARD]

    def _offsets(self, x: Tensor, segments: Segments, state: Tensor) -> Any:
        """With them, how far each action counts as untried, and the state."""
        (action, reward), fade = self._latest(segments), per_step(self._fade, segments)
        sums, after = ops.scan(self.keep, torch.cat([action, action * reward], 1), segments, state)
        counts, rewards = sums.chunk(2, 1)
        doubt, taken = torch.rsqrt(counts + 1), counts - torch.relu(counts - 1)
        a, b, c = (self.rule(x) * GAIN).chunk(3, 1)
        offsets = a * (taken * fade) + b * (doubt * fade) + c * (rewards * doubt * doubt)
        return offsets, torch.relu(1 - counts) * fade, after


class PastCounts(nn.Module):
    """A head after `ActionCounts`. It does not see the offsets, but a policy's adds them."""

    def __init__(self, head: nn.Module, logits: int, adds: bool) -> None:
        super().__init__()
        self.head, self.logits, self.adds = head, logits, adds

    def forward(self, x: Tensor) -> Tensor:
        y, offsets = self.head(x[:, : -self.logits]), x[:, -self.logits :]
        if not self.adds:
            return y
        return torch.cat([y[:, : self.logits] + offsets, y[:, self.logits :]], 1)
