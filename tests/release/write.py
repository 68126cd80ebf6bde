"""Writes `data/format-N` with the release that has format N. Later code must never write it.

git worktree add ../released 806be7c
PYTHONPATH=../released/src:tests python -m release.write
"""

import json
import shutil

import numpy as np

import memtape as mt
from memtape.store.storage import FORMAT
from release import cases
from release.behaviour import DATA, STEPS, act, plain, state_path

ROOT = DATA / f"format-{FORMAT}"


def inputs_for(space):
    space.seed(0)
    observations = [space.sample() for _ in range(2 * STEPS)]
    for step, observation in enumerate(observations):
        if isinstance(observation, dict) and "action_mask" in observation:
            observation["action_mask"][step % 3] = 1
    rewards = np.random.default_rng(0).normal(size=2 * STEPS).round(2)
    return plain({"observations": space.to_jsonable(observations), "rewards": rewards})


def store(name, settings):
    folder, found = ROOT / name, {}
    with mt.Run(**settings) as run:
        last = 6 if name == "best" else 2
        run.train(10**6, out=folder, callback=lambda metrics: metrics["iteration"] == last)
    for policy in settings.get("policies", [""]):
        agent = mt.load(folder, policy or None, seed=7)
        inputs = inputs_for(agent.observation_space)
        sampled = act(agent, inputs, False, stop=STEPS)
        agent.save_state(state_path(ROOT, name, policy))
        sampled += act(agent, inputs, False, start=STEPS)
        agent.reset()
        found[policy] = inputs | {"sampled": sampled, "greedy": act(agent, inputs, True)}
        if name == "dqn":
            critic = mt.load(folder, critic=True)
            found[policy]["values"] = [
                critic.value() for t in range(STEPS) if act(critic, inputs, True, t, t + 1)
            ]
    shutil.rmtree(folder / "tensorboard")
    for spare in ["previous"] + ["best"] * (name != "best"):
        (folder / "checkpoints" / f"{spare}.safetensors").unlink(missing_ok=True)
    return found


def main():
    (ROOT / "states").mkdir(parents=True)
    stored = {name: store(name, own) for name, own in getattr(cases, f"FORMAT_{FORMAT}").items()}
    lines = [f"{json.dumps(name)}: {json.dumps(own)}" for name, own in stored.items()]
    (ROOT / "acted.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


if __name__ == "__main__":
    main()
