"""Views in the form that encoders and memories get them."""

from collections.abc import Mapping
from typing import Any

import torch

from memtape.errors import Error
from memtape.policy.features import FLAT, flat_features, flat_size
from memtape.policy.scaler import Scaler
from memtape.spaces.observations import Observations
from memtape.tape.history import Frames
from memtape.tape.views import SOURCES, View


def view_sizes(
    views: Mapping[str, View], observations: Observations, action_size: int
) -> dict[str, int]:
    """The width of one frame of each view that is flat."""
    sizes = {"observation": flat_size(observations), "action": action_size, "reward": 1}
    for name, view in views.items():
        other = [part for part in observations.parts if part.kind not in FLAT]
        if view.column == "observation" and not view.raw and other:
            raise Error(
                f"the view {name!r} cannot give {other[0].name}, which is a {other[0].kind}, as "
                "flat features; ask for it with raw=True"
            )
    flat = (name for name, view in views.items() if view.column != "observation" or not view.raw)
    return {name: sizes[views[name].column] for name in flat}


def present(view: View, frames: Frames, observations: Observations, scaler: Scaler) -> Any:
    if view.column != "observation":
        name = SOURCES[view.column][0]
        rows = frames.columns[name]
        return frames.finish(rows if view.raw else scaler.scale(name, rows))
    if view.raw:
        return observations.tree({k: frames.finish(x) for k, x in frames.columns.items()})
    return frames.finish(torch.cat(flat_features(observations, frames.columns, scaler), 1))
