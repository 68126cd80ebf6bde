"""Training on the workers of a Ray that is already running."""

import json
import runpy
import threading
import time
from pathlib import Path

import gymnasium as gym
import pytest
import ray
import torch
from support.fateful import Fateful
from support.learners import Walk
from support.runs import History
from support.uneven import compare_with_joined

import memtape as mt
from memtape.errors import Diagnostic
from memtape.ray.tune import Trainable

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.usefixtures("cluster")]

SMALL = {"workers": 2, "rollout": {"envs": 2, "steps": 16}, "ray_timeout_seconds": 400}


def test_two_workers_with_uneven_episodes_update_as_one_on_the_joined_batch(tmp_path):
    compare = ray.remote(max_calls=1)(compare_with_joined)
    for reports in ray.get([compare.remote(rank, tmp_path) for rank in range(2)], timeout=300):
        for name, report in reports.items():
            print(name, report)
            assert report["steps"][1] >= 5 * report["steps"][0]
            assert report["moved"] > 1e-3
            assert report["gap"] < 1e-5


@pytest.mark.slow
def test_a_run_whose_worker_is_killed_finishes_and_resumes_without_workers(tmp_path):
    class Local(History):
        """Defined here, so that the workers can only get it by value."""

    fuse, out = tmp_path / "fuse", tmp_path / "run"
    fuse.touch()
    settings = SMALL | {"env_args": {"step": 40, "fuse": str(fuse)}, "memory": Local}
    with mt.PPO(Fateful, **settings) as ppo, pytest.warns(Diagnostic, match="from step 128"):
        assert ppo.train(320, out=out).steps == 320
    assert not fuse.exists()
    deadline = time.monotonic() + 60
    while ray.available_resources().get("CPU") != 2:
        assert time.monotonic() < deadline, "the workers still hold their CPUs"
        time.sleep(0.2)
    with mt.PPO.resume(out, workers=0) as ppo:
        ppo.train(352)
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [row["steps"] for row in rows] == [64, 128, 192, 256, 320, 352]
    assert max(row["replay_error"] for row in rows) < 1e-4
    assert mt.load(out).act(gym.make("memtape/StatelessCartPole-v0").reset()[0]) in (0, 1)


def test_more_workers_than_the_cluster_can_place_is_an_error():
    ppo = mt.PPO("CartPole-v1", workers=3, ray_timeout_seconds=1)
    with pytest.raises(mt.Error, match=r"could not place 3 workers of 1 CPU each within 1 s"):
        ppo.train(1)
    assert ray.is_initialized()


def test_another_cluster_than_the_running_one_is_an_error():
    with pytest.raises(mt.Error, match="connected to the Ray at"):
        mt.PPO("CartPole-v1", workers=1, ray_address="127.0.0.1:1").train(1)


def test_what_cannot_be_sent_is_an_error():
    lock = threading.Lock()
    with pytest.raises(mt.Error, match="cannot send the settings to the workers"):
        mt.PPO(lambda: lock and gym.make("CartPole-v1"), workers=1).train(1)


def test_the_example_sweep_reports_and_leaves_run_folders(tmp_path):
    sweep = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tune_memories.py"))[
        "sweep"
    ]
    results = sweep(["none", "gru"], 3 * 4096, tmp_path)
    assert not results.errors and len(results) == 2
    for result in results:
        with result.checkpoint.as_directory() as folder:
            ppo = mt.PPO.resume(folder)
        assert ppo.settings.memory.kind == result.config["memory"]
        assert ppo.train(1).steps == result.metrics["steps"] <= 3 * 4096
    assert results.get_best_result().metrics["steps"] == 3 * 4096


def test_a_trial_goes_on_from_a_checkpoint_under_its_own_settings(tmp_path):
    config = {"env": "CartPole-v1", "steps": 16, "rollout": {"envs": 2}, "rollout.steps": 4}
    first, second = Trainable(config), Trainable(config | {"ppo.lr": 0.5})
    assert not first.train()["done"]
    second.restore(first.save(str(tmp_path)))
    result = second.train()
    assert (result["steps"], result["lr"], result["done"]) == (16, 0.5, True)
    with pytest.raises(mt.Error, match="remove workers"):
        Trainable.default_resource_request(config | {"workers": 2})


@pytest.mark.slow
def test_attributes_reach_the_workers_and_replaced_code_is_refused(tmp_path):
    class Biased(mt.Head):
        def __init__(self, input_size):
            super().__init__()
            self.layer, self.bias = torch.nn.Linear(input_size, 2), 0.0

        def forward(self, x):
            return self.layer(x) + self.bias * torch.arange(2)

    with mt.PPO(
        Walk, **SMALL | {"env_args": {"length": 1}, "model": {"policy_head": Biased}}
    ) as run:
        run.train(64)
        run.policy.policy_head.bias = 60.0
        assert run.train(256, out=tmp_path).info["is_success"] == 1
        assert mt.load(tmp_path).act([0.0, 0.0], greedy=False) == 1
        run.policy.policy_head.forward = lambda x: x[:, :2]
        with pytest.raises(mt.Error, match="workers cannot follow"):
            run.iterate()


@pytest.mark.slow
def test_infos_losses_edits_and_a_new_task_cross_to_and_from_the_workers():
    class Two(mt.Loss):
        def forward(self, batch):
            return 2 + 0 * batch.recalled.sum()

    settings = SMALL | {"env_args": {"length": 1}, "ppo": {"losses": [Two]}}
    with mt.PPO(Walk, **settings) as run:
        result = run.train(64)
        assert result.info["is_success"] == pytest.approx((result.mean_return - 1) / 0.01)
        assert run.metrics["loss/Two"] == pytest.approx(2) and len(result.episode_returns) == 64
        head = run.policy.policy_head.requires_grad_(False)
        head.bias.copy_(torch.tensor([-30.0, 30.0]))
        assert run.train(256).info["is_success"] == 1 and head.bias.tolist() == [-30, 30]
        assert run.train(320, env_args={"length": 2}).info == {"is_success": 1, "size": 2}
        assert head.bias.tolist() == [-30, 30]
