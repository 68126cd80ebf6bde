"""Writes `data/` with version 0.1.0. Later versions must never write it.

git worktree add ../released 465bc8f
PYTHONPATH=../released/src:tests python -m release.write
"""

import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import memtape as mt
from memtape.cli.main import COMMANDS
from release import surface
from release.behaviour import DATA, STEPS, act, go_on, plain, train
from release.cases import STORED, TRAINED


def write(name, entries):
    lines = [f"{json.dumps(key)}: {json.dumps(plain(value))}" for key, value in entries.items()]
    (DATA / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def inputs_for(space):
    space.seed(0)
    observations = [space.sample() for _ in range(2 * STEPS)]
    for step, observation in enumerate(observations):
        if isinstance(observation, dict) and "action_mask" in observation:
            observation["action_mask"][step % 3] = 1
    rewards = np.random.default_rng(0).normal(size=2 * STEPS).round(2)
    return plain({"observations": space.to_jsonable(observations), "rewards": rewards})


def store(name, settings):
    folder = DATA / "format-1" / name
    with mt.PPO(**settings) as run:
        found = {"first": train(run, 2, out=folder), "agents": {}}
    for policy in settings.get("policies", [""]):
        agent = mt.load(folder, policy or None, seed=7)
        inputs = inputs_for(agent.observation_space)
        sampled = act(agent, inputs, False, stop=STEPS)
        agent.save_state(DATA / "states" / f"{name}{policy and '-'}{policy}.safetensors")
        sampled += act(agent, inputs, False, start=STEPS)
        agent.reset()
        found["agents"][policy] = inputs | {"sampled": sampled, "greedy": act(agent, inputs, True)}
    # One run keeps every file. The name of TensorBoard's has the machine's in it.
    for path in list(folder.glob("tensorboard/*")):
        path.rename(path.with_name("events.out.tfevents.0.release"))
    if name != "cartpole":
        shutil.rmtree(folder / "tensorboard")
        for spare in "previous", "best":
            (folder / "checkpoints" / f"{spare}.safetensors").unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        return found | {"resumed": go_on(shutil.copytree(folder, Path(scratch, name)))}


def first_metrics(settings):
    with mt.PPO(**settings) as run:
        return train(run, 3)


def manual(root):
    pages = {}
    for page in [root / "README.md", *sorted(root.glob("docs/*.md"))]:
        found = re.findall(r"^```(python|sh|toml)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
        if found := [(kind, text) for kind, text in found if kind != "sh" or "memtape " in text]:
            pages[page.name] = found
    return pages


def main():
    if mt.__version__ != "0.1.0" or not Path(mt.__file__).with_name("kernels").is_dir():
        sys.exit(__doc__)
    shutil.rmtree(DATA, ignore_errors=True)
    (DATA / "states").mkdir(parents=True)
    write("stored", {name: store(name, settings) for name, settings in STORED.items()})
    write("trained", {name: first_metrics(settings) for name, settings in TRAINED.items()})
    write("names", {module: surface.names(module) for module in surface.MODULES})
    write("attributes", surface.attributes())
    write("settings", surface.settings())
    write("flags", {command: surface.flags(command) for command in COMMANDS})
    write("presets", surface.presets())
    write("manual", manual(Path(mt.__file__).parents[2]))


if __name__ == "__main__":
    main()
