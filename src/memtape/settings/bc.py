"""Behaviour cloning's settings."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from memtape.settings.fields import Count, Positive, Schedule, setting


@dataclass(frozen=True, kw_only=True)
class BCSettings:
    iteration_steps: Count = setting(
        4096, "whole episodes are read until an iteration has this many steps, or all of them"
    )
    minibatches: Count = setting(16, "updates per iteration; fewer if it has fewer episodes")
    held_out: Annotated[float, Meta(ge=0, lt=1)] = setting(
        0.1, "share of the episodes that is scored but never trained on"
    )
    lr: Schedule = setting(3e-3, "learning rate, or [[step, value], ...]")
    max_grad_norm: Positive | None = setting(0.5, "longest gradient; none for no limit")
    losses: list[str] = setting(list, "extra loss terms, each a module:Class")
