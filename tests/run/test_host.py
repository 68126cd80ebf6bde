"""A run and the program around it leave each other alone."""

import contextlib
import copy
import multiprocessing
import os
import random
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
from support.learners import Walk, each_algorithm, mostly_slow, small_run
from support.runs import History, same_tensors, small, tensors, wander
from torch import nn

import memtape as mt
from memtape.ops.context import plan_threads
from memtape.ops.linear import Dense


class Dice(Walk):
    """It draws from every global generator, and when it is made too."""

    def __init__(self, **args):
        super().__init__(**args)
        self.shift = np.random.normal() + random.gauss(0, 1)

    def observe(self):
        drawn = [np.random.normal() + self.shift, random.gauss(0, 1) + float(torch.rand(()))]
        return np.array(drawn, np.float32)


class Plain(mt.Encoder):
    output_size = 8

    def __init__(self, input_size):
        super().__init__()
        self.layer = nn.Linear(input_size, 8)

    def forward(self, features, observation, views):
        return self.layer(features) + torch.zeros(8)


def generators():
    numpy = np.random.get_state(legacy=False)
    return str(numpy), random.getstate(), torch.get_rng_state().tolist()


def trained(algorithm="ppo", env=Dice, **settings):
    with small_run(algorithm, env, **settings) as run:
        run.train(96)
        return tensors(run), run.evaluate(3).episode_returns


def same(a, b):
    return same_tensors(a[0], b[0]) and a[1] == b[1]


@each_algorithm
def test_a_seed_gives_the_same_run_when_environments_draw_from_global_generators(algorithm):
    first = trained(algorithm)
    np.random.normal(), random.gauss(0, 1), torch.rand(1)
    before = generators()
    assert same(first, trained(algorithm)) and generators() == before
    assert not same(first, trained(algorithm, seed=1))


def test_and_in_subprocesses_which_draw_other_numbers_than_each_other():
    def env():
        return gym.wrappers.TransformReward(
            gym.make("CartPole-v1", max_episode_steps=2),
            lambda _: np.random.random() + random.random(),
        )

    with small("none", env, rollout={"envs": 2, "processes": 2}) as a:
        returns = a.train(16).episode_returns
    with small("none", env, rollout={"envs": 2, "processes": 2}) as b:
        assert b.train(16).episode_returns == returns and len(set(returns)) == 8


def test_the_global_generators_are_resumed(tmp_path):
    whole = small_run("ppo", Dice)
    whole.train(64, out=tmp_path)
    whole.close()
    resumed = mt.Run.resume(tmp_path)
    whole.iterate(), resumed.iterate()
    assert same_tensors(tensors(whole), tensors(resumed))


def test_a_host_may_use_another_bit_generator():
    usual, expected = np.random.get_bit_generator(), trained()
    np.random.set_bit_generator(own := np.random.PCG64(0))
    try:
        assert same(trained(), expected) and np.random.get_bit_generator() is own
    finally:
        np.random.set_bit_generator(usual)


def test_runs_in_threads_keep_their_seeds():
    alone, before = [trained(seed=seed) for seed in range(3)], generators()
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda seed: trained(seed=seed), range(3)))
    assert all(map(same, alone, together)) and generators() == before


def test_an_environment_that_waits_for_a_thread_that_loads_an_agent_does_not_hang(monkeypatch):
    monkeypatch.setattr("memtape.ops.context._TURN_SECONDS", 0.01)
    opponent = small()

    def env():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(opponent.agent).result()
        return Walk()

    with pytest.warns(mt.Diagnostic, match="another thread has held the global generators"):
        small_run("ppo", env, rollout={"envs": 1})


@contextlib.contextmanager
def doubles():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


MODES = {
    "autocast": lambda: torch.autocast("cpu"),
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "float64": doubles,
    "device": lambda: torch.device("meta"),
    "numpy errors": lambda: np.errstate(all="raise"),
}


def modes():
    return (
        *(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()),
        *(torch.is_autocast_enabled("cpu"), torch.get_default_device(), np.geterr()),
    )


@mostly_slow()
def test_the_hosts_modes_change_nothing_and_are_not_changed(algorithm, tmp_path):
    def use(folder):
        with small_run(algorithm, model={"encoder": Plain}) as run:
            run.train(64, out=folder)
            agents = run.agent(), mt.load(folder)
            mt.Run.resume(folder).train(96)
            actions = [np.ravel(agent.act(x)).tolist() for x in wander(4) for agent in agents]
            return tensors(run), (run.evaluate(2).episode_returns, actions)

    expected = use(tmp_path / "usual")
    for name, mode in MODES.items():
        with mode():
            before, found = modes(), use(tmp_path / name)
            assert modes() == before, name
        assert same(found, expected), name


@pytest.mark.parametrize("memory", ["lstm", History])
def test_threads_share_an_agent(memory):
    run = small_run("ppo", memory=memory, env_args={"continuous": True})

    def play(agent, env):
        actions = []
        for step, observation in enumerate(wander(60, env)):
            actions += agent.act_batch([observation], envs=[env])
            if step % 25 == 24:
                agent.reset(env)
        return actions

    alone, shared = [play(run.agent(), env) for env in range(3)], run.agent()
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_allclose(list(pool.map(play, [shared] * 3, range(3))), alone, atol=1e-6)
    assert copy.deepcopy(shared).act([1, 1]) == shared.act([1, 1])


class Picture(Walk):
    observation_space = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)

    def observe(self):
        return np.zeros((32, 32, 3), np.uint8)


@pytest.mark.parametrize(
    ("own", "built_in", "expected"),
    [(0, 400, (3, 1)), (100, 0, (3, 1)), (400, 100, (1, 3)), (400, 500, (3, 1))],
)
def test_threads_go_to_pytorch_if_it_has_most_of_many_weights(own, built_in, expected):
    modules = [kind(n, n) for kind, n in ((torch.nn.Linear, own), (Dense, built_in)) if n]
    assert plan_threads(3, modules) == expected


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_trains_after_its_parent_has_used_threads():
    old = small_run("ppo", Picture, threads=2)
    old.train(32)

    def child():
        old.train(64), old.agent().act(Picture().observe())
        small_run("ppo", Picture, threads=2).train(32)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0
