"""Small runs, and the environments and memories that tests of whole runs name."""

import json
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import memtape as mt
from memtape.cli.main import main

CARTPOLE = "memtape/StatelessCartPole-v0"
KINDS = ["none", "stack", "lstm", "gru", "attention", "graph", "ffm", "mingru", "lru"]
#: An iteration of 32 steps.
SMALL = {
    "rollout": {"envs": 4, "steps": 8},
    "ppo": {"epochs": 1, "minibatches": 2},
    "model": {"encoder": [8]},
}
SMALL_FLAGS = (
    f"--algorithm ppo --env {CARTPOLE} --rollout.envs 4 --rollout.steps 8 --ppo.epochs 1 "
    "--memory.size 8"
)
TIMES = "seconds", "steps_per_second"


def small(memory="lstm", env=CARTPOLE, **settings):
    if isinstance(memory, str) and memory not in ("none", "stack"):
        memory = {"kind": memory, "size": 8}
    sections = {key: own | settings.pop(key, {}) for key, own in SMALL.items()}
    return mt.PPO(env, memory=memory, **sections, **settings)


def pushed(memory, env=None, **settings):
    """A run with large weights and a continuous action, in which any difference shows."""
    ppo = small(memory, env or Pushing, **settings)
    ppo.train(64)
    for learner in ppo._trainer.learners.values():
        learner.adam.weights.add_(0.2 * torch.randn_like(learner.adam.weights))
    return ppo


def rows(run, without=TIMES):
    lines = (Path(run) / "metrics.jsonl").read_text().splitlines()
    return [{k: v for k, v in json.loads(line).items() if k not in without} for line in lines]


def tensors(ppo):
    return ppo._trainer.state().tensors


def same_tensors(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def contents(run):
    return {path: path.read_bytes() for path in Path(run).rglob("*") if path.is_file()}


def edit_settings(run, **changes):
    path = Path(run) / "settings.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def command(capsys, *words):
    """The exit status, standard output and standard error. Text is split into words."""
    argv = [w for word in words for w in (word.split() if isinstance(word, str) else [str(word)])]
    status = main(argv)
    return status, *capsys.readouterr()


def wander(count, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, (count, 2)).astype(np.float32)


class Counter(gym.Env):
    """Pays `pay` a step for `length` steps, or for a random number of them, and may fail."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Discrete(2)
    made = 0

    def __init__(self, length=5, pay=1.0, fail_after=None, die_after=None, say=None, extra=None):
        self.length, self.pay, self.fail_after, self.die_after = length, pay, fail_after, die_after
        self.total = 0
        Counter.made += 1
        if say:
            print(say)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.length or int(self.np_random.choice([1, 19]))
        return self.np_random.normal(size=2).astype(np.float32), {}

    def step(self, action):
        self.left, self.total = self.left - 1, self.total + 1
        if self.total == self.fail_after:
            raise RuntimeError("the \x1b[31mgears jammed")
        if self.total == self.die_after:
            os._exit(3)
        return self.np_random.normal(size=2).astype(np.float32), self.pay, not self.left, False, {}


class Pushing(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make(CARTPOLE))
        self.action_space = spaces.Box(-np.inf, np.inf, (1,))

    def step(self, action):
        return self.env.step(int(action[0] > 0))


class Mixed(gym.Env):
    """Nested spaces of every fixed-size kind, with a mask in the observation."""

    action_space = spaces.Dict(
        move=spaces.Discrete(3, start=-1),
        pair=spaces.MultiDiscrete([2, 3]),
        push=spaces.Box(-2, 5, (2,)),
    )
    observation_space = spaces.Dict(
        action_mask=spaces.MultiBinary(8),
        image=spaces.Box(0, 255, (6, 6, 2), np.uint8),
        name=spaces.Text(4),
        parts=spaces.Tuple([spaces.Discrete(3, start=2), spaces.MultiBinary(2)]),
        place=spaces.Box(-3, 3, (2,), np.float64),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        return self._observe(), {}

    def step(self, action):
        return self._observe(), self.np_random.normal(), self.np_random.random() < 0.1, False, {}

    def _observe(self):
        observation = self.observation_space.sample()
        observation["action_mask"][self.np_random.integers([0, 3, 5], [3, 5, 8])] = 1
        return observation


class Items(Counter):
    observation_space = spaces.Sequence(spaces.Box(-1, 1, (2,)), stack=True)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0][None], {}

    def step(self, action):
        observation, *rest = super().step(action)
        return np.tile(observation, (self.left, 1)), *rest


class Duel:
    """Two agents in parallel, who earn 1 and 2 a step for 4 steps."""

    possible_agents = ["red", "blue"]

    def observation_space(self, agent):
        return Counter.observation_space

    def action_space(self, agent):
        return Counter.action_space

    def reset(self, seed=None, options=None):
        self.agents, self.left = list(self.possible_agents), 4
        return dict.fromkeys(self.agents, np.ones(2, np.float32)), {}

    def step(self, actions):
        self.left -= 1
        seen = dict.fromkeys(self.agents, np.full(2, self.left, np.float32))
        ended = dict.fromkeys(self.agents, not self.left)
        self.agents = self.agents if self.left else []
        return seen, {"red": 1.0, "blue": 2.0}, ended, {}, {}

    def close(self):
        pass


class History(mt.Cell):
    def __init__(self, input_size):
        super().__init__()
        self.output_size = input_size

    def initial_state(self):
        return torch.zeros(0, self.output_size)

    def step(self, x, state):
        state = torch.cat([state, x[None]])
        return state.mean(0), state


class Chain(History):
    """Its state holds a sparse matrix, a number and a tuple."""

    def initial_state(self):
        return {
            "links": torch.zeros(0, 0).to_sparse(),
            "count": 0,
            "kept": (super().initial_state(),),
        }

    def step(self, x, state):
        count, nodes = state["count"] + 1, torch.cat([state["kept"][0], x[None]])
        links = (state["links"].to_dense().sum() + torch.eye(count)).clamp(max=2).to_sparse()
        y = torch.sparse.mm(links, nodes)[-1] / count
        return y, {"links": links, "count": count, "kept": (nodes,)}


class Viewer(mt.Cell):
    """A batched cell with a state that does not start at zero, and views of each kind."""

    batched = True
    views = {
        "actions": mt.View("action", "-3:-1", pad="first"),
        "reward": mt.View("reward", -2),
        "seen": mt.View("observation", [-2, 0]),
    }

    def __init__(self, input_size, view_sizes):
        super().__init__()
        self.output_size = 6
        width = input_size + 3 * view_sizes["actions"] + 1 + 2 * view_sizes["seen"]
        self.cell = torch.nn.GRUCell(width, 6)

    def initial_state(self):
        return torch.ones(6)

    def step(self, x, state, views):
        seen = [views["actions"].flatten(1), views["reward"], views["seen"].flatten(1)]
        state = self.cell(torch.cat([x, *seen], 1), state)
        return state, state


class Forgetful(History):
    """It hides its state on the module."""

    calls = 0

    def step(self, x, state):
        self.calls += 1
        return x * self.calls, state
