"""EnvPool's asynchronous mode."""

import gymnasium as gym
import numpy as np
import pytest
from support.flaky import Flaky, assert_all_happened, tapes

import memtape as mt

pytestmark = pytest.mark.filterwarnings("ignore::memtape.errors.Diagnostic")


class Unordered(gym.vector.VectorEnv):
    """It answers as EnvPool does, in a random order, and fails where that would hang or race."""

    is_async = True

    def __init__(self, count=5, batch=2, limit=99):
        self.members = [gym.wrappers.TimeLimit(Flaky(chance=0), limit) for _ in range(count)]
        self.single_observation_space = self.members[0].observation_space
        self.single_action_space = self.members[0].action_space
        self.num_envs, self.config = count, {"batch_size": batch}
        self.asked, self.over, self.random = {}, set(), np.random.default_rng(0)

    def async_reset(self):
        self.over = set(range(self.num_envs))
        self.send([None] * self.num_envs, range(self.num_envs))

    def send(self, actions, env_id):
        assert self.asked.keys().isdisjoint(env_id)
        self.asked |= zip(env_id, actions, strict=True)

    def recv(self):
        ready = self.random.choice(list(self.asked), self.config["batch_size"], replace=False)
        rows = zip(*map(self.answer, ready), strict=True)
        return *map(np.array, rows), {"env_id": ready, "players": {"env_id": ready}}

    def answer(self, env):
        action = self.asked.pop(env)
        if env in self.over:
            self.over.remove(env)
            return self.members[env].reset()[0], 0.0, False, False
        answer = self.members[env].step(action)[:4]
        self.over |= {env} if any(answer[2:]) else set()
        return answer


@pytest.mark.parametrize("steps", [7, "episode"])
@pytest.mark.parametrize(("count", "batch"), [(5, 2), (4, 2), (5, 4), (3, 1)])
def test_no_step_is_lost_or_invented(count, batch, steps):
    args = {"count": count, "batch": batch}
    with mt.PPO(Unordered, env_args=args, rollout={"steps": steps}) as run:
        for played, tape in tapes(run, 4):
            assert_all_happened(tape)
            assert {one.total for one in played.finished["default"]} <= {15}
            assert steps != "episode" or played.steps == len(tape) == 5 * count
        assert run.iterate()["replay_error"] < 1e-4
        assert run.evaluate(2 * count + 1).episode_returns == (15,) * (2 * count + 1)


def test_a_truncated_episode_keeps_its_last_observation():
    with mt.PPO(Unordered, env_args={"limit": 3}, rollout={"steps": "episode"}) as run:
        for _, tape in tapes(run, 2):
            assert tape.following.inputs["observation"][:, 0].tolist() == [3] * 5


@pytest.mark.parametrize(
    ("learner", "own"),
    [
        (mt.Auto, {}),
        (mt.DQN, {"dqn": {"start_steps": 16}}),
        (mt.PPO, {"rollout": {"trial": 2}}),
        (mt.PPO, {"rollout": {"trial": 2, "steps": "episode"}}),
    ],
)
def test_every_learner_trains_on_it(learner, own):
    with learner(Unordered, **own) as run:
        assert run.train(300).mean_return == 15 == run.evaluate(6).mean_return
        assert not any("env_id" in key for key in run.metrics)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [16, 5])
def test_envpool_s_cartpole_is_solved(batch):
    envpool = pytest.importorskip("envpool")

    def make():
        return envpool.make_gymnasium("CartPole-v1", num_envs=16, batch_size=batch, seed=0)

    with mt.Auto(make) as run:
        assert run.train(200_000, until_return=475).stopped == "until_return"
