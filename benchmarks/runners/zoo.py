# mypy: disable-error-code="import-not-found, unused-ignore"
"""`mt.Auto` or Stable-Baselines3's PPO on its way to a goal. It prints the result as JSON."""

import json
import sys
import warnings
from typing import Any

import gymnasium as gym
import torch

from benchmarks.runners import race

#: From `hyperparams/ppo.yml` in the repository DLR-RM/rl-baselines3-zoo: the environments, whether
#: observations and returns are scaled, and what differs from PPO's defaults.
_ZOO: dict[str, tuple[int, bool, dict[str, Any]]] = {
    "LunarLander-v3": (
        16,
        False,
        {"n_steps": 1024, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01},
    ),
    "Hopper-v5": (
        1,
        True,
        {"n_steps": 512, "n_epochs": 5, "gamma": 0.999, "gae_lambda": 0.99, "batch_size": 32}
        | {"learning_rate": 9.80828e-5, "ent_coef": 0.00229519, "vf_coef": 0.835671}
        | {"max_grad_norm": 0.7},
    ),
    "minigrid:MiniGrid-DoorKey-5x5-v0": (8, True, {"n_steps": 128, "learning_rate": 2.5e-4}),
}
_HOPPER = {
    "log_std_init": -2,
    "ortho_init": False,
    "activation_fn": torch.nn.ReLU,
    "net_arch": [256, 256],
}
_ENOUGH = 10**9


def scored(name: str) -> gym.Env[Any, Any]:
    return race.Scored(gym.make(name))


def _auto(settings: dict[str, Any]) -> None:
    import memtape as mt

    warnings.simplefilter("ignore", mt.Diagnostic)
    mt.Run(**settings | {"env": scored, "env_args": {"name": settings["env"]}}).train(_ENOUGH)


def _zoo(settings: dict[str, Any]) -> None:
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    name = settings["env"]

    def make() -> Any:
        if not name.startswith("minigrid"):
            return scored(name)
        # The Zoo's wrapper also spells out the mission, which would only slow the peer.
        image = gym.wrappers.FilterObservation(scored(name), ["image"])
        return gym.wrappers.FlattenObservation(image)

    count, scales, own = _ZOO[name]
    envs: Any = DummyVecEnv([make] * count)
    envs = VecNormalize(envs, gamma=own.get("gamma", 0.99)) if scales else envs
    torch.distributions.Distribution.set_default_validate_args(False)
    policy = (_HOPPER if name == "Hopper-v5" else {}) | {
        "optimizer_kwargs": {"eps": 1e-5, "fused": True}
    }
    PPO("MlpPolicy", envs, seed=settings["seed"], policy_kwargs=policy, **own).learn(_ENOUGH)


if __name__ == "__main__":
    learner, settings, goal, cap = json.loads(sys.argv[1])
    torch.set_num_threads(1)
    found = race.race(lambda: (_zoo if learner == "zoo race" else _auto)(settings), goal, cap)
    seconds = round(found.samples[0]) if found.samples else None
    print(json.dumps({"trained": found.notes["steps"], "seconds": seconds}))
