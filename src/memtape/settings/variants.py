"""The variants of a comparison: named changes to the settings that they share."""

from collections.abc import Mapping, Sequence
from typing import Any

from memtape.errors import Error
from memtape.settings.convert import convert
from memtape.settings.fields import leaves
from memtape.settings.memory import keys_taken
from memtape.settings.resolve import resolve
from memtape.settings.saved import merge
from memtape.settings.sections import ALGORITHMS, Settings


def resolve_variants(values: Mapping[str, Any], kinds: Sequence[str]) -> dict[str, Settings]:
    """The settings of each of `values["variants"]`, then of a variant for each of `kinds`.

    Each gets those keys of the shared `memory` section that its kind takes, and only its own
    algorithm's section.
    """
    shared = merge({"memory": {}}, {key: v for key, v in values.items() if key != "variants"})
    shared["memory"] = shared["memory"] or {}
    convert(shared, Settings, "")
    variants = _named(values.get("variants"), kinds)
    resolved, used = {}, set[str]()
    for name, changes in variants.items():
        try:
            own = _for_variant(shared, convert(merge(shared, changes), Settings, ""))
            resolved[name] = resolve(merge(own, changes))
        except Error as error:
            raise Error(f"in the variant {name}: {error}") from None
        used |= _keys_set(own) - _keys_set(changes)
    for key in sorted(_keys_set(shared) - used):
        raise Error(f"{key} would be ignored by every one of {', '.join(variants)}; remove it")
    return resolved


def _named(given: Any, kinds: Sequence[str]) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise Error("variants must hold a section for each name, such as [variants.small]")
    variants = {}
    pairs = [*(given or {}).items(), *((kind, {"memory": kind}) for kind in kinds)]
    for name, changes in ((str(name), changes or {}) for name, changes in pairs):
        if name in variants:
            raise Error(f"{name} is named twice; keep one")
        if not isinstance(changes, Mapping):
            raise Error(f"variants.{name} must be a section of settings, such as memory = 'gru'")
        for key in sorted({"seed", "variants"} & set(changes)):
            raise Error(f"variants.{name}.{key} is not allowed; set it once, for all variants")
        variants[name] = merge({}, changes)
    if not variants:
        raise Error("nothing to compare; give --memories, or a CONFIG that has variants")
    return variants


def _for_variant(shared: dict[str, Any], variant: Settings) -> dict[str, Any]:
    taken, others = {"kind", *keys_taken(variant.memory.kind)}, {*ALGORITHMS} - {variant.algorithm}
    own = {key: value for key, value in shared.items() if key not in others}
    return own | {"memory": {k: v for k, v in shared["memory"].items() if k in taken}}


def _keys_set(values: Any) -> set[str]:
    return {key for key, value in leaves(values) if value is not None}
