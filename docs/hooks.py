"""For MkDocs: the README becomes the home page, and each linked file outside docs/ gets a page."""

import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1]
_OUTSIDE = re.compile(r"\]\(\.\./([^)#]+)")


def on_files(files, config):
    home = _moved(ROOT / "README.md")
    files.append(File.generated(config, "index.md", content=home))
    waiting = [path for f in files.documentation_pages() for path in _linked(f.content_string)]
    while waiting:
        path = waiting.pop()
        if files.get_file_from_path(_page(path)) is None:
            text = _shown(path)
            unlisted = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, _page(path), content=text, inclusion=unlisted))
            waiting += _linked(text)


def on_page_markdown(markdown, **_):
    return _OUTSIDE.sub(lambda found: f"]({_page(ROOT / found[1])}", markdown)


def _linked(text):
    return [ROOT / name for name in _OUTSIDE.findall(text)]


def _page(path):
    name = "-".join(path.relative_to(ROOT).parts)
    return "index.md" if name == "README.md" else f"file-{name}.md"


def _shown(path):
    name = path.relative_to(ROOT).as_posix()
    if path.is_dir():
        inside = sorted(one.name for one in path.iterdir() if one.is_file())
        return f"# {name}/\n\n" + "\n".join(f"- [{one}](../{name}/{one})" for one in inside)
    if path.suffix == ".md":
        return _moved(path)
    return f"# {name}\n\n````{path.suffix[1:]}\n{path.read_text('utf-8')}````"


def _moved(path):
    """A Markdown file's text, with its links as they would be from docs/."""

    def link(found):
        target = (path.parent / found[1]).resolve().relative_to(ROOT).as_posix()
        return "](" + (
            target.removeprefix("docs/") if target.startswith("docs/") else f"../{target}"
        )

    return re.sub(r"\]\((?!https?:)([^)#]+)", link, path.read_text("utf-8"))
