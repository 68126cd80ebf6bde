"""The workers of one `torch.distributed` group as a group."""

from typing import Any

from torch import Tensor, as_tensor, distributed

from memtape.learn.group import ProcessGroup


class MemberLost(Exception):
    """Another member has died or left, so this one cannot go on."""


class DistributedGroup(ProcessGroup):
    """Attributes:
    calls, bytes: how many sums it has made, and the size of all that it put into them.
    """

    def __init__(self) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self.calls = self.bytes = 0

    def sum(self, values: Any) -> Any:
        tensor = as_tensor(values).contiguous()
        self.calls, self.bytes = self.calls + 1, self.bytes + tensor.nbytes
        try:
            distributed.all_reduce(tensor)
        except RuntimeError as error:
            raise MemberLost(str(error)) from error
        return tensor if isinstance(values, Tensor) else tensor.numpy()
