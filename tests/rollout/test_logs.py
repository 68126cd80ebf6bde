"""Demonstrations, as other libraries write them."""

import gc
import weakref

import gymnasium as gym
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from support.learners import DATA, Walk, small_run

import memtape as mt
from memtape.rollout.demonstrations import Demonstrations
from memtape.settings.data import name_data

SEEN = np.arange(20.0).reshape(10, 2)
STOPPED, CUT = np.arange(9) == 2, np.isin(np.arange(9), [5, 8])
LOG = {"observations": SEEN[:9], "actions": np.arange(9) % 2, "rewards": np.arange(9.0)}
FLAGS = {
    "minari": {"terminations": STOPPED, "truncations": CUT},
    "gymnasium": {"terminated": STOPPED.tolist(), "truncated": CUT.tolist()},
    "d4rl": {"terminals": STOPPED.astype("f"), "timeouts": CUT},
    "sb3": {"dones": (STOPPED | CUT)[:, None], "timeouts": CUT[:, None]},
    "starts": {"episode_starts": np.arange(9) % 3 == 0, "terminals": STOPPED},
}


def read(data, replayed):
    """Each episode's rewards, whether it terminates, and its last observation if that is kept."""
    name = name_data({"data": data})["data"]
    episodes = Demonstrations(name, small_run("ppo").policy, "auto", replayed)
    tapes = map(episodes.read, range(len(episodes)))
    return [
        (
            tape.columns["reward"].tolist(),
            tape.columns["terminated"][-1],
            tape.following and tape.following.inputs["observation"][0, 0].item(),
        )
        for tape in tapes
    ]


@pytest.mark.parametrize("form", FLAGS)
def test_each_flag_ends_an_episode_in_its_own_way(form):
    log, first = LOG | FLAGS[form], ([0, 1, 2], True, None)
    assert (
        read(log, False)
        == read([log], False)
        == [first, ([3, 4, 5], False, None), ([6, 7, 8], False, None)]
    )
    assert read(log, True) == [first, ([3, 4], False, 10), ([6, 7], False, 16)]
    assert read(log | {"observations": SEEN}, True)[1:] == [
        ([3, 4], False, 10),
        ([6, 7, 8], False, 18),
    ]
    after = {"next_observations": -SEEN[:9]}
    assert read(log | after, True) == [first, ([3, 4, 5], False, -10), ([6, 7, 8], False, -16)]


@pytest.mark.parametrize("key", ["terminals", "rewards", "next_observations"])
def test_a_column_of_another_length_is_refused(key):
    log = LOG | FLAGS["d4rl"] | {"next_observations": SEEN[1:]}
    with pytest.raises(mt.Error, match=f"9 actions but 8 {key}"):
        read(log | {key: log[key][:8]}, True)


def test_an_error_names_the_step_in_its_log():
    with pytest.raises(mt.Error, match="episode 0 of the data, step 7"):
        read(LOG | FLAGS["d4rl"] | {"actions": [0] * 7 + [5, 0]}, False)


@pytest.mark.parametrize("form", [np.array, lambda x: {"a": x, "b": np.ones((40, 2), np.float32)}])
@pytest.mark.parametrize(
    ("actions", "model", "sees"),
    [
        ([0, 1, 1, 0, 2] * 8, {}, True),
        ([0, 1, 1, 0, 2] * 8, {"previous_action": False}, False),
        ([0] * 20 + [1] * 20, {}, False),
        ([0] * 39 + [1], {}, False),
        ([1] * 40, {}, False),
        (np.sin(np.arange(40) / 3)[:, None], {}, False),
        (np.sin(np.arange(40) / 3)[:, None], {"previous_action": True}, True),
    ],
)
def test_a_clone_sees_its_previous_action_unless_it_could_copy_it(form, actions, model, sees):
    data = [{"observations": np.zeros((40, 2), np.float32), "actions": form(actions)}]
    assert ("previous_action" in mt.BC(data=data, model=model).policy.extras) == sees


def test_data_goes_with_its_last_user():
    data = [{key: x.copy() for key, x in episode.items()} for episode in DATA]
    watched = weakref.ref(data[0]["observations"])
    small_run("bc", data=data).close()
    del data
    gc.collect()
    assert watched() is None


class Screen(Walk):
    observation_space = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)

    def observe(self):
        return self.observation_space.sample()


@pytest.mark.parametrize("algorithm", ["bc", "dqn"])
@pytest.mark.parametrize("highest", [10, 255])
def test_codes_that_jpeg_has_destroyed_are_not_learned_from(highest, algorithm, tmp_path):
    storage = MinariStorage.new(tmp_path / "data", Screen.observation_space, Screen().action_space)
    storage.update_metadata({"dataset_id": "screen-v0", "minari_version": minari.__version__})
    images = np.random.default_rng(0).integers(highest, size=(2, 32, 32, 3), dtype=np.uint8)
    ends = {"terminations": [True], "truncations": [False], "infos": {}}
    storage.update_episodes(
        [EpisodeBuffer(observations=images, actions=np.array([0]), rewards=[0.0], **ends)]
    )
    with pytest.warns(mt.Diagnostic, match="JPEG"):
        run = small_run(algorithm, Screen, data=tmp_path)
    if highest > 10:
        assert run.train(1).steps
    else:
        with pytest.raises(mt.Error, match="small codes"):
            run.train(1)
