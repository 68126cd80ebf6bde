"""The largest sizes that settings may ask for. Each lies far above real use."""

import dataclasses
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from memtape.errors import Error
from memtape.settings.memory import MemorySettings, is_function_rule
from memtape.settings.model import ModelSettings

#: By a setting's last name. Any other whole number has to fit in 63 bits.
MOST = {
    "seed": 2**64 - 1,
    **dict.fromkeys(("threads", "processes", "heads"), 1024),
    "workers": 4096,
    "envs": 2**17,
    "epochs": 10_000,
    "layers": 256,
    **dict.fromkeys(("size", "frames", "minibatches", "joint_actions"), 2**16),
    **dict.fromkeys(("window", "batch_steps"), 2**24),
    **dict.fromkeys(("replay_ratio", "trial"), 2**16),
    "episodes": 1_000_000,
}
#: The layers in a list of widths, each one's width, and K in an edge rule that picks K steps.
MOST_LAYERS, MOST_WIDTH, MOST_EDGES = 256, 2**16, 2**16
#: Of a built-in memory or a list of widths. With their gradient and Adam's moments, 8 GB.
MOST_WEIGHTS = 500_000_000
MOST_UPDATES = 1_000_000
#: Goals and limits, which cost nothing in themselves.
_FREE = "steps", "eval.every_steps"


def require_usable_sizes(section: Any, prefix: str = "") -> None:
    """`section` is the settings, or the part of them whose keys begin with `prefix`."""
    for name, value, most in _sizes(section, prefix):
        if value > most:
            written = f"{value:,}" if value < 10**30 else "over 1e30"
            raise Error(f"{name} is {written}, and the limit is {most:,}; lower it")


def _sizes(section: Any, prefix: str) -> Iterator[tuple[str, float, int]]:
    for field in dataclasses.fields(section):
        name, value = prefix + field.name, getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            yield from _sizes(value, f"{name}.")
        elif name == "policies":
            for key, policy in value.items():
                yield from _sizes(policy, f"{name}.{key}.")
        elif type(value) is int or (field.name in MOST and type(value) is float):
            if name not in _FREE and not name.endswith("_bytes"):
                yield name, value, MOST.get(field.name, 2**63 - 1)
        elif isinstance(value, list) and field.name != "features" and {*map(type, value)} == {int}:
            yield f"the number of layers in {name}", len(value), MOST_LAYERS
            yield f"a width in {name}", max(value), MOST_WIDTH
            weights = sum(a * b for a, b in pairwise(value))
            yield f"the number of weights in {name}", weights, MOST_WEIGHTS
    if hasattr(section, "epochs"):
        updates = section.epochs * section.minibatches
        yield f"{prefix}epochs times {prefix}minibatches", updates, MOST_UPDATES
    if isinstance(section, MemorySettings):
        yield from _memory_sizes(section, prefix)
    elif isinstance(getattr(section, "model", None), ModelSettings) and section.memory:
        width = section.model.encoder[-1:] if isinstance(section.model.encoder, list) else []
        weights = 4 * sum(width) * (section.memory.size or 0)
        yield f"the number of weights after {prefix}model.encoder", weights, MOST_WEIGHTS


def _memory_sizes(memory: MemorySettings, prefix: str) -> Iterator[tuple[str, float, int]]:
    if memory.parts:
        for part in (part for stage in memory.stages() for part in stage):
            yield from _sizes(part, f"{prefix}parts.{part.kind}.")
    elif ":" not in memory.kind:
        weights = 8 * (memory.size or 0) ** 2 * (memory.layers or 1)
        name = f"the number of weights that {prefix}size and {prefix}layers ask for"
        yield name, weights, MOST_WEIGHTS
    for rule in memory.edges or ():
        kind, _, count = (word.strip() for word in rule.lower().partition(":"))
        if count.isdecimal() and kind != "radius" and not is_function_rule(rule):
            most = MOST["window"] if kind == "back" else MOST_EDGES
            yield f"K in the {prefix}edges rule {kind}:K", int(count.lstrip("0")[:32] or 0), most
