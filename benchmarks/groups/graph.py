"""W2 with graph memory: a pass's cost against episode length, beside graph-conv-memory."""

from pathlib import Path

from benchmarks import launch
from benchmarks import workloads as w
from benchmarks.groups import sweep
from benchmarks.measurement import Measurements
from benchmarks.report import plots
from benchmarks.report.markdown import mib, paragraph, times

OURS, SPARSE, DENSE = "memtape", "graph-conv-memory, sparse", "graph-conv-memory, dense"
LONGEST = 100_000
LENGTHS = (128, 512, 2_048, 8_192, 32_768)
# The dense form's time and memory grow with the cube of the length.
DENSE_LENGTHS = (32, 64, 128)
MEMORY = {"kind": "graph", "size": w.W2_FEATURES, "layers": w.W2_GRAPH_LAYERS, "edges": ["back:1"]}
RUNNER = "memtape_memory:forward_backward"


def measure() -> Measurements:
    launch.run(RUNNER, memory=MEMORY, steps=LENGTHS[0])  # Fills the kernel cache.
    return {
        **sweep.measure(OURS, RUNNER, (*LENGTHS, LONGEST), memory=MEMORY),
        **sweep.measure(SPARSE, "gcm:sparse", LENGTHS),
        **sweep.measure(DENSE, "gcm:dense", DENSE_LENGTHS),
    }


def summary(measured: Measurements) -> list[tuple[str, str]]:
    ours, sparse = sweep.points(measured, OURS), sweep.points(measured, SPARSE)
    speeds = [sparse[length].median / ours[length].median for length in LENGTHS]
    lengths = f"T = {LENGTHS[0]:,} to {LENGTHS[-1]:,}"
    return [
        (f"W2 graph, {lengths}, speed over sparse graph-conv-memory", times(*speeds)),
        (f"W2 graph, T = {LONGEST:,}, peak memory", f"{mib(ours[LONGEST].peak_mib)} MiB"),
    ]


def section(measured: Measurements, images: Path) -> list[str]:
    names = OURS, SPARSE, DENSE
    return [
        "## W2: graph memory over whole episodes",
        paragraph(f"""
            One forward and backward pass over {w.W2_EPISODES} episodes of T steps, at width
            {w.W2_FEATURES} with {w.W2_GRAPH_LAYERS} layers and an edge to the step before. Building
            the edges is part of the pass. Idle is the process's size after imports and a tiny pass.
        """),
        plots.scaling({name: sweep.points(measured, name) for name in names}, images / "graph.png"),
        sweep.tabulate(measured, names),
    ]
