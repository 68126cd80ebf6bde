"""The differentiable operations that the built-in memories are made of, for your own.

Rows are steps: N of them, in B segments laid back to back. `segments` is an `mt.Segments`, or its
offsets `[B + 1]`. No segment reads another. Each operation that has a state takes the one before
each segment, and returns its outputs and the state after, as `mt.Memory.forward` does.

Float32 on the CPU can run on kernels, which give first derivatives only. Anything else runs on
plain PyTorch. Under `torch.autocast` they all compute in float32.
"""

from memtape.ops.attention import attend
from memtape.ops.linear import dense
from memtape.ops.recurrence import recur, scan
from memtape.ops.within import max_within, softmax_within, sum_within

__all__ = ["attend", "dense", "max_within", "recur", "scan", "softmax_within", "sum_within"]


def __dir__() -> list[str]:
    return __all__
