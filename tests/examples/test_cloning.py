"""Whole runs of behaviour cloning. `pytest -rP` prints their figures."""

import json

import gymnasium as gym
import numpy as np
import pytest
from support.runs import CARTPOLE, command

import memtape as mt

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
        (who, how): run(f"eval {who} --seed 99 --{how}")
        for who in ("teacher", "clone")
        for how in ("no-greedy", "greedy")
    }
    print(f"seed {seed}: {found}")
    assert all(found["clone", how] >= 0.95 * found["teacher", how] for _, how in found)


def along_the_speed(observation):
    return 2 * int(observation[1] > 0)


def swing_up(observation, torque=2):
    """It pumps energy in or out, and near the top holds the pendulum there."""
    cos, sin, speed = observation
    if cos > 0.85:
        return np.float32([np.clip(-10 * sin - 2 * speed, -2, 2)])
    lacking = 15 * (1 - cos) - speed**2 / 2
    return np.float32([np.clip(0.2 * lacking * speed, -torque, torque)])


def swing_up_gently(observation):
    return swing_up(observation, torque=1)


def played(task, script, count):
    env, episodes = gym.make(task), []
    env.action_space.seed(0)
    for seed in range(count):
        seen, actions, rewards, over = [env.reset(seed=seed)[0]], [], [], False
        while not over:
            actions.append(script(seen[-1]) if script else env.action_space.sample())
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            seen.append(observation), rewards.append(reward)
            over = terminated or truncated
        episodes.append({"observations": seen, "actions": actions, "rewards": rewards})
    return episodes


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize(
    ("task", "script"),
    [
        ("MountainCar-v0", along_the_speed),
        ("Pendulum-v1", swing_up_gently),
        ("Pendulum-v1", swing_up),
    ],
)
def test_auto_goes_on_from_a_clone_without_first_destroying_it(task, script, seed, tmp_path):
    random = np.mean([sum(one["rewards"]) for one in played(task, None, 100)])
    clone = mt.BC(task, data=played(task, script, 100), seed=seed, threads=1)
    clone.train(200_000, out=tmp_path)
    run = mt.Auto(task, weights=tmp_path, seed=seed, threads=1)
    returns = [clone.evaluate(20).mean_return]
    while run.result.steps < 200_000:
        run.iterate()
        returns.append(run.evaluate(20).mean_return)
    gains = (np.array(returns) - random) / (returns[0] - random)
    print(f"random {random:.0f}, clone {returns[0]:.0f}, end {returns[-1]:.0f}")
    print(f"shares of the clone's gain: least {gains.min():.2f}, last {gains[-1]:.3f}")
    assert gains.min() >= 0.8, gains.round(2).tolist()
    assert gains[-1] > 1 or script is swing_up  # That one leaves next to nothing to gain.
