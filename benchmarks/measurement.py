"""What a runner hands back."""

import statistics
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """Repeated readings of one quantity, in the order taken. The runner's docstring gives the unit.

    `peak_mib` is the process's peak resident memory, imports included. `notes` holds any other
    figures, such as the episode length that shows the workload was the intended one.
    """

    samples: list[float]
    peak_mib: float
    notes: dict[str, float] = field(default_factory=dict)

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def pass_mib(self) -> float:
        """Peak memory above what the process held before the work began."""
        return self.peak_mib - self.notes["idle_mib"]


Measurements = dict[str, Measurement]


def pooled(rounds: list[Measurement]) -> Measurement:
    samples = [sample for found in rounds for sample in found.samples]
    peak = max(found.peak_mib for found in rounds)
    return Measurement(samples=samples, peak_mib=peak, notes=rounds[-1].notes)
