"""What each discrete action has brought in this episode, as an offset to its own logit.

A dense head has to learn "do not repeat this" or "repeat what paid" for each action apart. Here
one rule serves them all, and the memory's output sets its weights at each step.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memtape import ops
from memtape.kernels.dense import Dense
from memtape.memory.contract import Memory
from memtape.memory.export.carry import Carry, Views
from memtape.ops.steps import per_step
from memtape.ops.switch import Switch
from memtape.state.indexing import Indices, take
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

    def _export(self, x: Tensor, views: Views, carry: Carry, name: str) -> Tensor:
        if not self.switch:
            return torch.cat([x, self.switch.zeros(x)], 1)
        return self._count_in_export(x, views, carry, name)

    def _count(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        latest = self._latest(segments.views)
        sums, after = ops.scan(self.keep, latest, segments, state)
        return self._append(x, sums, per_step(self._fade, segments)), after

    def _count_in_export(self, x: Tensor, views: Views, carry: Carry, name: str) -> Tensor:
        latest = self._latest(views)
        sums = carry.after[name] = carry.get(name, torch.zeros(2 * self.logits)) + latest[0]
        return self._append(x, sums[None], self._fade_at(carry))

    def _fade_at(self, carry: Carry) -> Tensor:
        return self.fades.index_select(0, carry.step[None].clamp(max=len(self.fades) - 1))

    def _fade(self, steps: Indices) -> Tensor:
        return take(self.fades, np.minimum(steps, len(self.fades) - 1))

    def _taken(self, views: Views) -> tuple[Tensor, Tensor]:
        """The latest action, as one-hot, and its reward."""
        return split_at(views[_ACTION], self.logits)[0], views[_REWARD]

    def _latest(self, views: Views) -> Tensor:
        taken, reward = self._taken(views)
        return torch.cat([taken, taken * reward], 1)

    def _append(self, x: Tensor, sums: Tensor, fade: Tensor) -> Tensor:
        counts, rewards = sums.chunk(2, 1)
        doubt = torch.rsqrt(counts + 1)
        taken = counts - torch.relu(counts - 1)
        return self._weigh(x, taken * fade, doubt * fade, rewards * doubt * doubt)

    def _weigh(self, x: Tensor, taken: Tensor, doubt: Tensor, mean_reward: Tensor) -> Tensor:
        a, b, c = (self.rule(x) * GAIN).chunk(3, 1)
        return torch.cat([x, a * taken + b * doubt + c * mean_reward], 1)


class PastCounts(nn.Module):
    """A head after `ActionCounts`. It does not see the offsets, but a policy's adds them."""

    def __init__(self, head: nn.Module, logits: int, adds: bool) -> None:
        super().__init__()
        self.head, self.logits, self.adds = head, logits, adds

    def forward(self, x: Tensor) -> Tensor:
        recalled, offsets = split_at(x, x.shape[1] - self.logits)
        y = self.head(recalled)
        if not self.adds:
            return y
        if y.shape[1] == self.logits:
            return y + offsets
        logits, rest = split_at(y, self.logits)
        return torch.cat([logits + offsets, rest], 1)


def split_at(x: Tensor, first: int) -> Any:
    return x.split([first, x.shape[1] - first], 1)
