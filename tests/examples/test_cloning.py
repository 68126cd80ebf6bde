"""Whole runs of behaviour cloning. `pytest -rP` prints their figures."""

import json

import pytest
from support.runs import CARTPOLE, command

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_demonstrations_teach_a_long_t_maze_only_with_memory(seed, example):
    maze = example("t_maze_demonstrations")
    data = maze.demonstrations(1000, 500)
    run = maze.clone(data, seed=seed)
    found, without = (r.evaluate(100).mean_return for r in (run, maze.clone(data, "none", seed)))
    longer = maze.play(run, 100_000, 20)
    print(f"seed {seed}: {found} at 1,000, {longer} at 100,000, and {without} without memory")
    assert found >= 0.95 and longer >= 0.95 and without < 0.7


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_clone_keeps_its_teachers_return(seed, tmp_path, monkeypatch, capsys):
    def run(line):
        status, out, error = command(capsys, line, "--json --quiet")
        assert status == 0, error
        return json.loads(out)["mean_return"]

    monkeypatch.chdir(tmp_path)
    run(f"train --algorithm ppo --env {CARTPOLE} --seed {seed} --until-return 475 --out teacher")
    run("record teacher --episodes 100 --out data")
    run(f"train --algorithm bc --env {CARTPOLE} --seed {seed} --data data --steps 5e5 --out clone")
    found = {
        f"{who}{how}": run(f"eval {who} --seed 99{how}")
        for who in ("teacher", "clone")
        for how in ("", " --greedy")
    }
    print(f"seed {seed}: {found}")
    assert all(found[f"clone{how}"] >= 0.95 * found[f"teacher{how}"] for how in ("", " --greedy"))
