"""The settings of the learners that replay: DQN and SAC."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from memtape.settings.fields import Count, Natural, Positive, Schedule, Share, setting

_RATIO = "steps replayed for each new step"
_BATCH = "steps in an update, about; it has at least two episodes or windows"
_LR = "learning rate, or [[step, value], ...]"
_LAMBDA = "lambda of the returns; 0 for one-step targets"


@dataclass(frozen=True, kw_only=True)
class ReplaySettings:
    replay_ratio: Positive = setting(8.0, _RATIO)
    batch_steps: Count = setting(1024, _BATCH)
    start_steps: Natural = setting(500, "steps stored before the first update, or half the buffer")
    buffer_bytes: Count = setting(2**28, "size of the replay buffer, which workers divide")
    save_buffer: bool = setting(True, "keep the buffer in the run folder, to resume with")
    window: Count | Literal["episode"] = setting(
        "episode", "replay whole episodes, or parts of this many steps from their stored state"
    )
    context: Natural | None = setting(
        None, "steps before a window that are encoded again and not scored; a window if not set"
    )
    optimizer: Literal["adam", "soap"] = setting(
        "soap", "adam, or soap, which learns more from each update and takes longer over it"
    )
    lr: Schedule = setting(lambda: [(0, 3e-3), (500_000, 2e-3), (3_000_000, 5e-4)], _LR)
    gamma: Share = setting(0.99, "discount")
    return_lambda: Share = setting(0.9, _LAMBDA)
    target_rate: Annotated[float, Meta(gt=0, le=1)] = setting(
        0.1, "how far the target weights move to the learned ones at each update"
    )
    novelty_until: Natural = setting(
        0, "seek new observations until so many recent steps have had a telling reward"
    )
    max_grad_norm: Positive | None = setting(0.5, "longest gradient; none for no limit")
    replay_limit: Positive = setting(1e-2, "stop when replay_error passes this")
    losses: list[str] = setting(list, "extra loss terms, each a module:Class")


@dataclass(frozen=True, kw_only=True)
class DQNSettings(ReplaySettings):
    pass


@dataclass(frozen=True, kw_only=True)
class SACSettings(ReplaySettings):
    replay_ratio: Positive = setting(96.0, _RATIO)
    batch_steps: Count = setting(400, _BATCH)
    lr: Schedule = setting(lambda: [(0, 6e-3), (50_000, 2e-3), (500_000, 5e-4)], _LR)
    return_lambda: Share = setting(0.4, _LAMBDA)
    q_layers: list[Count] = setting(
        lambda: [64, 64], "widths of the ReLU layers from the memory and an action to each Q-value"
    )
    target_entropy: float | None = setting(
        None, "the entropy to hold the policy at; minus the number of action values if not set"
    )
