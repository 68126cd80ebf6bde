"""Random sequences of all that a user does to a run, for each learner.

One run is looked at between its steps and its twin is not. They have to learn the same.
"""

import random
import shutil
from collections import defaultdict

import numpy as np
import pytest
from support.learners import each_algorithm, small_run
from support.runs import rows, same_tensors, tensors

import memtape as mt
from memtape.store.checkpoint import read_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::memtape.Diagnostic")
DOING = ["train", "curriculum", "kill", "resume"]
LOOKING = ["evaluate", "agent", "save"]


class Subject:
    def __init__(self, algorithm, folder, **settings):
        self.run, self.root, self.copies = small_run(algorithm, **settings), folder, 0
        self.folder = folder / "0"
        #: By iteration, each state that the run has had, with the task that it had then.
        self.seen = defaultdict(list)
        self.train(1)

    def note(self, metrics, run):
        self.seen[metrics["iteration"]].append((tensors(run), dict(run.settings.env_args)))

    def train(self, iterations, then=lambda metrics: None, **options):
        steps = self.run.result.steps + 32 * iterations
        self.run.train(steps, out=self.folder, callback=[self.note, then], **options)

    def kill(self, iterations, changes):
        """The folder as it is in the middle of training is all that a kill leaves."""
        self.copies += 1
        left, last = self.root / str(self.copies), self.run.result.steps + 32 * iterations

        def copy(metrics):
            if metrics["steps"] >= last and not left.exists():
                shutil.copytree(self.folder, left)

        self.train(iterations + 1, copy)
        self.folder = left
        self.resume(changes)

    def resume(self, changes):
        self.run.close()
        self.run = mt.Run.resume(self.folder, **changes)
        self.train(1)

    def check(self, folder):
        for path in folder.glob("checkpoints/*.safetensors"):
            if path.stem == "buffer":
                continue
            saved = read_checkpoint(path)
            if iteration := saved.state.data["tally"]["iteration"]:
                assert any(
                    same_tensors(state, saved.state.tensors) and task == saved.settings.env_args
                    for state, task in self.seen[iteration]
                ), path
            weights = mt.load(path)._policy.state_dict()
            own = {key: saved.state.tensors[f"default/policy.{key}"] for key in weights}
            assert same_tensors(weights, own)
            if path.stem in ("latest", "previous", "best"):
                assert read_checkpoint(folder, path.stem).settings == saved.settings
        iterations = [row["iteration"] for row in rows(folder)]
        assert iterations == list(range(1, self.run.metrics["iteration"] + 1))


def look(subject, how, draw):
    run = subject.run
    if how == "evaluate":
        options = {"forget": draw.random() < 0.5, "env_args": {"length": draw.randint(1, 9)}}
        assert run.evaluate(3, False, **options).episode_lengths[0] == options["env_args"]["length"]
    elif how == "agent":
        ours, loaded = run.agent(seed=0), mt.load(subject.folder, seed=0)
        for x in np.eye(2):
            assert np.array_equal(ours.act(x, greedy=False), loaded.act(x, greedy=False))
    elif how == "save":
        run.save(subject.root / "saved", overwrite=True)
        subject.check(subject.root / "saved")
    else:
        run.agent().export(subject.root / "policy.onnx")


def play(algorithm, seed, actions, tmp_path):
    draw = random.Random(seed)
    shared = {"seed": seed, "checkpoint_seconds": draw.choice([0, 10**6])}
    shared |= {"memory": {"kind": draw.choice(["gru", "lstm"]), "size": 8}}
    watched = Subject(algorithm, tmp_path / "a", eval={"every_steps": 64, "episodes": 2}, **shared)
    twin = Subject(algorithm, tmp_path / "b", **shared)
    for action in draw.sample(actions, len(actions)):
        task = {"env_args": {"length": draw.randint(1, 9), "pay": draw.randint(-2, 2)}}
        others = [{algorithm: {"lr": draw.random() / 100}}, {"rollout": {"envs": 2}}, {}]
        changes, count = draw.choice([task, task, *others]), draw.randint(1, 3)
        if action not in DOING:
            look(watched, action, draw)
        for subject in (watched, twin) if action in DOING else ():
            if action == "kill":
                subject.kill(count, changes)
            elif action == "resume":
                subject.resume(changes)
            else:
                subject.train(count, **(task if action == "curriculum" else {}))
        assert same_tensors(tensors(watched.run), tensors(twin.run)), action
        watched.check(watched.folder)
    twin.check(twin.folder)


@each_algorithm
def test_a_short_sequence(algorithm, tmp_path):
    play(algorithm, 0, DOING + LOOKING, tmp_path)


@pytest.mark.slow
@each_algorithm
@pytest.mark.parametrize("seed", range(1, 4))
def test_long_sequences(algorithm, seed, tmp_path):
    play(algorithm, seed, 4 * (DOING + LOOKING) + ["export"], tmp_path)
