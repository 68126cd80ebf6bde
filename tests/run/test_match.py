"""Matches, and scripts in training."""

import collections
import json

import numpy as np
import pytest
from support.contests import Contest, Team, highest, lowest
from support.runs import CARTPOLE, command, small

import memtape as mt

TICTACTOE = "pettingzoo:classic/tictactoe-v3"
RIVAL = {"me": {"agents": ["left"]}, "rival": {"agents": ["right"], "script": "random"}}


def noting(seats):
    def script(observation, agent):
        seats[agent] += 1
        return 0

    return script


@pytest.mark.parametrize(
    ("agents", "players", "games"),
    [
        ("ab", 2, 70),
        ("ab", 2, 7),
        ("abc", 3, 100),
        ("abc", 2, 9),
        (["red_0", "red_1", "blue_0", "blue_1"], 2, 10),
    ],
    ids=str,
)
def test_each_player_has_each_seat_equally_often(agents, players, games):
    seats = [collections.Counter() for _ in range(players)]
    result = mt.match(Contest, list(map(noting, seats)), games, env_args={"agents": list(agents)})
    assert games <= result.games == result.draws < games + len(result.seats)
    assert all(set(own) == set(agents) and len(set(own.values())) == 1 for own in seats)


def test_only_whole_turns_of_the_table_are_counted():
    class Unfair(Contest):
        def pays(self, actions):
            return 3, 1

    result = mt.match(Unfair, [lowest, highest], 70)
    assert (result.wins, result.draws, result.losses, result.mean_return) == (35, 0, 35, 2)
    assert result.seats == {"left": 3, "right": 1} and not result.is_behind
    assert result.interval == pytest.approx((2 - 0.2402, 2 + 0.2402), abs=1e-3)


def test_the_result_is_the_first_players():
    ahead, behind = mt.match(Contest, [highest, lowest]), mt.match(Contest, [lowest, "random"])
    assert (ahead.wins, ahead.mean_return, ahead.interval) == (200, 1, (1, 1))
    assert behind.wins == 0 and 40 < behind.draws < 95 and behind.is_behind
    assert (
        behind
        == mt.match(Contest, [lowest, "random"])
        != mt.match(Contest, [lowest, "random"], seed=1)
    )


def test_every_kind_of_player_plays_alike_under_masks(tmp_path):
    run = small(env=TICTACTOE)
    run.train(64, out=tmp_path)
    (agent := run.agent()).act({"observation": np.zeros((3, 3, 2)), "action_mask": np.ones(9)})
    file = next(tmp_path.rglob("latest*"))
    players = run, tmp_path, str(file), agent, run.agent(critic=True)
    results = [mt.match(TICTACTOE, [one, "random"], 20, greedy=False) for one in players]
    assert all(one == results[0] for one in results) and results[0].steps >= 100
    assert agent.state["steps"].tolist() == [1]


def test_a_player_has_a_memory_for_each_seat_and_game():
    class Counting:
        made = 0

        def __init__(self):
            Counting.made, self.steps = Counting.made + 1, 0

        def __call__(self, observation, reward):
            assert observation[1] == self.steps and reward == 4 * (self.steps > 0)
            self.steps += 1
            return 2

    assert mt.match(Team, [Counting, Counting], 4).mean_return == 12 and Counting.made == 8


def test_a_run_with_a_policy_for_each_seat_plays_each_with_its_own():
    run = small(env=Contest, policies={"left": {}, "right": {}})
    for policy, action in zip(run.policies.values(), (2, 0), strict=True):
        list(policy.policy_head.parameters())[-1].data[action] = 99
    assert mt.match(Contest, [run, lowest], 4).seats == {"left": 1, "right": 0}


@pytest.mark.parametrize(
    ("game", "players", "message"),
    [
        (CARTPOLE, ["random"] * 2, "has one agent"),
        (Contest, ["random"] * 3, "3 players cannot share the seats"),
        (Contest, ["random"], "1 player cannot share"),
        (Contest, "random", "give a list"),
        (Contest, ["random", 3], "a player is a int"),
        (Contest, ["random", "no/such/run"], "no/such/run"),
        (Contest, ["random", lambda observation, board: 0], "takes board; let it"),
        (Contest, ["random", lambda observation: None], "agent 'right'.* returned None"),
        (Contest, ["random", lambda observation: 1 / 0], "raised ZeroDivisionError"),
    ],
)
def test_mistakes_are_named(game, players, message):
    with pytest.raises(mt.Error, match=message):
        mt.match(game, players)


def test_a_run_of_another_game_is_refused():
    with pytest.raises(mt.Error, match=r"player 2 cannot take the seat.*observation space"):
        mt.match(TICTACTOE, ["random", small(env=Contest)])


def test_the_command_plays_the_first_runs_game(tmp_path, capsys):
    small(env=Contest).train(32, out=tmp_path)
    _, out, _ = command(capsys, "match support.contests:highest", tmp_path, "--games 10 --json")
    result = json.loads(out)
    assert result["games"] == 10 and result["losses"] == 0


@pytest.mark.parametrize("rollout", [{}, {"processes": 2}, {"trial": 2}, {"steps": "episode"}])
def test_a_script_plays_in_training_and_in_evaluation(tmp_path, rollout):
    policies = RIVAL | {"rival": {"agents": ["right"], "script": highest}}
    with small(env=Team, policies=policies, rollout=rollout) as run:
        trained, played = run.train(96, out=tmp_path), run.evaluate(8)
    assert list(run.policies) == ["me"] and run.metrics["rival/mean_return"] >= 6
    assert trained.returns["me"] == pytest.approx(trained.returns["rival"], abs=1)
    assert played.mean_return == played.returns["rival"] >= 6
    assert mt.load(tmp_path).act(np.zeros(2)) in (0, 1, 2)
    with mt.Run.resume(tmp_path) as again:
        assert again.train(200).steps >= 200


def test_a_script_may_have_the_first_turn_and_obeys_masks():
    policies = {"me": {"agents": ["player_2"]}, "rival": {"agents": ["*"], "script": "random"}}
    result = small(env=TICTACTOE, policies=policies).train(256)
    assert result.returns["me"] == pytest.approx(-result.returns["rival"])
    assert min(result.episode_lengths) >= 2


@pytest.mark.parametrize(
    ("rival", "message"),
    [
        ({"script": "best"}, "the script 'best' is unknown"),
        ({"script": "random", "memory": "gru"}, "rival.memory would be ignored.*a script"),
        ({"frozen": True, "ppo": {"lr": 1}}, "rival.ppo would be ignored.*frozen"),
        ({"dqn": {"lr": 1}}, "rival.dqn would be ignored.*trained by ppo"),
        ({"ppo": {"rate": 1}}, "unknown setting policies.rival.ppo.rate"),
        ({"ppo": {"horizons": [0.999]}}, "horizons must rise"),
    ],
)
def test_what_a_policy_would_ignore_is_refused(rival, message):
    with pytest.raises(mt.Error, match=message):
        small(env=Contest, policies=RIVAL | {"rival": {"agents": ["right"], **rival}})


def test_a_strangers_run_names_no_script_from_the_standard_library(tmp_path):
    from memtape.settings.resolve import resolve
    from memtape.store.trust import admit

    for script in "os:system", "numpy:load":
        settings = resolve({"env": CARTPOLE, "policies": {"a": {}, "b": {"script": script}}})
        with pytest.raises(mt.Error, match="--trust"):
            admit(settings, tmp_path, False, ())
