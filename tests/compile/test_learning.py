"""The compiled paths against plain PyTorch, on whole iterations."""

import threading
import weakref

import numpy as np
import optree
import pytest
import torch
from gymnasium import spaces
from support.compare import assert_all_close
from support.tapes import collect, column, whole_batch
from support.worlds import Flat, Sampled

import memtape as mt
from memtape.compile.passes import Pass
from memtape.kernels import jit, threads
from memtape.learn import share
from memtape.learn.adam import Adam
from memtape.learn.share import Share
from memtape.run.trainer import Trainer
from memtape.settings.resolve import resolve

pytestmark = pytest.mark.usefixtures("poisoned")


class Doubled(mt.Head):
    def __init__(self, input_size, output_size):
        super().__init__()
        self.linear = torch.nn.Linear(input_size, output_size)

    def forward(self, x):
        return 2 * self.linear(x)


class Own(mt.Encoder):
    output_size = 7

    def __init__(self, input_size):
        super().__init__()
        self.linear, self.unused = (torch.nn.Linear(input_size, 7) for _ in range(2))

    def forward(self, features, observation, views):
        return self.linear(features).sin()


class Seeing(Own):
    def forward(self, features, observation, views):
        seen = sum(x.reshape(len(x), -1).sum(1) for x in optree.tree_leaves(observation))
        return super().forward(features, observation, views) * seen[:, None].cos()


class Leaky(mt.Cell):
    views = {"earlier": mt.View("observation", "-2:0"), "paid": mt.View("reward", -1)}

    def __init__(self, input_size, view_sizes):
        super().__init__()
        self.output_size, self.rate = 6, torch.nn.Parameter(torch.zeros(6))
        self.linear = torch.nn.Linear(input_size + 3 * view_sizes["earlier"] + 1, 6)

    def initial_state(self):
        return torch.zeros(6)

    def step(self, x, state, views):
        new = self.linear(torch.cat([x, views["earlier"].flatten(), views["paid"]])).tanh()
        return (state := torch.lerp(state, new, self.rate.sigmoid())), state


class Eager(Doubled):
    def forward(self, x):
        return super().forward(x).cumsum(1)


class Small(mt.Loss):
    def __init__(self, memory_size):
        super().__init__()
        self.linear = torch.nn.Linear(memory_size, 1)

    def forward(self, batch):
        weights = next(batch.policy.actor.parameters())
        rest = batch.values.mean() + batch.parameters[:, 0].tanh().mean() + weights.square().mean()
        seen = sum(x.reshape(len(x), -1).sum(1) for x in optree.tree_leaves(batch.observation))
        by_step = (seen + batch.rewards + torch.from_numpy(batch.segments.steps)).cos()
        return (self.linear(batch.recalled)[:, 0].square() * by_step).mean() + rest


class Wide(Flat):
    """Its choices are longer than a vector, and end inside one."""

    def __init__(self):
        super().__init__()
        self.action_space = spaces.MultiDiscrete([17, 40])

    def step(self, action):
        masks = tuple((self.np_random.random(n) < 0.7).astype(np.int8) for n in (17, 40))
        return *super().step((action[0] % 3, [0]))[:4], {"action_mask": masks}


class Grid(Flat):
    def __init__(self):
        super().__init__()
        self.action_space = spaces.MultiDiscrete([3, 7])

    def step(self, action):
        return *super().step((action[0], [0]))[:4], {}


class Cards(Sampled):
    def __init__(self):
        super().__init__(spaces.MultiDiscrete([3] * 20), spaces.Discrete(20))


MODELS = [
    {"env": Cards, "memory": "hybrid"},
    {"env": Grid, "memory": "hybrid", "model": {"joint_actions": 21, "action_marks": True}},
    {"env": Wide, "ppo": {"barrier": 30.0, "entropy": 0.1}},
    {},
    {"env": "memtape/CueRecall-v0", "env_args": {"length": [2, 9]}},
    {"memory": "none", "model": {"encoder": [], "normalize": False, "previous_action": False}},
    {"memory": {"kind": "gru", "size": 21, "layers": 2}, "ppo": {"bptt_steps": 5, "entropy": 0.1}},
    {"model": {"encoder": [9, 17], "policy_head": [5], "value_head": [4], "previous_reward": True}},
    {"model": {"critic": "separate", "critic_memory": "gru", "critic_keys": ["card"]}},
    {"memory": {"learned_start": True, "layers": 2}},
    {"memory": {"learned_start": True}, "ppo": {"kl_penalty": 0.1}},
    {"model": {"encoder": Own}},
    {"model": {"encoder": Own}, "memory": "none"},
    {"model": {"encoder": Own, "value_head": Doubled}},
    {"ppo": {"losses": [Small]}},
    {"ppo": {"losses": [Small]}, "memory": {"learned_start": True}},
    {"memory": Leaky, "ppo": {"context": 4}},
    {"memory": Leaky, "model": {"encoder": Seeing, "value_head": Eager}},
    {"env": Wide, "ppo": {"kl_penalty": 0.3, "context": 4}},
    {"ppo": {"losses": [Small]}, "model": {"critic": "separate", "encoder": Own}},
    {"ppo": {"context": 4}},
    {"memory": "stack+lstm"},
    {"memory": "mingru", "model": {"critic": "separate", "critic_memory": "lstm"}},
    {"memory": "graph", "model": {"encoder": Own}},
    {"memory": "hybrid", "model": {"encoder": Seeing}, "ppo": {"context": 4}},
    {"memory": "stack+gru", "model": {"encoder": Seeing}},
    {"memory": "stack+gru", "model": {"activation": "gelu"}},
    {"memory": {"kind": "graph", "edges": ["back:3", "first"], "aggregate": "mean", "size": 5}},
    {"memory": {"kind": "attention", "window": 3, "layers": 2, "size": 6}},
    {"memory": "lru+ffm", "ppo": {"bptt_steps": 3}},
    {"memory": "ffm", "ppo": {"context": "episode", "losses": [Small]}},
    {"memory": "hybrid", "ppo": {"horizons": [0.0, 0.5], "barrier": 30.0, "context": 4}},
    {"memory": "hybrid", "ppo": {"horizons": [0.5], "losses": [Small]}},
]


def counting(method, calls):
    return lambda *args: calls.append(1) or method(*args)


def trainer(**settings):
    # Phases sum large angles, so their sines keep fewer digits. They have tests of their own.
    model = {"model": {"phases": False} | settings.get("model", {})}
    return Trainer(resolve({"env": Flat, "rollout": {"envs": 3, "steps": 20}} | settings | model))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("settings", MODELS, ids=str)
def test_compiled_iterations_act_and_learn_as_plain_ones(settings, count, monkeypatch):
    monkeypatch.setattr(threads, "_THREAD_WORK", 1)
    gradients, applied, kernel_calls, step = [], [], [], Adam.step

    def step_alike(adam, gradient, *args):
        """Both runs follow the compiled gradients, so that rounding does not drive them apart."""
        gradients.append(torch.as_tensor(gradient).clone())
        applied.append(gradients[-1])
        return step(adam, applied[len(gradients) - 1].clone(), *args)

    monkeypatch.setattr(Adam, "step", step_alike)
    monkeypatch.setattr(Pass, "backward", counting(Pass.backward, kernel_calls))
    monkeypatch.setattr(Share, "gradient", counting(Share.gradient, kernel_calls))

    def results():
        run, found = trainer(**settings, threads=count), []
        for _ in range(2):
            (tape,) = collect(run)
            columns = ("parameters", "value", "action")
            found += [torch.from_numpy(column([tape], name)).clamp(min=-9) for name in columns]
            metrics = run.learn({"default": tape})
            found += [torch.tensor([metrics[name] for name in ("policy_loss", "kl", "entropy")])]
            found += [torch.tensor(metrics.get("value_gradient_ratio", 1.0)).log()]
        found += gradients
        gradients.clear()
        return found

    assert_all_close(results(), jit.eager()(results)())
    assert len(kernel_calls) >= 2 * 11


KINDS = ["none", "lstm", "gru+gru", "mingru", "lru", "ffm", "attention", "graph", "hybrid"]


@pytest.mark.parametrize("memory", KINDS)
def test_threads_share_a_minibatch_and_a_seed_gives_one_run(memory, monkeypatch):
    monkeypatch.setattr(threads, "_THREAD_WORK", 1)
    callers, gradient = set(), Share.gradient
    monkeypatch.setattr(
        Share, "gradient", lambda *args: callers.add(threading.get_ident()) or gradient(*args)
    )

    def weights():
        run = trainer(memory=memory, threads=2, ppo={"minibatches": 1})
        run.iterate(), run.iterate()
        return run.learners["default"].adam.weights

    assert torch.equal(weights(), weights())
    assert len(callers) == 2


@pytest.mark.parametrize("memory", KINDS)
def test_a_share_keeps_every_array_that_it_copies_alive(memory, monkeypatch):
    arrays, address_of, make, gradient = [], share.address_of, Share.__init__, Share.gradient

    def made(*args):
        with monkeypatch.context() as patch:
            patch.setattr(
                share, "address_of", lambda x: arrays.append(weakref.ref(x)) or address_of(x)
            )
            make(*args)

    def checked(*args):
        assert arrays and all(array() is not None for array in arrays)
        return gradient(*args)

    monkeypatch.setattr(Share, "__init__", made)
    monkeypatch.setattr(Share, "gradient", checked)
    trainer(memory=memory, threads=1, ppo={"minibatches": 1}).iterate()


@pytest.mark.parametrize("memory", KINDS)
def test_a_trunks_output_may_be_changed_in_place(memory):
    run = trainer(memory=memory)
    policy = run.policies["default"]
    batch = whole_batch(*collect(run), policy)

    def gradient(square):
        (recalled,), _ = policy.recall(batch.inputs, batch.segments, batch.state)
        return torch.autograd.grad(square(recalled).sum(), list(policy.actor.parameters()))

    assert_all_close(gradient(lambda x: x.mul_(3).square()), gradient(lambda x: (3 * x).square()))


@pytest.mark.parametrize("memory", KINDS[1:])
def test_another_batchs_state_never_reaches_the_kernels(memory):
    run = trainer(memory=memory)
    policy = run.policies["default"]
    batch = whole_batch(*collect(run), policy)
    state = policy.initial_state(len(batch.segments) + 1)
    with pytest.raises(ValueError):
        policy(batch.inputs, batch.segments, state)


@pytest.mark.parametrize("memory", KINDS)
def test_a_second_backward_pass_gives_the_same_gradient(memory):
    run = trainer(memory=memory)
    policy = run.policies["default"]
    total = policy.replay(whole_batch(*collect(run), policy)).values.square().sum()
    weights = list(policy.actor.parameters())
    first, second = (torch.autograd.grad(total, weights, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", ["", "actor", "actor.encoder", "actor.encoder.0", "actor.memory", "value_head"]
)
@pytest.mark.parametrize("kind", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_fires_when_acting_and_learning(name, kind):
    run, calls = trainer(), []
    run.iterate()
    module = run.policies["default"].get_submodule(name)
    hook = getattr(module, kind)(lambda *_: calls.append(torch.is_grad_enabled()))
    metrics = run.iterate()
    assert calls.count(False) >= 20 and calls.count(True) == metrics["updates"]
    hook.remove()
    assert max(metrics["replay_error"], run.iterate()["replay_error"]) < 1e-5
