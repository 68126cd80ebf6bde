import codecs
import json

import numpy as np
import pytest

from memtape.errors import Error
from memtape.settings.files import read_settings
from memtape.settings.resolve import resolve
from memtape.settings.saved import Unsaved, from_json, merge, to_json

VALUES = {
    "env": "mine:Café-v0",
    "env_args": {"map": "données/été.txt"},
    "steps": 1_000_000,
    "memory": {"kind": "graph", "edges": ["back:1", "first"]},
    "ppo": {"lr": 0.0003},
}
TEXTS = {
    "toml": 'env = "mine:Café-v0"\nenv_args = { map = "données/été.txt" }\nsteps = 1e6\n'
    '[memory]\nkind = "graph"\nedges = ["back:1", "first"]\n[ppo]\nlr = 3e-4\n',
    "yaml": "env: mine:Café-v0\nenv_args:\n  map: données/été.txt\nsteps: 1e6\n"
    "memory:\n  kind: graph\n  edges: [back:1, first]\nppo:\n  lr: 3e-4\n",
    "json": json.dumps(VALUES, indent=1, ensure_ascii=False),
}
SAVINGS = {
    "clean": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "capitals": lambda text: text.replace("graph", "Graph").encode(),
    "pasted with its fence": lambda text: f"```text\n{text}\n```\n".encode(),
    "no-break spaces": lambda text: text.replace(" ", "\xa0", 2).encode(),
    "tabs": lambda text: text.replace("\n  ", "\n\t").encode(),
    "blank lines": lambda text: f"\n\n{text}\n\n".encode(),
}


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_settings(folder / name)


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("suffix", TEXTS)
def test_files_as_people_save_them_give_the_same_settings(tmp_path, suffix, saving):
    values = read(tmp_path, f"réglages d'été.{suffix}", SAVINGS[saving](TEXTS[suffix]))
    assert resolve(values) == resolve(VALUES)
    assert type(resolve(values).steps) is int


@pytest.mark.parametrize("name", ["A.YML", "a.Yaml", "a.yaml.txt"])
def test_the_suffix_may_be_spelled_otherwise(tmp_path, name):
    assert read(tmp_path, name, "seed: 3") == {"seed": 3}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3e-4", 3e-4),
        ("1E6", 1e6),
        ("1.5e3", 1500.0),
        ("1_000", 1000),
        ("-.5", -0.5),
        ("07", 7),
        ("1:30", "1:30"),
        ("2024-01-02", "2024-01-02"),
        ("'1e6'", "1e6"),
        ("yes", True),
    ],
)
def test_yaml_values_mean_what_they_look_like(tmp_path, text, value):
    found = read(tmp_path, "a.yaml", f"env_args: {{x: {text}}}")["env_args"]["x"]
    assert (found, type(found)) == (value, type(value))


def test_json_may_have_comments_and_trailing_commas(tmp_path):
    text = '// Mine, isn\'t it\n{"a": ["//,] \xa0", 2,], /* two\nlines */ "b": 1, # last\n}'
    assert read(tmp_path, "a.json", text) == {"a": ["//,] \xa0", 2], "b": 1}


def test_yaml_aliases_and_merges_work(tmp_path):
    values = read(tmp_path, "a.yaml", "a: &base {x: 1, y: 2}\nb: {<<: *base, y: 3}")
    assert values["b"] == {"x": 1, "y": 3}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))
DEEP_ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40))
REFUSALS = {
    "latin-1": ("a.toml", "\nenv = 'é'".encode("latin-1"), "line 2 is not UTF-8"),
    "octal": ("a.yaml", "seed: 010", "line 1: 010 is octal"),
    "twice in yaml": ("a.yaml", "seed: 1\nseed: 2", "line 2 gives the key 'seed' again"),
    "twice in json": ("a.json", '{"seed": 1, "seed": 2}', "'seed' is given twice"),
    "twice in toml": ("a.toml", "seed = 1\nseed = 2\n", "line 2"),
    "tabs and spaces": ("a.yaml", "a:\n  b:\n\tc: 1", "line 3 has a tab among spaces"),
    "syntax": ("a.yaml", "a: 1\nb: [", "line"),
    "list": ("a.json", "[1]", "holds a list"),
    "suffix": ("a.ini", "", "cannot tell the format"),
    "python tag": ("a.yaml", "a: !!python/name:os.getcwd", "constructor"),
    "large": ("a.toml", "#" * 1_000_001, "larger than 1 MB"),
    "aliases": ("a.yaml", BOMB, "aliases make it larger than 1 MB"),
    "deep aliases": ("a.yaml", DEEP_ALIASES, "32 levels"),
    "cycle": ("a.yaml", "a: &a [*a]", "32 levels"),
    "deep json": ("a.json", "[" * 100_000, "32 levels"),
    "deep yaml": ("a.yaml", "[" * 100_000, "32 levels"),
    "deep toml": ("a.toml", "a = " + "[" * 100_000, "32 levels"),
    "long toml key": ("a.toml", "a" + ".a" * 400_000 + " = 1", "32 levels"),
    "33 levels": ("a.json", '{"a":' * 33 + "1" + "}" * 33, "32 levels"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, case):
    name, content, cause = REFUSALS[case]
    with pytest.raises(Error, match=cause) as caught:
        read(tmp_path, name, content)
    assert name in str(caught.value)


def test_the_limits_themselves_are_allowed(tmp_path):
    assert read(tmp_path, "a.json", '{"a":' * 32 + "1" + "}" * 32)
    assert read(tmp_path, "a.toml", "#" * 1_000_000) == {}


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(Error, match=r"cannot read .*gone\.toml"):
        read_settings(tmp_path / "gone.toml")


def test_saved_settings_come_back_exactly():
    args = {"shape": (3, (4,)), "table": {1: "a"}, "list": [1.5, None], "big": float("inf")}
    settings = resolve(
        VALUES
        | {"env_args": args, "memory": "stack+lstm|gru", "ppo": {"lr": [[0, 1.0], [9, 0.0]]}}
        | {"policies": {"red": {"memory": {"kind": "m:C", "args": args}}, "blue": {}}}
    )
    assert resolve(from_json(json.loads(json.dumps(to_json(settings))))) == settings


def test_arrays_are_kept_and_other_objects_are_marked():
    settings = resolve({"env": "a", "env_args": {"map": np.eye(2, dtype="int8"), "f": object()}})
    args = from_json(json.loads(json.dumps(to_json(settings))))["env_args"]
    assert args["map"].dtype == np.int8 and args["map"].tolist() == [[1, 0], [0, 1]]
    assert args["f"] == Unsaved("object")


def test_changes_are_laid_over_sections():
    base = {"memory": "gru", "ppo": {"lr": 1, "epochs": 2}}
    merged = merge(base, {"memory": {"size": 3}, "ppo": {"lr": 5}})
    assert merged == {"memory": {"kind": "gru", "size": 3}, "ppo": {"lr": 5, "epochs": 2}}
