"""The classes and functions that another process needs beside the settings."""

import functools
from collections.abc import Callable
from typing import Any

import optree

from memtape.settings import names
from memtape.settings.saved import to_json
from memtape.settings.sections import Settings


def given_in(settings: Settings) -> dict[str, Any]:
    """The entries of `names.given` that `settings` name. Other runs' may not be picklable."""
    texts = [leaf for leaf in optree.tree_leaves(to_json(settings)) if isinstance(leaf, str)]
    texts += [name for entry in settings.wrappers if isinstance(entry, dict) for name in entry]
    return {name: names.find(name) for name in list(names.given) if any(name in t for t in texts)}


def carrying(settings: Settings, function: Callable[[], Any]) -> Callable[[], Any]:
    """`function`, made to find those names in whichever process it is unpickled and called."""
    return functools.partial(_call_with, given_in(settings), function)


def _call_with(given: dict[str, Any], function: Callable[[], Any]) -> Any:
    names.given.update(given)
    return function()
