"""Replay on Ray: each worker has its share of the buffer, and a trial's checkpoint holds it."""

import pytest
from support.runs import Counter

import memtape as mt
from memtape.ray.tune import Trainable

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.slow, pytest.mark.usefixtures("cluster")]

OWN = {"start_steps": 0, "batch_steps": 20, "replay_ratio": 2, "optimizer": "adam"}
SMALL = {"rollout": {"envs": 2, "steps": 10}, "dqn": OWN, "memory": {"size": 8}}


def test_workers_divide_the_buffer_and_it_outlives_them(tmp_path):
    with mt.DQN(Counter, workers=2, ray_timeout_seconds=400, **SMALL) as run:
        run.train(80, out=tmp_path)
        assert (run.metrics["updates"], run.metrics["replayed_steps"]) == (2, 80)
        run.iterate()
        run.close()
        run.train(160)
        assert run.metrics["buffer_steps"] == 160
    alone = mt.DQN.resume(tmp_path, workers=0)
    assert alone.iterate()["buffer_steps"] == 180


def test_a_trial_is_restored_with_its_buffer(tmp_path):
    first, second = (Trainable({"env": Counter, "algorithm": "dqn"} | SMALL) for _ in range(2))
    first.step()
    first.save_checkpoint(str(tmp_path))
    second.load_checkpoint(str(tmp_path))
    assert second.step()["buffer_steps"] == 40
