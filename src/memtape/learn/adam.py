"""Adam (Kingma and Ba 2014, arXiv 1412.6980) on one flat buffer.

`torch.optim` takes a second to import, and spends more on its bookkeeping than on a small model.
"""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memtape.errors import Error
from memtape.indexing import Indices
from memtape.kernels import descent
from memtape.kernels.jit import as_floats, on_kernels

_NO_MATRICES = np.zeros((0, 5), np.int64)


class Adam(nn.Module):
    """The parameters become views of `weights`."""

    betas, epsilon = (0.9, 0.999), 1e-5

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.trained = [parameter for parameter in parameters if parameter.requires_grad]
        if {parameter.dtype for parameter in self.trained} != {torch.float32}:
            raise Error("every parameter that learns has to be float32; convert it with .float()")
        self.weights = torch.cat([parameter.detach().flatten() for parameter in self.trained])
        chunks = self.weights.split([parameter.numel() for parameter in self.trained])
        self._views = [chunk.view_as(p) for p, chunk in zip(self.trained, chunks, strict=True)]
        self._addresses = [view.data_ptr() for view in self._views]
        #: The places in `weights` that are to stay as they are.
        self.frozen: list[slice] = []
        self.gather()
        self.mean, self.square = (nn.Buffer(torch.zeros_like(self.weights)) for _ in range(2))
        self.steps = nn.Buffer(torch.zeros((), dtype=torch.int64))

    def gather(self) -> None:
        """Take back each parameter whose `data` has been pointed elsewhere."""
        if list(map(Tensor.data_ptr, self.trained)) == self._addresses:
            return
        for parameter, view in zip(self.trained, self._views, strict=True):
            if parameter.data_ptr() != view.data_ptr():
                was, now = (f"{x.dtype} {list(x.shape)} on {x.device}" for x in (view, parameter))
                if was != now:
                    raise Error(
                        f"a parameter that was {was} is now {now}; change only its values, or "
                        "begin a new run with weights= and the settings that you want"
                    )
                parameter.data = view.copy_(parameter.detach().clone())

    @contextlib.contextmanager
    def holding_frozen(self) -> Iterator[None]:
        """Inside the block, a parameter that has been frozen gets a gradient but does not move."""
        pairs = zip(self.trained, self._views, strict=True)
        frozen = [(parameter, view) for parameter, view in pairs if not parameter.requires_grad]
        self.frozen = [slice(at := int(x.storage_offset()), at + x.numel()) for _, x in frozen]
        try:
            for parameter, _ in frozen:
                parameter.requires_grad_(True)
            yield
        finally:
            for parameter, _ in frozen:
                parameter.requires_grad_(False)

    def step(self, gradient: Any, lr: float, max_norm: float) -> float:
        """Clip `gradient` and use it up in a step, unless it is not finite. Returns its norm."""
        self.gather()
        for place in self.frozen:
            gradient[place] = self.mean[place] = 0
        if on_kernels(self.weights):
            norm = descent.clip(gradient := as_floats(gradient), max_norm, steps := self._arrays[3])
        else:
            norm = float(torch.linalg.vector_norm(gradient))
            gradient *= max_norm / norm if norm > max_norm else 1.0
            steps = self.steps.add_(int(math.isfinite(norm)))
        if math.isfinite(norm):
            (first, second), count = self.betas, steps.item()
            root = math.sqrt(1 - second**count)
            sizes = self.epsilon * root, lr * root / (1 - first**count)
            self._descend(gradient, count, (first, second, *sizes))
        return norm

    def _descend(self, flat: Any, steps: int, numbers: Any) -> None:
        self._move(flat, [], _NO_MATRICES, (0, len(flat)), numbers)

    def _move(self, flat: Any, matrices: Any, table: Indices, span: Any, numbers: Any) -> None:
        """As `descent.descend`, for an array. For a tensor, the span is the whole."""
        if isinstance(flat, np.ndarray):
            return descent.descend((flat, *self._arrays[:3]), table, span, numbers)
        first, second, epsilon, rate = numbers
        for matrix in matrices:
            matrix.turn(flat, False)
        self.mean.lerp_(flat, 1 - first)
        self.square.lerp_(flat.square_(), 1 - second)
        torch.div(self.mean, self.square.sqrt().add_(epsilon), out=flat)
        for matrix in matrices:
            matrix.turn(flat, True)
        self.weights.sub_(flat, alpha=rate)

    @functools.cached_property
    def _arrays(self) -> tuple[Any, ...]:
        return tuple(x.numpy() for x in (self.mean, self.square, self.weights, self.steps[None]))


@contextlib.contextmanager
def following(learner: nn.Module) -> Iterator[None]:
    """Let the optimisers in `learner` follow what a user has done to its parameters."""
    adams = [module for module in learner.modules() if isinstance(module, Adam)]
    known = {id(parameter) for adam in adams for parameter in adam.trained}
    for name, parameter in learner.named_parameters():
        if parameter.requires_grad and id(parameter) not in known:
            raise Error(
                f"{name} was made, replaced or unfrozen after the run was built, so it would never "
                "learn. Make every parameter in a constructor, and change one in place, as with "
                "copy_ or load_state_dict"
            )
    with contextlib.ExitStack() as stack:
        for adam in adams:
            adam.gather()
            stack.enter_context(adam.holding_frozen())
        yield
