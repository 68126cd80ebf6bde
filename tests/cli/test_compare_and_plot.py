import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from support.runs import SMALL_FLAGS, Counter, command, rows, small

import memtape as mt
from memtape.analysis.intervals import mean_and_margin
from memtape.analysis.plots.curves import plot, plot_curves
from memtape.store.checkpoint import read_checkpoint


@pytest.fixture
def figures(tmp_path, monkeypatch):
    """Every figure that is saved."""
    saved, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: saved.append(f) or save(f, *a, **k))
    monkeypatch.chdir(tmp_path)
    return saved


@pytest.mark.parametrize(("count", "quantile"), [(2, 12.706), (3, 4.303), (11, 2.228)])
def test_intervals_follow_students_t(count, quantile):
    values = np.arange(count) ** 2
    mean, margin = mean_and_margin(values)
    assert mean == values.mean()
    assert margin == pytest.approx(quantile * values.std(ddof=1) / count**0.5, rel=1e-3)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_comparison_is_stopped_resumed_and_reported(capsys, figures):
    words = f"compare {SMALL_FLAGS} --memories none,gru --seeds 2 --out c"
    process = subprocess.Popen([sys.executable, "-m", "memtape", *words.split(), "--jobs", "1"])
    try:
        first = Path("c/none/seed-0")
        while not ((first / "metrics.jsonl").exists() and (first / "metrics.jsonl").stat().st_size):
            assert process.poll() is None
            time.sleep(0.01)
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    finally:
        process.kill()
    stopped = rows(first, ())
    assert read_checkpoint(first).state.data["tally"]["steps"] == stopped[-1]["steps"]

    steps = stopped[-1]["steps"] + 256
    status, out, _ = command(capsys, f"{words} --steps {steps} --jobs 2 --json")
    gru = json.loads(out)["variants"]["gru"]
    assert status == 0 and rows(first, ())[: len(stopped)] == stopped
    assert gru["returns"] == [rows(f"c/gru/seed-{n}")[-1]["mean_return"] for n in (0, 1)]
    assert gru["mean_return"] == np.mean(gru["returns"]) and gru["mean_return_margin"] > 0
    command(capsys, f"train {SMALL_FLAGS} --memory gru --seed 1 --steps {steps} --out alone")
    assert rows("alone") == rows("c/gru/seed-1")

    assert "trained with another `ppo`" in command(capsys, f"{words} --ppo.lr 0.1")[2]
    assert command(capsys, "plot c --metric entropy --out c/entropy.svg")[0] == 0
    assert Path("c/curves.png").exists() and Path("c/entropy.svg").exists()
    for figure in figures:
        assert {text.get_text() for text in figure.legends[0].get_texts()} == {"none", "gru"}
        assert len(figure.axes[0].containers) == 2  # An interval for each.


def test_a_failed_run_leaves_the_others_in_the_table(capsys, figures, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    flags = "--env support.runs:Counter --rollout.envs 4 --rollout.steps 8 --steps 32 --seeds 1"
    flags += " --algorithm ppo"
    status, out, err = command(capsys, f"compare {flags} --jobs 1 --memories gone:Cell none")
    assert status == 2 and "1 of 2 runs failed" in err and "cannot import gone:Cell" in err
    assert out.splitlines()[1].split()[:4] == ["none", "1", "5.000", "32"]


def test_variants_keep_their_names_in_the_table_the_folders_and_the_plot(capsys, figures):
    Path("c.toml").write_text('[variants]\n"a/$b$" = { memory.size = 4 }\nslow.ppo.lr = 0\n')
    words = f"compare c.toml {SMALL_FLAGS} --steps 256 --seeds 1 --jobs 1 --out c"
    status, out, _ = command(capsys, f"{words} --memories none --variants.slow.ppo.lr 1e-5")
    names = [line.split()[0] for line in out.splitlines()[1:4]]
    assert status == 0 and names == ["a/$b$", "slow", "none"]
    assert [text.get_text() for text in figures[0].legends[0].get_texts()] == names
    lrs = {path.parts[1]: rows(path)[0]["lr"] for path in Path("c").glob("*/seed-0")}
    assert lrs == {"a_b_": 3e-3, "slow": 1e-5, "none": 3e-3}
    assert "would share a folder" in command(capsys, f"{words} --variants.SLOW.ppo.lr 1")[2]
    assert "use `memtape compare`" in command(capsys, f"train c.toml {SMALL_FLAGS}")[2]


@pytest.mark.parametrize("memory", ['memory = "gru"', 'memory = { kind = "gru", size = 4 }'])
def test_memories_override_the_kind_in_a_config(memory, capsys, figures):
    Path("c.toml").write_text(f'env = "memtape/CueRecall-v0"\n{memory}\n')
    flags = "--memories lstm --steps 1 --rollout.envs 2 --seeds 1 --out c"
    assert command(capsys, f"compare c.toml {flags}")[0] == 0
    saved = json.loads(Path("c/lstm/seed-0/settings.json").read_text())["memory"]
    assert (saved["kind"], saved["size"]) == ("lstm", 4 if "size" in memory else 64)


def test_curves_show_the_metrics_and_keep_names_as_text(capsys, figures):
    name = r"_$\oops$"
    small("none", Counter).train(96, out=name)
    assert command(capsys, "plot", name, "--metric entropy")[0] == 0
    (line,) = figures[0].axes[0].lines
    assert line.get_xydata().tolist() == [[row["steps"], row["entropy"]] for row in rows(name)]
    assert figures[0].legends[0].get_texts()[0].get_text() == name
    assert Path(name, "curves.png").read_bytes().startswith(b"\x89PNG")
    assert "did you mean 'entropy'" in command(capsys, "plot", name, "--metric entrpy")[2]


def test_several_metrics_get_a_panel_each_within_the_range(capsys, figures):
    small("none", Counter).train(160, out="a")
    name = "info/$\\oops$ [a]\x1b"
    lines = [json.dumps(row | {name: row["steps"] / 2, "info/b": 1}) for row in rows("a", ())]
    Path("a/metrics.jsonl").write_text("\n".join(lines))
    assert command(capsys, "plot a --metric entropy,info/* --between 64 128")[0] == 0
    labels = [axes.get_ylabel() for axes in figures[0].axes]
    assert labels == ["entropy", "info/$\\oops$ [a]\\x1b", "info/b"]
    assert figures[0].axes[1].lines[0].get_xydata().tolist() == [[64, 32], [96, 48], [128, 64]]
    assert "in that range" in command(capsys, "plot a --between 1 2")[2]

    # A run in hand needs no folder, and need not have every metric.
    run = small("gru", Counter)
    run.train(64)
    figure = plot([run, "a"], "entropy", name)
    assert [len(axes.lines) for axes in figure.axes] == [2, 1]
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(mt.Error, match="no metric 'info/c"):
        plot(run, "info/c*")


@pytest.mark.parametrize("count", [2, 14, 30])
def test_the_legend_and_title_stay_inside_the_picture_and_apart(count, figures):
    small("none", Counter).train(96, out="a")
    groups = {f"variant-with-a-long-name-{n}": [Path("a")] * 2 for n in range(count)}
    plot_curves(groups, Path("a.png"), ", ".join(["memtape/StatelessCartPole-v0"] * 3))
    (figure,) = figures
    figure.draw_without_rendering()
    legend, title = (x.get_window_extent() for x in (figure.legends[0], figure.axes[0].title))
    assert not legend.overlaps(title)
    assert all(figure.bbox.contains(*p) for box in (legend, title) for p in box.corners())


def test_reads_show_a_graphs_edges(capsys, figures):
    small({"kind": "graph", "edges": ["back:1", "first"]}, Counter, env_args={"length": 4}).save(
        "a"
    )
    assert command(capsys, "plot a --reads")[0] == 0
    shares = figures[0].axes[0].images[0].get_array().filled(0).T
    assert shares.tolist() == [[0, 0, 0, 0], [1, 0, 0, 0], [0.5, 0.5, 0, 0], [0.5, 0, 0.5, 0]]


def test_reads_show_attentions_window_in_an_endless_episode(capsys, figures):
    small({"kind": "attention", "window": 3}, Counter, env_args={"length": -1}).save("a")
    assert command(capsys, "plot a --reads --first 20")[0] == 0
    shares = figures[0].axes[0].images[0].get_array().filled(0)
    assert shares.shape == (3, 20) and figures[0].axes[0].get_ylabel() == "steps back"
    np.testing.assert_allclose(shares.sum(0), 1, atol=1e-5)
