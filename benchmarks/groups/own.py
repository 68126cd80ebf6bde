"""Users' own models beside the built-in ones, and this source beside the latest release."""

import itertools
from pathlib import Path

from benchmarks import turns
from benchmarks.groups.release import ratio
from benchmarks.measurement import Measurement, Measurements
from benchmarks.report.markdown import paragraph, spread, table, times
from benchmarks.turns import LATEST_RELEASE

#: What the user writes, and the built-in model with the same arithmetic.
COMPILED = {
    "own mingru": ("An `mt.Memory` like `mingru`", "mingru"),
    "own encoder": ("An encoder like the default one", "default"),
    "batched cell": ("A batched `mt.Cell` like `gru`", "gru"),
    "single cell": ("The same for one episode", "gru"),
}
GROWING = {"history": "The README's `History`", "sparse cell": "`examples/sparse_cell.py`"}
WARM_UPS, ROUNDS, SLOW_ROUNDS = 2, 15, 3


def measure() -> Measurements:
    samples: dict[str, list[float]] = {}
    sources = turns.sources(LATEST_RELEASE)
    names = dict.fromkeys(name for own, (_, twin) in COMPILED.items() for name in (own, twin))
    with turns.serving(sources["now"]) as now, turns.serving(sources["release"]) as released:
        for _, name in itertools.product(range(WARM_UPS + ROUNDS), names):
            samples.setdefault(f"now/{name}", []).append(now(name))
        samples = {key: own[WARM_UPS:] for key, own in samples.items()}
        for turn, name in itertools.product(range(1 + SLOW_ROUNDS), GROWING):
            for version, ask in ("now", now), ("release", released):
                samples.setdefault(f"{version}/{name}", []).extend([ask(name)][: turn > 0])
    return {key: Measurement(samples=own, peak_mib=0) for key, own in samples.items()}


def _over_twin(measured: Measurements, name: str) -> float:
    return ratio(measured, f"now/{name}", f"now/{COMPILED[name][1]}")


def summary(measured: Measurements) -> list[tuple[str, str]]:
    shares = times(*(_over_twin(measured, name) for name in COMPILED))
    return [("W1 with an own memory, cell or encoder of fixed shapes", f"{shares} the built-in")]


def section(measured: Measurements, images: Path) -> list[str]:
    compiled = [
        [what, spread(measured[f"now/{name}"]), times(_over_twin(measured, name))]
        for name, (what, _) in COMPILED.items()
    ]
    growing = [
        [what, spread(measured[f"now/{x}"]), times(ratio(measured, f"now/{x}", f"release/{x}"))]
        for x, what in GROWING.items()
    ]
    return [
        "## Your own model",
        paragraph(f"""
            W1 at H = 64 with short episodes, on the built-in vector environment. Each model is
            [plain PyTorch](../runners/own_models.py), and takes one iteration in turn
            with the built-in one, {ROUNDS} times, timed in CPU seconds on one core.
        """),
        table(["The user writes", "Steps/s", "Over the built-in"], compiled),
        f"A cell whose state grows is not compiled. These take {SLOW_ROUNDS} turns each.",
        table(["The user writes", "Steps/s", f"Over commit {LATEST_RELEASE}"], growing),
    ]
