"""A memtape run that is set up by an RLlib configuration, and reports in RLlib's words too."""

import dataclasses
import warnings
from collections.abc import Collection
from typing import Any

from memtape.errors import Diagnostic
from memtape.rllib.config.translate import Translation, translate
from memtape.rllib.models.modelv2 import ModelV2
from memtape.run.algorithms import PPO
from memtape.run.result import Result
from memtape.run.run import Run
from memtape.settings.fields import nested
from memtape.settings.resolve import DEFAULT_POLICY
from memtape.settings.saved import merge

#: Each of memtape's learner metrics, in the newer stack's words and the older one's.
_LEARNER = {
    "policy_loss": ("policy_loss", "policy_loss"),
    "value_loss": ("vf_loss", "vf_loss"),
    "entropy": ("entropy", "entropy"),
    "kl": ("mean_kl_loss", "kl"),
    "kl_weight": ("curr_kl_coeff", "cur_kl_coeff"),
    "explained_variance": ("vf_explained_var", "vf_explained_var"),
    "lr": ("default_optimizer_learning_rate", "cur_lr"),
}


def from_config(
    config: Any, *, experiment: str | None = None, ignore: Collection[str] = (), **settings: Any
) -> "RLlibRun":
    """A run for an RLlib config: a dict, a config object, or the path of an experiment file.

    A dict is PPO's unless it names DQN, R2D2 or SAC, as an experiment's `run` does.

    Args:
        experiment: which one, if the file holds several.
        ignore: unsupported keys to train without. Otherwise one that matters is an error.
        settings: memtape's own, laid over the translated ones.
    """
    translation = translate(config, experiment=experiment, ignore=ignore, **settings)
    for key, outcome, note, _ in translation.verdicts.values():
        if outcome == "unsupported" and key not in ignore:
            warnings.warn(f"{key} is left out: {note}", Diagnostic, stacklevel=2)
    kind = RLlibPPO if translation.settings.get("algorithm", "ppo") == "ppo" else RLlibRun
    run = kind(**translation.settings)
    run.translation = translation
    return run


@dataclasses.dataclass(frozen=True)
class RLlibResult(Result):
    """It can also be indexed as RLlib's is: `result["env_runners"]["episode_return_mean"]`."""

    metrics: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    def __getitem__(self, key: str) -> Any:
        if key in self.metrics:
            return self.metrics[key]
        found: dict[str, Any] = {}
        for path, value in self.metrics.items():
            if path.startswith(f"{key}/"):
                found = merge(found, nested([key, *path.removeprefix(f"{key}/").split("/")], value))
        return found[key]


class RLlibRun(Run):
    """Attributes:
    translation: what became of each key. Print it for a table.
    """

    translation: Translation

    def train(self, *args: Any, **options: Any) -> RLlibResult:
        return RLlibResult(**vars(super().train(*args, **options)), metrics=self.metrics)

    def iterate(self) -> dict[str, Any]:
        super().iterate()
        self.metrics |= self._episode_names() | self._learner_names()
        return self.metrics

    def _agents(self) -> dict[str, tuple[str, int]]:
        """By each policy's name here: its name in RLlib, and how many agents follow it."""
        own = {name: (name, len(policy.agents)) for name, policy in self.settings.policies.items()}
        return own or {DEFAULT_POLICY: ("default_policy", 1)}

    def _episode_names(self) -> dict[str, Any]:
        metrics, result, agents = self.metrics, self.result, self._agents()
        names = {
            "training_iteration": metrics["iteration"],
            "time_total_s": metrics["seconds"],
            "timesteps_total": metrics["steps"],
            "num_env_steps_sampled_lifetime": metrics["steps"],
            "env_runners/num_env_steps_sampled_lifetime": metrics["steps"],
            "env_runners/num_episodes_lifetime": metrics["episodes"],
            "env_runners/episode_len_mean": metrics["mean_length"],
        }
        means: dict[str, Any] = result.returns
        for name, (theirs, _) in agents.items():
            names[f"env_runners/module_episode_return_mean/{theirs}"] = means[name]
            names[f"env_runners/policy_reward_mean/{theirs}"] = means[name]
        # RLlib's return is the sum over the agents.
        known = None not in means.values()
        returns = {"mean": sum(means[n] * agents[n][1] for n in means) if known else None}
        if sum(count for _, count in agents.values()) == 1:
            totals = result.episode_returns
            returns |= {"min": min(totals, default=None), "max": max(totals, default=None)}
        for word, value in returns.items():
            names[f"env_runners/episode_return_{word}"] = value
            names[f"env_runners/episode_reward_{word}"] = names[f"episode_reward_{word}"] = value
        if "eval_return" in metrics and len(returns) > 1:
            names["evaluation/env_runners/episode_return_mean"] = metrics["eval_return"]
        return names

    def _learner_names(self) -> dict[str, Any]:
        names, agents = {}, self._agents()
        for name, (theirs, _) in agents.items():
            prefix = f"{name}/" if len(agents) > 1 else ""
            for ours, (new, old) in _LEARNER.items():
                if prefix + ours in self.metrics:
                    value = self.metrics[prefix + ours]
                    names[f"learners/{theirs}/{new}"] = value
                    names[f"info/learner/{theirs}/learner_stats/{old}"] = value
            # With workers, no model in this process has run.
            policy: Any = None if self.settings.workers else self.policies[name]
            memory = policy and policy.actor.memory
            if isinstance(memory, ModelV2) and prefix + "kl" in self.metrics:
                for key, value in memory.model.metrics().items():
                    names[f"info/learner/{theirs}/model/{key}"] = value
        return names


class RLlibPPO(RLlibRun, PPO):
    pass
