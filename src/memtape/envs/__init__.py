"""The built-in Gymnasium tasks, each as a plain and as a native vector environment."""

import gymnasium as gym

#: Where an observation or an info holds the legal actions.
MASK_KEY = "action_mask"


def register_tasks() -> None:
    for name, module, limit, threshold in (
        ("StatelessCartPole", "cartpole", 500, 475.0),
        ("CueRecall", "cue_recall", None, 0.95),
    ):
        if f"memtape/{name}-v0" not in gym.registry:
            gym.register(
                f"memtape/{name}-v0",
                entry_point=f"memtape.envs.{module}:{name}",
                vector_entry_point=f"memtape.envs.{module}:Vector{name}",
                max_episode_steps=limit,
                reward_threshold=threshold,
            )
