"""State that lasts for several episodes."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.learners import Walk, playing, small_run
from support.runs import Duel, small, wander

import memtape as mt


class Bandit(gym.Env):
    """One pull an episode. One arm, drawn anew for each trial, pays 9 times in 10; others 1."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(3)

    def __init__(self, trial=20):
        self.trial, self.pulls = trial, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.pulls % self.trial == 0:
            self.best = self.np_random.integers(3)
        return 0, {}

    def step(self, action):
        self.pulls += 1
        paid = self.np_random.random() < (0.9 if action == self.best else 0.1)
        return 0, float(paid), True, False, {"is_best": action == self.best}


class Numbered(Walk):
    """It shows how many episodes and steps it has finished. Odd episodes are truncated."""

    ended = 0

    def reset(self, **options):
        super().reset(**options)
        self.left = int(self.np_random.integers(1, 5))
        return self.observe(), {}

    def observe(self):
        return np.array([self.ended, self.left], np.float32)

    def step(self, action):
        observation, _, over, _, _ = super().step(action)
        info, cut = {"number": self.ended % 3}, over and self.ended % 2
        self.ended += over
        return observation, float(over), over and not cut, bool(cut), info


def vector(mode):
    return lambda: gym.vector.SyncVectorEnv([Numbered] * 4, autoreset_mode=mode)


@pytest.mark.parametrize("steps", [5, "episode"])
@pytest.mark.parametrize(
    "kind", ["plain", pytest.param("processes", marks=pytest.mark.slow), *gym.vector.AutoresetMode]
)
def test_a_stream_lasts_for_exactly_a_trial(kind, steps):
    if steps == "episode" and kind not in ("plain", "processes"):
        pytest.skip("an idle slot of a vector environment plays on, and counts its episodes")
    env = Numbered if kind in ("plain", "processes") else vector(kind)
    rollout = {"trial": 3, "steps": steps, "processes": int(kind == "processes")}
    with small("gru", env, rollout=rollout, model={"previous_reward": True}) as run:
        trainer, steps_of = run._trainer, {}
        for _ in range(8):
            rollout = trainer.collect()
            columns = rollout.tapes["default"].columns
            seen = next(x for key, x in columns["inputs"].items() if "previous" not in str(key))
            for i, episode in enumerate(columns["episode"].tolist()):
                over = bool(columns["terminated"][i] | columns["truncated"][i])
                before = float(columns["inputs"]["previous_reward"][i])
                step = int(columns["step"][i]), int(seen[i, 0]), before, columns["reward"][i], over
                steps_of.setdefault(episode, []).append(step)
            assert trainer.learn(rollout.tapes)["replay_error"] < 1e-5
        trials = [np.array(own) for own in steps_of.values() if own[-1][-1]]
        assert len(trials) >= 8
        for step, number, before, reward, over in map(np.transpose, trials):
            assert step.tolist() == list(range(len(step))) and over.sum() == 1
            assert number[0] % 3 == 0 and number[-1] == number[0] + 2 and reward.sum() == 3
            assert before.tolist() == [0, *reward[:-1]]
        result = run.train(200)
        assert (result.mean_return, result.info) == (1, {"number": 1})


@playing
def test_an_evaluation_plays_whole_trials_and_reports_each_episode(algorithm):
    run = small_run(algorithm, Numbered, rollout={"trial": 3})
    run.train(96)
    result = run.evaluate(16)
    assert result.episodes == 18 and result.episode_returns == (1,) * 18
    assert sum(result.episode_lengths) == result.steps and result.info == {"number": 1}


def test_many_agents_each_keep_their_own_memory():
    class Swapping(Duel):
        """Its agents come in another order in each episode, and one misses every third."""

        count = 0

        def reset(self, seed=None, options=None):
            super().reset()
            self.count += 1
            self.agents = [["red", "blue"], ["blue", "red"], ["red"]][(self.count - 1) % 3]
            return dict.fromkeys(self.agents, np.ones(2, np.float32)), {}

    run = small("gru", Swapping, rollout={"trial": 2, "envs": 2})
    assert set(run.train(160).episode_returns) == {4, 8}
    result = run.evaluate(8)
    assert sorted(result.episode_returns) == [4] * 8 + [8] * 6


def test_an_agent_forgets_only_at_the_end_of_a_trial():
    settings = {"env_args": {"continuous": True}, "model": {"previous_reward": True}}
    run = small_run("ppo", rollout={"trial": 3}, **settings)
    with torch.no_grad():
        run.policy.policy_head[0].weight.normal_(0, 0.2)
    agent, unbroken, seen = run.agent(), run.agent(), wander(6)
    expected = [unbroken.act(x, reward) for reward, x in enumerate(seen)]
    for trial in range(3):
        for step, x in enumerate(seen if trial else seen[:3]):
            if step % 2 == 0:
                agent.reset(new_trial=(trial, step) == (1, 0)), agent.reset()
                state, agent = agent.state, run.agent()
                agent.state = state
            assert agent.act(x, step) == expected[step]


def test_cloning_refuses_trials():
    with pytest.raises(mt.Error, match=r"rollout\.trial would be ignored by bc"):
        small_run("bc", rollout={"trial": 2})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_trial_of_pulls_beats_every_policy_without_memory(seed):
    """Those earn (0.9 + 0.1 + 0.1) / 3 = 0.367 a pull, whatever they do."""
    run = mt.PPO(Bandit, seed=seed, rollout={"trial": 20}, model={"previous_reward": True})
    run.train(200_000)
    result, agent, env, total = run.evaluate(4000), run.agent(), Bandit(), 0
    reward, _ = 0, env.reset(seed=seed)
    for _ in range(4000):
        agent.reset()
        reward = env.step(agent.act(env.reset()[0], reward))[1]
        total += reward
    print(seed, result.mean_return, result.interval, total / 4000)
    assert result.interval[0] > 0.7 and total / 4000 > 0.7
