import pytest
import torch

import memtape as mt


@pytest.fixture
def learns(monkeypatch):
    """Checks that an example's run replays exactly and trains every weight, and lists the runs."""
    runs = []

    class Checked(mt.PPO):
        def train(self, *args, **options):
            # Sums of rows, since one example has 44 million weights.
            def sums():
                weights = self.policy.named_parameters()
                return {name: w.detach().sum(-1) for name, w in weights}

            before, result = sums(), super().train(*args, **options)
            assert self.metrics["replay_error"] < 1e-4
            assert not [name for name, w in sums().items() if torch.equal(w, before[name])]
            runs.append(self)
            return result

    monkeypatch.setattr(mt, "PPO", Checked)
    yield runs
    assert runs
