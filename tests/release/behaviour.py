"""What runs and agents do, as JSON. `write.py` records it, and the tests do it again."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest

import memtape as mt

DATA = Path(__file__).parent / "data"
#: Steps that an agent takes before its state is saved, and after.
STEPS = 6
#: Metrics whose values depend on the machine or on how state is laid out.
UNSTEADY = ["seconds", "steps_per_second", "state_bytes", "replay_error"]


def read(name):
    return json.loads((DATA / f"{name}.json").read_text("utf-8"))


def plain(value):
    """`value` as JSON gives it back."""
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


def train(run, iterations, **options):
    history = []

    def keep(metrics):
        history.append(
            {key: "any" if key.split("/")[-1] in UNSTEADY else v for key, v in metrics.items()}
        )
        return len(history) == iterations

    with warnings.catch_warnings(action="ignore", category=mt.Diagnostic):
        run.train(10**6, callback=keep, **options)
    return history


def go_on(folder):
    """Evaluates a stored run and trains it further, which writes to `folder`."""
    with mt.PPO.resume(folder) as run:
        results = [run.evaluate(4), run.evaluate(4, greedy=False), run.evaluate(4, forget=True)]
        keys = "steps", "episodes", "mean_return", "returns"
        evaluations = [{key: getattr(result, key) for key in keys} for result in results]
        return {"evaluations": evaluations, "metrics": train(run, 1)}


def act(agent, inputs, greedy, start=0, stop=None):
    observations = agent.observation_space.from_jsonable(inputs["observations"])
    steps = list(zip(observations, inputs["rewards"], strict=True))[start:stop]
    return plain([agent.act(observation, reward, greedy) for observation, reward in steps])


def assert_holds(now, then, path="", **tolerance):
    """`now` has all that `then` has, and may have more keys."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert key in now, f"{path}.{key} is gone"
            assert_holds(now[key], value, f"{path}.{key}", **tolerance)
    elif isinstance(then, list):
        assert len(now) == len(then), f"{path} is {now}, and was {then}"
        for i, value in enumerate(then):
            assert_holds(now[i], value, f"{path}[{i}]", **tolerance)
    elif isinstance(then, float) and tolerance and np.isfinite(then):
        # Rounding can move one step of a few dozen across the clip.
        allowed = {"abs": 0.03} if path.endswith("clip_fraction") else tolerance
        assert now == pytest.approx(then, **allowed), f"{path} is {now}, and was {then}"
    else:
        assert now == then, f"{path} is {now!r}, and was {then!r}"
