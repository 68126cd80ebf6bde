"""PettingZoo: memory for each agent, whoever joins, leaves, idles or takes turns."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.games import Turns, Visits
from support.tapes import BARE, MEMORIES, Counter, collect, column, replay_gaps, sharpen, start

import memtape as mt
from memtape.learn.ppo.targets import bootstraps
from memtape.learn.returns import advantages


def by_agent(tapes, name, agent):
    number, _, clock = column(tapes, "observation").T
    order = clock.argsort()
    return column(tapes, name)[order[number[order] == agent]]


def assert_counts_its_own_steps(trainer):
    calls = trainer.policies["default"].actor.memory.calls
    rows = torch.cat([y for y, _ in calls])
    assert (rows[:, -1] == rows[:, 1]).all()


@pytest.mark.parametrize("steps", [1, 2, 4, 9, "episode"])
@pytest.mark.parametrize("truncates", [False, True])
def test_an_action_earns_all_that_is_paid_until_the_agents_next_turn(steps, truncates):
    env = functools.partial(Turns, "abbbbacab", truncates)
    trainer = start(env, envs=1, steps=steps, memory=Counter, model=BARE)
    tapes = collect(trainer, 2 if steps == "episode" else 20 // steps)
    for agent, rewards in enumerate([[5, 2, 12], [1, 1, 1, 4, 11], [13]]):
        count = 2 * len(rewards)
        assert by_agent(tapes, "reward", agent)[:count].tolist() == 2 * rewards
        ends = by_agent(tapes, "truncated" if truncates else "terminated", agent)[:count]
        assert np.flatnonzero(ends).tolist() == [len(rewards) - 1, count - 1]
    assert_counts_its_own_steps(trainer)
    finished = [one[:2] for _ in range(20) for one in trainer.collect().finished["default"]]
    assert set(finished) == {(19, 1), (19, 5), (19, 3)}  # With what came before a first turn.


@pytest.mark.parametrize("memory", MEMORIES)
def test_moving_the_cut_changes_no_output(memory):
    def play(steps):
        env = functools.partial(Turns, "abbbbacababbbbbca", True)
        model = {"previous_reward": True}
        trainer = sharpen(start(env, envs=1, steps=steps, memory=memory, model=model))
        tapes = collect(trainer, -(-34 // steps))
        assert max(max(replay_gaps(trainer.policies["default"], t)) for t in tapes) < 1e-5
        # With λ = 0, an advantage shows which value each step goes on with.
        for tape in tapes:
            values, after = column([tape], "value"), bootstraps(tape, trainer.policies["default"])
            rewards = tape.columns["reward"]
            tape.columns["delta"] = advantages(rewards, values, after[:, 0], tape.last, 0.9, 0.0)
        return [
            by_agent(tapes, name, agent)[:count]
            for name in ("value", "parameters", "action", "reward", "delta")
            for agent, count in enumerate([10, 20, 4])
        ]

    whole = play(34)
    for steps in (1, 3, 5):
        for found, expected in zip(play(steps), whole, strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("bptt_steps", [None, 2])
@pytest.mark.parametrize("steps", [1, 4])
def test_a_step_that_awaits_its_reward_is_learned_from_later(steps, bptt_steps):
    trainer = sharpen(start(Turns, steps=steps, ppo={"bptt_steps": bptt_steps, "lr": 0.03}))
    errors = [trainer.iterate().get("replay_error") for _ in range(12)]
    assert max(error or 0 for error in errors) < 1e-5
    assert column(collect(trainer, 9), "carried").any()


def test_a_pettingzoo_agent_that_is_called_agent_may_idle_at_a_cut():
    env = functools.partial(Visits, {"agent": (0, 6)}, idle=[("agent", 2), ("agent", 3)])
    trainer = start(env, envs=1, steps=3)
    tapes = collect(trainer, 2)
    assert column(tapes, "reward").tolist() == [1, 3, 1, 1]
    assert max(replay_gaps(trainer.policies["default"], tapes[1])) < 1e-5


def test_agents_removed_without_a_last_turn_start_afresh():
    trainer = start(lambda: Turns("abab", rude=True), envs=1, steps=12, memory=Counter, model=BARE)
    assert column(collect(trainer), "terminated").sum() == 6
    assert_counts_its_own_steps(trainer)


@pytest.mark.parametrize("lists_agents", [True, False])
@pytest.mark.parametrize("truncates", [False, True])
@pytest.mark.parametrize("steps", [1, 3, 8, "episode"])
def test_agents_join_leave_and_idle(steps, truncates, lists_agents):
    stays = {"a": (0, 8), "b": (0, 3), "c": (3, 7), "d": (5, 6)}
    env = functools.partial(Visits, stays, [("a", 2), ("a", 3), ("c", 4)], lists_agents, truncates)
    trainer = start(env, envs=1, steps=steps, memory=Counter, model=BARE)
    tapes = collect(trainer, 3 if steps == "episode" else 24 // steps)
    for agent, rewards in enumerate([[1, 3, 1, 1, 1, 1], [1, 1, 1], [2, 1, 1], [1]]):
        assert by_agent(tapes, "reward", agent).tolist() == 3 * rewards
    assert column(tapes, "truncated" if truncates else "terminated").sum() == 12
    assert_counts_its_own_steps(trainer)


@pytest.mark.parametrize("memory", MEMORIES)
def test_an_agent_that_ends_at_its_first_observation_changes_nothing(memory):
    def train(**visitor):
        trainer = start(lambda: Visits({"a": (0, 6), "b": (2, 5)} | visitor), memory=memory)
        returns = [trainer.iterate()["mean_return"] for _ in range(2)]
        return returns, [w.tolist() for w in trainer.policies["default"].state_dict().values()]

    assert train(c=(3, 3)) == train()


class Mixed(Visits):
    """The scout has spaces of its own."""

    def __init__(self):
        super().__init__({"red_0": (0, 4), "red_1": (0, 4), "scout": (1, 3)})

    def observation_space(self, agent):
        return spaces.Discrete(9) if agent == "scout" else super().observation_space(agent)

    def action_space(self, agent):
        return spaces.Box(0, 1, (2,)) if agent == "scout" else super().action_space(agent)

    def observe(self, agent):
        return self.tick if agent == "scout" else super().observe(agent)

    def step(self, actions):
        assert all(self.action_space(agent).contains(a) for agent, a in actions.items())
        return super().step(actions)


@pytest.mark.parametrize("frozen", [False, True])
def test_policies_have_their_own_spaces_memories_and_returns(frozen):
    policies = {"red": {"agents": ["red_*"]}, "scout": {"memory": "graph", "frozen": frozen}}
    trainer = start(Mixed, policies=policies)

    def weights(name):
        return [w.tolist() for w in trainer.policies[name].state_dict().values()]

    before = weights("red"), weights("scout")
    metrics = trainer.iterate()
    assert (metrics["red/mean_return"], metrics["scout/mean_return"]) == (4, 3)
    assert metrics["mean_return"] == pytest.approx(4 if frozen else 11 / 3)
    assert weights("red") != before[0] and (weights("scout") == before[1]) == frozen
    assert type(trainer.policies["scout"].actor.memory).__name__ == "Graph"


@pytest.mark.parametrize(
    ("policies", "message"),
    [
        ({}, "'red_0' and 'scout' share the policy 'default'"),
        ({"red": {"agents": ["red_*"]}}, "'scout' matches no policy"),
        ({"red": {"agents": ["red_*"]}, "scout": {}, "blue": {}}, "policies.blue would be ignored"),
    ],
)
def test_a_mapping_that_does_not_fit_the_agents_is_refused(policies, message):
    with pytest.raises(mt.Error, match=message):
        start(Mixed, policies=policies)
