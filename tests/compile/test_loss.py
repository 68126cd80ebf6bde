"""PPO's loss, compiled and eager, against its equations."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.compare import assert_same
from torch.distributions import Categorical, Normal

from memtape.learn.gradient import _call_loss
from memtape.learn.ppo.loss import PPOLoss
from memtape.memory.compiled import Part, form_of
from memtape.settings.ppo import PPOSettings
from memtape.spaces.actions import Actions
from memtape.tape.segments import Segments

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.mark.parametrize("sizes", [[1, 2, 5], [16, 17, 40], [3, 100], [2, 3], [9, 4]], ids=str)
@pytest.mark.parametrize("count", [1, 211])
def test_it_follows_the_equations(sizes, count):
    actions = Actions(spaces.Tuple([spaces.MultiDiscrete(sizes), spaces.Box(-1, 1, (2,))]))
    loss, width = PPOLoss(actions, PPOSettings()), sum(sizes)
    loss.coefficients[:2], loss.value_weights[0] = torch.tensor([0.2, 0.1]), 0.5
    parameters, value = (torch.randn(count, n).mul(0.5).requires_grad_() for n in (width + 4, 1))
    legal = (torch.arange(width) != width - sizes[-1] + 1).repeat(count, 1)
    chosen = torch.stack([torch.randint(size, (count,)) for size in sizes], 1).float()
    chosen[:, -1].clamp_(min=2)
    drawn = Normal(parameters[:, -4:-2], parameters[:, -2:].exp()).sample()
    advantage, target = torch.randn(count), torch.randn(count, 1)

    def scores():
        logits = parameters[:, :width].masked_fill(~legal, -torch.inf).split(sizes, 1)
        parts, normal = (
            [Categorical(logits=x) for x in logits],
            Normal(parameters[:, -4:-2], parameters[:, -2:].exp()),
        )
        log_prob = sum(part.log_prob(index) for part, index in zip(parts, chosen.T, strict=True))
        return log_prob + normal.log_prob(drawn).sum(1), sum(
            x.entropy() for x in parts
        ) + normal.entropy().sum(1)

    old = scores()[0].detach() + 0.3 * torch.randn(count)
    rows = {"parameters": parameters, "value": value, "legal": legal, "log_prob": old}
    rows |= {"action": torch.cat([chosen, drawn], 1), "advantage": advantage, "targets": target}

    def slow():
        log_prob, entropy = scores()
        ratio = (log_prob - old).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        return 0.5 * (value - target)[:, 0].square() - gain - 0.1 * entropy

    def compiled():
        return alone.traced(alone.given(rows, Segments(np.array([count])), None))[0]

    alone = Part.of(loss, _call_loss, form_of(rows), losses=1).alone
    assert_same(compiled, slow, [parameters, value])
    assert_same(lambda: loss(rows)[0], slow, [parameters, value])
