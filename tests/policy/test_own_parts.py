"""A separate critic, and a user's encoder, heads and loss terms."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.tapes import collect, start, whole_batch
from support.worlds import Sampled
from torch import nn

import memtape as mt

BOX = spaces.Box(-1, 1, (2,))
CRITIC = {"critic": "separate", "critic_keys": ["secret"]}


def secretive():
    return Sampled(spaces.Dict(public=BOX, secret=BOX), lengths=(20, 20))


class Viewing(mt.Encoder):
    views = {"past": mt.View("observation", "-2:0"), "raw": mt.View("observation", -1, raw=True)}
    output_size = 5

    def __init__(self, input_size, view_sizes):
        super().__init__()
        self.layer = nn.Linear(input_size + 5 * view_sizes["past"], 5)

    def forward(self, features, observation, views):
        raw = [*observation.values(), *views["raw"].values()]
        return self.layer(torch.cat([features, views["past"].flatten(1), *raw], 1))


@pytest.mark.parametrize("encoder", [[8], Viewing])
@pytest.mark.parametrize(("actor", "critic"), [("lstm", None), ("none", "gru"), ("graph", "none")])
def test_the_actor_cannot_see_the_critics_keys(actor, critic, encoder):
    trainer = start(
        secretive, memory=actor, model=CRITIC | {"critic_memory": critic, "encoder": encoder}
    )
    policy, (tape,) = trainer.policies["default"], collect(trainer)
    batch = whole_batch(tape, policy)
    inputs, *rest = batch.inputs, batch.segments, batch.state
    output = policy(inputs, *rest)
    other = policy(inputs | {"observation.secret": -inputs["observation.secret"]}, *rest)
    assert torch.equal(output.parameters, other.parameters)
    assert (output.values != other.values).all()
    output.values.sum().backward()
    assert all(weights.grad is None for weights in policy.actor.parameters())
    assert all(weights.grad is not None for weights in policy.critic.encoder.parameters())
    assert (policy.initial_state(1)["critic"] is None) == (critic == "none")


@pytest.mark.parametrize("memory", ["lstm", "stack"])
def test_the_agent_needs_no_critic_key(tmp_path, memory):
    with mt.PPO(secretive, memory=memory, model=CRITIC, rollout={"envs": 2, "steps": 4}) as ppo:
        ppo.train(steps=8, out=tmp_path)
    agent = mt.load(tmp_path)
    assert {agent.act({"public": np.ones(2)}) for _ in range(3)} <= {0, 1}


class Linear(mt.Head):
    def __init__(self, input_size, output_size):
        super().__init__()
        self.layer = nn.Linear(input_size, output_size)

    def forward(self, x):
        return self.layer(x)


class Reconstruct(mt.Loss):
    def __init__(self, memory_size):
        super().__init__()
        self.layer, self.errors = nn.Linear(memory_size, 2), []

    def forward(self, batch):
        error = (self.layer(batch.recalled) - batch.observation["public"]).square().mean()
        self.errors.append(error.item())
        return 10 * error


def test_own_parts_are_trained():
    trainer = start(
        secretive,
        model={"encoder": Viewing, "policy_head": Linear, "value_head": Linear},
        ppo={"losses": [Reconstruct], "lr": 0.01},
    )
    learner = trainer.learners["default"]
    before = [weights.clone() for weights in learner.parameters()]
    assert max(trainer.iterate()["replay_error"] for _ in range(8)) < 1e-5
    assert not any(map(torch.equal, before, learner.parameters()))
    errors = learner.losses[0].errors
    assert np.mean(errors[-8:]) < 0.5 * np.mean(errors[:8])


class WrongWidth(mt.Encoder):
    output_size = 3

    def forward(self, features, observation, views):
        return features


class NoWidth(mt.Encoder):
    forward = WrongWidth.forward


class Unchanged(mt.Head):
    def forward(self, x):
        return x


class PerStep(mt.Loss):
    def forward(self, batch):
        return batch.values


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": {"encoder": WrongWidth}}, r"WrongWidth returned the shape \[2, 6\].*\[2, 3\]"),
        ({"model": {"encoder": NoWidth}}, "has no output_size"),
        ({"model": {"encoder": Linear}}, "not a subclass of mt.Encoder"),
        ({"model": {"value_head": Unchanged}}, r"Unchanged returned .* return \[2, 1\]"),
        ({"ppo": {"losses": [PerStep]}}, "return a tensor of one number"),
        ({"model": {"critic_keys": ["secret"]}}, "critic_keys would be ignored"),
        ({"model": CRITIC | {"drop_keys": ["secret"]}}, "'secret' is both dropped and"),
        ({"model": CRITIC | {"critic_keys": ["secrets"]}}, "did you mean 'secret'"),
    ],
)
def test_a_part_that_does_not_fit_is_explained(settings, message):
    with pytest.raises(mt.Error, match=message):
        start(secretive, **settings).iterate()
