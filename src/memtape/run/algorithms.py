"""A class of run for each algorithm."""

from memtape.run.run import Run


class PPO(Run):
    """Proximal policy optimisation, from the agent's own play. Its settings are under `ppo`."""

    algorithm = "ppo"


class BC(Run):
    """Behaviour cloning: acting as the episodes in `data` do. Its settings are under `bc`.

    `data` is a Minari dataset, its id or its folder, or a list of dicts with "observations",
    "actions" and optionally "rewards" and "masks", each with an entry for each step. A final
    observation may follow. The environment gives the spaces, and is played only to evaluate.
    `steps` counts the steps trained on.
    """

    algorithm = "bc"
