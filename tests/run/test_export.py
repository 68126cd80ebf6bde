import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from support import own_memories as own
from support.runs import Chain, History, Mixed, Pushing, Viewer, pushed, small, wander

import memtape as mt
from memtape.agent.export import step as one_step
from memtape.agent.export.onnx import export
from memtape.kernels.jit import eager
from memtape.memory.export.carry import Carry
from memtape.ops.switch import switches_in
from memtape.policy.policy import Policy
from memtape.settings.resolve import resolve

GRAPH = {"kind": "graph", "size": 8}
#: Each memory, and whether its state grows without bound.
MEMORIES = {
    "lstm": ({"kind": "lstm", "size": 8, "layers": 2, "learned_start": True}, False),
    "gru": ("gru", False),
    "attention": ({"kind": "attention", "size": 8, "window": 5, "layers": 2}, False),
    "whole attention": ({"kind": "attention", "size": 8, "window": "episode"}, True),
    "graph": (GRAPH | {"edges": ["back:1", "back:3"], "aggregate": "mean"}, False),
    "every rule": (
        GRAPH | {"edges": ["first", "back:1", "nearest:2", "radius:0.05", "topk:2", "salient:3"]},
        True,
    ),
    "cosine and all": (
        {
            "kind": "graph",
            "size": 8,
            "layers": 1,
            "edges": ["nearest:1", "all"],
            "metric": "cosine",
        },
        True,
    ),
    "composed": ({"kind": "stack+ffm|mingru|none+lru", "size": 8, "pad": "zeros"}, False),
    "growing cell": ({"kind": History}, True),
    "batched cell": ({"kind": Viewer}, False),
}


class Client:
    """What a user writes: zeros at an episode's start, then each step's own state."""

    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)
        self.ports = {port.name: port for port in self.session.get_inputs()}
        self.reset()

    def reset(self):
        self.state = {
            name: np.zeros(
                [size if isinstance(size, int) else 0 for size in port.shape],
                np.int64
                if "int64" in port.type
                else np.uint8
                if "uint8" in port.type
                else np.float32,
            )
            for name, port in self.ports.items()
            if name.startswith("state.")
        }

    def act(self, **inputs):
        names = [port.name for port in self.session.get_outputs()]
        inputs = {name: np.asarray(value) for name, value in inputs.items() if name in self.ports}
        outputs = dict(zip(names, self.session.run(None, inputs | self.state), strict=True))
        self.state = {name: outputs[f"next_{name}"] for name in self.state}
        return outputs


def slow_among(names, *slow):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in slow)) for name in names]


@pytest.mark.parametrize("name", slow_among(MEMORIES, "gru", "whole attention", "cosine and all"))
def test_an_export_fed_its_own_state_matches_the_agent(tmp_path, name):
    memory, grows = MEMORIES[name]
    agent = pushed(memory).agent()
    export(agent._policy, tmp_path / "policy.onnx")
    client = Client(tmp_path / "policy.onnx")
    for step, observation in enumerate(wander(100, seed=1)):
        if step == 60:
            agent.reset(), client.reset()
        action = client.act(observation=observation, reward=np.float32(step % 3))["action"]
        np.testing.assert_allclose(action, agent.act(observation, step % 3), atol=2e-4, rtol=1e-4)
    assert any(name.startswith("state.memory") for name in client.ports)
    assert grows == any(isinstance(n, str) for port in client.ports.values() for n in port.shape)


@pytest.mark.parametrize(
    ("kind", "is_on", "ports"),
    [
        ("lstm+gru|mingru", True, "0.0.h 0.0.c 1.0.0.h 1.1.0.h"),
        ("lru|ffm+attention+graph", True, "0.0.0.h 0.1.h 1.0.rows 2.0.nodes 2.1.nodes"),
        ("hybrid", True, "0.0.gru.0.h 0.0.rows 0.1 1 1.marks"),
        ("hybrid", False, "0.0.gru.0.h"),
    ],
)
@torch.no_grad()
def test_built_in_memories_keep_the_names_of_their_ports(kind, is_on, ports):
    model = {"joint_actions": 9, "action_marks": "auto", "previous_action": False}
    settings = resolve({"env": "unused", "memory": kind, "model": model})
    both = spaces.Box(0, 1, (2,)), spaces.MultiDiscrete([3, 3])
    policy, carry = Policy(*both, settings.model, settings.memory, {}), Carry({}, {})
    for switch in switches_in(policy):
        switch.decide(is_on)
    with eager():
        one_step.step(policy, one_step.blank_inputs(policy, False, False), carry)
    found = {name for name in carry.after if name.startswith("memory")}
    assert found == {f"memory.{port}" for port in ports.split()}


def test_nested_spaces_masks_and_noise(tmp_path):
    memory = {"kind": "stack+gru", "pad": "zeros", "size": 8}
    model = {"drop_keys": ["name"], "previous_reward": True}
    agent, env = pushed(memory, Mixed, model=model).agent(), Mixed()
    export(agent._policy, tmp_path / "policy.onnx", noise=True)
    client, generator = Client(tmp_path / "policy.onnx"), np.random.default_rng(5)
    seen, reward = env.reset(seed=0)[0], 0.0
    for _ in range(30):
        inputs = {
            "observation.image": seen["image"],
            "observation.parts.0": seen["parts"][0],
            "observation.parts.1": seen["parts"][1].astype(np.float32),
            "observation.place": seen["place"].astype(np.float32),
            "action_mask": seen["action_mask"].astype(bool),
            "reward": np.float32(reward),
        }
        before, noise = client.state, np.float32(generator.gumbel(size=10))
        noisy = client.act(**inputs, noise=noise)
        logits, means, spreads = np.split(noisy["parameters"], [8, 10])
        assert noisy["action.move"] == (logits + noise[:8])[:3].argmax() - 1
        push = 1.5 + 3.5 * (means + noise[8:] * np.exp(spreads))
        np.testing.assert_allclose(noisy["action.push"], push.clip(-2, 5), atol=1e-4)

        client.state = before
        outputs, action = client.act(**inputs, noise=0 * noise), agent.act(seen, reward)
        assert {key: outputs[f"action.{key}"][()] for key in action} in env.action_space
        for key in action:
            np.testing.assert_allclose(outputs[f"action.{key}"], action[key], atol=1e-3)
        seen, reward, *_ = env.step(action)


def previous(step):
    return [step - 1] if step else []


class Sorting(mt.Memory):
    output_size = 8

    def forward(self, x, segments, state):
        return x * float(np.sort(segments.steps)[0]), state


class Named(History):
    def initial_state(self):
        return "start"

    def step(self, x, state):
        return x, state


class Branching(History):
    def step(self, x, state):
        return (x if x.sum() > 0 else -x), state


class Late(History):
    def step(self, x, state):
        return super().step(x if state.shape[0] < 500 else -x, state)


class Rare(History):
    """The branch that tracing takes is wrong for one step only."""

    def step(self, x, state):
        return super().step(x + 1 if state.shape[0] == 0 else x, state)


class Widening(History):
    def initial_state(self):
        return torch.zeros(1, self.output_size)


class Whole(History):
    views = {"all": mt.View("observation", "episode")}

    def step(self, x, state, views):
        return x, state


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"memory": {"kind": Named}}, "the memory Named cannot be exported: memory is a str"),
        ({"memory": {"kind": Sorting}}, "the memory Sorting cannot be exported.*numpy.sort"),
        ({"memory": {"kind": Branching}}, "Branching cannot be exported"),
        ({"memory": {"kind": Late}}, "Late cannot be exported.*size of its state"),
        ({"memory": {"kind": Rare}}, "Rare cannot be exported: its export differs"),
        ({"memory": {"kind": Widening}}, r"Widening.*from float32 \[1, 8\] to float32 \[2, 8\]"),
        ({"memory": {"kind": Whole}}, "the view 'all' cannot be exported"),
        ({"memory": GRAPH | {"edges": [previous]}}, "the edge rule .*previous cannot be exported"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(mt.Error, match=message):
        export(small(**settings).agent()._policy, tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


class Frozen(mt.Encoder):
    output_size = 8

    def __init__(self, input_size):
        super().__init__()
        parts = torch.nn.Linear(input_size, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout()
        self.backbone = torch.nn.Sequential(*parts).eval()

    def forward(self, features, observation, views):
        return self.backbone(features)


def test_exporting_changes_no_mode_and_no_weight(tmp_path):
    policy = small(model={"encoder": Frozen}).agent()._policy

    def look():
        weights = [tensor.tolist() for tensor in policy.state_dict().values()]
        return [module.training for module in policy.modules()], weights

    before = look()
    export(policy, tmp_path / "policy.onnx")
    assert look() == before


def assert_export_follows(memory, path, steps):
    agent = small({"kind": memory}, Pushing).agent()
    with torch.no_grad():  # Large weights, in which any difference shows.
        for parameter in agent._policy.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    export(agent._policy, path / "policy.onnx")
    client, actions = Client(path / "policy.onnx"), []
    for observation in wander(steps, seed=1):
        actions.append(client.act(observation=observation, reward=np.float32(0))["action"])
        np.testing.assert_allclose(actions[-1], agent.act(observation, 0), atol=2e-4, rtol=1e-4)
    assert np.std(actions) > 0.01
    return client.state


def test_the_sparse_cell_matches_its_agent_over_1000_steps(tmp_path, example):
    state = assert_export_follows(example("sparse_cell").SparseGraph, tmp_path, 1000)
    assert state["state.memory.1.shape"].tolist() == [1000, 1000]
    assert state["state.memory.1.indices"].shape == (1998, 2)


@pytest.mark.parametrize(
    "memory",
    [
        own.WithOps,
        *(
            pytest.param(memory, marks=pytest.mark.slow)
            for memory in (own.WithLeaves, own.WithSparse, own.Transitions, Chain)
        ),
    ],
)
def test_a_users_memory_matches_its_agent(tmp_path, memory):
    assert_export_follows(memory, tmp_path, 150)
