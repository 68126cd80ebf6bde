"""The manual's examples run, and its links lead somewhere."""

import json
import re
import shlex
import subprocess
import sys
import types
from pathlib import Path

import pytest

import memtape as mt
from benchmarks.report import headlines
from benchmarks.report import page as speed
from memtape.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
REPORTS = sorted((ROOT / "benchmarks" / "results").glob("*.md"))


def blocks(page):
    found = re.findall(r"^```(python|sh|toml)\n(.*?)^```", page.read_text(), re.M | re.S)
    return [(kind, text) for kind, text in found if kind != "sh" or "memtape " in text]


# The tutorial trains for real, so its notebook is run by a slow test.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page != TUTORIAL], ids=lambda p: p.name
)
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


@pytest.mark.parametrize("page", PAGES + REPORTS, ids=lambda p: p.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w\- ]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_and_the_site_list_every_page_in_one_order():
    manual = PAGES[0].read_text().partition("## Manual")[2]
    listed = re.findall(r"docs/(\S+\.md)", manual)
    assert sorted(listed) == sorted(page.name for page in PAGES[1:])
    assert re.findall(r"(\S+\.md)", (ROOT / "mkdocs.yml").read_text()) == ["index.md", *listed]


def test_the_api_page_has_every_public_name_but_the_sections_of_settings():
    listed = re.findall(r"^::: memtape\.(\w+)", (ROOT / "docs" / "api.md").read_text(), re.M)
    assert sorted(listed) == sorted(name for name in mt.__all__ if not name.endswith("Settings"))


def test_the_notebook_and_the_example_follow_the_tutorial():
    cells = json.loads(TUTORIAL.with_suffix(".ipynb").read_text())["cells"]
    code = ["".join(cell["source"]) + "\n" for cell in cells if cell["cell_type"] == "code"]
    assert code == [text for _, text in blocks(TUTORIAL)], "run make docs"
    assert code[0][code[0].index("class ") :] in (ROOT / "examples" / "signpost.py").read_text()


@pytest.mark.slow
def test_the_notebook_runs_in_a_kernel_and_shows_its_pictures(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(TUTORIAL.with_suffix(".ipynb"), 4)
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert {"image/png", "image/gif"} <= {form for one in outputs for form in one.get("data", ())}
    text = "".join(one.get("text", "") for one in outputs)
    print(text)
    assert re.search(r"%\|.*steps/s", text)
    held_out, forgetful = map(float, re.findall(r"^success rate[a-z ]* ([\d.]{4})", text, re.M))
    assert held_out >= 0.95 and forgetful < 0.65
    assert "success: True" in text and "success in ONNX Runtime: True" in text


@pytest.mark.slow
def test_the_site_builds_without_a_warning(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-d", tmp_path], cwd=ROOT, check=True)
    assert "Train until" in (tmp_path / "api.html").read_text("utf-8")


def test_the_readmes_figures_come_from_the_result_files():
    text = PAGES[0].read_text()
    assert headlines.rewritten(text) == text, "run python -m benchmarks.report"


def test_the_performance_pages_figures_come_from_the_result_files():
    text = (ROOT / "docs" / "performance.md").read_text()
    assert speed.rewritten(text, speed.saved()) == text, "run python -m benchmarks --report-only"
