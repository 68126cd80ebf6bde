from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageSequence
from support.runs import Counter, Duel, command, small

from memtape.analysis.video import video


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Fading(Counter):
    """Its picture is grey, at 40 times the steps that are left. Its size is odd."""

    def __init__(self, length=5, render_mode=None, dtype="uint8"):
        super().__init__(length)
        self.render_mode, self.dtype = render_mode, dtype

    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((31, 301, 3), 40 * self.left % 256).astype(self.dtype)


class FadingDuel(Duel):
    def render(self):
        return np.full((8, 8, 3), 40 * self.left, np.uint8)


def fading_vector(render_mode=None):
    return gym.vector.SyncVectorEnv([lambda: Fading(render_mode=render_mode)] * 2)


def frames(path):
    if path.endswith(".gif"):
        with Image.open(path) as image:
            return [np.array(one.convert("RGB")) for one in ImageSequence.Iterator(image)]
    reader = imageio_ffmpeg.read_frames(path)
    width, height = next(reader)["size"]
    return [np.frombuffer(one, np.uint8).reshape(height, width, 3) for one in reader]


def steps_left(path):
    return [round(frame[len(frame) // 2, 5, 0] / 40) for frame in frames(path)]


@pytest.mark.parametrize("name", ["a.gif", "films/a.mp4"])
def test_a_film_has_every_frame_in_order(name, capsys):
    small("gru", Fading, rollout={"processes": 0}).save("run")
    status, out, err = command(capsys, f"eval run --episodes 2 --video-episodes 2 --video {name}")
    assert status == 0 and "mean return 5.00" in out and "12 frames" in err
    assert steps_left(name) == [5, 4, 3, 2, 1, 0] * 2
    assert not list(Path(name).parent.glob(".*"))


@pytest.mark.parametrize(("env", "length"), [(FadingDuel, 4), (fading_vector, 5)])
def test_many_agents_and_vectors_are_filmed(env, length):
    video(small("gru", env, rollout={"envs": None}), "a.gif")
    assert steps_left("a.gif") == list(range(length, -1, -1))


def test_filming_leaves_an_environment_that_training_steps_alone():
    shared = Fading(render_mode="rgb_array")
    run = small("none", lambda: shared, rollout={"envs": 1})
    run.train(8)
    before = shared.total
    video(run, "a.gif")
    assert steps_left("a.gif")[0] == 5 and shared.total == before


def test_a_trial_is_filmed_whole_and_read_across_its_episodes():
    memory = {"kind": "graph", "edges": ["first"]}
    video(small(memory, Fading, env_args={"length": 2}, rollout={"trial": 2}), "a.gif", reads=True)
    assert steps_left("a.gif") == [2, 1, 2, 1, 0]


def test_an_endless_episode_is_cut():
    video(small("gru", Fading), "a.gif", env_args={"length": -1}, frames=7)
    assert len(frames("a.gif")) == 7


def test_the_panel_shows_the_frame_that_was_read():
    video(small({"kind": "graph", "edges": ["back:2"]}, Fading), "a.gif", reads=True)
    film = frames("a.gif")
    assert steps_left("a.gif") == [5, 4, 3, 2, 1, 0]
    # The first thumbnail. Steps 0 and 1 read nothing, and the last frame keeps the last reads.
    assert [round(frame[56, 330, 0] / 40) for frame in film] == [6, 6, 5, 4, 3, 3]


@pytest.mark.parametrize("task", ["StatelessCartPole", "StackedCartPole", "CueRecall", "TMaze"])
def test_the_built_in_tasks_are_filmed(task):
    video(small("none", f"memtape/{task}-v0"), "a.gif", greedy=False, frames=12)
    assert len(frames("a.gif")) > 1


@pytest.mark.parametrize(
    ("env", "flags", "message"),
    [
        (Counter, "--video a.gif", "cannot be filmed: render() gave no picture"),
        (Fading, "--video a.gif --env-args.dtype float32", "gave float32 of shape (31, 301, 3)"),
        ("CliffWalking-v1", "--video a.avi", "end the name in .mp4 or .gif"),
        (Fading, "--video a.gif --reads", "lstm does not say what it reads"),
        (Fading, "--video a.gif --fps 0", "0.1 to 100 frames a second"),
        (Fading, "--video run/run.json/a.gif", "cannot write"),
        (Fading, "--reads", "--reads would be ignored without --video"),
    ],
)
def test_what_cannot_be_filmed_is_refused_and_nothing_is_lost(env, flags, message, capsys):
    small("lstm", env).save("run")
    Path("a.gif").write_text("kept")
    status, _, err = command(capsys, f"eval run {flags}")
    assert status == 2 and message in err
    assert Path("a.gif").read_text() == "kept" and len(list(Path().iterdir())) == 2
