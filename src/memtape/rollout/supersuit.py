"""SuperSuit's vector environments, which keep an older form of Gymnasium's interface."""

from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate


def as_vector(env: Any) -> Any:
    """`env`, in Gymnasium's form if it is one of SuperSuit's."""
    if type(env).__module__.startswith("supersuit.") and hasattr(env, "venv"):
        env = env.venv  # It was made with base_class="stable_baselines3".
    is_older = isinstance(env, VectorEnv) and not hasattr(env, "single_observation_space")
    return _SuperSuit(env) if is_older else env


class _SuperSuit(VectorEnv[Any, Any, Any]):
    """The spaces of `env` are one slot's, its info is a list, and it resets in the ending step."""

    autoreset_mode = AutoresetMode.SAME_STEP

    def __init__(self, env: Any) -> None:
        self._env, self.num_envs = env, env.num_envs
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.observation_space = batch_space(env.observation_space, env.num_envs)
        if hasattr(env, "action_masks"):
            self.action_masks = env.action_masks

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observations, infos = self._env.reset(seed=seed, options=options)
        if infos and isinstance(infos[0], list):  # From each process, (slot, info) pairs.
            shares = zip(self._env.idx_starts, infos, strict=False)
            given = {start + slot: info for start, pairs in shares for slot, info in pairs}
            infos = [given.get(slot, {}) for slot in range(self.num_envs)]
        return observations, infos

    def step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, infos = self._env.step(actions)
        infos = list(infos)
        for slot, info in enumerate(infos):
            if terminated[slot] or truncated[slot]:
                final = info.get("terminal_observation")
                if final is None:  # Other agents play on, so nothing has been reset.
                    final = list(iterate(self.observation_space, observations))[slot]
                infos[slot] = info | {"final_obs": final, "final_info": info}
        return observations, rewards, terminated, truncated, infos

    def close_extras(self, **options: Any) -> None:
        self._env.close()
