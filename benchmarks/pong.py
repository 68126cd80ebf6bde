"""Steps a second on preprocessed Pong, beside Stable-Baselines3's PPO, on two idle cores.

    pip install ale-py opencv-python-headless stable-baselines3
    python -m benchmarks.pong

Each side runs in its own process, with its environments there and in subprocesses.
"""

import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym

ENVS, STEPS, TIMED = 8, 128, 3
#: From `hyperparams/ppo.yml` in the repository DLR-RM/rl-baselines3-zoo.
ZOO = {"n_steps": STEPS, "n_epochs": 4, "batch_size": 256, "learning_rate": 2.5e-4}


def pong() -> gym.Env[Any, Any]:
    env = gym.make("ale_py:ALE/Pong-v5", frameskip=1)
    return gym.wrappers.ClipReward(
        gym.wrappers.AtariPreprocessing(env, grayscale_newaxis=True), -1, 1
    )


def _sb3(apart: bool) -> Callable[[], int]:
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

    envs = VecFrameStack((SubprocVecEnv if apart else DummyVecEnv)([pong] * ENVS), 4)
    model = PPO("CnnPolicy", envs, **ZOO)
    return lambda: model.learn(ENVS * STEPS, reset_num_timesteps=False).num_timesteps


def _memtape(apart: bool, learner: str) -> Callable[[], int]:
    import memtape as mt

    warnings.simplefilter("ignore", mt.Diagnostic)
    rollout = {"processes": 2 * apart}
    if learner == "auto":
        run = mt.Auto(pong, rollout=rollout)
    else:  # The peer's rollouts and updates.
        rollout |= {"envs": ENVS, "steps": STEPS}
        run = mt.PPO(pong, rollout=rollout, ppo={"epochs": 4, "minibatches": 4})
    return lambda: run.iterate()["steps"]


def _rate(learner: str, apart: bool) -> float:
    iterate = _sb3(apart) if learner == "sb3" else _memtape(apart, learner)
    before, began = iterate(), time.perf_counter()
    steps = [iterate() for _ in range(1 if learner == "auto" else TIMED)][-1]
    return (steps - before) / (time.perf_counter() - began)


def main() -> None:
    best = {}
    for learner in "sb3", "ppo", "auto":
        command = [sys.executable, "-m", "benchmarks.pong", learner]
        rates = [float(subprocess.check_output([*command, how])) for how in ("here", "apart")]
        best[learner] = max(rates)
        print(
            f"{learner}: {rates[0]:.0f} steps/s, {rates[1]:.0f} with subprocesses; "
            f"{best[learner] / best['sb3']:.2f}× Stable-Baselines3's faster form"
        )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(_rate(sys.argv[1], sys.argv[2] == "apart"))
    else:
        main()
