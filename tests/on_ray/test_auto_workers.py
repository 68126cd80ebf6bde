import pytest

import memtape as mt

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray"), pytest.mark.usefixtures("cluster")]


def test_auto_trains_on_workers_and_resumes_without_them(tmp_path):
    settings = {"workers": 2, "rollout": {"envs": 2, "steps": 16}, "ray_timeout_seconds": 400}
    with mt.Auto("memtape/Door-v0", env_args={"length": 7}, **settings) as run:
        assert run.train(128, out=tmp_path).steps == 128
        assert run.metrics["horizon"] >= 1 and run.metrics["replay_error"] < 1e-4
    with mt.Auto.resume(tmp_path, workers=0) as run:
        run.iterate()
        assert run._trainer.learners["default"].blend.iterations == 3


def test_workers_share_their_visits():
    settings = {"workers": 2, "rollout": {"envs": 2, "steps": 20}, "ray_timeout_seconds": 400}
    with mt.Auto("memtape/CueRecall-v0", env_args={"length": 20}, **settings) as run:
        assert run.iterate()["novelty_share"] > 0
        # Each of four episodes has one first step, and only there is the first flag set.
        assert run._trainer.state().tensors["default/novelty.visits.sums"][:2, 4].tolist() == [
            80,
            4,
        ]
