"""No memory at all. It is also what is left of `stack`, whose frames go into the encoder."""

from torch import Tensor

from memtape.memory.contract import Memory
from memtape.state.tree import Tree
from memtape.tape.segments import Segments


class Identity(Memory):
    reach = 0

    def __init__(self, input_size: int) -> None:
        super().__init__()
        self.output_size = input_size

    def forward(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        return x, state
