"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import sys
import types
from pathlib import Path

import pytest

from benchmarks.report import headlines
from memtape.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    found = re.findall(r"^```(python|sh|toml)\n(.*?)^```", page.read_text(), re.M | re.S)
    return [(kind, text) for kind, text in found if kind != "sh" or "memtape " in text]


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    script = types.ModuleType(f"page_{page.stem.replace('-', '_')}")
    monkeypatch.setitem(sys.modules, script.__name__, script)
    for kind, text in blocks(page):
        if kind == "python":
            exec(compile(text, page.name, "exec"), vars(script))
        elif kind == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                if line.startswith("memtape "):
                    assert main(shlex.split(line, comments=True)[1:]) == 0, line
        elif name := re.match(r"# (\S+\.toml)\n", text):
            Path(name[1]).write_text(text)


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w\- ]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []


def test_the_readmes_figures_come_from_the_result_files():
    text = PAGES[0].read_text()
    assert headlines.rewritten(text) == text, "run python -m benchmarks.report"
