"""The classes and functions that another process needs beside the settings."""

from typing import Any

import optree

from memtape.settings import names
from memtape.settings.saved import to_json
from memtape.settings.sections import Settings


def given_in(settings: Settings) -> dict[str, Any]:
    """The entries of `names.given` that `settings` name. Other runs' may not be picklable."""
    texts = [leaf for leaf in optree.tree_leaves(to_json(settings)) if isinstance(leaf, str)]
    return {name: target for name, target in names.given.items() if any(name in t for t in texts)}
