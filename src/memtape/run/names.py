"""The names of users' own metrics, which go into files, plots and terminals."""

from collections.abc import Iterable, Mapping

from memtape.errors import printable

MOST_NAMES, LONGEST_NAME = 64, 100
#: Gymnasium's episode statistics hold the wall time, which no seed repeats.
_LEFT_OUT = "episode/t"


class Names:
    """It admits the first `MOST_NAMES` that it meets.

    Attributes:
        refused: the first name that came too late.
    """

    def __init__(self, known: Iterable[str] = (), refused: str | None = None) -> None:
        self.known, self.refused = set(known), refused

    def admit(self, numbers: Mapping[str, float]) -> Mapping[str, float]:
        if numbers.keys() <= self.known:
            return numbers
        admitted = {}
        for name, number in numbers.items():
            if name == _LEFT_OUT:
                continue
            if name not in self.known:
                name = printable(name[:LONGEST_NAME]).replace("\n", r"\n")[:LONGEST_NAME]
            if name in self.known or len(self.known) < MOST_NAMES:
                self.known.add(name)
                admitted[name] = number
            elif self.refused is None:
                self.refused = name
        return admitted
