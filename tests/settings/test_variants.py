import pytest

import memtape as mt
from memtape.settings.variants import resolve_variants

SHARED = {"env": "memtape/CueRecall-v0", "memory": {"size": 8}, "ppo": {"gamma": 0.5}}


def test_a_variant_lays_its_keys_over_those_that_its_memory_takes():
    variants = {"base": None, "wide": {"memory": {"size": 9}, "ppo": {"lr": 0.1}}}
    found = resolve_variants(SHARED | {"variants": variants}, ["none", "stack+gru"])
    assert {name: (s.memory.kind, s.ppo.lr, s.ppo.gamma) for name, s in found.items()} == {
        "base": ("lstm", 3e-3, 0.5),
        "wide": ("lstm", 0.1, 0.5),
        "none": ("none", 3e-3, 0.5),
        "stack+gru": ("stack+gru", 3e-3, 0.5),
    }
    assert [found[name].memory.size for name in ("base", "wide", "none")] == [8, 9, None]


@pytest.mark.parametrize(
    ("changes", "kinds", "message"),
    [
        ({}, [], "nothing to compare"),
        ({}, ["gru", "gru"], "gru is named twice"),
        ({}, ["none", "stack"], "memory.size would be ignored"),
        ({"memory": "lru"}, ["gru"], "memory.kind would be ignored"),
        ({"variants": {"a": {"ppo": {"gamma": 0.9}}}}, [], "ppo.gamma would be ignored"),
        ({"variants": {"a": {"ppo": {"gama": 1}}}}, [], "in the variant a: .*'gamma'"),
        ({"variants": {"a": {"memory": {"window": 4}}}}, [], "in the variant a: .*window"),
        ({"variants": {"a": {"seed": 1}}}, [], "variants.a.seed is not allowed"),
        ({"variants": {"a": "gru"}}, [], "must be a section"),
        ({"variants": ["gru"]}, [], "a section for each name"),
    ],
)
def test_bad_variants_are_refused(changes, kinds, message):
    with pytest.raises(mt.Error, match=message):
        resolve_variants(SHARED | changes, kinds)
