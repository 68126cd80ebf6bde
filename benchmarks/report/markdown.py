"""Numbers, tables and paragraphs as Markdown."""

import textwrap
from collections.abc import Iterable, Sequence

from benchmarks.measurement import Measurement


def number(value: float) -> str:
    """Three significant figures, which is already more than repeats agree to."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:g}"


def times(*ratios: float) -> str:
    """One ratio, or the range of several, to two significant figures."""
    ends = (float(f"{ratio:.2g}") for ratio in (min(ratios), max(ratios)))
    low, high = (f"{end:{'.1f' if 1 <= end < 10 else 'g'}}×" for end in ends)
    return low if low == high else f"{low} to {high}"


def spread(measurement: Measurement, scale: float = 1.0) -> str:
    """The median, then the lowest and highest sample."""
    figures = measurement.median, min(measurement.samples), max(measurement.samples)
    median, low, high = (number(scale * figure) for figure in figures)
    return f"{median} ({low} to {high})"


def mib(value: float) -> str:
    return f"{value:,.0f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def paragraph(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 100, break_on_hyphens=False)


def between(text: str, marker: str, body: str) -> str:
    """`text` with `body` in place of what stands between the two comments of `marker`."""
    begin, end = f"<!-- {marker}:begin -->", f"<!-- {marker}:end -->"
    before, _, rest = text.partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"the page needs the line {begin} and, after it, the line {end}")
    return f"{before}{begin}\n{body}\n{end}{after}"
