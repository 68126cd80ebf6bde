import json
import tomllib

import pytest
from support.runs import command

import memtape as mt
from memtape.settings.memory import KINDS
from memtape.settings.presets import preset_files
from memtape.settings.variants import resolve_variants

STUDY = "partial-observability"


@pytest.mark.parametrize("name", sorted(preset_files().keys() - {STUDY, "auto"}))
def test_every_preset_trains_by_name_with_flags_laid_over_it(name, capsys, tmp_path):
    short = "--env-args.length 9" if name == "cue-recall" else ""
    status, out, _ = command(
        capsys, f"train {name} {short} --steps 1 --rollout.envs 2 --json --out", tmp_path / "run"
    )
    saved, preset = json.loads((tmp_path / "run/settings.json").read_text()), mt.preset(name)
    assert status == 0 and 0 < json.loads(out)["steps"] <= 400
    assert saved["env"] == preset["env"] and saved["rollout"]["envs"] == 2
    assert preset["ppo"].items() <= saved["ppo"].items()


def test_the_study_has_every_single_memory():
    kinds = {s.memory.kind for s in resolve_variants(mt.preset(STUDY), []).values()}
    assert kinds > KINDS.keys() - {"hybrid"}


def test_presets_are_listed_and_printed_as_settings_files(capsys):
    purposes = json.loads(command(capsys, "presets --json")[1])
    assert purposes.keys() == preset_files().keys()
    for name, purpose in purposes.items():
        text = command(capsys, "presets", name)[1]
        assert text.startswith(f"# {purpose}\n") and tomllib.loads(text) == mt.preset(name)


def test_changes_keep_the_rest_of_a_section():
    changed = mt.preset("t-maze", memory={"size": 8})
    assert changed["memory"] == {"kind": "gru", "size": 8} != mt.preset("t-maze")["memory"]


@pytest.mark.parametrize("words", ["train tmaze", "presets tmaze", "compare tmaze"])
def test_an_unknown_preset_names_the_nearest(words, capsys):
    status, _, err = command(capsys, words)
    assert status == 2 and "did you mean 't-maze'" in err
