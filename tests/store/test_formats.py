"""Spaces and values come back as they were, and format 1 keeps its meaning."""

import collections
import enum
import functools
import json
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from support.runs import small
from support.worlds import Clock, Sampled

import memtape as mt
from memtape.settings.saved import from_json, to_json
from memtape.store import storage
from memtape.store.checkpoint import read_checkpoint
from memtape.store.spaces import decode, encode
from memtape.store.trees import read_tree, write_tree

LEAVES = [
    spaces.Discrete(3, start=-1, dtype=np.int8),
    spaces.Box(-np.inf, np.inf, (2,), np.int32),
    spaces.Box(np.array([-np.inf, 0]), np.array([1, 2]), dtype=np.int64),
    spaces.Box(np.float16([0.1, -np.inf]), np.float16([0.3, 2]), dtype=np.float16),
    spaces.Box(0, 2**64 - 1, (1,), np.uint64),
    spaces.Box(0, 1, (2, 1), bool),
    spaces.Box(0.1, 0.7, ()),
    spaces.Box(0, 1, (0, 3)),
    spaces.MultiDiscrete([[2, 3]], np.uint8, start=[[1, 0]]),
    spaces.MultiBinary(3),
    spaces.MultiBinary([3]),
    spaces.Text(9, min_length=2, charset="zé a"),
    spaces.OneOf([spaces.Discrete(2), spaces.Text(3)]),
    spaces.Sequence(spaces.Discrete(2, dtype=np.int32), stack=True),
    spaces.Graph(spaces.Box(0, 1, (2,)), None),
    spaces.Space((2,), np.float32),
]
NESTED = spaces.Dict(
    [("z", spaces.Tuple(LEAVES)), (np.int64(1), LEAVES[0]), ((1, (2,)), LEAVES[1])]
)


def attributes(value):
    if isinstance(value, spaces.Space):
        return type(value), attributes(vars(value))
    if isinstance(value, dict):
        return [(key, attributes(item)) for key, item in value.items() if key != "_np_random"]
    if isinstance(value, tuple):
        return tuple(map(attributes, value))
    return (value.dtype, value.shape, value.tolist()) if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize("space", [*LEAVES, NESTED], ids=lambda space: type(space).__name__)
def test_a_space_comes_back_equal_in_every_attribute(space):
    assert attributes(decode(json.loads(json.dumps(encode(space, exact=True))))) == attributes(
        space
    )
    assert encode(decode(json.loads(json.dumps(encode(space))))) == encode(space)


def test_a_loaded_agent_has_the_environments_spaces(tmp_path):
    seen = spaces.Dict(x=LEAVES[1], text=LEAVES[11])
    small("none", functools.partial(Sampled, seen, LEAVES[0]), model={"keys": ["x"]}).save(tmp_path)
    agent = mt.load(tmp_path)
    assert attributes(agent.observation_space) == attributes(seen)
    assert agent.act_batch({"x": np.zeros((2, 2))}).dtype == np.int8


class Level(enum.IntEnum):
    HARD = 2


@pytest.mark.parametrize(
    "value",
    [
        {"__tuple__": [1]},
        {"__tensor__": ["0"]},
        {1: (2, [3]), (4,): {5}, "six": frozenset([None])},
        ["tuple", []],
        [Level.HARD, np.str_("a"), collections.OrderedDict(a=1.5)],
    ],
)
def test_settings_and_states_hold_the_same_values(value, tmp_path):
    write_tree(tmp_path / "state", value)
    assert read_tree(tmp_path / "state") == value
    assert from_json(json.loads(json.dumps(to_json(value, exact=True)))) == value


def as_format_1(run):
    """Rewrite a run without what format 2 has added."""
    (run / "run.json").unlink()
    for path in (run / "checkpoints").iterdir():
        tensors, data, _ = storage.unpack(path)
        settings = data["settings"]
        for model in [settings["model"], *(own["model"] for own in settings["policies"].values())]:
            (model or {}).pop("layout", None)
        settings["rollout"]["native"] = True
        with mock.patch.object(storage, "FORMAT", 1):
            path.write_bytes(storage.pack(tensors, data))
    (run / "settings.json").write_text(json.dumps(settings))


BOARD = spaces.Box(0, 1, (6, 6, 7), np.uint8)


@pytest.mark.parametrize("space", [BOARD, spaces.Dict(board=BOARD, turn=spaces.Discrete(2))])
@pytest.mark.parametrize("policies", [{}, {"all": {"agents": ["*"]}}])
def test_an_old_run_keeps_its_layout(tmp_path, space, policies):
    env = functools.partial(Sampled, space)
    ppo = small("none", env, model={"layout": "channels_first", "boards": False}, policies=policies)
    ppo.save(tmp_path)
    as_format_1(tmp_path)
    for _ in range(2):
        for which in ("latest", "best"):
            assert (
                mt.load(tmp_path, checkpoint=which)._policy.observations.parts[0].channel_axis == 0
            )
        mt.PPO.resume(tmp_path).train(32)


def clipped(num_envs):
    return gym.wrappers.vector.ClipReward(gym.vector.SyncVectorEnv([Clock] * num_envs), 0, 1)


@pytest.mark.parametrize(("old", "score"), [(True, 2), (False, 3)])
def test_an_old_run_keeps_its_native_environment(tmp_path, monkeypatch, old, score):
    spec = EnvSpec("Clock-v0", Clock, vector_entry_point=clipped)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    small("none", "Clock-v0").save(tmp_path)
    if old:
        as_format_1(tmp_path)
    for steps in (32, 64):
        assert mt.PPO.resume(tmp_path).train(steps).mean_return == score


def test_an_old_run_that_needs_no_change_gets_none(tmp_path):
    (ppo := small()).save(tmp_path)
    as_format_1(tmp_path)
    assert read_checkpoint(tmp_path).settings == ppo.settings
