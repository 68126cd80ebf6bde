"""PPO under the one preset that needs no tuning."""

from typing import Any

from memtape.run.algorithms import PPO
from memtape.settings.presets import preset


class Auto(PPO):
    """PPO under the preset `auto`, one setting for any task.

    Any setting overrides the preset's. A section that is given as its dataclass replaces the
    preset's whole section.
    """

    def __init__(self, env: Any = "", **settings: Any) -> None:
        super().__init__(env, **preset("auto", **settings))
