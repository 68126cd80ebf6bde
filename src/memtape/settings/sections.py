"""Every setting, with its default and its line of help."""

from dataclasses import dataclass
from typing import Any, Literal

from memtape.settings.fields import Count, Natural, Positive, Schedule, Share, Weight, setting
from memtape.settings.memory import MemorySettings

Layout = Literal["auto", "channels_first", "channels_last", "flat"]


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    encoder: list[Count] | str = setting(
        lambda: [64], "widths of the tanh layers before the memory, or module:Class"
    )
    policy_head: list[Count] | str = setting(
        list, "widths of the tanh layers between the memory and the action, or module:Class"
    )
    value_head: list[Count] | str = setting(list, "the same for the value")
    critic: Literal["shared", "separate"] = setting(
        "shared", "separate gives the critic its own encoder and memory"
    )
    critic_memory: MemorySettings | None = setting(
        None, "a separate critic's memory; like the actor's if not set"
    )
    critic_keys: list[str] = setting(list, "observation keys that only a separate critic sees")
    keys: list[str] | None = setting(None, "the observation keys to use; all if not set")
    drop_keys: list[str] = setting(list, "observation keys to leave out")
    layout: Layout | dict[str, Layout] = setting(
        "auto", "how to read a Box: auto, channels_first, channels_last or flat; or a table by key"
    )
    previous_action: bool = setting(True, "give the encoder the previous action")
    previous_reward: bool = setting(False, "give the encoder the previous reward")
    normalize: bool = setting(True, "scale observations by their running statistics")


@dataclass(frozen=True, kw_only=True)
class RolloutSettings:
    envs: Count | None = setting(None, "environments; 32, or a given vector environment's own")
    steps: Count | Literal["episode"] = setting(
        128, "steps per environment between updates, or episode for one whole episode each"
    )
    processes: Natural = setting(0, "subprocesses that step the environments; 0 for none")
    native: bool | Literal["always"] = setting(
        True, "use an id's native vector environment if it is known to be the same task, or always"
    )
    masks: Literal["auto", "observation", "info", "method", "none"] = setting(
        "auto", "where action masks come from: auto, observation, info, method or none"
    )
    state_limit_bytes: Count = setting(2 * 2**30, "stop before recurrent state outgrows this")


@dataclass(frozen=True, kw_only=True)
class PPOSettings:
    epochs: Count = setting(4, "passes over each rollout")
    minibatches: Count = setting(4, "updates per pass, of about equal step counts")
    bptt_steps: Count | None = setting(
        None, "longest run of steps that a gradient follows; the whole segment if not set"
    )
    lr: Schedule = setting(3e-3, "Adam's learning rate, or [[step, value], ...]")
    gamma: Share = setting(0.99, "discount")
    gae_lambda: Share = setting(0.95, "lambda of generalised advantage estimation")
    clip: Schedule = setting(0.2, "how far the probability ratio may move, or a schedule")
    entropy: Schedule = setting(0.0, "weight of the entropy bonus, or a schedule")
    value_weight: Weight = setting(0.5, "weight of the squared value error")
    max_grad_norm: Positive | None = setting(0.5, "longest gradient; none for no limit")
    scale_returns: bool = setting(True, "divide rewards by the running size of returns")
    kl_stop: Positive | None = setting(None, "end an iteration's updates past this KL divergence")
    kl_penalty: Weight = setting(0.0, "starting weight of a penalty on the KL divergence")
    kl_target: Positive | None = setting(None, "adapt that weight to hold the divergence here")
    replay_limit: Positive = setting(1e-2, "stop when replay_error passes this")
    losses: list[str] = setting(list, "extra loss terms, each a module:Class")


@dataclass(frozen=True, kw_only=True)
class PolicySettings:
    agents: list[str] = setting(list, "names or patterns (red_*) of its agents; its name if empty")
    memory: MemorySettings | None = setting(None, "its memory; the run's if not set")
    model: ModelSettings | None = setting(None, "its model; the run's if not set")
    frozen: bool = setting(False, "act without learning")
    weights: str | None = setting(None, "a run folder to take its first weights from")


@dataclass(frozen=True, kw_only=True)
class EvalSettings:
    every_steps: Count | None = setting(
        None, "evaluate this often while training; never if not set"
    )
    episodes: Count = setting(20, "episodes in an evaluation")
    greedy: bool = setting(True, "take the likeliest action in an evaluation")


@dataclass(frozen=True, kw_only=True)
class Settings:
    env: str = setting("", "a Gymnasium id, module:Id-v0, or module:function")
    env_args: dict[str, Any] = setting(dict, "keyword arguments for the environment")
    seed: Natural = setting(0, "seed of the weights, the actions and the environments")
    steps: Count = setting(1_000_000, "the run's total environment steps")
    until_return: float | None = setting(
        None, "stop once the last 100 training episodes average this"
    )
    device: str = setting("cpu", "where the model runs: cpu, cuda or cuda:N")
    threads: Count | None = setting(None, "most CPU threads to use; every core if not set")
    checkpoint_seconds: Weight = setting(60.0, "seconds between checkpoints")
    workers: Natural = setting(0, "Ray Train workers; 0 trains in this process")
    ray_address: str | None = setting(None, "a Ray cluster to join; a local one if not set")
    ray_timeout_seconds: Positive = setting(120.0, "longest wait for the cluster and its workers")
    memory: MemorySettings = setting(MemorySettings, "what the agent remembers with")
    model: ModelSettings = setting(ModelSettings, "the layers around the memory")
    rollout: RolloutSettings = setting(RolloutSettings, "collecting steps")
    ppo: PPOSettings = setting(PPOSettings, "learning from them")
    eval: EvalSettings = setting(EvalSettings, "evaluation while training")
    policies: dict[str, PolicySettings] = setting(
        dict, "policies by name, for many agents; one shared policy if empty"
    )
