"""What holds only on CUDA. Tests that take the `device` fixture run there too."""

import warnings

import pytest
import torch
from gymnasium import spaces
from support.worlds import Flat

import memtape as mt
from memtape.run.trainer import Trainer
from memtape.settings.resolve import resolve

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
CARTPOLE = "memtape/StatelessCartPole-v0"
MEMORIES = ["none", "stack+lstm", "gru", "attention", "graph", "ffm", "mingru", "lru"]


def trainer(memory):
    rollout = {"envs": 8, "steps": 40}
    run = Trainer(
        resolve({"env": CARTPOLE, "memory": memory, "device": "cuda", "rollout": rollout})
    )
    run.iterate()
    return run


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_tick_waits_for_the_device_once(memory):
    run = trainer(memory)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run.collect()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [
        f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)
    ]
    assert len(waits) == 40 + 1, set(waits)  # The last is for the bootstrap values.


@pytest.mark.parametrize(
    ("memory", "operator"),
    [("lstm", "cudnn_rnn"), ("gru", "cudnn_rnn"), ("attention", "efficient_attention")],
)
@pytest.mark.filterwarnings("error:RNN module weights")
def test_it_runs_on_fused_operators(memory, operator):
    run = trainer(memory)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run.iterate()
    assert any(f"{operator}_backward" in event.key for event in profile.key_averages())


class Everything(Flat):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (24, 24, 3), "uint8"),
            items=spaces.Sequence(spaces.Box(0, 1, (2,))),
            graph=spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
            card=spaces.Discrete(3),
        )


@pytest.mark.parametrize("memory", ["stack+lstm", "graph|attention"])
def test_every_kind_of_space_trains_resumes_and_loads_on_the_cpu(memory, tmp_path):
    model = {"critic": "separate", "previous_reward": True}
    ppo = mt.PPO(
        Everything, memory=memory, model=model, device="cuda", rollout={"envs": 3, "steps": 9}
    )
    ppo.train(81, out=tmp_path / "run")
    assert ppo.metrics["replay_error"] < 1e-4
    for steps, device in ((108, "cuda"), (135, "cpu")):
        assert mt.PPO.resume(tmp_path / "run", device=device).train(steps).steps == steps
    env = Everything()
    assert mt.load(tmp_path / "run").act(env.reset(seed=0)[0]) in env.action_space


def test_the_lstm_solves_cartpole():
    assert mt.PPO(CARTPOLE, device="cuda").train(300_000, until_return=475).mean_return >= 475
