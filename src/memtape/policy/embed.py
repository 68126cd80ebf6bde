"""The default encoders of images, sets and graphs. Each gives `[N, output_size]`."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memtape.kernels.jit import exact_cudnn
from memtape.ops.linear import Dense
from memtape.policy.scaler import Scaler
from memtape.spaces.parts import Part
from memtape.state.columns import Columns
from memtape.state.indexing import segment_ids, to_device
from memtape.state.ragged import Ragged
from memtape.tape.history import RaggedFrames

_WIDTH = 32
_IMAGE_FEATURES = 128


class ImageEncoder(nn.Module):
    """Convolutions until the image is about 6 pixels across. Frames become channels."""

    output_size = _IMAGE_FEATURES

    def __init__(self, part: Part, frames: int) -> None:
        super().__init__()
        self.part = part
        self.sides = part.sides
        channels, sides = frames * part.planes, self.sides
        layers: list[nn.Module] = []
        while min(sides) > (2 if len(layers) < 4 else 6):
            kernel, stride = _kernel_and_stride(min(sides), first=not layers)
            convolution = nn.Conv2d(channels, 32 if layers else 16, kernel, stride)
            nn.init.orthogonal_(convolution.weight, math.sqrt(2))
            layers += [convolution, nn.ReLU()]
            channels = convolution.out_channels
            sides = [(n - kernel) // stride + 1 for n in sides]
        self.convolutions = nn.Sequential(*layers)
        self.out = Dense(channels * math.prod(sides), self.output_size, "relu")

    def forward(self, columns: Columns, scaler: Scaler) -> Tensor:
        x = scaler.scale(self.part.name, columns[self.part.name])
        if self.part.channel_axis == len(self.part.space.shape) - 1:
            x = x.movedim(-1, -3)
        x = x.reshape(x.shape[0], -1, *self.sides).contiguous(memory_format=torch.channels_last)
        with exact_cudnn():
            return self.out(self.convolutions(x).movedim(1, -1).flatten(1))


def _kernel_and_stride(side: int, first: bool) -> tuple[int, int]:
    if side >= 64:
        return 8, 4
    if side >= 20:
        return 4, 2
    return 3, 2 if side >= 10 and not first else 1


def _each_frame(column: Ragged) -> Ragged:
    return column.values if isinstance(column, RaggedFrames) else column


def _pool(items: Tensor, lengths: Any) -> Tensor:
    """Each run's mean, maximum and log size; zeros for an empty one. `items` are 0 or more."""
    index = to_device(segment_ids(lengths), items.device)[:, None].expand_as(items)
    peaks = items.new_zeros(len(lengths), items.shape[1]).scatter_reduce(0, index, items, "amax")
    sizes = to_device(np.log1p(lengths, dtype=np.float32)[:, None], items.device)
    return torch.cat([Ragged(items, lengths).mean(), peaks, sizes], 1)


class SetEncoder(nn.Module):
    """The same layers for each item, then pooling. The items' order does not count."""

    def __init__(self, part: Part, frames: int) -> None:
        super().__init__()
        self.name, self.output_size = part.name, frames * (2 * _WIDTH + 1)
        width = part.columns[part.name]
        self.items = nn.Sequential(Dense(width, _WIDTH, "relu"), Dense(_WIDTH, _WIDTH, "relu"))

    def forward(self, columns: Columns, scaler: Scaler) -> Tensor:
        items = _each_frame(columns[self.name])
        pooled = _pool(self.items(scaler.scale(self.name, items.values)), items.lengths)
        return pooled.view(-1, self.output_size)


class GraphEncoder(nn.Module):
    """Two rounds of messages along the links, from source to target, then pooling."""

    def __init__(self, part: Part, frames: int) -> None:
        super().__init__()
        self.names, self.output_size = list(part.columns), frames * (2 * _WIDTH + 1)
        node_width, edge_width, _ = part.columns.values()
        self.nodes = Dense(node_width, _WIDTH, "relu")
        self.messages = nn.ModuleList(Dense(_WIDTH + edge_width, _WIDTH, "relu") for _ in range(2))
        self.updates = nn.ModuleList(Dense(2 * _WIDTH, _WIDTH, "relu") for _ in range(2))

    def forward(self, columns: Columns, scaler: Scaler) -> Tensor:
        nodes, edges, links = (_each_frame(columns[name]) for name in self.names)
        x = self.nodes(scaler.scale(self.names[0], nodes.values))
        labels = scaler.scale(self.names[1], edges.values)
        firsts = to_device(nodes.offsets[:-1].repeat(links.lengths), x.device)
        sources, targets = (links.values + firsts[:, None]).T
        for message, update in zip(self.messages, self.updates, strict=True):
            sent = message(torch.cat([x[sources], labels], 1))
            x = update(torch.cat([x, torch.zeros_like(x).index_add(0, targets, sent)], 1))
        return _pool(x, nodes.lengths).view(-1, self.output_size)


EMBEDDERS: dict[str, Any] = {"image": ImageEncoder, "set": SetEncoder, "graph": GraphEncoder}
