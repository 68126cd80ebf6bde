"""memtape's memories in stock RLlib, and RLlib's own views and batch sizes."""

import contextlib
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.examples.envs.classes.action_mask_env import ActionMaskEnv
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole
from support import rllib_models as models

import memtape as mt
from memtape.rllib import from_config, translate, with_memory
from memtape.rllib.module.module import MemoryModule

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.usefixtures("cluster")]

CUES = "memtape:memtape/CueRecall-v0"
GRAPH = {"kind": "graph", "size": 32, "edges": ["back:1", "first"]}


class Watching(PPOTorchLearner):
    """Notes how far the unchanged weights are from what the runners computed, for a whole batch."""

    def _make_batch_if_necessary(self, training_data):
        batch = super()._make_batch_if_necessary(training_data)
        for name, rows in batch.policy_batches.items():
            module, real = self.module[name], rows["loss_mask"]
            with torch.no_grad():
                logits = module.forward_train(rows)["action_dist_inputs"]
            replayed = module.get_train_action_dist_cls().from_logits(logits).logp(rows["actions"])
            self.gaps = [*self.gaps, float((replayed - rows["action_logp"])[real].abs().max())]
        self.batch = batch
        return batch

    gaps = []


def small(env="CartPole-v1", runners=0):
    return (
        PPOConfig()
        .environment(env)
        .env_runners(num_env_runners=runners, num_envs_per_env_runner=3, sample_timeout_s=300)
        .training(train_batch_size_per_learner=60, minibatch_size=30, num_epochs=2, lr=1e-2)
        .learners(learner_class=Watching)
        .debugging(seed=0, log_sys_usage=False)
    )


@contextlib.contextmanager
def running(config):
    algorithm = config.build_algo()
    try:
        yield algorithm, algorithm.learner_group._learner
    finally:
        algorithm.stop()


def worst_gap(config):
    with running(config) as (algorithm, learner):
        module = learner.module[min(learner.module.keys())]
        before = torch.nn.utils.parameters_to_vector(module.parameters())
        for _ in range(3):
            algorithm.train()
        assert not torch.equal(before, torch.nn.utils.parameters_to_vector(module.parameters()))
        assert len(learner.gaps) >= 3
        print(f"largest gap {max(learner.gaps):.1e}")
        return max(learner.gaps)


class Growing(mt.Cell):
    def __init__(self, input_size):
        super().__init__()
        self.output_size = input_size

    def initial_state(self):
        return torch.zeros(0, self.output_size).to_sparse()

    def step(self, x, state):
        rows = torch.cat([state.to_dense(), x[None].relu()])
        return rows.mean(0), rows.to_sparse()


def test_a_graph_memory_replays_exactly_from_a_remote_runner():
    config = small(CUES, runners=1).env_runners(rollout_fragment_length=10)
    memory = GRAPH | {"edges": ["back:1", "first", "topk:2", "salient:2"]}
    assert worst_gap(with_memory(config, memory)) < 1e-4


@pytest.mark.parametrize(
    "memory",
    ["lstm", "attention", "stack+gru", {"kind": "attention", "window": "episode"}, Growing],
)
def test_a_memory_replays_exactly_behind_a_filter(memory):
    config = small("Pendulum-v1").env_runners(env_to_module_connector=lambda *_: MeanStdFilter())
    config = with_memory(config, memory, model={"previous_reward": True}, bptt_steps=7)
    assert worst_gap(config) < 1e-4


def test_segments_that_ran_on_across_an_update_would_not_replay(monkeypatch):
    """The control: the comparison above can fail."""
    monkeypatch.delattr(MemoryModule, "set_state")
    assert worst_gap(with_memory(small(CUES), GRAPH)) > 1e-3


def test_composite_actions_and_observations_replay_exactly():
    actions = spaces.Dict([("z", spaces.Box(-1, 1, (2,))), ("a", spaces.Discrete(3))])
    config = small(models.Counting).environment(env_config={"actions": actions})
    assert worst_gap(with_memory(config, "gru")) < 1e-4


def test_each_of_two_policies_replays_exactly():
    config = small(MultiAgentCartPole).environment(env_config={"num_agents": 2})
    config.multi_agent(policies={"p0", "p1"}, policy_mapping_fn=lambda agent, *_, **__: f"p{agent}")
    assert worst_gap(with_memory(config, GRAPH)) < 1e-4


def test_agents_that_take_turns_replay_exactly_in_whole_episodes():
    config = small(models.Turns).env_runners(batch_mode="complete_episodes")
    config.multi_agent(policies={"l", "r"}, policy_mapping_fn=lambda agent, *_, **__: agent[0])
    assert worst_gap(with_memory(config, "gru", model={"previous_reward": True})) < 1e-4


def test_an_action_mask_is_obeyed():
    """The environment raises on an illegal action."""
    own = {"action_space": spaces.Discrete(20), "observation_space": spaces.Box(-1, 1, (3,))}
    assert worst_gap(with_memory(small(ActionMaskEnv).environment(env_config=own), "gru")) < 1e-4


def test_memory_and_bootstrap_values_reach_across_rllibs_cuts():
    """With frozen weights, a chunk's bootstrap value is the next chunk's first value."""
    config = small(CUES).env_runners(num_envs_per_env_runner=1)
    config.training(train_batch_size_per_learner=10, minibatch_size=10, lr=0.0)
    config.training(shuffle_batch_per_epoch=False)
    with running(with_memory(config, "lstm", model={"previous_reward": True})) as (algo, learner):
        values = []
        for _ in range(3):
            algo.train()
            rows = learner.batch["default_policy"]
            values.append(learner.module["default_policy"].compute_values(rows))
    assert len(set(torch.cat(values).tolist())) > 25
    torch.testing.assert_close([v[-1] for v in values[:-1]], [v[0] for v in values[1:]])


def test_a_checkpoint_restores_the_memory(tmp_path):
    config = with_memory(small(), GRAPH)
    with running(config) as (algorithm, learner):
        algorithm.train()
        algorithm.save_to_path(tmp_path)
        saved = learner.module["default_policy"].state_dict()
    with running(config) as (algorithm, learner):
        algorithm.restore_from_path(tmp_path)
        torch.testing.assert_close(learner.module["default_policy"].state_dict(), saved)
        algorithm.train()
        assert learner.gaps[-1] < 1e-4


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"env": "CartPole-v1"}, {}, "give it a PPOConfig"),
        (PPOConfig().rl_module(model_config={"use_lstm": True}), {}, "would replace the module"),
        (PPOConfig().env_runners(episode_lookback_horizon=0), {}, "episode_lookback_horizon"),
        (PPOConfig(), {"model": {"normalize": True}}, "MeanStdFilter"),
        (PPOConfig(), {"model": {"encodre": [3]}}, "did you mean 'encoder'"),
    ],
)
def test_a_config_that_cannot_take_a_memory_is_an_error(config, options, message):
    with pytest.raises(mt.Error, match=message):
        with_memory(config, "lstm", **options)


def test_views_match_rllibs_on_the_same_episodes():
    class Scripted(models.Viewing):
        """The action is the step, modulo 3, so that both libraries play the same episodes."""

        def forward(self, input_dict, state, seq_lens):
            logits, state = super().forward(input_dict, state, seq_lens)
            step = (input_dict["obs"]["t"][:, 0] - 1).long() % 3
            return logits + 1000 * torch.nn.functional.one_hot(step, 3), state

    def acted(model):
        seen = [columns for _, columns, _ in model.seen[:14]]
        return {key: np.concatenate([row[key] for row in seen]) for key in model.KEYS}

    config = (
        PPOConfig()
        .api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        .environment(models.Counting)
        .env_runners(num_env_runners=0)
        .training(model={"custom_model": Scripted}, train_batch_size=14, minibatch_size=14)
    )
    algorithm = config.build_algo()
    theirs = algorithm.get_policy().model
    theirs.seen.clear()
    stored = algorithm.env_runner.sample()["default_policy"]
    algorithm.stop()
    ppo = from_config(config)
    ppo.train(14)
    ours = ppo._trainer.policies["default"].actor.memory.model
    for key, rows in acted(ours).items():
        assert rows.any()
        np.testing.assert_array_equal(rows, stored[key], err_msg=key)
        # While acting, RLlib shows actions and rewards a step later than it stores them.
        if key in ("obs", "frames", "every_other", "last_obs"):
            np.testing.assert_array_equal(rows, acted(theirs)[key], err_msg=key)


class Counter(PPOTorchLearner):
    """Notes the real steps in each minibatch."""

    sizes = {}

    def compute_loss_for_module(self, *, module_id, batch, **rest):
        Counter.sizes.setdefault(module_id, []).append(int(batch["loss_mask"].sum()))
        return super().compute_loss_for_module(module_id=module_id, batch=batch, **rest)


SHARED = {"env": models.Three, "policies": ["p"], "policy_mapping_fn": lambda *_, **__: "p"}
SPLIT = SHARED | {
    "policies": ["p", "q"],
    "policy_mapping_fn": lambda agent, *_, **__: "p" if agent == "a" else "q",
}
TURNS, BY_AGENT = {"env_config": {"turns": True}}, {"count_steps_by": "agent_steps"}
WHOLE = {"batch_mode": "complete_episodes"}
BATCHES = {
    "one agent": {},
    "fragments": {"rollout_fragment_length": 130, "minibatch_size": 20},
    "whole episodes": WHOLE,
    "minibatches shorter than a sequence": {"minibatch_size": 10},
    "together": SHARED,
    "together, by agent": SHARED | BY_AGENT,
    "turns": SHARED | TURNS,
    "turns, by agent": SHARED | TURNS | BY_AGENT,
    "whole episodes, by agent": SHARED | WHOLE | BY_AGENT,
    "two policies": SPLIT,
}


@pytest.mark.parametrize("name", BATCHES)
def test_batches_and_minibatches_have_rllibs_sizes(name):
    keys = {
        "env": models.Timed,
        "num_env_runners": 0,
        "num_envs_per_env_runner": 2,
        "num_epochs": 1,
    }
    keys |= {"train_batch_size": 240, "minibatch_size": 40} | BATCHES[name]
    config = PPOConfig().update_from_dict(keys).rl_module(model_config={"fcnet_hiddens": [4]})
    with from_config(config) as ppo:
        ppo.train(1)
    Counter.sizes.clear()
    algorithm = config.learners(learner_class=Counter).build_algo()
    theirs = algorithm.train()["env_runners"]
    algorithm.stop()

    assert ppo.metrics["steps"] == pytest.approx(theirs["num_env_steps_sampled"], rel=0.02)
    for policy, sizes in Counter.sizes.items():
        updates = ppo.metrics[f"{policy}/updates" if len(Counter.sizes) > 1 else "updates"]
        # RLlib fills a few rows of a minibatch with final observations.
        rows = theirs["num_module_steps_sampled"][policy]
        assert rows / updates == pytest.approx(np.mean(sizes), rel=0.1)


def test_own_sizes_replace_rllibs():
    own = {"rollout": {"steps": 8}, "ppo": {"minibatches": 2}}
    with from_config(SHARED | WHOLE | {"num_epochs": 1}, **own) as ppo:
        assert (ppo.train(1).steps, ppo.metrics["updates"]) == (16, 2)
    assert (
        "minibatches"
        not in translate({"env": models.Timed}, ppo={"minibatch_steps": 9}).settings["ppo"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_graph_memory_learns_cue_recall_in_rllib(seed):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "rllib_graph_memory.py"))
    with running(example["configure"](seed).learners(learner_class=Watching)) as (algo, learner):
        mean, steps = example["train"](algo)
    print(f"seed {seed}: {mean} after {steps} steps, largest gap {max(learner.gaps):.1e}")
    assert mean >= 0.95 and max(learner.gaps) < 1e-4
