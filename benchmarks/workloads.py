"""The workloads' sizes, shared by every library's runner."""

from typing import Any

EPOCHS = 4
MINIBATCHES = 4

# W1: whole PPO iterations on CartPole without its velocities.
W1_ENVS = 32
W1_STEPS = 128
W1_ENCODER = 64
W1_TIME_LIMIT = 500
# Every update is computed, but the policy stays random, so episodes keep their length.
FROZEN_LR = 1e-8
# As memtape's settings.
UPDATES: dict[str, Any] = {"epochs": EPOCHS, "minibatches": MINIBATCHES, "lr": FROZEN_LR}

# W2: long episodes of random features.
W2_EPISODES = 8
W2_FEATURES = 32
W2_GRAPH_LAYERS = 2
W2_ATTENTION_STEPS = 1_000
W2_ATTENTION_WIDTH = 64
W2_WINDOW = 500

HORIZON_ROLLOUT_STEPS = 128

# The steps of a rollout in POPGym's own baselines.
POPGYM_BATCH = 65_536

SOLVED_RETURN = 475
SOLVED_EPISODES = 100


def w1_span(terminate: bool) -> int:
    """The iterations that are timed together, so that each sample holds an episode's start."""
    return 1 if terminate else -(-W1_TIME_LIMIT // W1_STEPS)


def w1_flops_per_step(size: int, *, gates: int) -> int:
    """Operations in the recurrent layer's matrix products, for one step of an iteration."""
    forward = 2 * gates * size * (W1_ENCODER + size)
    # One pass to act, then each epoch a forward pass and a backward pass of twice its cost.
    return forward * (1 + 3 * EPOCHS)


# memtape's fastest way to a solved CartPole, chosen on seeds 10 to 23.
SOLVE_SETTINGS: dict[str, Any] = {
    "memory": {"kind": "lstm", "size": 16},
    "model": {"encoder": []},
    "rollout": {"envs": 64, "steps": 64},
    "ppo": {"lr": [[0, 3e-2], [60_000, 1e-2]], "gae_lambda": 0.98},
}
