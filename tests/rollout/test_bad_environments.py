"""Environments that cannot be used are named, and reach no weight."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.tapes import start
from support.worlds import Clock, Faulty, Sampled, vector

import memtape as mt

SEEN, PAID = "environment 2, step 4 of its episode: ", "environment 2, step 3 of its episode: "
NOT_FINITE = [
    ({"observation": np.array([0, np.nan, 0])}, SEEN + "observation holds nan"),
    ({"observation": np.array([0, 0, -np.inf])}, SEEN + "observation holds -inf"),
    ({"reward": np.nan}, PAID + "the reward is nan"),
    ({"reward": np.inf}, PAID + "the reward is inf"),
]
MISSHAPEN = [
    ({"observation": np.zeros(4)}, SEEN + r"observation has the shape \(4,\), .* shape \(3,\)"),
    ({"observation": np.zeros((1, 3))}, SEEN + r"observation has the shape \(1, 3\), .* \(3,\)"),
    ({"observation": None}, SEEN + "observation is None"),
    ({"observation": {"x": 1}}, SEEN + "observation is a dict"),
    ({"reward": None}, PAID + "the reward is None"),
    ({"reward": np.ones(2)}, PAID + r"the reward is \[1. 1.\]"),
]


def assert_stops(env, message, **settings):
    trainer = start(env, envs=3, **settings)
    before = [weight.clone() for weight in trainer.policies["default"].state_dict().values()]
    with pytest.raises(mt.EnvError, match=message):
        trainer.iterate()
    assert all(map(torch.equal, before, trainer.policies["default"].state_dict().values()))


@pytest.mark.parametrize(("wrong", "message"), NOT_FINITE + MISSHAPEN)
def test_a_bad_value_names_the_environment_and_step(wrong, message):
    assert_stops(functools.partial(Faulty, [], **wrong), message)


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP", "DISABLED"])
@pytest.mark.parametrize(("wrong", "message"), NOT_FINITE)
def test_a_bad_value_in_a_vector_environment_is_named(wrong, message, mode):
    assert_stops(vector(functools.partial(Faulty, [], **wrong), 3, mode), message)


@pytest.mark.parametrize("mode", [None, "NEXT_STEP", "SAME_STEP", "DISABLED"])
def test_a_final_observation_that_is_bootstrapped_from_is_checked(mode):
    order = []

    def make():
        return gym.wrappers.TimeLimit(Faulty(order, observation=np.full(3, np.nan)), 4)

    assert_stops(vector(make, 3, mode) if mode else make, SEEN + "observation holds nan")


def test_a_reward_in_an_array_of_one_is_a_number():
    trainer = start(functools.partial(Faulty, [], reward=np.array([104.0])), envs=3, steps=9)
    assert trainer.iterate()["mean_return"] == pytest.approx(45 + 100 / 3)


class OldReset(Clock):
    def reset(self):
        return self.buffer


class NoInfo(Clock):
    def reset(self, **_):
        return self.buffer


class FourValues(Clock):
    def step(self, action):
        return self.buffer, 0.0, False, {}


class NoGymnasium:
    observation_space, action_space = Clock.observation_space, Clock.action_space
    reset, step = OldReset.reset, FourValues.step


@pytest.mark.parametrize(
    "make",
    [OldReset, NoInfo, FourValues, NoGymnasium]
    + [lambda env=env: gym.wrappers.TimeLimit(env(), 5) for env in (OldReset, NoInfo, FourValues)],
)
def test_the_old_gym_interface_is_told_how_to_wrap_itself(make):
    with pytest.raises(mt.EnvError, match=r"old Gym interface.*shimmy.GymV21CompatibilityV0"):
        start(make).iterate()


def test_one_object_cannot_be_several_environments():
    env = Clock()
    with pytest.raises(mt.EnvError, match="environment 1 is the same object"):
        start(lambda: gym.wrappers.TimeLimit(env, 5))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("CartPol-v1", "did you mean 'CartPole-v1'"),
        ("pettingzoo:classic/tictacto-v3", "did you mean 'classic/tictactoe-v3'"),
        ("no_such_suite:Maze-v0", "cannot import no_such_suite"),
        ("support.worlds:Clok", "did you mean 'Clock'"),
        (lambda: 3, "is a int; return a Gymnasium or PettingZoo environment"),
        (lambda: 1 / 0, "while being made: ZeroDivisionError"),
    ],
)
def test_an_environment_that_cannot_be_made_is_explained(env, message):
    with pytest.raises(mt.Error, match=message):
        start(env)


@pytest.mark.parametrize(
    "leaf",
    [
        spaces.OneOf([spaces.Discrete(2)]),
        spaces.Sequence(spaces.Sequence(spaces.Discrete(2))),
    ],
)
def test_an_unsupported_space_is_refused_at_set_up_with_its_path(leaf):
    nested = spaces.Dict(a=spaces.Discrete(2), b=spaces.Tuple([spaces.Discrete(2), leaf]))
    kind = type(leaf).__name__
    with pytest.raises(mt.Error, match=rf"observation.b.1 is a {kind} .*\['b.1'\]"):
        start(lambda: Sampled(nested))
    with pytest.raises(mt.Error, match=f"action.b.1 is a {kind} space"):
        start(lambda: Sampled(spaces.Discrete(2), nested))
    start(lambda: Sampled(nested), model={"drop_keys": ["b.1"]}).iterate()
