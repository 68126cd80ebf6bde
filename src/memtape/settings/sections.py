"""A run's settings, each with its default and its line of help."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from memtape.settings.bc import BCSettings
from memtape.settings.fields import Count, Natural, Positive, Weight, as_word, setting
from memtape.settings.memory import MemorySettings
from memtape.settings.model import ModelSettings
from memtape.settings.ppo import PPOSettings
from memtape.settings.replay import DQNSettings, SACSettings

#: Each has a section of its name below, and a learner of its name in `learn/`.
Algorithm = Literal["ppo", "dqn", "sac", "bc"]
ALGORITHMS = get_args(Algorithm)


@dataclass(frozen=True, kw_only=True)
class RolloutSettings:
    envs: Count | None = setting(
        None, "environments; 32 (16 with overrun or dqn, 4 with sac), or a vector's own count"
    )
    steps: Count | Literal["episode"] = setting(
        128, "steps per environment between updates, or episode for one whole episode each"
    )
    overrun: Natural = setting(
        0, "most further steps per environment, taken so that a rollout ends where episodes do"
    )
    min_steps: Natural = setting(0, "go on past rollout.steps until a rollout has this many steps")
    min_agent_steps: Natural = setting(0, "the same, counting each agent's step")
    trial: Count = setting(1, "episodes in a row that the memory lasts for, as in meta-RL")
    processes: Natural = setting(0, "subprocesses that step the environments; 0 for none")
    ready: Natural = setting(0, "act once this many subprocesses have answered; 0 waits for all")
    restarts: Natural = setting(0, "how often an environment that fails may be replaced")
    step_seconds: Positive | None = setting(
        None, "a step or reset in a subprocess that takes longer has failed"
    )
    native: bool | Literal["always"] = setting(
        True, "use an id's native vector environment if it is known to be the same task, or always"
    )
    masks: Literal["auto", "observation", "info", "method", "none"] = setting(
        "auto", "where action masks come from: auto, observation, info, method or none"
    )
    state_limit_bytes: Count = setting(2 * 2**30, "stop before recurrent state outgrows this")
    tape_limit_bytes: Count = setting(
        8 * 2**30, "stop before a rollout's steps, or a minibatch's gradient, outgrow this"
    )
    episode_limit_steps: Count = setting(
        250_000, "stop when an episode that has to be played to its end lasts longer than this"
    )


@dataclass(frozen=True, kw_only=True)
class PolicySettings:
    agents: list[str] = setting(list, "names or patterns (red_*) of its agents; its name if empty")
    memory: MemorySettings | None = setting(None, "its memory; the run's if not set")
    model: ModelSettings | None = setting(
        None, "its model; the run's if not set. Keys that the run hides stay hidden"
    )
    frozen: bool = setting(False, "act without learning")
    weights: str | None = setting(None, "a run folder to take its first weights from")
    script: str | None = setting(None, "random, or a module:function that plays in a model's place")
    ppo: dict[str, Any] = setting(dict, "laid over the run's ppo, as in {lr = 1e-3}")
    dqn: dict[str, Any] = setting(dict, "the same for dqn")
    sac: dict[str, Any] = setting(dict, "the same for sac")


@dataclass(frozen=True, kw_only=True)
class EvalSettings:
    every_steps: Count | None = setting(
        None, "evaluate this often while training; never if not set"
    )
    episodes: Count = setting(20, "episodes in an evaluation")
    greedy: bool | None = setting(
        None, "take the likeliest action in an evaluation; if not set, except after self-play"
    )
    env: str | None = setting(None, "another environment to evaluate in, for validation")
    env_args: dict[str, Any] = setting(
        dict, "laid over env_args in an evaluation, or the arguments of eval.env"
    )


@dataclass(frozen=True, kw_only=True)
class Settings:
    env: str = setting("", "a Gymnasium id, module:Id-v0, or module:function")
    env_args: dict[str, Any] = setting(dict, "keyword arguments for the environment")
    wrappers: list[str | dict[str, dict[str, Any]]] = setting(
        list, "around each environment, innermost first: module:Class, or that with its arguments"
    )
    algorithm: Algorithm = setting("ppo", f"the learner: {', '.join(ALGORITHMS)}")
    data: str | None = setting(None, "demonstrations: a Minari dataset's folder or id")
    weights: str | None = setting(None, "a run folder to take the first weights from")
    weights_parts: list[str] = setting(
        list, "take only these: encoder, memory, policy_head, value_head, or tensors' names"
    )
    seed: Natural = setting(0, "seed of the weights, the actions and the environments")
    steps: Count = setting(1_000_000, "the run's total environment steps")
    until_return: float | None = setting(
        None, "stop once the weights average this, in training and then in new episodes"
    )
    device: str = setting("cpu", "where the model runs: cpu, cuda or cuda:N")
    threads: Count | None = setting(None, "most CPU threads to use; every core if not set")
    precision: Literal["float32", "bfloat16"] = setting(
        "float32", "of an LSTM's or a GRU's products while training: float32 or bfloat16"
    )
    checkpoint_seconds: Weight = setting(60.0, "seconds between checkpoints")
    workers: Natural = setting(0, "Ray Train workers; 0 trains in this process")
    ray_address: str | None = setting(None, "a Ray cluster to join; a local one if not set")
    ray_timeout_seconds: Positive = setting(120.0, "longest wait for the cluster and its workers")
    memory: MemorySettings = setting(MemorySettings, "what the agent remembers with")
    model: ModelSettings = setting(ModelSettings, "the layers around the memory")
    rollout: RolloutSettings = setting(RolloutSettings, "collecting steps")
    ppo: PPOSettings = setting(PPOSettings, "learning from them with PPO")
    dqn: DQNSettings = setting(DQNSettings, "learning discrete actions from replay")
    sac: SACSettings = setting(SACSettings, "learning continuous actions from replay")
    bc: BCSettings = setting(BCSettings, "behaviour cloning")
    loss_args: dict[str, dict[str, Any]] = setting(
        dict, "keyword arguments for each extra loss, under its class's name"
    )
    eval: EvalSettings = setting(EvalSettings, "evaluation while training")
    policies: dict[str, PolicySettings] = setting(
        dict, "policies by name, for many agents; one shared policy if empty"
    )


def algorithm_in(values: Any) -> str:
    """The algorithm that `values` name before they are validated, or else the default."""
    given: Any = as_word(values.get("algorithm")) if isinstance(values, Mapping) else None
    return given if given in ALGORITHMS else Settings.algorithm
