"""What a learner has to say for itself. Spaces, memories, agents, files and workers are shared."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from memtape.errors import Error
from memtape.kernels.jit import Floats
from memtape.learn.adam import Adam
from memtape.learn.extra import Loss
from memtape.learn.group import ProcessGroup
from memtape.learn.guards import not_finite
from memtape.learn.soap import Soap
from memtape.policy.policy import Policy
from memtape.policy.sampler import Sampler
from memtape.settings.names import construct, find_class
from memtape.settings.sections import Settings
from memtape.spaces.actions import Actions
from memtape.tape.episodes import Episodes
from memtape.tape.tape import Tape


class Learner(nn.Module, ABC):
    """It trains one policy. Its `state_dict` holds all that training has changed.

    Attributes:
        section: the settings under the algorithm's name, which have at least `lr`,
            `max_grad_norm` and `losses`.
        episodes: the trainer adds each iteration's tape here before `update`.
        segment_steps: how often the collector is to keep the state, if not only at its cuts.
        recalls: how many of the memory's outputs a tape is to record at most, evenly spaced.
    """

    #: Whether its tapes come from `read`, and not from playing.
    offline: ClassVar[bool] = False
    #: How the policy head's output becomes an action, in training and in an agent.
    sample: ClassVar[Sampler] = Sampler()
    #: The scale of a new value head's last layer.
    value_gain: ClassVar[float] = 1.0
    #: Whether training also takes random actions, at a rate that each episode draws.
    explores: ClassVar[bool] = False
    segment_steps: int | None = None
    recalls = 0
    #: In self-play with a magnet, the mean of its past weights, laid out as `adam.weights`.
    magnet: Tensor | None = None

    @staticmethod
    def heads(settings: Settings, actions: Actions) -> dict[str, int]:
        """The width of each head that it needs besides the policy's."""
        return {}

    def __init__(
        self, policy: Policy, settings: Settings, group: ProcessGroup, **parts: nn.Module
    ) -> None:
        """`parts` are its own modules, which are trained with the policy."""
        super().__init__()
        self.policy, self.group, self.algorithm = policy, group, settings.algorithm
        self.section = getattr(settings, settings.algorithm)
        offered = {
            "memory_size": policy.actor.output_size,
            "observation_space": policy.observations.space,
            "action_space": policy.actions.space,
        }
        kinds, args = [find_class(name, Loss) for name in self.section.losses], settings.loss_args
        for name in args.keys() - {kind.__name__ for kind in kinds}:
            raise Error(
                f"loss_args.{name} would be ignored; add that class to {self.algorithm}.losses"
            )
        losses = (construct(kind, offered, args.get(kind.__name__, {})) for kind in kinds)
        self.losses = nn.ModuleList(losses).to(policy.device)
        for name, part in parts.items():
            self.add_module(name, part)
        soap = getattr(self.section, "optimizer", None) == "soap"
        self.adam = (Soap if soap else Adam)(self.parameters())
        self.episodes = Episodes()

    @abstractmethod
    def update(self, steps: int, generator: np.random.Generator) -> dict[str, float]:
        """Learn from `episodes`, and return the metrics. `steps` is where the schedules stand.

        A member of a group takes part even with no segments, or with too few.
        """

    def read(self) -> Tape | None:
        """An offline learner's next tape."""
        raise NotImplementedError

    @abstractmethod
    def explain(self, tape: Tape) -> list[list[str]]:
        """Rows for `memtape explain`: how it would learn from an iteration such as `tape`."""

    def notes(self) -> dict[str, Any]:
        """Plain data to keep in a checkpoint, which `resumed` gets back."""
        return {}

    def resumed(self, notes: Mapping[str, Any]) -> None:
        """It is called once the `state_dict` of a checkpoint is loaded."""

    @classmethod
    def diagnostics(cls, settings: Settings, actions: Actions) -> "Trends":
        return Trends()

    def flat_gradient(self, loss: Tensor | None, measures: Sequence[Tensor], count: int) -> Tensor:
        """The gradient of `loss` and then `count` measures, to sum over the group; 0 for None."""
        if loss is None:
            return self.adam.weights.new_zeros(len(self.adam.weights) + count)
        grads = torch.autograd.grad(loss, self.adam.trained, materialize_grads=True)
        return flatten([*grads, *measures])

    def step(self, gradient: Tensor | Floats, lr: float, where: Callable[..., Any]) -> float:
        """Clip `gradient`, use it up and return its norm. `where()` is for `not_finite`."""
        norm = self.adam.step(gradient, lr, self.section.max_grad_norm or math.inf)
        if not math.isfinite(norm):
            raise not_finite("gradient", where(), self.algorithm)
        return norm


class Trends:
    """Watches one policy's metrics for what is known to keep it from learning."""

    def add(self, metrics: Mapping[str, Any], target: float | None) -> Iterator[tuple[str, str]]:
        """The title and advice of each finding. `target` is the return that the run is to reach."""
        return iter(())


def flatten(parts: Sequence[Tensor]) -> Tensor:
    with torch.no_grad():
        return torch.cat([part.to_dense().reshape(-1) for part in parts])


def scheduled(schedule: Any, steps: int) -> float:
    """A number, or `[step, value]` points joined by straight lines, after `steps` steps."""
    if isinstance(schedule, list):
        return float(np.interp(steps, [at for at, _ in schedule], [value for _, value in schedule]))
    return float(schedule)
