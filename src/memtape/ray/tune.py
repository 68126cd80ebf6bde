"""A Ray Tune trainable."""

from collections.abc import Mapping
from typing import Any

from ray import tune

from memtape.errors import Error
from memtape.ray.cluster import resources
from memtape.run.run import Run
from memtape.settings.fields import nested
from memtape.settings.resolve import resolve
from memtape.settings.saved import merge


class Trainable(tune.Trainable):
    """A trial's config is memtape's settings, nested or with dotted keys such as `ppo.lr`.

    Each iteration reports memtape's metrics, and each checkpoint is a run folder.
    """

    @classmethod
    def default_resource_request(cls, config: Mapping[str, Any]) -> Any:
        return tune.PlacementGroupFactory([resources(resolve(_settings(config)))])

    def setup(self, config: Mapping[str, Any]) -> None:
        self._run = Run(**_settings(config))

    def step(self) -> dict[str, Any]:
        # Schedulers cannot compare None, which is the mean return until an episode has ended.
        metrics = {key: float("nan") if v is None else v for key, v in self._run.iterate().items()}
        return metrics | {"done": self._run.finished}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        self._run.save(checkpoint_dir)

    def load_checkpoint(self, checkpoint_dir: Any) -> None:
        """The trial keeps its own settings, which population-based training may have changed."""
        self._run.restore(checkpoint_dir)

    def cleanup(self) -> None:
        self._run.close()


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in config.items():
        values = merge(values, nested(key.split("."), value))
    if values.get("workers"):
        raise Error(
            "a trial trains in its own process; remove workers, and run more trials at once"
        )
    return values
