import os
from pathlib import Path

import numpy as np
import pytest

import memtape as mt
from memtape.settings.catalogue import entries
from memtape.settings.names import find_class, find_function
from memtape.settings.resolve import resolve

PAGE = Path(__file__).parents[2] / "docs" / "settings.md"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"stps": 1}, "unknown setting stps; did you mean 'steps'"),
        ({"lr": 1}, "did you mean 'ppo.lr'"),
        ({"ppo": {"gama": 1}}, "unknown setting ppo.gama; did you mean 'gamma'"),
        (
            {"policies": {"a": {"memory": {"sise": 1}}}},
            "policies.a.memory.sise; did you mean 'size'",
        ),
        ({"memory": "lsmt"}, "did you mean 'lstm'"),
        ({"memory": {"kind": "lstm", "window": 4}}, "memory.window would be ignored"),
        ({"memory": {"kind": "none", "size": 4}}, "memory.size would be ignored"),
        ({"memory": {"kind": "graph", "metric": "cosine"}}, "memory.metric would be ignored"),
        ({"memory": "lstm+stack"}, "put it first"),
        ({"model": {"critic_memory": "gru"}}, "critic_memory would be ignored"),
        ({"ray_address": "auto"}, "ray_address would be ignored"),
        ({"steps": 0}, "steps: Expected int >= 1"),
        ({"steps": 1.5}, "steps: Expected int"),
        ({"ppo": {"gamma": 2}}, "ppo.gamma"),
        ({"ppo": {"lr": float("nan")}}, "ppo.lr is NaN"),
        ({"ppo": {"lr": float("inf")}}, "ppo.lr is infinite"),
        ({"ppo": {"lr": "nan"}}, "ppo.lr"),
        ({"ppo": {"lr": [[5, 1], [5, 0]]}}, "must rise"),
        ({"rollout": {"steps": "all"}}, "rollout.steps"),
        ({"ppo": 3}, "ppo must be a section"),
        ({"env": ""}, "no environment is set"),
    ],
)
def test_a_bad_setting_is_named(values, message):
    with pytest.raises(mt.Error, match=message):
        resolve({"env": "a"} | values)


def test_a_section_is_a_dict_or_its_dataclass():
    plain = resolve({"env": "a", "memory": {"kind": "gru", "size": 3}, "ppo": {"lr": 0.5}})
    typed = {
        "memory": mt.MemorySettings(kind="GRU", size=np.int64(3)),
        "ppo": mt.PPOSettings(lr=0.5),
    }
    assert resolve({"env": "a"} | typed) == plain == resolve(plain)
    assert plain.memory.layers == 1


def test_an_empty_section_and_the_word_none_leave_no_value():
    settings = resolve(
        {"env": "a", "ppo": {"max_grad_norm": "None"}, "model": None, "env_args": None}
    )
    assert settings == resolve({"env": "a", "ppo": {"max_grad_norm": None}})
    assert resolve({"env": "a", "memory": "None"}).memory.kind == "none"


@pytest.mark.parametrize("name", ["os:getcwd", "builtins:dict", "support.runs:os.getcwd"])
def test_functions_of_the_standard_library_are_refused(name):
    with pytest.raises(mt.Error, match="standard library"):
        find_function(name)


def test_a_class_has_to_extend_its_base():
    with pytest.raises(mt.Error, match=r"not a subclass of mt\.Cell"):
        find_class("support.runs:Counter", mt.Cell)


def reference():
    lines = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for name, default, text in entries():
        lines.append(f"| `{name}` | {default} | {text.replace('|', chr(92) + '|')} |")
    return "\n".join(lines) + "\n"


def test_the_reference_table_equals_the_dataclasses():
    page = PAGE.read_text()
    wanted = page[: page.index("| Setting |")] + reference()
    if os.environ.get("MEMTAPE_UPDATE_DOCS"):
        PAGE.write_text(page := wanted)
    assert page == wanted, "run this test with MEMTAPE_UPDATE_DOCS=1 to rewrite the table"
