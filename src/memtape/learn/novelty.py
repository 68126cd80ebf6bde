"""Seeking new observations, for as long as rewards are too rare to learn from.

PPO credits an action with the bonuses of the steps after it, less what a linear fit on the memory's
output would have expected. DQN and SAC add the bonus to the rewards that they replay.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from memtape.learn.group import ProcessGroup
from memtape.learn.returns import Doubles, discounted_sums
from memtape.learn.traits import usual_of
from memtape.learn.visits import Visits
from memtape.settings.resolve import policies_of
from memtape.settings.sections import Settings
from memtape.spaces.parts import Part
from memtape.tape.episodes import Batch
from memtape.tape.tape import Tape

_DISCOUNT = 0.97
#: A telling step is remembered for about so many episodes.
_EPISODES = 24
#: So many telling steps are assumed to have been missed by bad luck.
_DOUBT = 4
#: A first reward may be a small one that leads away from a large one. Where that could be so,
#: novelty has at least a share that falls from this to 0 over so many steps.
_EARLY_SHARE, _EARLY_STEPS = 0.9, 100_000
#: The deviation of a replayed bonus, with which its discounted sum is about as large as a value.
_REPLAYED = 0.1
#: Rewards are sparse if no more than this share of the steps have one.
_SPARSE = 0.1


class Novelty(nn.Module):
    """Args:
    until: the number of remembered telling steps at which it has faded out, for good.
    is_trained: whether the policy begins with weights that have learned something.
    """

    def __init__(self, until: int, parts: Sequence[Part], is_trained: bool = False) -> None:
        super().__init__()
        self._until, self._is_trained, self.visits = until, is_trained, Visits(parts)
        self.telling = nn.Buffer(torch.zeros((), dtype=torch.float64))
        #: Until it has faded: all steps, all telling ones, and all episodes.
        self.totals = nn.Buffer(torch.zeros(3, dtype=torch.float64))
        #: The most episodes that there have been for each telling step.
        self.rarity = nn.Buffer(torch.zeros((), dtype=torch.float64))
        #: Whether the first rollout's rewards were sparse, and whether they were costs of effort.
        self.kinds = nn.Buffer(torch.zeros(2, dtype=torch.bool))

    @classmethod
    def of(cls, settings: Settings, parts: Sequence[Part]) -> "Novelty | None":
        until = getattr(settings, settings.algorithm).novelty_until
        learning = [own for own in policies_of(settings).values() if not own.frozen]
        is_trained = bool(settings.data) or any(own.weights for own in learning)
        return cls(until, parts, is_trained) if until else None

    def share(self, tape: Tape | None, group: ProcessGroup) -> float:
        """From 1 to 0, after counting the steps of `tape` that tell something about the rewards."""
        if not self.totals[0]:
            kinds = (True, True) if tape is None else _kinds(tape.columns["reward"])
            self.kinds.copy_(group.sum(1 - torch.tensor(kinds).long()) == 0)
        elif not max(self._shares()):
            return 0.0
        _, telling, episodes = found = group.sum(torch.tensor(self._count(tape))).tolist()
        self.totals.add_(self.totals.new_tensor(found))
        self.telling.mul_((1 - 1 / _EPISODES) ** episodes).add_(telling)
        self.rarity.clamp_(min=self.totals[2] / (self.totals[1] + _DOUBT))
        return max(self._shares())

    def _shares(self) -> tuple[float, float]:
        """For rewards that are rare, and for those that may mislead."""
        sparse, effort = self.kinds.tolist()
        left = max(1 - float(self.totals[0]) / _EARLY_STEPS, 0.0) * (not self._is_trained)
        rare = max(1 - float(self.telling) / self._until, 0.0)
        return rare * (not effort), _EARLY_SHARE * left * (sparse or effort)

    def _count(self, tape: Tape | None) -> list[int]:
        """As `totals`."""
        if tape is None:
            return [0, 0, 0]
        rewards, stopped = tape.columns["reward"], tape.columns["terminated"]
        usual = usual_of(rewards)
        # Where every step pays or costs the same, it matters when an episode ends.
        telling = rewards > 0 if self.kinds[1] else (rewards != usual) | (stopped & (usual != 0))
        return [len(tape), int(telling.sum()), int((stopped | tape.columns["truncated"]).sum())]

    def delay(self, choices: int) -> float:
        """From 0 to 1, how sure it is that a reward takes many actions.

        If one of so many `choices` were enough, random play would have met it more often.
        """
        return min(max(float(self.rarity) / max(choices, _DOUBT) - 1, 0.0), 1.0)

    def advantages(self, tape: Tape | None, features: np.ndarray, group: ProcessGroup) -> Doubles:
        """`[N]`, for standardised `features` whose last column is 1."""

        def residual(y: Doubles, x: Doubles) -> Doubles:
            # NumPy's products would take threads that the run has not been given.
            rows = torch.from_numpy(np.column_stack([x, y]))
            both = group.sum(rows[:, :-1].T @ rows)
            ridge = 1e-4 * max(float(both[-1, -2]), 1) * torch.eye(x.shape[1], device="cpu")
            weights = torch.linalg.solve(both[:, :-1] + ridge, both[:, -1])
            return y - (rows[:, :-1] @ weights).numpy()

        last, z = np.zeros(0, bool) if tape is None else tape.last, features.astype(np.float64)
        # Centred, so that ending an episode is worth as much as going on.
        bonus = residual(self.visits.bonus(tape, group), z[:, -1:])
        later = np.where(last, 0, np.roll(discounted_sums(bonus, _DISCOUNT * ~last), -1))
        return residual(later, np.column_stack([bonus, z]))

    def rewards(self, batch: Batch) -> Doubles:
        """For each step of a replayed batch. They too are centred."""
        bonus = self.visits.replayed_bonus(batch.tape)[batch.following]
        bonus = np.where(batch["terminated"], 0, bonus - bonus.mean())
        return _REPLAYED * bonus / (bonus.std() + 1e-8)


def _kinds(rewards: Doubles) -> tuple[bool, bool]:
    """Effort makes many steps cost something, and some next to nothing. It teaches only to rest."""
    costs = rewards[rewards < 0]
    is_common = len(costs) > len(rewards) / 4 and (rewards > 0).mean() < 0.01
    is_effort = is_common and np.quantile(rewards, 0.9) > 0.05 * costs.mean()
    return bool((rewards != 0).mean() <= _SPARSE), bool(is_effort)
