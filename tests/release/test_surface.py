"""A program written against version 0.1.0 keeps working. Additions are allowed."""

import re
import shlex
import sys
import types
from pathlib import Path

import pytest
from support.loopback import loopback_only  # noqa: F401

from memtape.cli.main import main
from release import surface
from release.behaviour import assert_holds, read


def assert_takes_the_same_calls(now, then, path):
    by_name = {name: (kind, default) for name, kind, default in now}
    kinds = [kind for _, kind, _ in now]
    for place, (name, kind, default) in enumerate(then):
        if kind.startswith("VAR_"):
            assert kind in kinds, f"{path} no longer takes *{name}"
            continue
        assert name in by_name, f"{path} no longer takes {name}"
        assert default in (None, by_name[name][1]), f"{path}: the default of {name} was {default}"
        assert by_name[name][0] in (kind, "POSITIONAL_OR_KEYWORD"), f"{path}: {name} was {kind}"
        assert kind == "KEYWORD_ONLY" or now[place][0] == name, f"{path}: {name} has moved"
    needed = {name for name, kind, default in now if default is None and "VAR_" not in kind}
    assert needed <= {name for name, *_ in then}, f"{path} needs a new argument"


def assert_kept(now, then, path):
    for name, old in then.items():
        assert name in now, f"{path}.{name} is gone"
        new, here = now[name], f"{path}.{name}"
        if "parameters" in old:
            assert "parameters" in new, f"{here} can no longer be called as it was"
            assert_takes_the_same_calls(new["parameters"], old["parameters"], here)
        if "members" in old:
            assert_holds(new["bases"], old["bases"], f"{here}'s base ")
            assert set(new["abstract"]) <= set(old["abstract"]), f"{here} asks more of subclasses"
            assert_kept(new["members"], old["members"], here)


@pytest.mark.parametrize("module", surface.MODULES)
def test_names_and_signatures(module):
    assert_kept(surface.names(module), read("names")[module], module)


@pytest.mark.parametrize("part", ["attributes", "settings"])
def test_attributes_and_settings(part):
    assert_holds(getattr(surface, part)(), read(part))


@pytest.mark.parametrize("command", read("flags"))
def test_flags(command):
    assert_holds(surface.flags(command), read("flags")[command])


def test_presets():
    now, then = surface.presets(), read("presets")
    assert {name: now.get(name) for name in then} == then


@pytest.mark.slow
@pytest.mark.parametrize("page", read("manual"))
def test_the_released_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    script = types.ModuleType("released_" + re.sub(r"\W", "_", page))
    monkeypatch.setitem(sys.modules, script.__name__, script)
    for kind, text in read("manual")[page]:
        if kind == "python":
            exec(compile(text, page, "exec"), vars(script))
        elif kind == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                if line.startswith("memtape "):
                    assert main(shlex.split(line, comments=True)[1:]) == 0, line
        elif name := re.match(r"# (\S+\.toml)\n", text):
            Path(name[1]).write_text(text)
