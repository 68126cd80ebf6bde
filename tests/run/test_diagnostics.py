import warnings

import gymnasium as gym
import pytest
from support.runs import CARTPOLE, KINDS, Counter, Duel, small

import memtape as mt


class Bandit(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action) if self.pay else 0.0, *rest


def findings(ppo, steps, **goal):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ppo.train(steps, **goal)
    return [str(w.message) for w in caught if w.category is mt.Diagnostic]


def about(topic, found):
    return [message for message in found if message.startswith(topic)]


def test_unscaled_returns_swamp_the_shared_layers():
    def env():
        return gym.wrappers.TransformReward(gym.make(CARTPOLE), lambda reward: 100 * reward)

    (message,) = findings(small("gru", env, ppo={"scale_returns": False}), 32 * 30)
    assert "value gradient swamps" in message and "turn on ppo.scale_returns" in message
    separate = small("gru", env, ppo={"scale_returns": False}, model={"critic": "separate"})
    assert findings(separate, 32 * 30) == []


def test_a_large_learning_rate_gives_a_kl_spike_and_a_collapse():
    ppo = small("none", ppo={"lr": 2.0, "epochs": 2}, rollout={"envs": 16, "steps": 32})
    found = findings(ppo, 512 * 25)
    (spike,), (collapse,) = about("KL spike", found), about("entropy collapse", found)
    assert "ppo.kl_stop" in spike and "ppo.entropy" in collapse


@pytest.mark.parametrize(("target", "count"), [(None, 0), (2.0, 1)])
def test_certainty_is_a_collapse_only_short_of_the_goal(target, count):
    ppo = small("none", Bandit, env_args={"length": 1}, ppo={"lr": 0.03}, rollout={"steps": 32})
    found = findings(ppo, 128 * 50, until_return=target)
    assert ppo.metrics["entropy"] < 0.01 and len(about("entropy collapse", found)) == count


def test_growing_state_is_noticed_before_its_limit():
    memory, rollout = {"kind": "graph", "edges": ["first"]}, {"state_limit_bytes": 100_000}
    ppo = small(memory, Counter, env_args={"length": 999}, rollout=rollout)
    (message,) = findings(ppo, 32 * 9)
    assert "growing toward its limit" in message and "100,000" in message
    with pytest.raises(mt.Error, match="state_limit_bytes"):
        ppo.train(32 * 12)


def test_a_finding_names_its_policy():
    ppo = small("none", Duel, policies={"red": {}, "blue": {"frozen": True}}, ppo={"lr": 2.0})
    assert about("KL spike in the policy red", findings(ppo, 96))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_healthy_runs_trigger_none(kind):
    assert findings(mt.PPO(CARTPOLE, memory=kind), 400_000, until_return=475) == []
