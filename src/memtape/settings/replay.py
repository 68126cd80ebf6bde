"""The settings of the learners that replay: DQN and SAC."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from memtape.settings.fields import Count, Natural, Positive, Schedule, Share, setting


@dataclass(frozen=True, kw_only=True)
class ReplaySettings:
    replay_ratio: Positive = setting(8.0, "steps replayed for each new step")
    batch_steps: Count = setting(512, "steps in an update, about; it has at least 4 episodes")
    start_steps: Natural = setting(500, "steps in the buffer before the first update")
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
    lr: Schedule = setting(2e-3, "learning rate, or [[step, value], ...]")
    gamma: Share = setting(0.99, "discount")
    return_lambda: Share = setting(0.8, "lambda of the returns; 0 for one-step targets")
    target_rate: Annotated[float, Meta(gt=0, le=1)] = setting(
        0.05, "how far the target weights move to the learned ones at each update"
    )
    max_grad_norm: Positive | None = setting(0.5, "longest gradient; none for no limit")
    replay_limit: Positive = setting(1e-2, "stop when replay_error passes this")
    losses: list[str] = setting(list, "extra loss terms, each a module:Class")


@dataclass(frozen=True, kw_only=True)
class DQNSettings(ReplaySettings):
    pass


@dataclass(frozen=True, kw_only=True)
class SACSettings(ReplaySettings):
    replay_ratio: Positive = setting(128.0, "steps replayed for each new step")
    q_layers: list[Count] = setting(
        lambda: [64, 64], "widths of the ReLU layers from the memory and an action to each Q-value"
    )
    target_entropy: float | None = setting(
        None, "the entropy to hold the policy at; minus the number of action values if not set"
    )
