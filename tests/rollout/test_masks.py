"""Action masks, from the environment to the update."""

import functools

import numpy as np
import pytest
from support.games import Turns
from support.tapes import MEMORIES, collect, contents, sharpen, start
from support.worlds import Doors, vector

import memtape as mt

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
