import pytest
from support.contests import Contest

import memtape as mt
from memtape.ops.switch import switches_in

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


def test_workers_prune_alike_and_follow_loaded_weights():
    def on(run):
        return [switch.name for switch in switches_in(run.policy) if switch]

    settings = {"rollout": {"envs": 2, "steps": 20, "overrun": 0}}
    whole = mt.Auto("Pendulum-v1", model={"prune": False}, **settings)
    whole.iterate()
    with mt.Auto("Pendulum-v1", workers=2, ray_timeout_seconds=400, **settings) as run:
        assert run.train(160) and run.metrics["replay_error"] < 1e-4 and not on(run)
        run.policy.load_state_dict(whole.policy.state_dict())
        # The edit is large, and has to arrive before the order to iterate.
        assert run.iterate()["replay_error"] < 1e-4 and on(run) == on(whole) != []


def test_workers_find_a_rivalry_and_keep_its_magnet(tmp_path):
    settings = {"workers": 2, "rollout": {"envs": 4, "steps": 16}, "ray_timeout_seconds": 400}
    logged = []
    with mt.Auto(Contest, **settings) as run:
        run.train(1000, out=tmp_path, callback=logged.append)
        assert run._trainer.state().tensors["lead.default"].any()
    assert any("vs_random" in row for row in logged) and logged[-1]["replay_error"] < 1e-4
    with mt.Auto.resume(tmp_path, workers=0) as run:
        assert run.iterate()["lr"] == pytest.approx(logged[-1]["lr"], rel=0.3)
