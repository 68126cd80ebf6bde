"""The replay buffer, against the tapes that went into it."""

import functools
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.games import Turns
from support.runs import Items
from support.tapes import BARE, MEMORIES, collect, plain, sharpen, start
from support.worlds import Clock, Sampled, vector

import memtape as mt
from memtape.state.tree import select
from memtape.store.buffers import read_buffers, replacing_buffers
from memtape.store.checkpoint import Checkpoint

BOX = spaces.Box(-1, 1, (2,))
NESTED = spaces.Dict(
    bits=spaces.MultiBinary(3),
    card=spaces.MultiDiscrete([300, 4], start=[-7, 2]),
    graph=spaces.Graph(BOX, spaces.Discrete(2)),
    half=spaces.Box(-1, 1, (2,), np.float16),
    image=spaces.Box(0, 255, (6, 6, 2), np.uint8),
    memory=spaces.Box(0, 255, (5,), np.uint8),
    one=spaces.Discrete(3),
)


def filled(env, rollouts=6, algorithm="dqn", own=None, **settings):
    """A trainer that has only played, its buffer, and the tapes."""
    settings = {"algorithm": algorithm, "ppo": {}, algorithm: own or {}} | settings
    trainer = sharpen(start(env, **settings))
    buffer, tapes = trainer.learners["default"].episodes, []
    for _ in range(rollouts):
        for tape in collect(trainer):
            buffer.add(tape)
            buffer.retire()
            tapes.append(tape)
    return trainer, buffer, tapes


def draw(trainer, buffer, count=20):
    policy = trainer.policies["default"]
    return buffer.sample(count, np.random.default_rng(0), policy.initial_state)


def assert_replays_what_was_played(trainer, buffer, tapes):
    """A step is known by its reward, which is random."""
    played = {
        np.float32(reward): (tape, row)
        for tape in tapes
        for row, reward in enumerate(tape.columns["reward"])
    }
    batch, policy = draw(trainer, buffer), trainer.policies["default"]
    with torch.no_grad():
        found = policy.replay(batch).parameters.numpy() * policy.sample.gain
    for i, reward in enumerate(batch["reward"]):
        tape, row = played[np.float32(reward)]
        for name in ("inputs", "action", "terminated", "step"):
            sides = (batch.tape.columns[name], batch.rows[i]), (tape.columns[name], row)
            ours, theirs = (plain(select(column, np.array([at]))) for column, at in sides)
            assert ours == theirs
        np.testing.assert_allclose(found[i], tape.columns["outputs"]["parameters"][row], atol=2e-3)
    return batch


@pytest.mark.parametrize("own", [{}, {"window": 3}, {"window": 2, "context": 5}], ids=str)
@pytest.mark.parametrize(
    "memory", [*MEMORIES, "hybrid", "support.runs:Viewer", "support.runs:Chain"]
)
def test_every_memory_replays_what_it_played(memory, own):
    env = functools.partial(Sampled, BOX, lengths=(1, 14))
    batch = assert_replays_what_was_played(*filled(env, 4, own=own, memory=memory, steps=5))
    assert batch.segments.starts.any() <= bool(own)
    assert (len(batch.tape) > len(batch.rows) + 20) == bool(own)


@pytest.mark.parametrize("own", [{}, {"window": 2}], ids=str)
@pytest.mark.parametrize(
    ("algorithm", "actions"),
    [("dqn", spaces.MultiDiscrete([30, 20])), ("sac", spaces.Box(3, 9, (2,)))],
)
def test_every_space_comes_back_from_the_buffer_and_its_file(algorithm, actions, own, tmp_path):
    env = functools.partial(Sampled, NESTED, actions)
    trainer, buffer, tapes = filled(env, 3, algorithm, own, model={"previous_reward": True})
    assert buffer.step_bytes == 3 + 4 + 4 + 72 + 5 + 1 + {"dqn": 2, "sac": 8}[algorithm] + 5
    before = plain(assert_replays_what_was_played(trainer, buffer, tapes).inputs)
    latest = Checkpoint(trainer.settings, trainer.spaces, trainer.state(), 0.0)
    with replacing_buffers(tmp_path, trainer.buffers(), latest):
        buffer.clear()
    trainer.refill(read_buffers(tmp_path, latest, trainer.settings))
    assert plain(draw(trainer, buffer).inputs) == before


@pytest.mark.parametrize("own", [{}, {"window": 3}, {"window": 3, "context": 0}], ids=str)
@pytest.mark.parametrize("truncates", [True, False])
@pytest.mark.parametrize("turns", [True, False])
def test_each_step_knows_the_row_that_follows_it(turns, truncates, own):
    env = functools.partial(*(Turns, "abbbbbbbacab") if turns else (Clock, (7, 1)), truncates)
    trainer, buffer, _ = filled(env, own=own, model=BARE, steps=5)
    batch = draw(trainer, buffer, 40)
    clock = batch.inputs["observation"][:, 1].numpy()
    assert batch["terminated"].any() != truncates
    assert (clock[batch.rows] == batch["step"]).all()
    assert (clock[batch.following] == batch["step"] + ~batch["terminated"]).all()


def test_every_step_is_as_likely_as_any_other():
    trainer, buffer, _ = filled(lambda: Clock((1, 9)), 5, envs=1, model=BARE)
    seen = draw(trainer, buffer, 4000).inputs["observation"][:, :2].numpy()
    counts = np.unique(seen, axis=0, return_counts=True)[1]
    assert len(counts) == buffer.steps == 40 and counts.max() < 1.3 * counts.min()


@pytest.mark.parametrize("own", [{}, {"window": 4}], ids=str)
@pytest.mark.parametrize("env", [lambda: Clock((30,)), lambda: Items(30)], ids=["fixed", "sets"])
def test_it_stays_within_its_bytes(env, own):
    limit = 20_000
    tracemalloc.start()
    trainer, buffer, _ = filled(env, 20, steps=30, own=own | {"buffer_bytes": limit}, memory="none")
    assert buffer.dropped and 0.7 * limit < buffer.bytes <= limit
    assert len(draw(trainer, buffer).rows)
    before = tracemalloc.get_traced_memory()[0]
    buffer.refill([])
    freed = before - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 0.1 * limit < freed < 1.1 * limit


def test_the_oldest_episodes_make_room():
    trainer, buffer, _ = filled(Clock, 20, own={"buffer_bytes": 1000}, envs=1, model=BARE)
    episodes = np.unique(draw(trainer, buffer, 500).inputs["observation"][:, 0])
    assert episodes.tolist() == list(range(80 - len(buffer), 80)) and len(buffer) > 5


def test_an_episode_that_cannot_fit_is_refused_with_the_fix():
    with pytest.raises(mt.Error, match=r"dqn\.buffer_bytes.*dqn\.window"):
        filled(lambda: Clock((999,)), 10, own={"buffer_bytes": 1000})


def test_an_observation_outside_its_dtype_is_refused():
    def env():
        whole = spaces.Box(0, 99, (3,), np.int8)
        return gym.wrappers.TransformObservation(Clock(), lambda x: x + 0.5, whole)

    with pytest.raises(mt.Error, match="no int8"):
        filled(env)


@pytest.mark.parametrize("own", [{}, {"window": 3}], ids=str)
def test_a_team_of_any_size_divides_the_saved_episodes(own):
    env = functools.partial(Sampled, BOX, lengths=(1, 14))
    (trainer, buffer, tapes), (_, other, more) = (filled(env, own=own) for _ in range(2))
    shares, total, steps = [buffer.contents(), other.contents()], buffer.steps + other.steps, []
    for rank in range(3):
        buffer.refill(shares, rank, 3)
        assert_replays_what_was_played(trainer, buffer, tapes + more)
        steps.append(buffer.steps)
    assert sum(steps) == total and min(steps) > total / 6


class Masked(Clock):
    """From its third episode on, it forbids the action `step % 3`."""

    def __init__(self, source, last=True):
        super().__init__((4,), truncates=True, copies_final=True)
        self.source, self.last = source, last
        if source == "method":
            self.action_masks = lambda: self.mask() if self.time < 4 or last else 1 / 0

    def mask(self):
        return (np.arange(3) != self.time % 3) | (self.episode < 2)

    def info(self):
        given = self.source == "info" and self.episode >= 2 and (self.time < 4 or self.last)
        return {"action_mask": self.mask()} if given else {}

    def reset(self, **arguments):
        return super().reset(**arguments)[0], self.info()

    def step(self, action):
        return *super().step(action)[:4], self.info()


@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize("source", ["info", "method"])
@pytest.mark.parametrize("form", ["single", "plain", "NEXT_STEP", "SAME_STEP", "DISABLED"])
def test_masks_come_back_and_a_truncation_has_its_own(form, source, last):
    env, rollout = functools.partial(Masked, source, last), {}
    if form == "plain":
        if (source, last) != ("info", True):
            pytest.skip("one subprocess is enough")
        rollout = {"processes": 1}
    elif form != "single":
        if (source, last) == ("method", False):
            pytest.skip("a vector environment asks all its slots at once")
        env = vector(env, 2, form)
    trainer, buffer, _ = filled(env, model=BARE, steps=3, rollouts=8, rollout=rollout)
    trainer.close()
    batch = draw(trainer, buffer)
    episode, step = batch.inputs["observation"][:, :2].numpy().T
    if not last or (form, source) == ("SAME_STEP", "method"):
        step = step.clip(max=3)
    assert episode.min() < 2 <= episode.max()
    wanted = (np.arange(3) != step[:, None] % 3) | (episode < 2)[:, None]
    assert (batch.tape.columns["legal"] == wanted).all()
