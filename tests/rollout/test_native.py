"""An id gives the task that `gym.make` gives, with every argument that it takes."""

import contextlib

import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec
from support.tapes import collect, column, start
from support.worlds import Clock

import memtape as mt
from memtape.analysis.explain.report import explain
from memtape.rollout.vector import VectorEnvs
from memtape.settings.resolve import resolve


def clipped(num_envs, **_):
    """Like ale-py's, it has the spaces of the plain form and other rewards."""
    return gym.wrappers.vector.ClipReward(gym.vector.SyncVectorEnv([Clock] * num_envs), 0, 1)


@pytest.fixture(autouse=True)
def ids(monkeypatch):
    pole = gym.spec("CartPole-v1")
    for spec in (
        EnvSpec("Clock-v0", Clock, vector_entry_point=clipped),
        EnvSpec("OnlyVector-v0", vector_entry_point=clipped),
        EnvSpec("Endless-v0", pole.entry_point, vector_entry_point=pole.vector_entry_point),
    ):
        monkeypatch.setitem(gym.registry, spec.id, spec)


@pytest.mark.parametrize(
    ("env", "native", "rewards"),
    [
        ("Clock-v0", True, {1, 2}),
        ("Clock-v0", False, {1, 2}),
        ("Clock-v0", "always", {1}),
        ("OnlyVector-v0", True, {1}),
    ],
)
def test_an_unknown_native_form_is_used_only_on_request(env, native, rewards):
    assert set(column(collect(start(env, rollout={"native": native}), 1), "reward")) == rewards


def test_subprocesses_do_not_change_the_task():
    with pytest.raises(mt.Error, match="may be another task"):
        start("Clock-v0", rollout={"native": "always", "processes": 1})


@pytest.mark.parametrize(
    ("native", "text"), [(True, "as gym.make gives it"), ("always", "native vector form, which")]
)
def test_explain_says_which_form(native, text):
    rollout = {"native": native, "envs": 2, "steps": 4}
    assert text in str(explain(resolve({"env": "Clock-v0", "rollout": rollout}))["Policy"])


@pytest.mark.parametrize("limit", [None, -1, 3])
@pytest.mark.parametrize("checker", [{}, {"disable_env_checker": False}])
@pytest.mark.parametrize(
    "env", ["CartPole-v1", "Endless-v0", "memtape/StatelessCartPole-v0", "memtape/TMaze-v0"]
)
def test_the_time_limit_is_that_of_gym_make(env, limit, checker):
    args = {"max_episode_steps": limit} | checker
    with contextlib.closing(start(env, env_args=args)) as trainer:
        envs = trainer.collector.envs
        assert isinstance(envs, VectorEnvs)
        found = getattr(envs._env, "max_episode_steps", None) or envs._env._limit
    assert found == (gym.make(env, **args).spec.max_episode_steps or 2**31 - 1)


@pytest.mark.parametrize("mode", ["human", "rgb_array_list"])
def test_a_render_mode_that_only_gym_make_has_is_kept(mode):
    envs = start("CartPole-v1", env_args={"render_mode": mode})._envs
    assert [env.render_mode for env in envs._envs] == [mode] * 2


@pytest.mark.parametrize(
    "args", [{"max_episode_steps": 0}, {"max_episode_steps": -2}, {"num_envs": 4}, {"wrappers": []}]
)
def test_what_gym_make_refuses_is_refused(args):
    with pytest.raises(mt.EnvError, match=next(iter(args))):
        start("CartPole-v1", env_args=args)
