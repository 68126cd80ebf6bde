"""A score describes the saved weights, on episodes that they have not seen."""

import json
import shlex

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import AECEnv
from support.learners import DATA, Walk, each_algorithm, settings_for, small_run
from support.runs import CARTPOLE, Duel, command

import memtape as mt


class Choice(gym.Env):
    """One step, which pays its action."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(action), True, False, {}


def steered(**settings):
    """It learns nothing, and an iteration has 128 episodes."""
    return small_run("ppo", Choice, ppo={"lr": 1e-12}, rollout={"steps": 32}, **settings)


def steer(run, action, firmness=20.0):
    with torch.no_grad():
        run.policy.policy_head.bias.copy_(firmness * torch.eye(2)[action])


def test_a_target_that_earlier_weights_earned_does_not_stop_a_run(tmp_path):
    steer(run := steered(), 1)
    result = run.train(
        128 * 3,
        0.9,
        out=tmp_path,
        callback=lambda metrics: steer(run, metrics["iteration"] // 2 % 2),
    )
    assert (result.stopped, run.metrics["iteration"]) == ("until_return", 3)
    assert mt.PPO.resume(tmp_path).finished


def test_advice_says_that_the_last_weights_miss_the_target():
    steer(run := steered(), 1)
    result = run.train(128, 0.9, callback=lambda _: steer(run, 0))
    assert result.stopped == "steps" and "the last weights score 0" in result.advice


def test_a_target_is_confirmed_with_sampled_actions_too():
    steer(run := steered(), 1)
    assert run.train(128, 0.9, callback=lambda _: steer(run, 1, 0.1)).stopped == "steps"


class Single(Choice):
    """As a simulator that holds a port."""

    is_open = False

    def __init__(self):
        if Single.is_open:
            raise OSError("the port is taken")
        Single.is_open = True

    def close(self):
        Single.is_open = False


def test_a_target_is_confirmed_where_only_one_simulator_can_run():
    with small_run("ppo", Single, rollout={"envs": 1, "steps": 128}) as run:
        steer(run, 1)
        assert run.train(1000, 0.9).stopped == "until_return"


class Endless(Choice):
    """It goes on while the action is 1."""

    def step(self, action):
        return 0, 1.0, not action, False, {}


def test_weights_whose_episodes_never_end_are_confirmed():
    steer(run := small_run("ppo", Endless, ppo={"lr": 1e-12}, rollout={"steps": 32}), 0)
    assert run.train(1000, 1.0, callback=lambda _: steer(run, 1)).stopped == "until_return"


@pytest.mark.slow
def test_every_run_that_stops_at_its_target_saves_weights_that_earn_it(tmp_path):
    scores = {}
    for seed in range(30):
        with mt.PPO(CARTPOLE, seed=seed, threads=1) as run:
            result = run.train(600_000, 475, out=tmp_path / str(seed))
        if result.stopped == "until_return":
            saved = mt.PPO.resume(tmp_path / str(seed))
            scores[seed] = [saved.evaluate(200, greedy).mean_return for greedy in (False, True)]
    print(scores)
    assert len(scores) >= 25 and np.min(list(scores.values())) >= 450


@pytest.mark.parametrize("resumed", [False, True])
def test_best_is_not_the_weights_that_followed_the_best_episodes(resumed, tmp_path):
    """The update after the second rollout, the best one, is a collapse."""
    steer(run := steered(), 1, 1.0)
    learn = run._trainer.learn

    def collapsing(tapes):
        metrics = learn(tapes)
        steer(run, int(not run._trainer.stats.iteration))
        return metrics

    run._trainer.learn = collapsing
    run.train(128 * 4, out=tmp_path)
    if resumed:
        mt.PPO.resume(tmp_path).train(128 * 8)
    assert [mt.load(tmp_path, checkpoint=which).act(0) for which in ("best", "latest")] == [1, 0]


def test_a_clone_that_a_callback_stops_reports_its_last_weights():
    run = small_run("bc", eval={"every_steps": 64})
    result = run.train(10_000, callback=lambda metrics: metrics["iteration"] == 1)
    assert result.episode_returns == run.evaluate().episode_returns != ()


@each_algorithm
@pytest.mark.parametrize("greedy", [True, False])
def test_the_command_evaluates_as_the_run_does(algorithm, greedy, tmp_path, capsys):
    run = small_run(algorithm, eval={"greedy": greedy})
    run.save(tmp_path)
    found = json.loads(command(capsys, "eval", tmp_path, "--episodes 12 --json")[1])
    assert tuple(found["episode_returns"]) == run.evaluate(12).episode_returns
    assert run.evaluate(12, not greedy).episode_returns != run.evaluate(12).episode_returns


class Watched(Walk):
    first = []

    def __init__(self, own_generator):
        super().__init__(length=1)
        self.own_generator = own_generator

    def reset(self, **how):
        x, info = super().reset(**how)
        x = x if self.own_generator else np.random.normal(size=2).astype("f")
        self.first.append(x.tobytes())
        return x, info


@pytest.mark.parametrize("own_generator", [True, False])
def test_no_recorded_episode_is_evaluated_on(own_generator, tmp_path, capsys):
    run = small_run("ppo", Watched, env_args={"own_generator": own_generator})
    run.save(tmp_path)
    Watched.first.clear()
    assert command(capsys, "record", tmp_path, "--episodes 8")[0] == 0
    run.evaluate(8)
    assert len(set(Watched.first)) == len(Watched.first) == 16


def held_out(run):
    learner = run._trainer.learners["default"]
    return set(learner._marks) - set(learner._marks[learner._trained]), set(
        learner._marks[learner._trained]
    )


def test_a_clone_holds_out_only_what_its_weights_have_never_seen(tmp_path):
    run = small_run("bc", data=DATA[:16], bc={"held_out": 0.25})
    run.train(64, out=tmp_path)
    trained = held_out(run)[1]
    for new in (
        mt.BC.resume(tmp_path, data=DATA),
        mt.BC.resume(tmp_path, data=DATA[:16], bc={"held_out": 0.5}),
        small_run("bc", data=DATA, weights=tmp_path, seed=1),
    ):
        assert held_out(new)[0] and not held_out(new)[0] & trained


def test_a_copy_of_a_trained_episode_is_not_held_out():
    learner = (run := small_run("bc", data=DATA[:12] * 2, bc={"held_out": 0.25}))._trainer.learners[
        "default"
    ]
    assert len(held_out(run)[0]) == 3 and len(learner._trained) == 18


class Echo(Duel):
    """Red earns what blue plays."""

    def step(self, actions):
        seen, _, *rest = super().step(actions)
        return seen, {"red": float(actions["blue"]), "blue": 0.0}, *rest


def test_a_frozen_opponent_plays_as_it_does_in_training():
    run = small_run("ppo", Echo, policies={"red": {}, "blue": {"frozen": True}})
    assert 1.5 < run.evaluate(100, greedy=True).mean_return < 2.5


class Poker(AECEnv):
    """`a` folds before `b` has a turn, or pays `b` an ante and lets it play."""

    metadata, possible_agents = {}, ["a", "b"]

    def observation_space(self, agent):
        return spaces.Discrete(1)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return 0

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = ["a", "b"], "a"
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys("ab", 0) for _ in range(4)
        )
        self.infos = {"a": {}, "b": {}}

    def step(self, action):
        if self.terminations[player := self.agent_selection]:
            return self._was_dead_step(action)
        self._cumulative_rewards[player] = 0
        self.rewards = {"a": -1, "b": 1} if player == "a" else {"a": 3, "b": -3}
        self.terminations = dict.fromkeys("ab", player == "b" or not action)
        self.agent_selection = "b" if player == "a" else "a"
        return self._accumulate_rewards()


@pytest.mark.parametrize("trial", [1, 3])
def test_a_zero_sum_game_scores_zero_whoever_gets_a_turn(trial):
    run = small_run("ppo", Poker, rollout={"trial": trial, "steps": "episode"})
    trained, evaluated = run.train(40), run.evaluate(30, greedy=False)
    assert set(evaluated.episode_returns) == {-2, -1, 1, 2} and len(evaluated.episode_returns) == 60
    assert trained.mean_return == pytest.approx(0) == evaluated.mean_return


@pytest.mark.parametrize("target", [None, 1.0])
def test_self_play_is_not_told_that_it_has_not_learned(target):
    advice = small_run("ppo", Poker).train(640, target).advice
    assert advice is None if target is None else "cannot rise" in advice


class Counting(Choice):
    """An episode pays its place in the environment's own trial of 3."""

    episodes = 0

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.left = self.np_random.integers(1, 6)
        return 0, {}

    def step(self, action):
        place, self.left = self.episodes % 3, self.left - 1
        self.episodes += not self.left
        return 0, float(place * (not self.left)), not self.left, False, {}


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_trials_keep_in_step_with_a_vector_environment(mode):
    def make():
        return gym.vector.SyncVectorEnv([Counting] * 4, autoreset_mode=mode)

    result = small_run("ppo", make, rollout={"trial": 3}).evaluate(30)
    assert result.episode_returns == (0, 1, 2) * 10 and result.steps == sum(result.episode_lengths)
    with pytest.raises(mt.Error, match="out of step"):
        small_run("ppo", make, rollout={"trial": 3, "steps": "episode"})


def test_compare_reports_the_held_out_task(tmp_path, capsys):
    flags = "--env support.learners:Walk --eval.env-args.pay 5 --rollout.envs 2 --rollout.steps 8"
    flags += " --algorithm ppo"
    out = command(
        capsys, "compare", flags, "--steps 16 --memories none --seeds 1 --json --out", tmp_path
    )[1]
    found = json.loads(out)["variants"]["none"]
    assert (round(found["mean_return"]), round(found["eval_return"])) == (4, 20)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_advice_keeps_the_users_settings(algorithm, monkeypatch):
    monkeypatch.setattr("memtape.run.advice.LONG_RUN", 100)
    own = {"model": {"previous_action": False, "activation": "relu"}, "eval": {"episodes": 7}}
    advice = mt.Run(**settings_for(algorithm, **own)).train(640, 99.0).advice
    words = " ".join(shlex.split(advice.splitlines()[-1]))
    for flag in ("--model.previous-action false", "--model.activation relu", "--eval.episodes 7"):
        assert flag in words


def test_advice_does_not_resume_at_a_learning_rate_of_zero(tmp_path):
    with pytest.warns(mt.Diagnostic, match="learning rate"):
        result = small_run("ppo", ppo={"lr": [[0, 1e-3], [32, 0]]}).train(64, 99.0, out=tmp_path)
    assert "memtape train" in result.advice and "[50000, 0" in result.advice


@pytest.mark.parametrize("start", ["clone", "curriculum"])
def test_a_policy_that_began_trained_is_not_told_that_it_is_no_better(start):
    run = small_run("bc" if start == "clone" else "ppo", eval={"every_steps": 32, "episodes": 10})
    run.train(32)
    assert run.train(640, env_args={"length": 4 + (start != "clone")}).advice is None
