"""`mt.Auto` works wherever PPO does, and gives way to any setting."""

import functools
import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.games import Turns
from support.runs import CARTPOLE, Counter, Duel, Mixed, command, same_tensors, tensors
from support.worlds import Doors, Sampled, vector

import memtape as mt
from memtape.settings.resolve import resolve
from memtape.settings.saved import merge

TINY = {
    "memory": {"size": 8, "heads": 2, "window": 6},
    "model": {"encoder": [8]},
    "rollout": {"envs": 3, "steps": 8, "overrun": 8},
    "ppo": {"epochs": 1, "minibatch_steps": 16, "context": 4},
}
FLAGS = f"--env {CARTPOLE} --rollout.envs 2 --rollout.steps 8 --ppo.epochs 1"


def tiny(env=CARTPOLE, **settings):
    return mt.Auto(env, **merge(TINY, settings))


def sampled(action_space):
    return functools.partial(Sampled, spaces.Discrete(3), action_space)


WORLDS = {
    "continuous": ("Pendulum-v1", {}),
    "masks": (Doors, {}),
    "images and nested spaces": (Mixed, {"model": {"drop_keys": ["name"]}}),
    "joint actions": (sampled(spaces.MultiDiscrete([2, 3], start=[1, -1])), {}),
    "agents at once": (Duel, {"policies": {"red": {}, "blue": {"memory": "gru"}}}),
    "agents in turn": (Turns, {}),
    "a vector": (vector(Counter, 3, "SAME_STEP"), {"rollout": {"envs": None}}),
    "a separate critic": (CARTPOLE, {"model": {"critic": "separate"}}),
}


@pytest.mark.parametrize("name", WORLDS)
def test_it_trains_and_replays_exactly(name):
    env, settings = WORLDS[name]
    with tiny(env, **settings) as run:
        for _ in range(3):
            metrics = {key.rpartition("/")[2]: value for key, value in run.iterate().items()}
            assert metrics["replay_error"] < 1e-4
        shares = [value for key, value in metrics.items() if key.startswith("horizon_share_")]
        assert len(shares) == 4 and min(shares) >= 0 and sum(shares) == pytest.approx(1)
        assert 1 <= metrics["horizon"] <= 1001
        assert run.evaluate(2).episodes == 2


@pytest.mark.parametrize(("env", "count"), [(Counter, 16), (vector(Counter, 3, "SAME_STEP"), 3)])
def test_the_preset_leaves_a_vector_its_own_count(env, count):
    with mt.Auto(env) as run:
        assert run.settings.rollout.envs == count


def test_a_resumed_run_has_all_of_its_state_and_goes_on_learning(tmp_path):
    with tiny(steps=100) as run:
        run.train(out=tmp_path)
    with mt.Auto.resume(tmp_path) as resumed:
        assert same_tensors(tensors(run), tensors(resumed))
        resumed.train(200)
        assert resumed.metrics["lr"] > 1e-3
    assert min(rate for _, rate in run.settings.ppo.lr) > 0


def test_episodes_of_one_length_are_never_cut():
    with tiny(Counter, env_args={"length": 5}) as run:
        tape = run._trainer.collect().tapes["default"]
    assert tape.lengths.tolist() == [5] * 6 and not tape.columns["cut"].any()


def test_endless_episodes_are_cut_and_take_bounded_memory():
    with tiny(Counter, env_args={"length": 10**9}) as run:
        rows = [dict(run.iterate()) for _ in range(12)]
    assert np.diff([row["steps"] for row in rows]).tolist() == [3 * 16] * 11
    assert max(row["state_bytes"] for row in rows[6:]) <= max(r["state_bytes"] for r in rows[:6])


@pytest.mark.parametrize(
    "changes",
    [
        {"memory": "lstm"},
        {"memory": {"kind": "graph", "edges": ["first"]}},
        {"rollout": {"steps": "episode"}},
        {"rollout": mt.RolloutSettings(steps="episode")},
        {"ppo": {"bptt_steps": 4}},
        {"ppo": {"minibatches": 2}},
        {"ppo": {"gamma": 0.9}},
        {"ppo": {"gamma": 0}},
        {"ppo": {"lr": 1e-3, "horizons": [], "optimizer": "adam"}},
        {"policies": {"only": {"memory": "gru", "model": {}}}},
    ],
    ids=str,
)
def test_any_setting_overrides_the_preset(changes):
    values = mt.preset("auto", env=CARTPOLE, **changes)
    assert resolve(values) == resolve(merge(values, changes))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ppo": {"horizons": [0.5, 0.99]}}, r"ppo\.horizons .* ppo\.gamma"),
        ({"ppo": {"horizons": [0.5, 0.1]}}, r"ppo\.horizons must rise"),
        ({"rollout": {"steps": "episode", "overrun": 5}}, r"rollout\.overrun .* rollout\.steps"),
        ({"ppo": {"barrier": [[5, 1], [2, 0]]}}, r"ppo\.barrier: the steps"),
    ],
)
def test_settings_that_cannot_work_together_are_refused(settings, message):
    with pytest.raises(mt.Error, match=message):
        mt.PPO(CARTPOLE, **settings)


def test_the_command_line_overrides_it_too(capsys, tmp_path):
    words = f"train auto {FLAGS} --memory lstm --ppo.gamma 0.9 --steps 1 --out"
    assert command(capsys, words, tmp_path / "run")[0] == 0
    saved = json.loads((tmp_path / "run/settings.json").read_text())
    assert (saved["memory"]["kind"], saved["ppo"]["horizons"]) == ("lstm", [0, 0.8])
    status, out, _ = command(capsys, f"explain auto {FLAGS}")
    assert status == 0 and "ppo.minibatch_steps" in out


class Grid(Sampled):
    def __init__(self):
        super().__init__(spaces.Discrete(3), spaces.MultiDiscrete([2, 3], start=[1, -1]))


def test_an_export_matches_the_agent_with_joint_actions_and_masks(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    from memtape.agent.export.onnx import export

    with tiny(Grid) as run:
        run.iterate()
        for parameter in run.policy.parameters():
            parameter.data += 0.3 * torch.randn_like(parameter)
        agent = run.agent()
    export(agent._policy, tmp_path / "policy.onnx", mask=True)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    names = [port.name for port in session.get_outputs()]
    state = {
        port.name: np.zeros(port.shape, np.int64 if "int64" in port.type else np.float32)
        for port in session.get_inputs()
        if port.name.startswith("state.")
    }
    seen = set()
    for step in range(30):
        mask = np.array([1, step % 2, step % 3 > 0, 1, step % 5 > 1], bool)
        given = {"observation": np.array(step % 3), "reward": np.array(step % 4, np.float32)}
        given |= state | {"action_mask": mask}
        found = dict(zip(names, session.run(None, given), strict=True))
        state = {name: found[f"next_{name}"] for name in state}
        action = agent.act(step % 3, step % 4, mask=mask, greedy=True)
        assert found["action"].tolist() == action.tolist()
        assert mask[action[0] - 1] and mask[action[1] + 3]
        seen.add(tuple(action))
    assert len(seen) > 1
