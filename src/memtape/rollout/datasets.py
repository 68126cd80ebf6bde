"""Opening a Minari dataset, and seeing that it suits a policy."""

import functools
import importlib.util
import operator
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from memtape.errors import Diagnostic, Error
from memtape.policy.policy import Policy
from memtape.settings import names
from memtape.spaces.paths import dotted, leaves_of

#: JPEG moves a value by several levels, which drowns an image whose values are all below this.
_LEAST_PICTURE = 64


def require_minari() -> None:
    if not all(map(importlib.util.find_spec, ("minari", "h5py"))):
        raise Error("Minari datasets need the minari package; pip install 'memtape[minari]'")


def open_dataset(data: str) -> Any:
    if data in names.given:
        return names.find(data)
    if data.startswith("<"):
        raise Error(
            "the run learned from episodes that were given in Python, which its folder does not "
            "hold; give them again, as in mt.BC.resume(run, data=episodes)"
        )
    require_minari()
    from minari import MinariDataset
    from minari.dataset.minari_storage import MinariStorage
    from minari.storage import get_dataset_path

    folder = Path(data) if Path(data).is_dir() else get_dataset_path(data)
    if not folder.is_dir():
        raise Error(
            f"data is {data}, which is no folder and no Minari dataset on this machine; correct "
            "it, or fetch the dataset first with `minari download`"
        )
    folder = folder / "data" if (folder / "data").is_dir() else folder
    try:
        # To find spaces that are not stated, Minari would call whatever the dataset names.
        stated = MinariStorage.read_raw_metadata(folder).keys()
        if not {"observation_space", "action_space"} <= stated:
            raise ValueError("it does not state its spaces")
        return MinariDataset(folder)
    except (ValueError, KeyError, OSError, AssertionError, ImportError) as error:
        raise Error(
            f"cannot read {data} as a Minari dataset ({error}); give a folder that `memtape "
            "record` or Minari wrote"
        ) from error


def require_same_spaces(dataset: Any, policy: Policy) -> None:
    """An observation's bounds may differ, as may its parts that the model leaves out."""
    needed = [("observation", part.path, part.space) for part in policy.observations.parts]
    needed += [("action", leaf.path, leaf.space) for leaf in policy.actions.leaves]
    for kind, path, ours in needed:
        theirs: Any = dict(leaves_of(getattr(dataset, f"{kind}_space"), ())).get(path)
        keys = ["n", "nvec", "start", *(["low", "high"] if kind == "action" else [])]
        close = (np.allclose(getattr(theirs, key, 0), getattr(ours, key, 0)) for key in keys)
        if not (type(theirs) is type(ours) and theirs.shape == ours.shape and all(close)):
            raise Error(
                f"from episode 0, step 0 on, the data's {dotted((kind, *path))} is "
                f"{theirs or 'absent'}, but the environment's is {ours}; use the environment that "
                "the data was recorded in"
            )


def jpeg_fault(dataset: Any, policy: Policy) -> str | None:
    """Why nothing can be learned from it, if JPEG has destroyed its images. A picture survives."""
    from minari.dataset.minari_storage import is_image_space

    for part in policy.observations.parts if dataset.storage.jpeg_encoding else ():
        if is_image_space(dict(leaves_of(dataset.observation_space, ()))[part.path]):
            text = (
                f"the data's {part.name} is stored as JPEG, so it differs from what the "
                "environment shows; record it with jpeg_encoding=False, or `memtape record`"
            )
            warnings.warn(text, Diagnostic, stacklevel=1)
            images = functools.reduce(operator.getitem, part.path, dataset[0].observations)
            if np.max(images) < _LEAST_PICTURE:
                return f"{text}. Its values are small codes, which JPEG does not keep"
    return None
