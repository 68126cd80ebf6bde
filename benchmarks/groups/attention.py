"""W2 with attention: whole iterations beside RLlib's GTrXL, and memory against episode length."""

from pathlib import Path

from benchmarks import launch
from benchmarks import workloads as w
from benchmarks.groups import sweep
from benchmarks.measurement import Measurements
from benchmarks.report import plots
from benchmarks.report.markdown import mib, paragraph, spread, table, times

OURS, RLLIB = "memtape", "RLlib GTrXL"
WINDOWED, UNLIMITED = f"window {w.W2_WINDOW}", "no window"
WINDOWS = {WINDOWED: w.W2_WINDOW, UNLIMITED: "episode"}
LENGTHS = (512, 1_024, 2_048, 4_096)
# RLlib's fastest setting; the README lists what was tried.
RLLIB_MAX_SEQ_LEN = 250


def measure() -> Measurements:
    launch.run("memtape_ppo:attention")  # Fills the kernel cache.
    measured = {
        OURS: launch.run("memtape_ppo:attention"),
        RLLIB: launch.run("rllib:attention", max_seq_len=RLLIB_MAX_SEQ_LEN),
    }
    memory = {"kind": "attention", "size": w.W2_ATTENTION_WIDTH, "layers": 1, "heads": 1}
    for name, window in WINDOWS.items():
        measured |= sweep.measure(
            name, "memtape_memory:forward_backward", LENGTHS, memory={**memory, "window": window}
        )
    return measured


def summary(measured: Measurements) -> list[tuple[str, str]]:
    speed = measured[OURS].median / measured[RLLIB].median
    rows = [(f"W2 attention, {WINDOWED}, speed over RLlib's GTrXL", times(speed))]
    for name in WINDOWS:
        points = sweep.points(measured, name)
        long = max(points)
        what = f"W2 attention, {name}, a pass's memory at T = {long:,} over T = {long // 4:,}"
        rows.append((what, times(points[long].pass_mib / max(points[long // 4].pass_mib, 1.0))))
    return rows


def section(measured: Measurements, images: Path) -> list[str]:
    series = {name: sweep.points(measured, name) for name in WINDOWS}
    return [
        "## W2: attention",
        paragraph(f"""
            Whole PPO iterations on {w.W2_EPISODES} episodes of {w.W2_ATTENTION_STEPS:,} steps with
            {w.W2_FEATURES} features, then {w.EPOCHS} epochs of {w.MINIBATCHES} minibatches. Both
            have one layer of width {w.W2_ATTENTION_WIDTH}, one head and a window of {w.W2_WINDOW}.
            RLlib has its fastest `max_seq_len`, {RLLIB_MAX_SEQ_LEN}, and keeps its default head and
            feed-forward widths of 32.
        """),
        table(
            ["Library", "Steps/s", "Peak MiB"],
            (
                [name, spread(measured[name]), mib(measured[name].peak_mib)]
                for name in (OURS, RLLIB)
            ),
        ),
        paragraph(f"""
            Below is one forward and backward pass of memtape's attention over {w.W2_EPISODES}
            episodes of T steps. Four times the length takes 4 times the memory above idle if growth
            is linear and 16 if it is quadratic.
        """),
        plots.scaling(series, images / "attention.png"),
        sweep.tabulate(measured, WINDOWS),
    ]
