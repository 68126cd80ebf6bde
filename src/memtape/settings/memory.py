"""The settings of a memory, and which kind takes which."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from memtape.errors import Error, suggest
from memtape.settings.fields import Count, setting

_RECURRENT = {"size": 64, "layers": 1, "learned_start": False}
_GRAPH = {"edges": ["back:1", "back:2"], "aggregate": "sum", "metric": None, "features": None}
#: Each built-in kind's class, which is imported only when it is used, and its keys' defaults.
_TABLE: dict[str, tuple[str, dict[str, Any]]] = {
    "attention": ("attention:Attention", {"size": 64, "layers": 1, "heads": 2, "window": 16}),
    "ffm": ("ffm:FFM", {"size": 64}),
    "graph": ("graph.memory:Graph", {"size": 64, "layers": 2} | _GRAPH),
    "gru": ("recurrent:Recurrent", _RECURRENT),
    "hybrid": ("hybrid:Hybrid", {"size": 64, "heads": 4, "window": 512}),
    "lru": ("lru:LRU", {"size": 64, "layers": 1}),
    "lstm": ("recurrent:Recurrent", _RECURRENT),
    "mingru": ("mingru:MinGRU", {"size": 64, "layers": 1}),
    "none": ("identity:Identity", {}),
    "stack": ("identity:Identity", {"frames": 4, "pad": "first"}),
}
CLASSES = {kind: f"memtape.memory.{name}" for kind, (name, _) in _TABLE.items()}
KINDS = {kind: keys for kind, (_, keys) in _TABLE.items()}
_CUSTOM = {"size": None, "args": None}


@dataclass(frozen=True, kw_only=True)
class MemorySettings:
    """A key left at `None` takes the default of the kind."""

    kind: str = setting(
        "lstm",
        f"{', '.join(KINDS)}, or module:Class; a+b runs b after a, and a|b runs them side by side",
    )
    size: Count | None = setting(None, "width of the memory's output and state")
    layers: Count | None = setting(None, "number of layers")
    learned_start: bool | None = setting(None, "learn the state that an episode starts from")
    frames: Count | None = setting(None, "observations in a stack, the current one included")
    pad: Literal["first", "zeros"] | None = setting(None, "what a stack holds before step 0")
    heads: Count | None = setting(None, "attention heads")
    window: Count | Literal["episode"] | None = setting(
        None, "steps that attention reads, the current one included; episode for no limit"
    )
    edges: list[str] | None = setting(
        None,
        "edge rules: back:K, first, all, nearest:K, radius:R, topk:K, salient:K, module:function",
    )
    aggregate: Literal["sum", "mean"] | None = setting(None, "how a node combines its neighbours")
    metric: Literal["euclidean", "cosine"] | None = setting(
        None, "the distance of the nearest and radius rules; euclidean if not set"
    )
    features: list[int | str] | None = setting(
        None, "observation keys, or indices into its values, that edge rules see; all if not set"
    )
    args: dict[str, Any] | None = setting(None, "keyword arguments for a module:Class memory")
    parts: dict[str, dict[str, Any]] | None = setting(
        None, "keys for one part of a composed memory, by its kind"
    )

    def stages(self) -> list[list["MemorySettings"]]:
        """Its single memories, with their defaults: stages in turn, each side by side."""
        return [[self._part(kind) for kind in stage] for stage in _parse(self.kind)]

    def has(self, kind: str) -> bool:
        return any(kind in stage for stage in _parse(self.kind))

    def _own(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {k: v for k, v in values.items() if v is not None and k not in ("kind", "parts")}

    def _part(self, kind: str) -> "MemorySettings":
        defaults = KINDS.get(kind, _CUSTOM)
        shared = {key: value for key, value in self._own().items() if key in defaults}
        values = defaults | shared | (self.parts or {}).get(kind, {})
        return msgspec.convert(values | {"kind": kind}, MemorySettings, strict=False)


def _parse(kind: str) -> list[list[str]]:
    stages = [[name.strip() for name in stage.split("|")] for stage in kind.split("+")]
    return [[name if ":" in name else name.lower() for name in stage] for stage in stages]


def keys_taken(kind: str) -> set[str]:
    """The keys that some part of the memory `kind` takes."""
    kinds = [part for stage in _parse(kind) for part in stage]
    keys = {key for part in kinds for key in KINDS.get(part, _CUSTOM)}
    return keys | {"parts"} if len(kinds) > 1 else keys


def resolve_memory(memory: MemorySettings, path: str) -> MemorySettings:
    """`memory` with its defaults written out. A key that its kinds would ignore is an error."""
    stages = _parse(memory.kind)
    kinds = [kind for stage in stages for kind in stage]
    for kind in kinds:
        if ":" not in kind and kind not in KINDS:
            raise Error(f"{path}.kind: unknown memory {kind!r}; {suggest(kind, KINDS)}")
    if "stack" in kinds[1:] or (kinds[0] == "stack" and len(stages[0]) > 1):
        raise Error(
            f"{path}.kind is {memory.kind!r}, but a stack is taken before the encoder; put it "
            "first and alone, as in stack+lstm"
        )
    shared = memory._own()
    _require_used(path, shared, kinds)
    for kind, values in (memory.parts or {}).items():
        if kind not in kinds or len(kinds) == 1:
            raise Error(f"{path}.parts.{kind} would be ignored: {memory.kind!r} has no such part")
        _require_used(f"{path}.parts.{kind}", values, [kind])
    for key in shared:
        takers = [kind for kind in kinds if key in KINDS.get(kind, _CUSTOM)]
        if all(key in (memory.parts or {}).get(kind, {}) for kind in takers):
            raise Error(f"{path}.{key} would be ignored: {path}.parts sets it for every part")
    try:
        parts = {kind: memory._part(kind) for kind in kinds}
    except msgspec.ValidationError as error:
        raise Error(f"{path}.parts: {error}") from None
    if "graph" in parts:
        _require_distance_rule(path, parts["graph"])
    if len(kinds) == 1:
        return parts[kinds[0]]
    own = {
        kind: {key: value for key, value in part._own().items() if shared.get(key) != value}
        for kind, part in parts.items()
    }
    return dataclasses.replace(memory, kind="+".join(map("|".join, stages)), parts=own)


def _require_used(path: str, values: dict[str, Any], kinds: list[str]) -> None:
    taken = {key for kind in kinds for key in KINDS.get(kind, _CUSTOM)}
    for key in values:
        if key not in taken:
            fix = suggest(key, taken) if taken else "it takes no keys"
            raise Error(f"{path}.{key} would be ignored by the memory {'+'.join(kinds)}; {fix}")


def _require_distance_rule(path: str, graph: MemorySettings) -> None:
    rules = graph.edges or []
    measures = any(re.match(r"\s*(nearest|radius)\s*:", rule, re.IGNORECASE) for rule in rules)
    if graph.metric is not None and not measures:
        raise Error(f"{path}.metric would be ignored; add a nearest:K or radius:R edge rule")
    if graph.features is not None and not measures and not any(map(is_function_rule, rules)):
        raise Error(
            f"{path}.features would be ignored; add a nearest:K, radius:R or module:function rule"
        )


def is_function_rule(rule: str) -> bool:
    """Whether an edge rule names a user's function, where a built-in one has a number."""
    built_in = re.match(r"(back|nearest|radius|topk|salient):", rule, re.IGNORECASE)
    return not built_in and re.match(r"[\w.]+:[A-Za-z_<]", rule) is not None
