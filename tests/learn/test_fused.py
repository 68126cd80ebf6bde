"""The fused paths against plain PyTorch, on whole iterations."""

import pytest
import torch
from support.compare import assert_all_close
from support.worlds import Flat

import memtape as mt
from memtape.learn.adam import Adam
from memtape.ops.kernels import jit
from memtape.policy.fused.policy import FusedPolicy, can_fuse
from memtape.run.trainer import Trainer
from memtape.settings.resolve import resolve

MODELS = [
    {},
    {"env": "memtape/CueRecall-v0", "env_args": {"length": [2, 9]}},
    {"memory": "none", "model": {"encoder": [], "normalize": False, "previous_action": False}},
    {"memory": {"kind": "gru", "size": 21, "layers": 2}, "ppo": {"bptt_steps": 5, "entropy": 0.1}},
    {"model": {"encoder": [9, 17], "policy_head": [5], "value_head": [4], "previous_reward": True}},
    {"model": {"critic": "separate", "critic_memory": "gru", "critic_keys": ["card"]}},
]


def trainer(**settings):
    return Trainer(resolve({"env": Flat, "rollout": {"envs": 3, "steps": 20}} | settings))


@pytest.mark.parametrize("settings", MODELS, ids=str)
def test_fused_iterations_act_and_learn_as_plain_ones(settings, monkeypatch):
    gradients, fused_calls, step, fused = [], [], Adam.step, FusedPolicy.backward
    monkeypatch.setattr(Adam, "step", lambda *args: gradients.append(args[1]) or step(*args))
    monkeypatch.setattr(FusedPolicy, "backward", lambda *a: fused_calls.append(1) or fused(*a))

    def results():
        run, found = trainer(**settings), []
        for _ in range(2):
            tape = run.collector.collect()["default"]
            columns = ("parameters", "value", "action", "bootstrap")
            found += [torch.from_numpy(tape.columns[name]).clamp(min=-9) for name in columns]
            metrics = run.learners["default"].update(tape, 0, run.generator)
            found += [torch.tensor([metrics[name] for name in ("policy_loss", "kl", "entropy")])]
            found += [torch.tensor(metrics.get("value_gradient_ratio", 1.0)).log()]
        found += gradients
        gradients.clear()
        return found

    assert_all_close(results(), jit.plain()(results)(), 1e-4)
    assert len(fused_calls) >= 2 * 11


class Doubled(mt.Head):
    def __init__(self, input_size, output_size):
        super().__init__()
        self.linear = torch.nn.Linear(input_size, output_size)

    def forward(self, x):
        return 2 * self.linear(x)


@pytest.mark.parametrize(
    "settings",
    [
        {"memory": "stack+lstm"},
        {"memory": "lstm+gru"},
        {"memory": {"learned_start": True}},
        {"model": {"value_head": Doubled}},
    ],
    ids=str,
)
def test_other_policies_train_through_their_modules(settings):
    run = trainer(**settings)
    assert not can_fuse(run.policies["default"])
    assert max(run.iterate()["replay_error"] for _ in range(2)) < 1e-5
