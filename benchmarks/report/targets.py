"""What memtape is held to, and whether a measured figure meets it."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass

from benchmarks.report.markdown import number, table


@dataclass(frozen=True)
class Target:
    """A figure that `must` reach one bound and should reach `aim`. `None` was not measurable."""

    what: str
    measured: float | None
    _: KW_ONLY
    must: float | None = None
    aim: float | None = None
    at_most: bool = False
    unit: str = "×"

    def reaches(self, bound: float | None) -> bool:
        if bound is None or self.measured is None:
            return False
        return self.measured <= bound if self.at_most else self.measured >= bound

    @property
    def verdict(self) -> str:
        if self.measured is None:
            return "**not shown**"
        if self.reaches(self.aim):
            return "aim met"
        if self.must is None:
            return "aim missed"
        return "must met" if self.reaches(self.must) else "**must missed**"


def target_table(targets: Iterable[Target]) -> str:
    return table(["Target", "Measured", "Must", "Aim", "Result"], map(_row, targets))


def _row(target: Target) -> list[str]:
    def bound(value: float | None) -> str:
        return "" if value is None else f"{'≤' if target.at_most else '≥'} {value:,g}{target.unit}"

    measured = "" if target.measured is None else number(target.measured) + target.unit
    return [target.what, measured, bound(target.must), bound(target.aim), target.verdict]
