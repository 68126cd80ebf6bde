"""Every adapter reports the numbers in an episode's last info."""

import contextlib
import functools
import os
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from support.games import Turns, Visits
from support.tapes import start
from support.worlds import Clock, vector

from memtape.rollout.infos import numbers_in

MODES = ["NEXT_STEP", "SAME_STEP", "DISABLED"]


class Scored(Clock):
    """Even seeds truncate, and only the two kinds of end that have `cut` or `won` name them."""

    def __init__(self):
        super().__init__((2,), by_seed=True, copies_final=True)

    def reset(self, *, seed=None, options=None):
        observation, _ = super().reset(seed=seed)
        self.truncates = self.shift % 2 == 0
        return observation, {"time": -1, "level": 7}

    def step(self, action):
        *result, _ = super().step(action)
        own = {"cut": np.True_} if self.truncates else {"won": {"by": 2.5}}
        return *result, {"time": self.time, "name": "x", "map": np.ones(3)} | own


def endings(env, ticks=6, **settings):
    """Each report that ends an episode."""
    with contextlib.closing(start(env, **settings)) as trainer:
        envs = trainer.collector.envs
        reports = [envs.reset(0)["default"]]
        for _ in range(ticks):
            actions = {"default": np.zeros((len(reports[-1].waiting), 1), np.float32)}
            reports.append(envs.step(actions, True)["default"])
    ended = [report for report in reports if len(report.terminated) + len(report.truncated)]
    assert ended and not any(r.infos for r in reports if not any(r is e for e in ended))
    return ended


def listed(make):
    return lambda: gym.wrappers.vector.DictInfoToList(make())


ADAPTERS = {"plain": (Scored, {}), "processes": (Scored, {"rollout": {"processes": 1}})}
ADAPTERS |= {mode: (vector(Scored, 3, mode), {}) for mode in MODES}
ADAPTERS |= {f"{mode} list": (listed(vector(Scored, 3, mode)), {}) for mode in MODES}
ADAPTERS["async"] = (vector(Scored, 3, "SAME_STEP", "shared"), {})


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_infos_follow_the_terminated_and_then_the_truncated(adapter, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    env, settings = ADAPTERS[adapter]
    for report in endings(env, envs=3, **settings):
        assert (report.terminated.tolist(), report.truncated.tolist()) == ([1], [0, 2])
        assert report.infos == [{"time": 2, "won/by": 2.5}, *[{"time": 2, "cut": 1}] * 2]


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize("outside", [False, True])
def test_episode_statistics_arrive(mode, outside):
    def inner():
        return Clock() if outside and mode else gym.wrappers.RecordEpisodeStatistics(Clock())

    def make():
        env = vector(inner, 2, mode)() if mode else inner()
        return gym.wrappers.vector.RecordEpisodeStatistics(env) if outside and mode else env

    infos = endings(make, 2)[0].infos
    assert [(info["episode/r"], info["episode/l"]) for info in infos] == [(3, 2)] * 2


@pytest.mark.parametrize(
    "env", [Clock, "memtape/CueRecall-v0", *(vector(Clock, 2, m) for m in MODES)]
)
def test_no_number_gives_no_list(env):
    assert all(report.infos == [] for report in endings(env, 51))


class ScoredTurns(Turns):
    def observe(self, agent):
        self.infos[agent] = {"acted": self.acted[agent]} if agent != "b" else {}
        return super().observe(agent)


class ScoredVisits(Visits):
    def results(self):
        *rest, infos = super().results()
        return *rest, {a: {"acted": self.acted[a]} if a != "b" else {} for a in infos}


@pytest.mark.parametrize("truncates", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        functools.partial(ScoredTurns, "abac"),
        functools.partial(ScoredVisits, {"a": (0, 2), "b": (0, 2), "c": (1, 2)}),
    ],
)
def test_each_agent_brings_its_own_info(make, truncates):
    report = endings(functools.partial(make, truncates=truncates), envs=1)[0]
    by_slot = dict(zip([*report.terminated, *report.truncated], report.infos, strict=True))
    assert by_slot == {0: {"acted": 2}, 1: {}, 2: {"acted": 1}}


def test_what_counts_as_a_number():
    numbers = {"a": True, 3: np.int8(2), "c": np.array([0.5]), "d": torch.tensor(4.0)}
    info = numbers | {"e": "1", "f": None, "g": [1], "h": np.ones(2), "i": 1j, "j": 10**400}
    info |= {"action_mask": np.ones(1), "text": np.array("5"), "deep": {"er": {"x": 1}}}
    info["deep"]["cycle"] = info
    assert numbers_in(info) == {"a": 1, "3": 2, "c": 0.5, "d": 4, "deep/er/x": 1}
