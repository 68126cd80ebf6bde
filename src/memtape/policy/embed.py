"""The encoders of all that is not flat: images, text, and the items of lists, graphs and boards."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from memtape.policy.images import ImageEncoder
from memtape.policy.items import CellEncoder, GraphEncoder, ItemEncoder, Items, SetEncoder
from memtape.policy.scaler import Scaler
from memtape.policy.text import Spotter, TextEncoder
from memtape.spaces.parts import Part
from memtape.state.columns import Columns

_ITEMS: dict[str, Any] = {"set": SetEncoder, "graph": GraphEncoder, "image": CellEncoder}


class Embedders(nn.ModuleList):
    """One for each of `parts`. Text, and flat features of the width `flat`, steer the items'.

    Args:
        boards: the images that are read as flat features. Text picks out their cells.
        pointed: the names of the parts that an action picks from.

    Attributes:
        items: the names of the parts whose items it gives.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        boards: Sequence[Part],
        pointed: Collection[str],
        frames: int,
        flat: int,
        attends: bool,
    ) -> None:
        texts = {part.name: TextEncoder(part, frames) for part in parts if part.kind == "text"}
        said, found = sum(one.output_size for one in texts.values()), list[Any]()
        self.items = []
        for part in parts:
            if part.kind == "text":
                found.append(texts[part.name])
            elif part.kind == "image" and part.name not in pointed:
                found.append(ImageEncoder(part, frames))
            else:
                found.append(_ITEMS[part.kind](part, frames, flat + said, attends))
                self.items.append(part.name)
        found += [Spotter(part, frames, said) for part in boards if said]
        super().__init__(found)
        self.output_size = sum(one.output_size for one in found)

    def forward(self, columns: Columns, scaler: Scaler, flat: Tensor) -> tuple[Tensor, list[Items]]:
        """`[N, output_size]`, and the `items`."""
        found: Any = {one: one(columns, scaler) for one in self if isinstance(one, TextEncoder)}
        context, items = torch.cat([flat, *found.values()], 1), []
        for one in self:
            if isinstance(one, ItemEncoder):
                found[one], own = one(columns, scaler, context)
                items.append(own)
            elif isinstance(one, Spotter):
                found[one] = one(columns, scaler, context[:, flat.shape[1] :])
            elif one not in found:
                found[one] = one(columns, scaler)
        return torch.cat([found[one] for one in self], 1), items
