"""SOAP (Vyas et al. 2024, arXiv 2409.11321): Adam along the axes on which gradients vary.

The gradient G of each matrix is turned into the eigenbases of the running means of G Gᵀ and Gᵀ G.
Adam's moments are kept in those bases, and its step is turned back. Vectors get plain Adam.
"""

import functools
import itertools
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memtape.errors import Diagnostic
from memtape.indexing import Indices, offsets_of
from memtape.kernels import descent, threads
from memtape.kernels.jit import on_kernels
from memtape.learn.adam import Adam

_BETAS = 0.9, 0.99
#: Steps between two additions to the covariances, and between two renewals of the bases.
_OBSERVE, _RENEW = 4, 40
_DECAY = _BETAS[1] ** _OBSERVE
#: The bases are renewed at these steps too, while they are still far off.
_EARLY = 2, 4, 8, 20
#: A longer side of a matrix is not turned, since the cost grows with its cube.
_LONGEST = 256
#: Nor is one that is so many times the other, in a matrix that is large enough for that to matter.
_STRETCH, _LARGE = 4, 2**14


class Soap(Adam):
    betas, epsilon = _BETAS, 1e-7

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__(parameters)
        self.matrices: Any = nn.ModuleList()
        start = 0
        for parameter in self.trained:
            if parameter.ndim > 1 and min(parameter.flatten(1).shape) > 1:
                self.matrices.append(_Matrix(start, parameter.flatten(1)))
            start += parameter.numel()
        self._costs = offsets_of(np.array([matrix.cost for matrix in self.matrices], np.int64))

    def _descend(self, flat: Any, steps: int, numbers: Any) -> None:
        # Each thread takes some of the matrices, with the vectors that follow them.
        parts = threads.split(self._costs, 2 * self._costs.item(-1) * on_kernels(self.weights))
        matrices = list(self.matrices)
        cuts = [0, *(matrices[part.start].start for part in parts[1:]), len(flat)]
        pairs = zip(parts, itertools.pairwise(cuts), strict=True)
        change = functools.partial(self._change, flat, steps, numbers)
        threads.run([functools.partial(change, matrices[part], span) for part, span in pairs])

    def _change(self, flat: Any, steps: int, numbers: Any, matrices: Any, span: Any) -> None:
        if steps % _OBSERVE == 0 or steps < _OBSERVE:
            _observe(flat, matrices)
        for matrix in matrices if steps % _RENEW == 0 or steps in _EARLY else ():
            matrix.renew(self.mean, self.square)
        self._move(flat, matrices, _table(matrices, "basis"), span, numbers)


def _observe(gradient: Any, matrices: list["_Matrix"]) -> None:
    if isinstance(gradient, np.ndarray):
        return descent.observe(gradient, _table(matrices, "covariance"), _DECAY)
    for matrix in matrices:
        matrix.observe(gradient)


def _table(matrices: list["_Matrix"], name: str) -> Indices:
    return np.array([matrix.row(name) for matrix in matrices], np.int64).reshape(-1, 5)


class _Matrix(nn.Module):
    """The covariance and the basis of each side of one matrix, which lies in a flat tensor."""

    def __init__(self, start: int, like: Tensor) -> None:
        super().__init__()
        self.start, self.shape = start, like.shape
        most = _LONGEST if like.numel() < _LARGE else min(_LONGEST, _STRETCH * min(like.shape) - 1)
        self.axes = [axis for axis in (0, 1) if like.shape[axis] <= most]
        #: The multiply-adds of one turn.
        self.cost = like.numel() * sum(like.shape[axis] for axis in self.axes)
        for axis in self.axes:
            eye = torch.eye(like.shape[axis], device=like.device)
            self.register_buffer(f"covariance{axis}", torch.zeros_like(eye))
            self.register_buffer(f"basis{axis}", eye)

    def row(self, name: str) -> list[int]:
        """For the kernels' table."""
        sides = map(self._buffers.get, (f"{name}0", f"{name}1"))
        return [self.start, *self.shape, *(0 if x is None else x.data_ptr() for x in sides)]

    def _within(self, flat: Tensor) -> Tensor:
        return flat[self.start : self.start + self.shape.numel()].view(self.shape)

    def _sides(self, flat: Tensor) -> list[tuple[Tensor, Any, Any]]:
        """For each side: the matrix with that side as its rows, the covariance, and the basis."""
        x, own = self._within(flat), self._buffers
        return [(x.T if i else x, own[f"covariance{i}"], own[f"basis{i}"]) for i in self.axes]

    def observe(self, gradient: Tensor) -> None:
        for x, covariance, _ in self._sides(gradient):
            covariance.addmm_(x, x.T, beta=_DECAY)

    def turn(self, flat: Tensor, back: bool) -> None:
        x = turned = self._within(flat)
        left, right = map(self._buffers.get, ("basis0", "basis1"))
        if left is not None:
            turned = (left if back else left.T) @ turned
        x.copy_(turned if right is None else turned @ (right.T if back else right))

    def renew(self, mean: Tensor, square: Tensor) -> None:
        """One step of power iteration on each basis, which the moments follow."""
        pairs = zip(self._sides(mean), self._sides(square), strict=True)
        for (m, covariance, basis), (v, _, _) in pairs:
            covariance.masked_fill_(covariance.abs() < 1e-30, 0)
            renewed = _iterate(covariance, basis)
            if renewed is None:
                message = (
                    f"SOAP could not factorise the covariance of a {list(self.shape)} matrix; it "
                    "keeps the basis that it has, and training goes on"
                )
                warnings.warn(message, Diagnostic, stacklevel=1)
                covariance.zero_()
                continue
            overlap = renewed.T @ basis
            m.copy_(overlap @ m)
            v.copy_(overlap.square() @ v)
            basis.copy_(renewed)


def _iterate(covariance: Tensor, basis: Tensor) -> Tensor | None:
    """A basis nearer to the eigenvectors, largest first, or None if the factorisation fails."""
    # A little of the old basis settles the directions in which no gradient has been seen.
    product = covariance @ basis / (covariance.trace() + 1e-30) + 1e-6 * basis
    order = (basis * product).sum(0).argsort(descending=True, stable=True)
    try:
        renewed = torch.linalg.qr(product[:, order])[0]
    except torch.linalg.LinAlgError:
        return None
    return renewed if renewed.isfinite().all() else None
