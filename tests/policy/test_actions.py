"""Action spaces, their masks and their distribution."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from support.worlds import Doors

import memtape as mt
from memtape.policy.distribution import divergence, log_prob_entropy, sample
from memtape.spaces.actions import Actions
from memtape.spaces.masks import legal_actions

NESTED = spaces.Dict(
    a=spaces.Discrete(3, start=-1),
    b=spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, 1]), spaces.MultiBinary(3)]),
    c=spaces.Box(0, 1, (2,)),
)
HUGE = np.finfo(np.float64).max


def draw(actions, parameters, legal=None, greedy=False):
    return sample(actions, parameters, legal, None if greedy else np.random.default_rng(0))[0]


def flags(*values):
    return np.array(values, np.int8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "space",
    [
        NESTED,
        spaces.Box(np.float32([0.1, -np.inf, 3, 5]), np.float32([0.3, 2, np.inf, 5])),
        spaces.Box(0.1, 0.7, (), np.float64),
        spaces.Box(-HUGE, HUGE, (2,), np.float64),
        spaces.Box(-0.3, 0.3, (2, 2), np.float16),
        spaces.Box(0, 255, (2,), np.uint8),
        spaces.Box(-500, 30000, (2,), np.int16),
        spaces.Box(0, 1, (2,), np.bool_),
        spaces.MultiDiscrete([[2, 3], [4, 1]], np.int8),
        spaces.MultiBinary([2, 2]),
    ],
    ids=str,
)
@pytest.mark.parametrize("greedy", [False, True])
def test_every_action_lies_in_the_space(space, greedy):
    actions, generator = Actions(space), np.random.default_rng(0)
    parameters = generator.normal(0, 3, (50, actions.parameter_size)).astype(np.float32)
    stored = draw(actions, parameters, greedy=greedy)
    assert all(action in space for action in actions.to_list(stored))
    assert actions.to_batch(stored) in batch_space(space, 50)


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.Discrete(4, start=2), flags(0, 1, 0, 1)),
        (spaces.MultiDiscrete([2, 3]), (flags(0, 1), flags(1, 0, 1))),
        (spaces.MultiDiscrete([[2], [2]]), ((flags(0, 1),), (flags(1, 1),))),
        (spaces.MultiBinary(3), flags(0, 1, 2)),
        (spaces.MultiBinary([2, 2]), flags([0, 2], [1, 1])),
        (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2)]), (None, flags(0, 1))),
        (
            NESTED,
            {"a": flags(1, 0, 1), "b": ((flags(1, 0), flags(0, 1, 1)), flags(2, 0, 1)), "c": None},
        ),
    ],
)
def test_a_mask_allows_what_gymnasium_samples_under_it(space, mask):
    def discrete(action):
        return repr(spaces.flatten(space, action)[: -2 if space is NESTED else None].tolist())

    actions = Actions(space)
    parameters = np.zeros((200, actions.parameter_size), np.float32)
    ours = actions.to_list(draw(actions, parameters, legal_actions(actions, [mask] * 200)))
    space.seed(0)
    assert set(map(discrete, ours)) == {discrete(space.sample(mask)) for _ in range(200)}


@pytest.mark.parametrize("form", [list, np.array, lambda flat: np.array(flat, bool)])
def test_a_mask_may_be_flat(form):
    legal = legal_actions(Actions(spaces.MultiDiscrete([2, 3])), [form([0, 1, 1, 0, 1]), None])
    assert legal.tolist() == [[0, 1, 1, 0, 1], [1] * 5]


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (spaces.Discrete(3), flags(1, 1), "2 entries where 3"),
        (spaces.Discrete(3), np.array([0, 0.5, 1]), "other than 0 and 1"),
        (spaces.Discrete(3), np.array([0, -np.inf, 0]), "other than 0 and 1"),
        (spaces.MultiBinary(2), flags(1, 3), "other than 0, 1 and 2"),
        (spaces.Box(0, 1, (2,)), flags(1, 1), "continuous action takes None"),
        (NESTED, {"a": flags(1, 1, 1)}, "does not fit"),
        (spaces.MultiDiscrete([2, 2]), (flags(1, 1), flags(0, 0)), "no legal action"),
    ],
)
def test_a_bad_mask_is_refused(space, mask, message):
    with pytest.raises(mt.Error, match=message):
        legal_actions(Actions(space), [mask])


def test_the_distribution_equals_pytorchs():
    actions = Actions(spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (2,))]))
    old, new = torch.randn(2, 6, actions.parameter_size)
    stored = torch.tensor(draw(actions, old.numpy()))

    def parts(parameters):
        first, second, mean, log = parameters.split([2, 3, 2, 2], 1)
        dists = torch.distributions
        normal = dists.Independent(dists.Normal(mean, log.exp()), 1)
        return dists.Categorical(logits=first), dists.Categorical(logits=second), normal

    taken = stored[:, 0], stored[:, 1], stored[:, 2:]
    log_prob, entropy = log_prob_entropy(actions, old, stored)
    torch.testing.assert_close(log_prob, sum(map(lambda d, a: d.log_prob(a), parts(old), taken)))
    torch.testing.assert_close(entropy, sum(part.entropy() for part in parts(old)))
    expected = sum(map(torch.distributions.kl_divergence, parts(old), parts(new)))
    torch.testing.assert_close(divergence(actions, old, new), expected)


def test_samples_follow_the_distribution():
    actions = Actions(spaces.Tuple([spaces.Discrete(3), spaces.Box(-9, 9, (1,))]))
    row = np.float32([*np.log([0.1, 0.3, 0.6]), 0.5, np.log(0.2)])
    stored = draw(actions, np.tile(row, (20_000, 1)))
    np.testing.assert_allclose(
        np.bincount(stored[:, 0].astype(int)) / 2e4, [0.1, 0.3, 0.6], 0, 0.015
    )
    np.testing.assert_allclose([stored[:, 1].mean(), stored[:, 1].std()], [0.5, 0.2], atol=0.01)


@pytest.mark.parametrize("source", ["observation", "info"])
def test_the_agent_takes_masks_at_inference(tmp_path, source):
    with mt.PPO(Doors, env_args={"source": source}, rollout={"envs": 2, "steps": 8}) as ppo:
        ppo.train(steps=16)
        ppo.save(tmp_path)
        assert ppo.evaluate(10, greedy=False).episodes == 10
    agent, env, chosen = mt.load(tmp_path, seed=0), Doors(source), set()
    for seed in range(20):
        (observation, info), terminated = env.reset(seed=seed), False
        agent.reset()
        while not terminated:
            action = agent.act(observation, greedy=seed % 2 == 0, mask=info.get("action_mask"))
            observation, _, terminated, _, info = env.step(action)
            chosen.add(action)
    assert chosen == {10, 11, 12, 13}
    with pytest.raises(mt.Error, match="no legal action"):
        agent.act(observation, mask=info.get("action_mask"))
