"""PPO's settings."""

from dataclasses import dataclass
from typing import Literal

from memtape.settings.fields import Count, Natural, Positive, Schedule, Share, Weight, setting


@dataclass(frozen=True, kw_only=True)
class PPOSettings:
    epochs: Count = setting(4, "passes over each rollout")
    minibatches: Count = setting(4, "updates per pass, of about equal step counts")
    minibatch_steps: Count | None = setting(
        None, "steps in a minibatch, in place of ppo.minibatches"
    )
    bptt_steps: Count | None = setting(
        None, "longest run of steps that a gradient follows; the whole segment if not set"
    )
    context: Natural | Literal["episode"] = setting(
        0, "steps before a rollout's cut that are encoded again for their gradient, or episode"
    )
    optimizer: Literal["adam", "soap"] = setting(
        "adam", "adam, or soap, which learns more from each update and takes longer over it"
    )
    lr: Schedule = setting(3e-3, "learning rate, or [[step, value], ...]")
    gamma: Share = setting(0.99, "discount")
    horizons: list[Share] = setting(
        list, "lower discounts, rising, to blend with gamma in shares that the data chooses"
    )
    time_limit: Literal["bootstrap", "auto"] = setting(
        "bootstrap", "bootstrap at a truncation; auto: gamma's return ends where all episodes do"
    )
    gae_lambda: Share = setting(0.95, "lambda of generalised advantage estimation")
    clip: Schedule = setting(0.2, "how far the probability ratio may move, or a schedule")
    entropy: Schedule = setting(0.0, "weight of the entropy bonus, or a schedule")
    barrier: Schedule = setting(
        0.0, "weight of a barrier that keeps every action possible, or a schedule"
    )
    magnet: Weight = setting(
        0.0, "in a game against itself, weight of a pull toward the mean of its past weights"
    )
    novelty_until: Natural = setting(
        0, "seek new observations until so many recent steps have had a telling reward"
    )
    value_weight: Weight = setting(0.5, "weight of the squared value error")
    max_grad_norm: Positive | None = setting(0.5, "longest gradient; none for no limit")
    scale_returns: bool = setting(True, "divide rewards by the running size of returns")
    kl_stop: Positive | None = setting(None, "end an iteration's updates past this KL divergence")
    kl_penalty: Weight = setting(0.0, "starting weight of a penalty on the KL divergence")
    kl_target: Positive | None = setting(
        None, "hold the divergence here by that weight, or without one by lowering the rate"
    )
    replay_limit: Positive = setting(1e-2, "stop when replay_error passes this")
    losses: list[str] = setting(list, "extra loss terms, each a module:Class")
