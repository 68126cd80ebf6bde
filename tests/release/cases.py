"""The cases in `data/`. Stored runs name this module's classes, so those stay as they are."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import memtape as mt


class World(gym.Env):
    """Pays for recalling the sign of the first position. Episodes end after 3 to 12 steps."""

    def __init__(self, action="box", image=False, mask=False, dtype="float32"):
        box = spaces.Box(-2, 2, (2,))
        self.action_space = {
            "box": box,
            "discrete": spaces.Discrete(3),
            "nested": spaces.Dict(
                move=spaces.Tuple([spaces.Discrete(3, start=-1), box]),
                dials=spaces.MultiDiscrete([2, 3]),
                switches=spaces.MultiBinary(2),
                count=spaces.Box(0, 4, (1,), np.int64),
            ),
        }[action]
        parts = {"place": spaces.Box(-9, 9, (2,), dtype), "phase": spaces.Discrete(3, start=1)}
        parts |= {"image": spaces.Box(0, 255, (5, 5, 1), np.uint8)} if image else {}
        parts |= {"action_mask": spaces.MultiBinary(3)} if mask else {}
        self.observation_space = spaces.Dict(parts)

    def observe(self):
        parts = {
            "place": self.np_random.uniform(-1, 3, 2).astype(self.observation_space["place"].dtype),
            "phase": 1 + self.time % 3,
            "image": self.np_random.integers(256, size=(5, 5, 1), dtype=np.uint8),
            "action_mask": (np.arange(3) != self.np_random.integers(3)).astype(np.int8),
        }
        return {key: parts[key] for key in self.observation_space}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.length = 0, self.np_random.integers(3, 16)
        observation = self.observe()
        self.sign = np.sign(observation["place"][0] - 1)
        return observation, {}

    def step(self, action):
        self.time += 1
        reward = float(self.sign * spaces.flatten(self.action_space, action)[0]) + 0.5
        return self.observe(), reward, self.time == self.length, self.time == 12, {}


class Pair:
    """Two agents, each in a `World` of its own, until either world's episode ends."""

    possible_agents = ["left", "right"]

    def __init__(self):
        self.worlds = {agent: World() for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.worlds[agent].observation_space

    def action_space(self, agent):
        return self.worlds[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.worlds)
        return {agent: world.reset(seed=seed)[0] for agent, world in self.worlds.items()}, {}

    def step(self, actions):
        results = [world.step(actions[agent]) for agent, world in self.worlds.items()]
        columns = [dict(zip(self.worlds, own, strict=True)) for own in zip(*results, strict=True)]
        self.agents = [] if any(any(result[2:4]) for result in results) else self.agents
        return tuple(columns)

    def close(self):
        pass


def demonstrations():
    world, episodes = World(), []
    world.action_space.seed(0)
    for seed in range(12):
        seen, actions = [world.reset(seed=seed)[0]], []
        for _ in range(3):
            actions.append(world.action_space.sample())
            seen.append(world.step(actions[-1])[0])
        episodes.append({"observations": seen, "actions": actions, "rewards": [1.0] * 3})
    return episodes


def tagged(pair, table, names):
    """Works only if each argument comes back from the saved settings with its type."""
    assert pair == (1, (2.5, "x")) and names == {1: "one", (2, 3): [4]}
    assert table.dtype == np.int16 and table.tolist() == [[1, 2], [3, 4]]
    return World()


class Graph(mt.Cell):
    """Its state grows, and holds a sparse matrix and plain Python values."""

    def __init__(self, input_size):
        super().__init__()
        self.output_size = input_size
        self.mix = nn.Linear(2 * input_size, input_size)

    def initial_state(self):
        nodes = torch.zeros(0, self.output_size)
        return {"nodes": nodes, "edges": torch.zeros(0, 0).to_sparse(), "seen": ()}

    def step(self, x, state):
        t, nodes = len(state["seen"]), torch.cat([state["nodes"], x[None]])
        edges = torch.zeros(t + 1, t + 1)
        edges[:t, :t], edges[t, t // 2] = state["edges"].to_dense(), 1
        y = self.mix(torch.cat([x, (edges @ nodes)[t]])).tanh()
        return y, {"nodes": nodes, "edges": edges.to_sparse(), "seen": (*state["seen"], t)}


class Encoder(mt.Encoder):
    output_size = 4
    views = {"before": mt.View("action", [-2, -1])}

    def __init__(self, input_size):
        super().__init__()
        self.layer = nn.Linear(input_size + 4, 4)

    def forward(self, features, observation, views):
        return self.layer(torch.cat([features, views["before"].flatten(1)], 1)).tanh()


class Head(mt.Head):
    def __init__(self, input_size, output_size):
        super().__init__()
        self.layer = nn.Linear(input_size, output_size)

    def forward(self, x):
        return self.layer(x)


class PredictReward(mt.Loss):
    def __init__(self, memory_size):
        super().__init__()
        self.layer = nn.Linear(memory_size, 1)

    def forward(self, batch):
        return 0.3 * (self.layer(batch.recalled)[:, 0] - batch.rewards).square().mean()


def tiny(memory="gru", env=f"{__name__}:World", **given):
    memory = {"kind": memory} if isinstance(memory, str) else memory
    if memory["kind"] not in ("none", "stack") and ":" not in memory["kind"]:
        memory = {"size": 4} | memory
    sections = {
        "model": {"encoder": [4]},
        "rollout": {"envs": 3, "steps": 16},
        "ppo": {"epochs": 2, "minibatches": 2, "lr": 0.01},
    }
    sections = {name: keys | given.get(name, {}) for name, keys in sections.items()}
    return {"env": env, "memory": memory, "threads": 1} | given | sections


EDGES = ["back:1", "first", "nearest:1", "topk:2", "salient:1"]

FORMAT_1 = {
    **{kind: tiny(kind) for kind in ["none", "stack", "gru", "mingru", "lru", "ffm", "graph"]},
    "lstm": tiny({"kind": "lstm", "layers": 2}, model={"previous_reward": True}),
    "attention": tiny({"kind": "attention", "window": 3}),
    "whole-attention": tiny({"kind": "attention", "window": "episode", "layers": 2}),
    "learned-edges": tiny({"kind": "graph", "edges": EDGES, "features": ["place"]}),
    "learned-start": tiny({"kind": "lstm", "learned_start": True}),
    "composed": tiny("stack+gru|attention"),
    "cell": tiny(f"{__name__}:Graph"),
    "separate-critic": tiny(
        model={
            "critic": "separate",
            "critic_memory": {"kind": "lstm", "size": 4},
            "critic_keys": ["phase"],
            "policy_head": [4],
            "value_head": [4],
        }
    ),
    "own-parts": tiny(
        model={"encoder": f"{__name__}:Encoder", "policy_head": f"{__name__}:Head"},
        ppo={"losses": [f"{__name__}:PredictReward"]},
    ),
    "nested-actions": tiny(env_args={"action": "nested"}),
    "masks": tiny(env_args={"action": "discrete", "mask": True}),
    "image": tiny(env_args={"image": True}),
    "tagged-arguments": tiny(
        env=f"{__name__}:tagged",
        env_args={
            "pair": (1, (2.5, "x")),
            "table": np.array([[1, 2], [3, 4]], np.int16),
            "names": {1: "one", (2, 3): [4]},
        },
    ),
    "policies": tiny(
        env="pettingzoo:classic/tictactoe-v3",
        policies={
            "learner": {"agents": ["player_1"]},
            "rival": {"agents": ["player_2"], "memory": "none", "frozen": True},
        },
    ),
    "cartpole": tiny(
        "lstm",
        env="memtape/StatelessCartPole-v0",
        ppo={"lr": [[0, 0.01], [400, 0.001]], "kl_penalty": 0.2, "kl_target": 1e-4},
        eval={"every_steps": 48, "episodes": 3},
    ),
}


def other(algorithm, memory="gru", own=None, **given):
    settings = tiny(memory, **given) | {"algorithm": algorithm, algorithm: own or {}}
    del settings["ppo"]
    return settings | ({"rollout": {"envs": 3}} if algorithm == "bc" else {})


REPLAY = {"start_steps": 8, "batch_steps": 32, "replay_ratio": 2, "optimizer": "adam"}
DOUBLES = {"dtype": "float64"}

FORMAT_2 = {
    **{name: FORMAT_1[name] for name in ["graph", "cell", "own-parts", "policies"]},
    "auto": mt.preset(
        "auto",
        env=f"{__name__}:World",
        env_args={"action": "discrete", "mask": True},
        memory={"size": 8, "heads": 2, "window": 4},
        model={"encoder": [4]},
        rollout={"envs": 3, "steps": 16, "overrun": 0},
        threads=1,
    ),
    "best": tiny(rollout={"envs": 8, "steps": 128}, ppo={"lr": 0.3}, seed=3),
    "doubles": tiny("stack+gru", env_args=DOUBLES),
    "own-critics": tiny(
        env=f"{__name__}:Pair",
        model={"critic": "separate", "critic_keys": ["phase"]},
        policies={"left": {}, "right": {"model": {"encoder": [4]}}},
    ),
    "dqn": other("dqn", own=REPLAY, env_args={"action": "discrete", "mask": True}),
    "dqn-windows": other(
        "dqn",
        "stack+attention",
        REPLAY | {"window": 3},
        env_args={"action": "discrete"} | DOUBLES,
    ),
    "sac": other("sac", own=REPLAY | {"q_layers": [4]}, data=demonstrations()),
    "bc": other("bc", data=demonstrations(), eval={"episodes": 2}),
}
