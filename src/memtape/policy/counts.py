"""What each discrete action has brought in this episode, as an offset to its own logit.

A dense head has to learn "do not repeat this" or "repeat what paid" for each action apart. Here
one rule serves them all, and the memory's output sets its weights at each step.
"""

import torch
from torch import Tensor, nn

from memtape import ops
from memtape.memory.contract import Memory
from memtape.memory.export.carry import Carry, Views
from memtape.ops.fuse import fused
from memtape.ops.kernels.dense import Dense
from memtape.state.tree import Tree
from memtape.tape.segments import Segments
from memtape.tape.views import View

_ACTION, _REWARD = "counted_action", "counted_reward"
#: The weights are this many times a layer's output, so that a rule can become firm in few updates.
_GAIN = 4.0


class ActionCounts(Memory):
    """Appends the offsets to its input. The state is each action's count and sum of rewards."""

    views = {_ACTION: View("action", -1), _REWARD: View("reward", -1)}

    def __init__(self, input_size: int, logits: int) -> None:
        super().__init__()
        self.logits, self.output_size = logits, input_size + logits
        self.rule = Dense(input_size, 3, gain=0.01)

    def initial_state(self, episodes: int) -> Tree:
        return self.rule.weight.new_zeros(episodes, 2 * self.logits)

    def forward(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        latest = self._latest(segments.views)
        sums, after = ops.scan(x.new_ones(2 * self.logits), latest, segments, state)
        return self._append(x, sums), after

    def _export(self, x: Tensor, views: Views, carry: Carry, name: str) -> Tensor:
        latest = self._latest(views)
        sums = carry.after[name] = carry.get(name, torch.zeros(2 * self.logits)) + latest[0]
        return self._append(x, sums[None])

    def _latest(self, views: Views) -> Tensor:
        taken = views[_ACTION][:, : self.logits]
        return torch.cat([taken, taken * views[_REWARD]], 1)

    def _append(self, x: Tensor, sums: Tensor) -> Tensor:
        counts, rewards = sums.chunk(2, 1)
        share = (counts + 1).reciprocal()
        return self._weigh(x, counts.sign(), share.sqrt(), rewards * share)

    @fused
    def _weigh(self, x: Tensor, taken: Tensor, doubt: Tensor, mean_reward: Tensor) -> Tensor:
        a, b, c = (self.rule(x) * _GAIN).chunk(3, 1)
        return torch.cat([x, a * taken + b * doubt + c * mean_reward], 1)


class PastCounts(nn.Module):
    """A head after `ActionCounts`. It does not see the offsets, but a policy's adds them."""

    def __init__(self, head: nn.Module, logits: int, adds: bool) -> None:
        super().__init__()
        self.head, self.logits, self.adds = head, logits, adds

    def forward(self, x: Tensor) -> Tensor:
        recalled, offsets = x.split_with_sizes([x.shape[1] - self.logits, self.logits], 1)
        y = self.head(recalled)
        if not self.adds:
            return y
        rest = y.shape[1] - self.logits
        return y + (nn.functional.pad(offsets, (0, rest)) if rest else offsets)
