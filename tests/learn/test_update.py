import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from support.compare import assert_same

import memtape as mt
from memtape.learn import returns
from memtape.learn.adam import Adam
from memtape.learn.group import ProcessGroup
from memtape.learn.minibatches import partition
from memtape.learn.ppo.targets import compute_advantages
from memtape.policy.distribution import divergence, log_prob_entropy
from memtape.run.trainer import Trainer
from memtape.settings.resolve import resolve
from memtape.spaces.actions import Actions
from memtape.tape.tape import Tape

CARTPOLE = "memtape/StatelessCartPole-v0"


def trainer(env=CARTPOLE, **settings):
    return Trainer(resolve({"env": env, "rollout": {"envs": 4, "steps": 32}} | settings))


def weights(run):
    return run.learners["default"].adam.weights.clone()


def test_advantages_of_a_terminated_a_truncated_and_a_cut_episode():
    last, bootstraps = np.arange(6) % 2 == 1, np.array([0, 0, 0, 4, 0, 6.0])
    advantages = returns.advantages(np.arange(6.0), np.ones(6), bootstraps, last, 0.5, 0.5)
    deltas = [0 + 0.5 - 1, 1 - 1, 2 + 0.5 - 1, 3 + 2 - 1, 4 + 0.5 - 1, 5 + 3 - 1]
    assert advantages.tolist() == [
        d + 0.25 * deltas[n + 1] if n % 2 == 0 else d for n, d in enumerate(deltas)
    ]


def tape_of(*lengths):
    run, tapes = trainer("memtape/CueRecall-v0"), []
    for length in lengths:
        settings = {"env_args": {"length": length}, "rollout": {"envs": 1, "steps": "episode"}}
        tapes.append(trainer("memtape/CueRecall-v0", **settings).collect().tapes["default"])
    return run, Tape.join(tapes)


def test_advantages_have_mean_zero_over_real_steps():
    run, tape = tape_of(2, 5)
    learner = run.learners["default"]
    learner.episodes.add(tape)
    batch, *_ = compute_advantages(
        learner.episodes, learner.policy, learner.ppo, [1.0], ProcessGroup(), None, None
    )
    assert batch["advantage"].shape == (7,)
    assert abs(batch["advantage"].mean()) < 1e-6
    assert batch["advantage"].std(correction=0) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("order", [1, -1])
def test_joining_tapes(order):
    run, tape = tape_of(1, 2)
    joined = Tape.join([tape, tape_of(3)[1]][::order])
    assert (len(joined), len(joined.lengths), joined.lengths.max()) == (6, 3, 3)
    assert run.learn({"default": joined})["replay_error"] < 1e-5


@pytest.mark.parametrize("seed", range(20))
def test_minibatches_hold_each_segment_once_and_about_equal_steps(seed):
    generator = np.random.default_rng(seed)
    lengths, count = generator.integers(1, 129, generator.integers(1, 80)), generator.integers(1, 9)
    minibatches = partition(lengths, count, generator)
    sizes = [lengths[one].sum() for one in minibatches]
    assert sorted(np.concatenate(minibatches)) == list(range(len(lengths)))
    assert len(minibatches) == min(count, len(lengths))
    assert min(sizes) > 0
    assert max(sizes) - min(sizes) <= lengths.max()


@pytest.mark.parametrize(("minibatches", "bptt_steps"), [(4, 1000), (100, None), (3, 5), (500, 1)])
def test_each_step_is_trained_once_an_epoch(minibatches, bptt_steps):
    seen = []

    class Watch(mt.Loss):
        def forward(self, batch):
            assert batch.segments.lengths.max() <= (bptt_steps or 32)
            seen.append(batch.observation)
            return torch.zeros(())

    ppo = {"epochs": 2, "minibatches": minibatches, "bptt_steps": bptt_steps, "losses": [Watch]}
    assert trainer(ppo=ppo).iterate()["updates"] == len(seen)
    assert min(map(len, seen)) > 0
    for epoch in torch.cat(seen).chunk(2):
        assert len(epoch) == len(epoch.unique(dim=0)) == 4 * 32


def test_adam_matches_pytorch(device):
    ours = torch.nn.Sequential(torch.nn.Linear(3, 40), torch.nn.Linear(40, 1)).to(device)
    theirs = copy.deepcopy(ours)
    adam, reference = Adam(ours.parameters()), torch.optim.Adam(theirs.parameters(), 0.01, eps=1e-5)
    for x in torch.randn(20, 8, 3, device=device):
        parts = torch.autograd.grad(ours(x).square().mean(), adam.trained)
        adam.step(torch.cat([part.flatten() for part in parts]), 0.01, 0.5)
        reference.zero_grad()
        theirs(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_scores_and_divergence_match_torch_distributions(device):
    actions = Actions(gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Box(-1, 1, (2,))]))
    old, new = torch.randn(2, 10, 7, requires_grad=True)
    stored = torch.cat([torch.randint(3, (10, 1)), torch.randn(10, 2)], 1)
    d = torch.distributions
    choice = [d.Categorical(logits=p[:, :3]) for p in (old, new)]
    value = [d.Independent(d.Normal(p[:, 3:5], p[:, 5:].exp()), 1) for p in (old, new)]
    log_prob = choice[1].log_prob(stored[:, 0]) + value[1].log_prob(stored[:, 1:])
    entropy = choice[1].entropy() + value[1].entropy()
    assert_same(lambda: log_prob_entropy(actions, new, stored), lambda: (log_prob, entropy), [new])
    kl = d.kl_divergence(*choice) + d.kl_divergence(*value)
    torch.testing.assert_close(divergence(actions, old, new), kl)


def test_schedules_follow_the_steps():
    run = trainer(ppo={"lr": [[0, 4e-3], [256, 0.0]]})
    assert [run.iterate()["lr"] for _ in range(2)] == pytest.approx([4e-3, 2e-3])
    before = weights(run)
    run.iterate()
    assert torch.equal(before, weights(run))


def test_the_kl_stop_is_off_by_default():
    assert trainer().iterate()["updates"] == 16
    assert 1 <= trainer(ppo={"kl_stop": 1e-6}).iterate()["updates"] < 4


def test_the_kl_penalty_holds_the_policy_back_and_adapts():
    held = trainer(ppo={"kl_penalty": 100.0, "kl_target": 0.1}).iterate()
    assert held["kl"] < trainer().iterate()["kl"] / 2
    assert held["kl_weight"] == 50


def test_the_entropy_bonus_keeps_the_policy_random():
    runs = [trainer(ppo={"entropy": weight}) for weight in (0.0, 1.0)]
    without, with_bonus = ([run.iterate() for _ in range(5)][-1]["entropy"] for run in runs)
    assert without < with_bonus


def test_learning_ignores_the_units_of_rewards():
    def scaled(factor):
        run = trainer(
            lambda: gym.wrappers.TransformReward(gym.make(CARTPOLE), lambda r: r * factor)
        )
        run.iterate()
        return weights(run)

    torch.testing.assert_close(scaled(1024), scaled(1 / 1024))


def test_observation_statistics_change_only_after_an_update():
    run = trainer()
    scaler, tapes = run.policies["default"].scaler, []
    for _ in range(3):
        before = copy.deepcopy(scaler.state_dict())
        tapes.append(run.collect().tapes["default"])
        torch.testing.assert_close(before, scaler.state_dict(), rtol=0, atol=0)
        run.learn({"default": tapes[-1]})
    scaled = scaler.scale("observation", Tape.join(tapes).columns["inputs"]["observation"])
    torch.testing.assert_close(
        torch.std_mean(scaled, 0, correction=0), (torch.ones(2), torch.zeros(2))
    )


class Noisy(mt.Memory):
    output_size = 64

    def forward(self, x, segments, state):
        return x + 50 * torch.randn_like(x), state


def test_a_replay_gap_stops_the_run_with_an_explanation():
    run = trainer(memory=Noisy)
    before = weights(run)
    message = r"replay_error is .* at environment \d, step \d+.*replay_limit = 0.01.*mt\.check"
    with pytest.raises(mt.Error, match=message):
        run.iterate()
    assert torch.equal(before, weights(run))
    assert trainer(memory=Noisy, ppo={"replay_limit": 100}).iterate()["replay_error"] > 0.01


class NaNWhenLearning(Noisy):
    def forward(self, x, segments, state):
        broken = torch.from_numpy(segments.steps == 3)[:, None] & torch.is_grad_enabled()
        return torch.where(broken, torch.nan, x), state


class NaNWhenActing(Noisy):
    def forward(self, x, segments, state):
        return x / torch.from_numpy(segments.steps != 3)[:, None], state


class NaNGradient(Noisy):
    def forward(self, x, segments, state):
        return x + (0 * x).abs().sqrt(), state


class InfiniteTerm(mt.Loss):
    def forward(self, batch):
        return torch.tensor(torch.inf)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"memory": NaNWhenLearning}, r"loss is NaN or infinite at environment \d, step 3"),
        ({"memory": NaNWhenActing}, r"environment 0, step 3 of its episode: .* NaN or infinite"),
        ({"memory": NaNGradient}, r"gradient is NaN or infinite in .* environment \d, step \d"),
        ({"ppo": {"losses": [InfiniteTerm]}}, r"loss is NaN or infinite in .* environment \d"),
    ],
)
def test_nothing_that_is_not_finite_reaches_the_weights(settings, message, device):
    if device == "cuda":
        pytest.skip("these memories make CPU tensors")
    run = trainer(**settings)
    before = weights(run)
    with pytest.raises(mt.Error, match=message):
        run.iterate()
    assert torch.equal(before, weights(run))


@pytest.mark.parametrize("env", [CARTPOLE, "Pendulum-v1"])
@pytest.mark.parametrize(
    "memory",
    [
        *["none", "stack+lstm", "gru", "attention", "ffm|lru|mingru"],
        {"kind": "graph", "edges": ["back:1", "first", "salient:2", "topk:2", "nearest:1"]},
    ],
    ids=str,
)
def test_every_memory_trains_on_every_device(env, memory, device):
    run = trainer(env, memory=memory, device=device, ppo={"bptt_steps": 20, "epochs": 1})
    before = weights(run)
    assert max(run.iterate()["replay_error"] for _ in range(3)) < 1e-4
    assert not torch.equal(before, weights(run))


def test_without_a_penalty_the_rate_holds_the_divergence():
    def rates(target):
        own = trainer(ppo={"kl_target": target, "lr": 0.01})
        return [own.iterate()["lr"] for _ in range(14)]

    slowed = rates(1e-12)
    assert slowed[0] == 0.01 > slowed[1] > slowed[2] and slowed[-1] == pytest.approx(0.001)
    assert rates(10.0) == [0.01] * 14


def pendulum_with_a_switch():
    env = gym.make("Pendulum-v1")
    space = gym.spaces.Tuple([gym.spaces.Discrete(3), env.action_space])
    return gym.wrappers.TransformAction(env, lambda action: action[1], space)


@pytest.mark.parametrize("env", ["Pendulum-v1", pendulum_with_a_switch])
@pytest.mark.parametrize(("log_deviation", "is_widened"), [(-2.0, True), (0.5, False)])
def test_the_barrier_widens_only_a_narrowed_continuous_policy(env, log_deviation, is_widened):
    def after(barrier):
        ppo = {"barrier": barrier, "epochs": 1, "minibatches": 1}
        run = mt.PPO(env, rollout={"envs": 4, "steps": 16}, ppo=ppo)
        own = run.policy.policy_head[-1].log_deviation
        own.data.fill_(log_deviation)
        run.iterate()
        return own.item()

    plain, widened = after(0.0), after(80.0)
    assert widened > plain if is_widened else widened == pytest.approx(plain, abs=1e-5)


class Idle(mt.Loss):
    def forward(self, batch):
        return 0 * batch.parameters.sum()


class Zeroing(Idle):
    def forward(self, batch):
        for column in batch.advantages, batch.targets, batch.actions, batch.rewards:
            column.zero_()
        return super().forward(batch)


@pytest.mark.parametrize("memory", ["gru", "graph"])
def test_a_term_that_writes_to_its_columns_changes_nothing_else(memory, device):
    def weights(term):
        own = {"rollout": {"envs": 2, "steps": 8}, "ppo": {"losses": [term]}}
        with mt.PPO("CartPole-v1", memory=memory, seed=0, device=device, **own) as run:
            run.train(32)
            return list(run.policy.parameters())

    torch.testing.assert_close(weights(Zeroing), weights(Idle))
