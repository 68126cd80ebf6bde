"""The layers around the memory."""

from dataclasses import dataclass
from typing import Any, Literal

from memtape.settings.fields import Count, Natural, setting
from memtape.settings.memory import MemorySettings

Layout = Literal["auto", "channels_first", "channels_last", "flat"]


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    encoder: list[Count] | str = setting(
        lambda: [64], "widths of the layers before the memory, or module:Class"
    )
    policy_head: list[Count] | str = setting(
        list, "widths of the layers between the memory and the action, or module:Class"
    )
    value_head: list[Count] | str = setting(list, "the same for the value")
    activation: Literal["tanh", "relu", "sigmoid", "elu", "gelu", "silu", "leaky_relu"] = setting(
        "tanh", "of those layers: tanh, relu, sigmoid, elu, gelu, silu or leaky_relu"
    )
    encoder_args: dict[str, Any] = setting(dict, "keyword arguments for a module:Class encoder")
    policy_head_args: dict[str, Any] = setting(dict, "the same for a policy head")
    value_head_args: dict[str, Any] = setting(dict, "the same for a value head")
    critic: Literal["shared", "separate"] = setting(
        "shared", "separate gives the critic its own encoder and memory"
    )
    critic_memory: MemorySettings | None = setting(
        None, "a separate critic's memory; like the actor's if not set"
    )
    critic_keys: list[str] = setting(list, "observation keys that only a separate critic sees")
    critic_state: bool = setting(False, "let a separate critic read the environment's state() too")
    keys: list[str] | None = setting(None, "the observation keys to use; all if not set")
    drop_keys: list[str] = setting(list, "observation keys to leave out")
    layout: Layout | dict[str, Layout] = setting(
        "auto", "how to read a Box: auto, channels_first, channels_last or flat; or a table by key"
    )
    boards: bool = setting(
        True, "read an image of up to 19 by 19 cell by cell, not by convolutions"
    )
    pointer: bool | str | dict[str, bool | str] | None = setting(
        None, "the key whose items the Discrete action picks from; true, or a table by action key"
    )
    item_attention: bool = setting(
        True, "let the items of a list or graph see each other, and the memory look among them"
    )
    previous_action: bool = setting(True, "give the encoder the previous action")
    previous_reward: bool = setting(False, "give the encoder the previous reward")
    action_counts: bool | None = setting(
        None, "shift each logit by its action's count and mean reward; on with hybrid if not set"
    )
    joint_actions: Natural = setting(
        0, "a MultiDiscrete space of up to this many combinations becomes one choice among them"
    )
    action_marks: bool | Literal["auto"] = setting(
        False, "let a joint action shift its neighbours' logits; auto: wherever actions are counted"
    )
    phases: bool | None = setting(
        None, "track parities, counts and swaps with angles; on with hybrid if not set"
    )
    prune: bool = setting(
        True, "turn off the parts of hybrid that the first rollout shows no need for"
    )
    normalize: bool = setting(True, "scale observations by their running statistics")
