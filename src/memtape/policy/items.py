"""The default encoders of lists, graphs and the cells of a board. No weight follows the count."""

from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from memtape.indexing import offsets_of, ranges, take, to_device
from memtape.kernels.jit import exact_cudnn
from memtape.ops.linear import Dense
from memtape.policy.attention import WIDTH, Mixer, steered
from memtape.policy.cells import Cells
from memtape.policy.runs import Runs
from memtape.policy.scaler import Scaler
from memtape.spaces.parts import Part
from memtape.state.columns import Columns
from memtape.tape.history import each_frame


class Items(NamedTuple):
    """`rows: [items, WIDTH]`"""

    rows: Tensor
    runs: Runs


class ItemEncoder(nn.Module):
    """The same layers for each item, then each step's mean, maximum and log size.

    If it `attends`, the items are steered by a `context` of that width, and see each other.
    """

    def __init__(self, frames: int, context: int, attends: bool) -> None:
        super().__init__()
        self.frames, self.output_size = frames, frames * (2 * WIDTH + 1)
        self.query = Dense(context, 2 * WIDTH) if attends and context else None
        self.mixer = Mixer() if attends else None

    @abstractmethod
    def embed(self, columns: Columns, scaler: Scaler) -> Items:
        """Each item by itself, with a run for each frame."""

    def forward(self, columns: Columns, scaler: Scaler, context: Tensor) -> tuple[Tensor, Items]:
        """The features of each step, and the items of its latest frame."""
        x, runs = self.embed(columns, scaler)
        if self.query is not None:
            queries = self.query(context)[:, None].expand(-1, self.frames, -1).flatten(0, 1)
            x = x + steered(x, runs.spread(queries))
        if self.mixer is None:
            pooled = _pooled(x, runs)
        else:
            mixed = self.mixer(x, runs.segments, None)[0]
            x, pooled = mixed[:, :WIDTH], runs.firsts(mixed)[:, WIDTH:]
        features = torch.cat([pooled, runs.sizes().log1p()], 1).view(-1, self.output_size)
        if self.frames > 1:
            latest = slice(self.frames - 1, None, self.frames)
            x = take(x, ranges(offsets_of(runs.lengths)[latest], runs.lengths[latest]))
            runs = Runs(runs.lengths[latest], x.device)
        return features, Items(x, runs)


def _pooled(x: Tensor, runs: Runs) -> Tensor:
    """Each run's mean and maximum, for `x` of 0 or more."""
    sizes = runs.sizes()
    index = runs.spread(torch.arange(len(sizes), device=x.device)[:, None]).expand_as(x)
    peaks = x.new_zeros(len(sizes), WIDTH).scatter_reduce(0, index, x, "amax")
    return torch.cat([runs.sums(x) / sizes.clamp(min=1), peaks], 1)


class SetEncoder(ItemEncoder):
    def __init__(self, part: Part, frames: int, context: int, attends: bool) -> None:
        super().__init__(frames, context, attends)
        self.name, width = part.name, part.columns[part.name]
        self.items = nn.Sequential(Dense(width, WIDTH, "relu"), Dense(WIDTH, WIDTH, "relu"))

    def embed(self, columns: Columns, scaler: Scaler) -> Items:
        items = each_frame(columns[self.name])
        return Items(self.items(scaler.scale(self.name, items.values)), Runs.of(items))


class GraphEncoder(ItemEncoder):
    """Two rounds in which a node sums messages from its sources.

    If it `attends`, a node also takes the largest from its targets, and so sees what lies ahead.
    """

    def __init__(self, part: Part, frames: int, context: int, attends: bool) -> None:
        super().__init__(frames, context, attends)
        self.names, (node_width, edge_width, _) = list(part.columns), part.columns.values()

        def rounds(inputs: int) -> Any:
            return nn.ModuleList(Dense(inputs, WIDTH, "relu") for _ in range(2))

        self.nodes, self.messages = Dense(node_width, WIDTH, "relu"), rounds(WIDTH + edge_width)
        self.updates = rounds((2 + attends) * WIDTH)
        self.replies = rounds(WIDTH + edge_width) if attends else None

    def embed(self, columns: Columns, scaler: Scaler) -> Items:
        nodes, edges, links = (each_frame(columns[name]) for name in self.names)
        x = self.nodes(scaler.scale(self.names[0], nodes.values))
        labels, ends = scaler.scale(self.names[1], edges.values), links.values
        if len(nodes) > 1:
            ends = ends + to_device(nodes.offsets[:-1].repeat(links.lengths)[:, None], x.device)
        sources, targets = ends.unbind(1)
        for k, update in enumerate(self.updates):
            sent = self.messages[k](torch.cat([x.index_select(0, sources), labels], 1))
            heard = [torch.zeros_like(x).scatter_add(0, targets[:, None].expand_as(sent), sent)]
            if self.replies is not None:
                sent = self.replies[k](torch.cat([x.index_select(0, targets), labels], 1))
                index = sources[:, None].expand_as(sent)
                heard.append(torch.zeros_like(x).scatter_reduce(0, index, sent, "amax"))
            x = update(torch.cat([x, *heard], 1))
        return Items(x, Runs.of(nodes))


class CellEncoder(ItemEncoder):
    """A cell has its values and its place, and twice takes in the eight cells around it."""

    def __init__(self, part: Part, frames: int, context: int, attends: bool) -> None:
        super().__init__(1, context, attends)
        self.cells = Cells(part, frames)
        places = np.meshgrid(*(np.linspace(-1, 1, n) for n in part.sides), indexing="ij")
        self.places = nn.Buffer(torch.from_numpy(np.stack(places, -1)).float(), persistent=False)
        first, second = (nn.Conv2d(n, WIDTH, 3, padding=1) for n in (self.cells.size + 2, WIDTH))
        self.layers = nn.Sequential(first, nn.ReLU(), second, nn.ReLU())

    def embed(self, columns: Columns, scaler: Scaler) -> Items:
        x = self.cells(columns, scaler)
        x = torch.cat([x, self.places.expand(x.shape[0], -1, -1, -1)], 3)
        with exact_cudnn():
            x = self.layers(x.movedim(3, 1)).movedim(1, 3).flatten(1, 2)
        return Items(x.flatten(0, 1), Runs(np.full(len(x), x.shape[1]), x.device))
