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
