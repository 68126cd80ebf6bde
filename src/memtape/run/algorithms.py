"""A class of run for each algorithm."""

from memtape.run.run import Run


class PPO(Run):
    """Proximal policy optimisation, from the agent's own play. Its settings are under `ppo`."""

    algorithm = "ppo"
