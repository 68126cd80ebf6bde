"""The README's figures. Each gives the range of what was measured, and not its best case."""

from collections.abc import Mapping

from benchmarks.groups import attention, horizon, popgym, solve, w1
from benchmarks.paths import README
from benchmarks.report import page
from benchmarks.report.markdown import between, paragraph, table, times
from benchmarks.results import Results
from benchmarks.scores import auto, auto_page


def write() -> None:
    README.write_text(rewritten(README.read_text()))


def rewritten(text: str) -> str:
    text = between(text, "scores", _scores(auto.load()))
    return between(text, "speed", _speed(page.saved()))


def _scores(results: auto.Results) -> str:
    head = """One setting for all tasks, with the last weights played greedily. It was designed with
        all but the hold-out in view. The published figures are for other versions of some tasks
        ([every task, seed and source](docs/results.md))."""
    return f"{paragraph(head)}\n\n{auto_page.summary(results)}"


def _speed(runs: Mapping[str, Results]) -> str:
    measured = {name: run.measurements for name, run in runs.items()}

    def over(ours: str, other: str, size: int) -> str:
        return times(*w1.ratios(measured["w1"], ours, other, size))

    rows = [
        [
            f"PPO with an LSTM of {size}, over short and long episodes",
            f"{over(w1.PLAIN, w1.SB3, size)} sb3-contrib, {over(w1.PLAIN, w1.RLLIB, size)} RLlib, "
            f"{over(w1.BUILT_IN, w1.JAX, size)} a fully compiled JAX PPO",
        ]
        for size in w1.SIZES
    ]
    ours, rllib = (measured["attention"][name].median for name in (attention.OURS, attention.RLLIB))
    own, jax = (solve.seconds(measured["solve"], name) for name in ("memtape", "JAX"))
    growth = [horizon.growth(measured["horizon"], edges) for edges in horizon.EDGES]
    rows += [
        *map(list, popgym.summary(measured["popgym"]) if "popgym" in measured else ()),
        ["PPO with attention over 500 steps", f"{times(ours / rllib)} RLlib's GTrXL"],
        ["From launch to a solved stateless CartPole", f"{own:.1f} s, and {jax:.1f} s with JAX"],
        [
            f"A graph memory's step in an episode of {horizon.LONG:,}",
            f"{times(*growth)} its cost in one of {horizon.SHORT:,}",
        ],
    ]
    quoted = [runs[name].hardware for name in ("w1", "attention", "solve", "horizon")]
    makes = {" ".join(hardware.replace("(R)", "").split()[:2]) for hardware in quoted}
    processors = " or ".join(sorted(makes))
    vectors = " or ".join(sorted({x.partition(")")[0].rpartition(" ")[2] for x in quoted}))
    head = f"""Speed on one core of an {processors} with {vectors}, against each peer in the
        same run ([method and all figures](benchmarks/results/speed.md)):"""
    return f"{paragraph(head)}\n\n{table(['Work', 'Measured'], rows)}"
