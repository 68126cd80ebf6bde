"""Inputs past each limit, and ten times the usual ones. As a script, it tries them under a cap."""

import json
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np

import memtape as mt
from support.learners import Walk, settings_for
from support.runs import History

HUGE = 10**9
#: By words that the refusal has to hold.
ABSURD = {
    "seed": {"seed": 2**64},
    "threads": {"threads": HUGE},
    "rollout.envs": {"rollout": {"envs": HUGE}},
    "rollout.processes": {"rollout": {"processes": HUGE}},
    "rollout.trial": {"rollout": {"trial": HUGE}},
    "ppo.context": {"ppo": {"context": 10**30}},
    "one rollout": {"rollout": {"steps": HUGE}},
    "steps of one rollout": {"rollout": {"min_steps": HUGE}},
    "the steps of one rollout": {"rollout": {"min_agent_steps": HUGE}},
    "memory.size": {"memory": {"size": HUGE}},
    "memory.layers": {"memory": {"layers": HUGE}},
    "weights that memory.size": {"memory": {"size": 4096, "layers": 100}},
    "memory.frames": {"memory": {"kind": "stack+gru", "frames": HUGE}},
    "memory.window": {"memory": {"kind": "attention", "window": HUGE}},
    "memory.heads": {"memory": {"kind": "attention", "heads": HUGE}},
    "parts.lstm.size": {"memory": {"kind": "gru+lstm", "parts": {"lstm": {"size": HUGE}}}},
    **{
        f"{rule}:K": {"memory": {"kind": "graph", "edges": [f"{rule}:{HUGE}"]}}
        for rule in ("topk", "salient", "nearest", "back")
    },
    "critic_memory.size": {"model": {"critic": "separate", "critic_memory": {"size": HUGE}}},
    "policies.default.memory.size": {"policies": {"default": {"memory": {"size": HUGE}}, "b": {}}},
    "width in model.encoder": {"model": {"encoder": [HUGE]}},
    "layers in model.value_head": {"model": {"value_head": [1] * 1000}},
    "weights in model.policy_head": {"model": {"policy_head": [60_000] * 2}},
    "weights after model.encoder": {"model": {"encoder": [60_000]}, "memory": {"size": 4000}},
    "ppo.epochs": {"ppo": {"epochs": HUGE}},
    "ppo.minibatches": {"ppo": {"minibatches": HUGE}},
    "epochs times": {"ppo": {"epochs": 10_000, "minibatches": 10_000}},
    "bc.minibatches": {"bc": {"minibatches": HUGE}},
    "dqn.batch_steps": {"dqn": {"batch_steps": HUGE}},
    "gradient of a minibatch": {"dqn": {"batch_steps": 2**24}, "memory": {"size": 64}},
    "eval.episodes": {"eval": {"episodes": HUGE}},
    "dqn.replay_ratio": {"dqn": {"replay_ratio": HUGE}},
    "sac.q_layers": {"sac": {"q_layers": [HUGE]}},
}


class Endless(Walk):
    def __init__(self, width=2, **args):
        super().__init__(length=-1, **args)
        self.observation_space, self.seen = gym.spaces.Box(-1, 1, (width,)), np.zeros(width, "f")

    def observe(self):
        return self.seen


class Growing(History):
    def step(self, x, state):
        state = super().step(x, state)[1]
        return state.square().mean(0), state


def cases():
    """Each has a name, its settings, and whether it is to be refused."""
    for name, own in ABSURD.items():
        algorithm = next((key for key in own if key in ("bc", "dqn", "sac")), "ppo")
        yield name, settings_for(algorithm, **own), True
    wide = {"env": Endless, "env_args": {"width": 16384}, "model": {"encoder": [1]}}
    whole = {"steps": "episode", "state_limit_bytes": 2**28}
    yield "a wide tape", wide | {"rollout": {"steps": 10_000}}, True
    yield "an endless tape, to 256 MiB", wide | {"rollout": whole}, True
    short = {"steps": "episode", "envs": 1, "episode_limit_steps": 5000}
    yield "an endless episode, to 5,000 steps", {"env": Endless, "rollout": short}, True
    context = {"rollout": {"steps": 32, "state_limit_bytes": 2**27}, "ppo": {"context": "episode"}}
    yield "context, to 128 MiB", wide | context | {"ppo": {"context": "episode", "epochs": 1}}, True
    for name, steps, own in [
        ("a long demonstration", 100_000, {"memory": {"kind": "gru", "size": 512, "layers": 16}}),
        ("a growing cell", 4000, {"memory": Growing, "model": {"encoder": [2048]}}),
    ]:
        data = [{"observations": np.zeros((steps, 2)), "actions": np.zeros(steps, int)}]
        yield name, {"env": Walk, "algorithm": "bc", "data": data} | own, True
    for own in [
        {"rollout": {"envs": 320}},
        {"rollout": {"steps": 1280}},
        {"memory": {"size": 640}},
        {"memory": {"layers": 10}},
        {"memory": {"kind": "stack", "frames": 40}},
        {"memory": {"kind": "attention", "window": 160}},
        {"memory": {"kind": "graph", "edges": ["topk:40"]}},
        {"model": {"encoder": [640]}},
        {"ppo": {"epochs": 40, "minibatches": 40}},
        {"ppo": {"context": 1280}, "env_args": {"length": 5000}},
        {"rollout": {"steps": "episode"}, "env_args": {"length": 5000}},
    ]:
        yield str(own), {"env": "memtape/CueRecall-v0", "steps": 8192} | own, False
    data = [{"observations": np.zeros((10_000, 2)), "actions": np.zeros(10_000, int)}] * 2
    yield (
        "10,000-step demonstrations",
        {"env": Walk, "algorithm": "bc", "data": data, "steps": 1},
        False,
    )


def main():
    import resource

    warnings.simplefilter("ignore")
    for algorithm in ("ppo", "bc"):  # Kernels are compiled and libraries loaded before the cap.
        mt.Run(**settings_for(algorithm)).train(64)
    mt.PPO(Walk, ppo={"context": 8}).train(8192)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**31,) * 2)
    for name, settings, refuses in cases():
        began, error = time.process_time(), ""
        try:
            with mt.Run(**settings) as run:
                run.train()
        except mt.Error as refusal:
            error = str(refusal)
        run, seconds = None, round(time.process_time() - began, 2)
        print(json.dumps({"name": name, "seconds": seconds, "refuses": refuses, "error": error}))


if __name__ == "__main__":
    main()
