"""Arguments for one's own parts, and the choice of activation."""

import pytest
import torch
from support.runs import small
from torch.nn import functional

import memtape as mt


class Wide(mt.Encoder):
    def __init__(self, input_size, width):
        super().__init__()
        self.output_size, self.layer = width, torch.nn.Linear(input_size, width)

    def forward(self, features, observation, views):
        return self.layer(features)


class Scaled(mt.Head):
    def __init__(self, input_size, output_size, scale=1.0):
        super().__init__()
        self.scale, self.layer = scale, torch.nn.Linear(input_size, output_size)

    def forward(self, x):
        return self.scale * self.layer(x)


class Weighted(mt.Loss):
    def __init__(self, weights):
        super().__init__()
        self.weights = weights

    def forward(self, batch):
        return self.weights[0] * batch.recalled.square().mean()


def test_arguments_reach_each_part_and_are_saved(tmp_path):
    model = {"encoder": Wide, "policy_head": Scaled, "value_head": Scaled}
    model |= {"encoder_args": {"width": 5}, "value_head_args": {"scale": 3}}
    given = {"Weighted": {"weights": (0.5, 2)}}
    small(model=model, ppo={"losses": [Weighted]}, loss_args=given).train(1, out=tmp_path)
    run = mt.PPO.resume(tmp_path, model={"policy_head_args": {"scale": 2}})
    policy, (loss,) = run.policy, run._trainer.learners["default"].losses
    assert policy.actor.encoder.output_size == 5 and loss.weights == (0.5, 2)
    assert (policy.policy_head.scale, policy.value_head.scale) == (2, 3)


@pytest.mark.parametrize("name", ["relu", "sigmoid", "elu", "gelu", "silu", "leaky_relu"])
def test_the_activation_is_pytorchs_of_that_name(name):
    run = small(model={"activation": name, "policy_head": [4]})
    assert max(run.iterate()["replay_error"] for _ in range(2)) < 1e-5
    encoder, x = run.policy.actor.encoder, torch.randn(3, 4)
    wanted = getattr(functional, name)(functional.linear(x, encoder[0].weight, encoder[0].bias))
    torch.testing.assert_close(encoder(x), wanted)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": {"encoder_args": {"width": 3}}}, "encoder_args would be ignored"),
        ({"model": {"encoder": [], "activation": "relu"}}, "activation would be ignored"),
        ({"model": {"activation": "swish"}}, "silu"),
        ({"model": {"encoder": Wide, "encoder_args": {"wide": 3}}}, "cannot build Wide"),
        ({"loss_args": {"Weighted": {}}}, "add that class to ppo.losses"),
    ],
)
def test_what_would_be_ignored_is_refused(settings, message):
    with pytest.raises(mt.Error, match=message):
        small(**settings)
