"""The architecture page's learner is all that a new algorithm needs."""

import re
from pathlib import Path

import memtape as mt


def test_the_manuals_learner_learns_and_is_saved(monkeypatch, tmp_path):
    page, found = (Path(__file__).parents[2] / "docs/architecture.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], found)
    monkeypatch.setattr("memtape.learn.ppo.PPO", found["REINFORCE"])
    rollout = {"envs": 32, "steps": "episode"}
    run = mt.Run("memtape/CueRecall-v0", env_args={"length": 2}, rollout=rollout, ppo={"lr": 0.02})
    assert run.train(6000, until_return=0.9, out=tmp_path).mean_return >= 0.9
    assert "kl" not in run.metrics and not hasattr(run.policy, "value_head")
    assert mt.Run.resume(tmp_path).evaluate().mean_return >= 0.9
