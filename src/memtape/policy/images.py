"""The default encoder of an image that is too large for a board."""

import math

import torch
from torch import Tensor, nn

from memtape.kernels.jit import exact_cudnn
from memtape.ops.linear import Dense
from memtape.policy.scaler import Scaler
from memtape.spaces.parts import Part
from memtape.state.columns import Columns


class ImageEncoder(nn.Module):
    """Convolutions until the image is about 6 pixels across. Frames become channels."""

    output_size = 128

    def __init__(self, part: Part, frames: int) -> None:
        super().__init__()
        self.part = part
        channels, sides = frames * part.planes, part.sides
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
        x = self.part.by_plane(scaler.scale(self.part.name, columns[self.part.name]))
        x = x.contiguous(memory_format=torch.channels_last)
        with exact_cudnn():
            return self.out(self.convolutions(x).movedim(1, -1).flatten(1))


def _kernel_and_stride(side: int, first: bool) -> tuple[int, int]:
    if side >= 64:
        return 8, 4
    if side >= 20:
        return 4, 2
    return 3, 2 if side >= 10 and not first else 1
