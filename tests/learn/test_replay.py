"""DQN and SAC."""

import copy
import functools
import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.games import Turns
from support.runs import CARTPOLE, Counter, Duel, command, rows, same_tensors, tensors
from support.worlds import Clock, Doors, Sampled

import memtape as mt
from memtape.errors import Fallback
from memtape.kernels import jit
from memtape.rollout.exploration import Exploration
from memtape.settings.resolve import resolve
from memtape.settings.saved import from_json, to_json
from memtape.settings.variants import resolve_variants

BOX = spaces.Box(-1, 1, (2,))
ENVS = {
    "dqn": functools.partial(Sampled, BOX, spaces.MultiDiscrete([3, 2])),
    "sac": functools.partial(Sampled, BOX, spaces.Box(10, 30, (2,))),
}
both = pytest.mark.parametrize("algorithm", ENVS)


def brief(algorithm, env=None, own=None, **settings):
    """An iteration has 32 steps and about 2 updates."""
    own = {"start_steps": 0, "batch_steps": 32, "replay_ratio": 2, "optimizer": "adam"} | (
        own or {}
    )
    usual = {"memory": {"kind": "gru", "size": 8}, "rollout": {"envs": 4, "steps": 8}}
    return mt.Run(
        env or ENVS[algorithm], algorithm=algorithm, **usual | {algorithm: own} | settings
    )


def learner_of(run):
    return run._trainer.learners["default"]


def stirred(run):
    """Its learner, with target and learned weights that differ, and a batch."""
    run.train(128)
    learner = learner_of(run)
    for weights in (learner.adam.weights, learner.target):
        weights.add_(0.3 * torch.randn_like(weights))
    target = copy.deepcopy(learner)
    torch.nn.utils.vector_to_parameters(learner.target.clone(), target.parameters())
    initial = learner.policy.initial_state
    return learner, target, learner.episodes.sample(12, np.random.default_rng(0), initial)


def assert_same_loss(learner, found, wanted):
    sides = (learner.flat_gradient(loss, [loss], 1) for loss in (found, wanted))
    torch.testing.assert_close(*sides, rtol=1e-3, atol=2e-3)


class Veiled(gym.Wrapper):
    """Hides one choice of each part at random."""

    def __init__(self):
        super().__init__(ENVS["dqn"]())
        self.action_masks = lambda: (
            np.isin(range(5), self.np_random.integers([0, 3], [3, 5])) ^ True
        )


@pytest.mark.parametrize("joint", [0, 256])
@pytest.mark.parametrize("own", [{}, {"window": 3}], ids=str)
def test_dqn_loss_and_gradient_are_those_of_its_equations(joint, own):
    learner, target, batch = stirred(brief("dqn", Veiled, own, model={"joint_actions": joint}))
    ours, theirs, columns = learner.run(batch), target.run(batch), batch.tape.columns
    parts = np.split(np.arange(learner.policy.actions.logits), [3] if not joint else [])
    gamma, trace = learner.section.gamma, learner.section.return_lambda

    def q(output, row, picks):
        own = output.parameters[row]
        return output.values[row] + sum(
            own[part[int(pick)]] - own[part].mean() for part, pick in zip(parts, picks, strict=True)
        )

    loss = 0
    for steps in np.split(batch.rows, batch.lengths.cumsum()[:-1]):
        later = None
        for row in steps[::-1]:
            wanted = columns["reward"][row] / learner.scale
            if not columns["terminated"][row]:
                scores = (
                    ours.parameters[row + 1].detach().numpy() - 1e9 * ~columns["legal"][row + 1]
                )
                best = [int(scores[part].argmax()) for part in parts]
                value = q(theirs, row + 1, best).item()
                if later is not None:
                    value = (1 - trace) * value + trace * later
                wanted += gamma * value
            later = wanted
            loss = loss + (q(ours, row, columns["action"][row]) - wanted) ** 2
    gradient, found, _ = learner.differentiator()(batch, 1)
    assert found == pytest.approx(loss.item(), rel=1e-4)
    wanted = learner.flat_gradient(loss, [], 0)
    torch.testing.assert_close(torch.as_tensor(gradient), wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"memory": "none", "model": {"policy_head": [5], "joint_actions": 0}},
        {"memory": {"size": 8, "learned_start": True}, "model": {"critic": "separate"}},
        {"memory": "lru"},  # It reads values that follow from the weights, the target's too.
    ],
    ids=str,
)
def test_dqn_gradient_on_the_kernels_is_autograds(settings):
    learner, _, batch = stirred(brief("dqn", Veiled, {"window": 3}, **settings))
    with jit.eager():
        slow = learner.differentiator()(batch, 7)
    fast = learner.differentiator()(batch, 7)
    torch.testing.assert_close((torch.as_tensor(fast[0]), *fast[1:]), slow, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_sac_loss_and_gradient_are_those_of_its_equations(critic):
    learner, target, batch = stirred(brief("sac", model={"critic": critic}))
    ours, theirs, columns = learner.run(batch), target.run(batch), batch.tape.columns
    gamma, trace, frozen = (
        learner.section.gamma,
        learner.section.return_lambda,
        copy.deepcopy(learner),
    )
    recalled = ours.recalled.detach() if critic == "shared" else ours.recalled
    mean, log_deviation = learner.policy.policy_head(recalled).chunk(2, 1)
    normal = torch.distributions.Normal(mean, log_deviation.exp())
    torch.manual_seed(1)
    drawn = normal.rsample()
    fresh, log_alpha = drawn.tanh(), learner.critics.log_alpha * 4
    log_prob = (normal.log_prob(drawn) + 2 * drawn.cosh().log()).sum(1)
    alpha = log_alpha.exp().item()

    def q(owner, output, row, action):
        x = torch.cat([output[row], action])[None]
        return torch.cat([torch.nn.Sequential(*twin)(x)[0] for twin in owner.critics.twins])

    loss = 0
    for steps in np.split(batch.rows, batch.lengths.cumsum()[:-1]):
        later = None
        for row in steps[::-1]:
            wanted = columns["reward"][row] / learner.scale
            if not columns["terminated"][row]:
                value = q(target, theirs.critic_input, row + 1, fresh[row + 1]).min().item()
                value = value if later is None else (1 - trace) * value + trace * later
                wanted += gamma * (value - alpha * log_prob[row + 1].item())
            later, taken = wanted, torch.tensor(columns["action"][row])
            loss = loss + (q(learner, ours.critic_input, row, taken) - wanted).square().mean()
            loss += (
                alpha * log_prob[row] - q(frozen, ours.critic_input.detach(), row, fresh[row]).min()
            )
            loss += alpha * log_alpha * (2 - log_prob[row].item())
    torch.manual_seed(1)
    assert_same_loss(learner, learner.loss(batch)[0], loss)


def test_dqn_needs_its_memory_to_recall_a_cue():
    def score(memory):
        run = mt.DQN("memtape/MemoryLength-v0", env_args={"length": 4}, memory=memory)
        run.train(6000, 0.95)
        return run.evaluate(100).mean_return

    assert score({"kind": "gru", "size": 16}) == 1 and score("none") < 0.4


class Repeat(gym.Env):
    """Shows a number, and two steps later pays for an action near it."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(10, 30, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.left = self.np_random.uniform(-0.8, 0.8, 1).astype(np.float32), 3
        return self.cue, {}

    def step(self, action):
        self.left -= 1
        miss = 0 if self.left else abs(action[0] - 20 - 10 * self.cue[0])
        return 0 * self.cue, -miss, not self.left, False, {}


@pytest.mark.slow
def test_sac_needs_its_memory_to_repeat_a_number():
    def score(memory):
        run = mt.SAC(Repeat, memory=memory, sac={"batch_steps": 96, "replay_ratio": 16})
        run.train(2000)
        return run.evaluate(50).mean_return

    assert score({"kind": "gru", "size": 16}) > -1.5 and score("none") < -3


@both
def test_it_trains_however_the_model_runs(algorithm, device):
    run = brief(algorithm, own={"window": 3}, device=device)
    run.train(64)
    assert run.metrics["updates"] and run.metrics["replay_error"] < 1e-4


def test_an_agents_value_is_that_of_its_best_legal_action():
    run = brief("dqn", Veiled, model={"joint_actions": 0})
    learner, _, batch = stirred(run)
    output, legal = learner.run(batch), batch.tape.columns["legal"]
    parts = ((output.parameters[0, at], legal[0, at]) for at in (slice(3), slice(3, 5)))
    wanted = (
        output.values[0] + sum(x[ok].max() - x.mean() for x, ok in parts)
    ).item() * learner.scale
    agent = run.agent(critic=True)
    agent.act(batch.inputs["observation"][0].numpy(), mask=legal[0])
    assert agent.value() == pytest.approx(wanted, rel=1e-3)


def test_rates_reach_from_1_to_below_one_in_an_episode():
    explore, slots = Exploration(np.random.default_rng(0)), np.arange(400)
    for _ in range(2):
        random = np.array([explore(slots, np.full(400, step)) for step in range(500)])
    greedy, unharmed = explore.is_greedy(slots), ~random[:-1].any(0)
    assert greedy.sum() == 100 and not random[:, greedy].any()
    assert random.mean(0).max() > 0.9 and 0.05 < unharmed[~greedy].mean() < 0.4
    assert 0.3 < random[-1, unharmed & ~greedy].mean() < 0.7


def test_only_episodes_without_random_actions_are_reported():
    run = brief("dqn", Counter)
    result = run.train(320)
    assert result.episodes == 64 and len(result.episode_returns) == 16


@pytest.mark.parametrize("source", ["observation", "info", "method"])
def test_random_actions_are_legal(source):
    assert brief("dqn", lambda: Doors(source)).train(256).episodes > 20


@both
def test_it_replays_the_steps_that_its_ratio_says(algorithm):
    seen = []
    brief(algorithm, own={"replay_ratio": 1.5, "start_steps": 300}).train(
        1280, callback=seen.append
    )
    started = [metrics for metrics in seen if metrics["buffer_steps"] >= 300]
    replayed = [metrics.get("replayed_steps", 0) for metrics in seen]
    assert not any(replayed[: -len(started)]) and max(m["replay_error"] for m in seen) < 1e-4
    assert sum(replayed) == pytest.approx(1.5 * 32 * len(started), rel=0.12)


@both
def test_a_memory_that_acts_otherwise_than_it_learns_is_caught(algorithm):
    run = brief(algorithm, memory="support.runs:Forgetful")
    with pytest.raises(mt.Error, match=rf"replay_error is .* {algorithm}\.replay_limit"):
        run.train(64)


@both
def test_diverging_values_stop_the_run_with_finite_weights(algorithm):
    run = brief(algorithm, own={"lr": 30.0, "replay_ratio": 8, "gamma": 0.5})
    with pytest.raises(mt.Error, match=rf"diverged.*Lower {algorithm}\.lr"):
        run.train(2000)
    assert all(tensor.isfinite().all() for tensor in tensors(run).values())


@both
@pytest.mark.parametrize("own", [{"optimizer": "soap"}, {"window": 3}], ids=str)
def test_a_run_resumes_with_its_buffer(algorithm, own, tmp_path):
    run = brief(algorithm, own=own, memory={"kind": "attention", "size": 8})
    run.train(128, out=tmp_path)
    resumed = mt.Run.resume(tmp_path, env=ENVS[algorithm])
    assert same_tensors(tensors(run), tensors(resumed))
    assert learner_of(run).episodes._entries == learner_of(resumed).episodes._entries
    run.close()
    for one in (run, resumed):
        one.iterate()
    assert same_tensors(tensors(run), tensors(resumed)) and resumed.metrics["updates"]


def test_the_buffer_can_be_left_out_or_lost(tmp_path):
    path = tmp_path / "checkpoints/buffer.safetensors"
    brief("dqn", Counter).train(128, out=tmp_path)
    path.write_bytes(path.read_bytes()[:-9])
    mt.load(tmp_path).act([0, 0])
    with pytest.warns(Fallback, match="replay buffer starts anew"):
        run = mt.DQN.resume(tmp_path, dqn={"save_buffer": False})
    run.train(160)
    assert run.metrics["buffer_steps"] == 20 and not path.exists()
    assert not len(learner_of(mt.DQN.resume(tmp_path)).episodes)


def test_only_saving_copies_the_buffer(monkeypatch, tmp_path):
    run = brief("dqn", eval={"every_steps": 32, "episodes": 1})
    monkeypatch.setattr(type(learner_of(run).episodes), "contents", lambda _: 1 / 0)
    run.train(96)
    run.agent()
    with pytest.raises(ZeroDivisionError):
        run.save(tmp_path)


def test_windows_of_an_endless_episode_make_room_for_later_ones():
    endless = functools.partial(Clock, (10**9,))
    run = brief("dqn", endless, {"window": 8, "buffer_bytes": 40_000})
    run.train(640)
    assert run.metrics["updates"] and learner_of(run).episodes.dropped


def test_many_agents_have_a_buffer_for_each_policy():
    run = brief("dqn", Duel, policies={"red": {}, "blue": {"model": {"encoder": [4]}}})
    run.train(64)
    assert run.metrics["red/buffer_steps"] == run.metrics["blue/buffer_steps"] == 64
    assert run.metrics["blue/mean_return"] == 8 and run.metrics["red/updates"]
    turns = brief(
        "dqn",
        lambda: Turns(truncates=True),
        policies={"a": {"frozen": True}, "rest": {"agents": ["*"]}},
    )
    turns.train(128)
    assert turns.metrics["rest/updates"] and "a/updates" not in turns.metrics


class Pull(mt.Loss):
    def forward(self, batch):
        assert len(batch.recalled) == len(batch.rewards) == batch.segments.offsets[-1]
        return batch.recalled.square().mean()


@both
def test_a_users_loss_is_trained(algorithm):
    runs = [brief(algorithm, own={"losses": losses, "window": 4}) for losses in ([], [Pull])]
    for run in runs:
        run.train(64)
    assert not same_tensors(*map(tensors, runs))


def episode(**changes):
    return {"observations": np.ones((4, 2)), "actions": [0, 1, 1], "rewards": [1, 2, 3]} | changes


def test_demonstrations_fill_the_buffer_first():
    final = episode(observations=np.arange(8).reshape(4, 2), terminations=[False] * 3)
    learner = learner_of(brief("dqn", Counter, data=[episode(), final]))
    batch = learner.episodes.sample(9, np.random.default_rng(0), learner.policy.initial_state)
    assert learner.episodes.steps == 6 and 0 < batch["terminated"].sum() < 9
    lasts = batch.inputs["observation"][batch.following[2::3]]
    assert lasts.unique(dim=0).tolist() == [[1, 1], [6, 7]]


@pytest.mark.parametrize(
    ("data", "own", "message"),
    [
        ([episode(rewards=None)], {}, 'episode 0 .*no "rewards"'),
        ([episode()] * 20, {"buffer_bytes": 500}, "holds only the first 5 of the data's 20"),
    ],
)
def test_demonstrations_that_cannot_be_replayed_are_refused(data, own, message):
    with pytest.raises(mt.Error, match=message):
        brief("dqn", Counter, own, data=data)


@pytest.mark.parametrize(
    ("algorithm", "actions", "message"),
    [
        ("dqn", BOX, "use mt.SAC"),
        ("sac", spaces.Discrete(2), "use mt.DQN"),
        ("sac", spaces.Box(0, np.inf, (1,)), "bounded actions.*mt.PPO"),
        *((name, spaces.Tuple([BOX, spaces.Discrete(2)]), "use mt.PPO") for name in ENVS),
    ],
)
def test_a_wrong_action_space_names_the_learner_to_use(algorithm, actions, message):
    with pytest.raises(mt.Error, match=message):
        brief(algorithm, lambda: Sampled(BOX, actions))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"algorithm": "dqn", "ppo": {"lr": 1}}, "ppo.lr would be ignored"),
        ({"algorithm": "sac", "dqn": {"gamma": 0.5}}, "dqn.gamma would be ignored"),
        ({"sac": {"gamma": 0.5}}, "sac.gamma would be ignored"),
        ({"algorithm": "dqn", "dqn": {"clip": 0.1}}, "clip"),
        ({"algorithm": "dqn", "dqn": {"context": 4}}, "dqn.context would be ignored"),
        ({"algorithm": "sac", "model": {"value_head": [4]}}, "value_head would be ignored"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(values, message):
    with pytest.raises(mt.Error, match=message):
        resolve({"env": CARTPOLE} | values)


def test_an_algorithms_defaults_give_way_and_survive_saving():
    policies = {"a": {"model": {"encoder": [4]}}}
    settings = resolve(
        {"env": "x", "algorithm": "sac", "policies": policies, "rollout": {"steps": 128}}
    )
    assert settings.rollout.steps == 128 and settings.policies["a"].model.policy_head
    assert resolve(from_json(to_json(settings))) == resolve(settings) == settings


def test_algorithms_are_variants_that_each_take_their_own_section():
    shared = {"env": CARTPOLE, "ppo": {"lr": 0.5}, "dqn": {"lr": 0.25}}
    variants = {"ppo": {}, "dqn": {"algorithm": "dqn"}}
    found = resolve_variants(shared | {"variants": variants}, [])
    assert (found["ppo"].ppo.lr, found["dqn"].dqn.lr) == (0.5, 0.25)
    with pytest.raises(mt.Error, match=r"sac\.lr would be ignored by every"):
        resolve_variants(shared | {"variants": variants, "sac": {"lr": 1}}, [])


@pytest.mark.parametrize(("algorithm", "env"), [("dqn", CARTPOLE), ("sac", "Pendulum-v1")])
def test_the_commands_serve_it(algorithm, env, capsys, tmp_path):
    flags = f"--algorithm {algorithm} --env {env} --memory.size 8 --{algorithm}.replay_ratio 4"
    status, shown, _ = command(capsys, "explain", flags)
    assert not status and "bytes a step" in shown and "learning" in shown.lower()
    assert not command(capsys, "train", flags, "--steps 1024 --out", tmp_path / "run")[0]
    assert not command(capsys, "resume", tmp_path / "run", "--steps 1536")[0]
    assert rows(tmp_path / "run")[-1]["buffer_steps"] > 512
    assert not command(capsys, "eval", tmp_path / "run", "--episodes 1")[0]
    assert algorithm in json.loads((tmp_path / "run/settings.json").read_text())


@pytest.mark.slow
@both
def test_an_export_acts_as_the_agent_does(algorithm, capsys, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    run = brief(algorithm)
    stirred(run)
    run.save(tmp_path / "run")
    assert not command(capsys, "export", tmp_path / "run", "--out", tmp_path / "step.onnx")[0]
    session, agent = onnxruntime.InferenceSession(tmp_path / "step.onnx"), run.agent()
    kinds = {"tensor(float)": np.float32, "tensor(int64)": np.int64}
    feed = {port.name: np.zeros(port.shape, kinds[port.type]) for port in session.get_inputs()}
    names = [port.name for port in session.get_outputs()]
    for seen in np.random.default_rng(0).normal(size=(9, 2)).astype(np.float32):
        found = dict(zip(names, session.run(None, feed | {"observation": seen}), strict=True))
        np.testing.assert_allclose(found["action"], agent.act(seen), rtol=1e-4)
        feed |= {name[5:]: value for name, value in found.items() if name.startswith("next_")}


@pytest.mark.parametrize(
    ("memory", "kind"),
    [({}, "hybrid"), ({"size": 8}, "hybrid"), ({"layers": 2}, "lstm"), ("gru", "gru")],
)
def test_dqn_has_a_hybrid_memory_that_reads_no_rewards_unless_another_is_asked_for(memory, kind):
    run = mt.DQN("CartPole-v1", memory=memory)
    assert run.settings.memory.kind == kind and not run.policy.reads_rewards


@pytest.mark.parametrize("model", [{}, {"value_head": [16]}, {"critic": "separate"}])
def test_dqns_first_values_are_near_zero(model):
    run = brief("dqn", own={"start_steps": 10_000}, model=model)
    run.train(128)
    learner = learner_of(run)
    batch = learner.episodes.sample(12, np.random.default_rng(0), run.policy.initial_state)
    assert 0 < learner.run(batch).values.abs().max() < 0.02


class Distracted(gym.Env):
    """The first of 201 random symbols is asked for after the last. The second number says when."""

    observation_space, action_space = gym.spaces.MultiDiscrete([4, 3]), gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.symbols = 0, self.np_random.integers(4, size=203)
        return np.array([self.symbols[0], 0]), {}

    def step(self, action):
        self.time += 1
        seen, over = np.array([self.symbols[self.time], 1 + (self.time > 200)]), self.time == 202
        return seen, float(over and action == self.symbols[0]), over, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_dqns_defaults_learn_a_cue_that_is_asked_for_after_200_steps(seed):
    result = (run := mt.DQN(Distracted, seed=seed)).train(600_000, until_return=0.9)
    print(result.steps, score := run.evaluate(200).mean_return)
    assert score >= 0.8
