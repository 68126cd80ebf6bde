"""However a policy is reached, it takes the same actions."""

import gymnasium as gym
import numpy as np
import onnxruntime
import optree
import pytest
import torch
from gymnasium import spaces
from support.learners import settings_for
from support.runs import History
from torch import nn

import memtape as mt

OBSERVATIONS = {
    "box": spaces.Box(-1, 1, (3,)),
    "clock": spaces.Box(1.7e9, 1.7e9 + 1, (2,), np.float64),
    "tiny": spaces.Box(0, 1e-6, (2,)),
    "keys": spaces.Dict([("b", spaces.Box(-1, 1, (1,))), ("a", spaces.Box(-1, 1, (1,)))]),
    "mixed": spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(0, 255, (5, 5, 1), np.uint8)]),
}
ACTIONS = {
    "choice": spaces.Discrete(4),
    "masked": spaces.Discrete(4),
    "pair": spaces.MultiDiscrete([2, 3]),
    "push": spaces.Box(-2, 1, (2,)),
}
MEMORIES = ["none", "stack", "lstm", "gru", "attention", "graph", "ffm", "hybrid", History]
LENGTH, PLAYED = 6, []


class World(gym.Env):
    """It notes each step in `PLAYED`. Its masks are in the info."""

    def __init__(self, seen, acted, flipped=False):
        space, self.action_space, self.masked = (
            OBSERVATIONS[seen],
            ACTIONS[acted],
            acted == "masked",
        )
        self.observation_space = space
        if flipped and seen == "keys":
            self.observation_space = spaces.Dict([*space.items()][::-1])
        self.draw = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.reward = LENGTH, None
        return self.observe()

    def observe(self):
        self.draw.seed(int(self.np_random.integers(2**30)))
        self.seen, self.mask = self.draw.sample(), None
        if self.masked:
            self.mask = self.np_random.permutation(np.int8([1, 1, 0, 0]))
        return self.seen, {"action_mask": self.mask} if self.masked else {}

    def step(self, action):
        PLAYED.append((self.seen, self.reward, self.mask, action))
        self.left, self.reward = self.left - 1, float(self.np_random.normal())
        observation, info = self.observe()
        return observation, self.reward, not self.left, False, info


class Tempered(mt.Encoder):
    output_size = 8

    def __init__(self, input_size):
        super().__init__()
        self.layer, self.gain, self.shift = nn.Linear(input_size, 8), 1.0, torch.randn(8)

    def forward(self, features, observation, views):
        return (self.gain * self.layer(features) + self.shift).tanh()


def demonstrations(task):
    env = World(**task)
    env.action_space.seed(0)
    for seed in range(8):
        env.reset(seed=seed)
        PLAYED.clear()
        rewards = [env.step(env.action_space.sample(env.mask))[1] for _ in range(LENGTH)]
        seen, _, _, actions = map(list, zip(*PLAYED, strict=True))
        yield {"observations": seen, "actions": actions, "rewards": rewards}


def exported(path, steps):
    session = onnxruntime.InferenceSession(path)
    kinds = {"float": "f", "double": "d"}
    dtypes = {p.name: kinds.get(p.type[7:-1], p.type[7:-1]) for p in session.get_inputs()}
    feed = {
        p.name: np.zeros([n if isinstance(n, int) else 0 for n in p.shape], dtypes[p.name])
        for p in session.get_inputs()
    }
    for seen, reward, mask, _ in steps:
        paths, leaves, _ = optree.tree_flatten_with_path({"observation": seen})
        given = {".".join(map(str, path)): x for path, x in zip(paths, leaves, strict=True)}
        given |= {"reward": reward or 0, "action_mask": mask}
        feed |= {name: np.array(x, dtypes[name]) for name, x in given.items() if name in feed}
        outputs = dict(
            zip([p.name for p in session.get_outputs()], session.run(None, feed), strict=True)
        )
        feed |= {name[5:]: x for name, x in outputs.items() if name.startswith("next_")}
        yield outputs["action"]


def cases(count):
    """Each list is gone round in its own order, so every entry comes up."""
    draw = np.random.default_rng(22)
    lists = ["ppo", "dqn", "sac", "bc"], MEMORIES, list(OBSERVATIONS), list(ACTIONS)
    picks = [np.concatenate([draw.permutation(len(x)) for _ in range(count)]) for x in lists]
    for index in range(count):
        algorithm, memory, seen, acted = (
            x[own[index]] for x, own in zip(lists, picks, strict=True)
        )
        acted = {"sac": "push", "dqn": acted.replace("push", "masked")}.get(algorithm, acted)
        name = "-".join([algorithm, getattr(memory, "__name__", memory), seen, acted])
        marks = [pytest.mark.slow] * (index >= len(MEMORIES))
        yield pytest.param(index, algorithm, memory, seen, acted, id=name, marks=marks)


@pytest.mark.parametrize(("seed", "algorithm", "memory", "seen", "acted"), cases(40))
def test_every_route_gives_the_same_actions(seed, algorithm, memory, seen, acted, tmp_path):
    draw, task = np.random.default_rng(seed), {"seen": seen, "acted": acted}
    model = {"previous_reward": bool(draw.integers(2)), "previous_action": bool(draw.integers(2))}
    own = {"encoder": Tempered} if seed % 3 == 0 else {}
    model |= own or {"activation": str(draw.choice(["tanh", "relu", "gelu"]))}
    settings = settings_for(algorithm, World, memory=memory, model=model, seed=seed)
    settings |= {"env_args": task} | (
        {"data": [*demonstrations(task)]} if algorithm == "bc" else {}
    )

    def anneal(metrics, run):
        run.policy.actor.encoder.gain = 1 + metrics["iteration"]

    run = mt.Run(**settings)
    run.train(96, callback=anneal if own else None)
    with torch.no_grad():  # So that a wrong input changes the action.
        for parameter in run.policy.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    run.save(tmp_path / "run")
    PLAYED.clear()
    run.evaluate(1)
    steps = list(PLAYED)
    other = {"sac": "sac", "ppo": "ppo" if acted in ("push", "pair") else "dqn"}.get(
        algorithm, "ppo"
    )
    classes = {"model": own} | ({"memory": memory} if memory is History else {})
    weights = {"weights": tmp_path / "run", "algorithm": other, "seed": 99, **classes}
    agents = {
        "agent": run.agent(),
        "loaded": mt.load(tmp_path / "run"),
        "resumed": mt.Run.resume(tmp_path / "run", env_args={"flipped": True}).agent(),
        "weights": mt.Run(World, env_args=task | {"flipped": True}, **weights).agent(),
    }
    agents["loaded"].export(tmp_path / "policy.onnx")
    found = {
        name: [agent.act(x, reward, mask=mask) for x, reward, mask, _ in steps]
        for name, agent in agents.items()
    }
    found["export"] = list(exported(tmp_path / "policy.onnx", steps))
    assert len(steps) == LENGTH
    for name, actions in found.items():
        np.testing.assert_allclose(actions, [step[3] for step in steps], atol=2e-3, err_msg=name)
