"""A class of run for each algorithm."""

from typing import Any

from memtape.run.run import Run
from memtape.settings.presets import preset


class PPO(Run):
    """Proximal policy optimisation, from the agent's own play. Its settings are under `ppo`."""

    algorithm = "ppo"


class Auto(PPO):
    """PPO under the preset `auto`, one setting for any task.

    Any setting overrides the preset's. A section that is given as its dataclass replaces the
    preset's whole section.
    """

    def __init__(self, env: Any = "", **settings: Any) -> None:
        super().__init__(env, **preset("auto", **settings))


class DQN(Run):
    """Deep Q-learning from replayed episodes, for discrete actions. Its settings are under `dqn`.

    `data`, in the forms that `BC` takes and with rewards, goes into the buffer first. Training
    reports the returns of every fourth episode, which takes no random action.
    """

    algorithm = "dqn"


class SAC(Run):
    """Soft actor-critic from replayed episodes, for continuous actions.

    Its settings are under `sac`. `data`, in the forms that `BC` takes and with rewards, goes into
    the buffer first.
    """

    algorithm = "sac"


class BC(Run):
    """Behaviour cloning: acting as the episodes in `data` do. Its settings are under `bc`.

    `data` is a Minari dataset, its id or its folder, or a list of dicts with "observations",
    "actions" and optionally "rewards" and "masks", each with an entry for each step. A final
    observation may follow. The environment gives the spaces, and is played only to evaluate.
    `steps` counts the steps trained on.
    """

    algorithm = "bc"
