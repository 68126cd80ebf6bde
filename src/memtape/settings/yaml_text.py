"""YAML as people mean it: `3e-4` is a number, `1:30` is text, and no key comes twice."""

import re
from typing import Any

import yaml

from memtape.errors import Error
from memtape.settings.limits import MOST_BYTES, MOST_LEVELS, TOO_DEEP

_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"


class _Loader(_Base):
    """PyYAML follows YAML 1.1, whose numbers and dates are replaced here."""

    yaml_implicit_resolvers = {
        first: [pair for pair in pairs if not pair[0].endswith(("int", "float", "timestamp"))]
        for first, pairs in _Base.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise Error(f"line {line} gives the key {key.value!r} again; keep one")
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_whole(self, node: Any) -> int:
        if re.fullmatch(r"[-+]?0+[1-9]\d+|[-+]?0+[1-7]0\d*", node.value):
            raise Error(
                f"line {node.start_mark.line + 1}: {node.value} is octal in one version of YAML "
                "and decimal in the next; remove the leading zero, or put it in quotes"
            )
        return int(node.value, 16 if "x" in node.value else 10)


class _Dumper(yaml.SafeDumper):
    """It quotes the text that YAML 1.1 or `_Loader` would take for something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


_DIGITS = r"\d+(_\d+)*"
_NUMBERS = {
    "int": re.compile(rf"[-+]?({_DIGITS}|0x[0-9a-fA-F]+)$"),
    "float": re.compile(rf"[-+]?(({_DIGITS}\.?\d*|\.\d+)(e[-+]?\d+)?|\.inf|\.nan)$", re.I),
}
for _kind, _pattern in _NUMBERS.items():
    for _side in _Loader, _Dumper:
        _side.add_implicit_resolver(_TAG + _kind, _pattern, list("-+0123456789."))
_Loader.add_constructor(_TAG + "int", _Loader.construct_whole)


def format_yaml(values: Any) -> str:
    """Text from which `parse_yaml` gives `values` back."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False)


def parse_yaml(text: str) -> Any:
    try:
        _require_small(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # The scanner reads ahead of our own count.
            raise Error(TOO_DEEP) from None
        mark = error.problem_mark
        line = mark.line + 1 if mark else 0
        if mark and "\t" in "".join(text.split("\n")[line - 1 : line])[: mark.column + 1]:
            raise Error(f"line {line} has a tab among spaces; indent with spaces") from None
        problem = " ".join(filter(None, [error.context, error.problem]))
        raise Error(f"line {line}: {problem}" if mark else problem) from None
    except yaml.YAMLError as error:
        raise Error(str(error)) from None


def _require_small(text: str) -> None:
    """Measure the document with its aliases written out, before anything is built from it."""
    size, anchors = 0, {}
    opened: list[tuple[str | None, int]] = []
    event: Any
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, size))
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchors[anchor] = size - start
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = len(event.value) + 1
            size += anchors[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            size += anchors.get(event.anchor, 0)
        if len(opened) > MOST_LEVELS:
            raise Error(TOO_DEEP)
        if size > MOST_BYTES:
            raise Error("its aliases make it larger than 1 MB, the limit for settings; use fewer")
