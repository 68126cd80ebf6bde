"""What is replayed belongs to this task and these weights."""

import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.learners import Walk, small_run

import memtape as mt
from memtape.state.columns import tree_to_device
from memtape.store import folder

replaying = pytest.mark.parametrize("algorithm", ["dqn", "sac"])


def buffer_of(run):
    return run._trainer.learners["default"].episodes


class Hidden(gym.Env):
    """Action 1 pays more than 0. Action 2 pays far more, and is legal only where 1 is not."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {
            "action_mask": np.int8([[1, 1, 0], [1, 0, 1], [0, 1, 1]][self.np_random.integers(3)])
        }

    def step(self, action):
        return 0, [0.0, 0.1, 1.0][action], True, False, {}


def test_values_do_not_depend_on_a_mask_that_the_observation_hides():
    run = small_run("dqn", Hidden, memory="none", dqn={"replay_ratio": 8, "batch_steps": 64})
    run.train(2000)
    agent = run.agent(critic=True)
    for mask, action, value in (([1, 1, 0], 1, 0.1), ([1, 0, 1], 2, 1.0), ([1, 0, 0], 0, 0.0)):
        agent.reset()
        assert (agent.act(0, mask=mask), agent.value()) == (action, pytest.approx(value, abs=0.03))


@replaying
@pytest.mark.parametrize("how", ["train", "resume", "restore"])
def test_a_new_task_replays_no_old_reward(algorithm, how, tmp_path):
    run = small_run(algorithm, env_args={"pay": 100.0})
    run.train(64, out=tmp_path)
    if how == "resume":
        run = mt.Run.resume(tmp_path, env_args={"pay": 1.0})
    elif how == "restore":
        (run := small_run(algorithm)).restore(tmp_path)
    run.train(96, env_args={"pay": 1.0})
    assert run.metrics["buffer_steps"] == 32 and buffer_of(run).largest_reward < 2


@replaying
def test_an_endless_episode_is_learned_from(algorithm):
    run = small_run(algorithm, env_args={"length": 10**9}, rollout={"envs": 1, "steps": 128})
    run.train(1280)
    assert run._trainer.learners["default"].adam.steps and run.metrics["buffer_steps"] >= 1024


def episodes(count):
    return [
        {"observations": np.full((2, 2), i), "actions": [0, 1], "rewards": [1, 1]}
        for i in range(count)
    ]


def test_resuming_stores_each_demonstration_once(tmp_path):
    small_run("dqn", data=episodes(5)).train(32, out=tmp_path)
    for count in (5, 20):
        assert buffer_of(mt.DQN.resume(tmp_path, data=episodes(count))).steps == 32 + 2 * count


@pytest.mark.parametrize("fault", [mt.Error("the disk is full"), KeyboardInterrupt()])
@pytest.mark.parametrize(
    "failing",
    [
        "memtape.store.buffers.write_pieces",
        "memtape.store.folder.write_whole",
        "memtape.store.buffers.os.replace",
    ],
)
def test_wherever_a_save_stops_the_weights_have_their_own_buffer(
    failing, fault, tmp_path, monkeypatch
):
    run = small_run("dqn")
    run.train(32, out=tmp_path)
    replace = folder.os.replace

    def fail(*args, **_):
        if failing.endswith("replace") and not str(args[1]).endswith("buffer.safetensors"):
            return replace(*args)
        raise fault

    with monkeypatch.context() as patch, pytest.raises(type(fault)):
        patch.setattr(failing, fail)
        run.train(96)
    resumed = mt.DQN.resume(tmp_path)
    assert (
        buffer_of(resumed).steps
        == resumed.result.steps
        == (96 if failing.endswith("replace") else 32)
    )


class Wide(Walk):
    observation_space = spaces.Box(0, 1, (8192,))

    def observe(self):
        return np.zeros(8192, "f")


def test_saving_makes_no_copy_of_the_buffer(tmp_path):
    own = {
        "dqn": {"start_steps": 10**6, "optimizer": "adam"},
        "model": {"encoder": [1], "normalize": False},
    }
    run = small_run("dqn", Wide, memory="none", **own)
    run.train(2048)
    tracemalloc.start()
    run.save(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < buffer_of(run).bytes / 4


def test_a_copy_to_the_cpu_is_waited_for(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.Tensor, "to", lambda self, *_, **how: calls.append(how))
    tree_to_device(torch.zeros(1), torch.device("cpu"))
    assert calls == [{"non_blocking": False}]
