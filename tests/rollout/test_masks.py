"""Action masks, from the environment to the update."""

import contextlib
import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.games import Turns
from support.tapes import MEMORIES, collect, column, contents, sharpen, start
from support.worlds import Doors, Sampled, vector

import memtape as mt
from memtape.spaces.actions import Actions
from memtape.spaces.masks import legal_actions

SOURCES = ["observation", "info", "method"]


@pytest.mark.parametrize("memory", MEMORIES)
def test_no_illegal_action_is_sent_and_the_first_ratio_is_one(memory):
    trainer = sharpen(start(Doors, envs=4, memory=memory))
    for _ in range(3):
        metrics = trainer.iterate()
        assert metrics["replay_error"] < 1e-5 and metrics["clip_fraction"] == 0
        assert 0 < metrics["entropy"] < np.log(2)


def test_every_source_gives_the_same_tape():
    first, *others = (contents(collect(start(functools.partial(Doors, s)), 2)) for s in SOURCES)
    assert others == [first, first]


@pytest.mark.parametrize("steps", [12, "episode"])
@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP", "DISABLED"])
@pytest.mark.parametrize("source", SOURCES)
def test_a_vector_environment_gets_legal_actions_even_off_the_tape(source, mode, steps):
    trainer = start(vector(functools.partial(Doors, source), 6, mode), envs=6, steps=steps)
    for _ in range(3):
        assert trainer.iterate()["entropy"] < np.log(2)


def test_a_masked_task_that_needs_memory_is_learned():
    scores = {}
    for memory in ("lstm", "none"):
        model = {"previous_action": False}
        trainer = start(Doors, envs=16, steps=16, memory=memory, model=model, ppo={})
        # A median, since a policy that has solved its task can dip for an iteration.
        scores[memory] = np.median([trainer.iterate()["mean_return"] for _ in range(70)][40:])
    assert scores["lstm"] > 0.9 and scores["none"] < 0.8


@pytest.mark.parametrize("as_vector", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_a_mask_with_no_legal_action_names_the_environment_and_step(source, as_vector):
    make = functools.partial(Doors, source, stuck_at=1)
    with pytest.raises(mt.EnvError, match=r"environment 0, step 1 of .* no legal action"):
        start(vector(make, 2, "NEXT_STEP") if as_vector else make).iterate()


@pytest.mark.parametrize("name", ["b", "agent"])
def test_a_mask_with_no_legal_action_names_the_agent(name):
    class Stuck(Turns):
        def observe(self, agent):
            self.infos[agent] = {"action_mask": np.full(2, self.tick != 2, np.int8)}
            return super().observe(agent)

    with pytest.raises(mt.EnvError, match=f"environment 0, agent '{name}', step 2 .* no legal"):
        start(lambda: Stuck(["a", name, name, "a"])).iterate()


class Narrowed(gym.ActionWrapper):
    """It offers two doors in place of four, so the masks inside are stale."""

    def __init__(self, source):
        super().__init__(Doors(source))
        self.action_space = spaces.Discrete(2)

    def action(self, action):
        return 10 + self.unwrapped.mask.argmax()


class Masker(gym.Wrapper):
    """As sb3-contrib's ActionMasker: a method that gives a list."""

    def action_masks(self):
        return [False, True]

    def step(self, action):
        assert action == 1
        return super().step(action)


def as_kind(make, kind):
    return make if kind == "plain" else vector(make, 2, "NEXT_STEP", kind)


@pytest.mark.parametrize("kind", ["plain", "sync"])
@pytest.mark.parametrize("source", SOURCES)
def test_a_stale_mask_can_be_turned_off(source, kind):
    env = as_kind(functools.partial(Narrowed, source), kind)
    with pytest.raises(mt.EnvError, match=r"rollout\.masks"):
        start(env).iterate()
    with mt.PPO(env, rollout={"envs": 2, "steps": 8, "masks": "none"}) as ppo:
        ppo.train(16)
        assert ppo.metrics["entropy"] > 0.6 and ppo.evaluate(2).episodes == 2
        assert ppo.agent().act(Narrowed(source).reset(seed=0)[0]) in (0, 1)


@pytest.mark.parametrize("kind", ["plain", "sync", "piped"])
@pytest.mark.parametrize("source", SOURCES)
def test_a_wrappers_method_comes_before_the_masks_inside(source, kind):
    with contextlib.closing(start(as_kind(lambda: Masker(Narrowed(source)), kind))) as trainer:
        assert trainer.iterate()["entropy"] < 1e-6


@pytest.mark.parametrize("kind", ["plain", "sync"])
@pytest.mark.parametrize("asked", SOURCES)
@pytest.mark.parametrize("source", SOURCES)
def test_a_chosen_source_is_the_only_one(source, asked, kind):
    trainer = start(as_kind(functools.partial(Doors, source), kind), rollout={"masks": asked})
    refusal = pytest.raises(mt.EnvError, match=f"gives no mask in {asked[:4]}|action_masks")
    with contextlib.nullcontext() if asked == source else refusal:
        assert trainer.iterate()["entropy"] < np.log(2)


def test_a_game_of_turns_that_was_made_parallel_plays_legal_moves():
    from pettingzoo.classic.tictactoe import tictactoe
    from pettingzoo.utils.conversions import turn_based_aec_to_parallel

    tapes = collect(start(lambda: turn_based_aec_to_parallel(tictactoe.raw_env())), 2)
    assert column(tapes, "terminated").any()


PAIR = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])
FLAT = [False, True, False, False, True]


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (spaces.Discrete(5), FLAT, FLAT),
        (spaces.Discrete(5), torch.tensor(FLAT), FLAT),
        (spaces.MultiDiscrete([2, 3]), FLAT, FLAT),
        (spaces.MultiDiscrete([2, 3]), [FLAT[:2], FLAT[2:]], FLAT),
        (PAIR, FLAT, FLAT),
        (PAIR, torch.tensor(FLAT), FLAT),
        (PAIR, (np.int8(FLAT[:2]), None), [False, True, True, True, True]),
        (spaces.MultiBinary(2), FLAT[1:], FLAT[1:]),
        (spaces.MultiBinary(2), np.int8([1, 2]), [False, True, True, True]),
        (spaces.MultiBinary(2), np.array([True, False]), [True, True, True, False]),
    ],
)
def test_forms_of_a_mask(space, mask, expected):
    assert legal_actions(Actions(space), [mask]).tolist() == [expected]


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor, "parts"])
def test_the_agent_takes_a_batch_of_masks_in_any_form(form):
    make = functools.partial(Sampled, spaces.Discrete(2), spaces.MultiDiscrete([2, 3]))
    rows = np.array([FLAT, [True, False, False, True, False]])
    masks = (rows[:, :2], rows[:, 2:]) if form == "parts" else form(rows)
    agent = mt.PPO(make, rollout={"envs": 1}).agent()
    assert agent.act_batch(np.array([0, 1]), masks=masks).tolist() == [[1, 2], [0, 1]]
