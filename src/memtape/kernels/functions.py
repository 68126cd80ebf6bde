"""The functions of one number that `program.py` has, and their derivatives."""

import math
from typing import Any

from numba import int64

from memtape.kernels.build import inline, routine
from memtape.kernels.jit import Floats
from memtape.kernels.simd import (
    MATRIX,
    WIDTH,
    choose,
    exp,
    fma,
    is_zero,
    load,
    log,
    sqrt,
    store,
    truncate,
    wide_exp,
)

#: No gradient passes through those from `DETACH` on.
SIN, COS, EXP, LOG, LOG1P, SQRT, RSQRT, RECIPROCAL, ERF = range(9)
DETACH, IS_POSITIVE, IS_ZERO, TRUNCATE = range(9, 13)


@inline
def _erf(x: Any) -> Any:
    """Abramowitz and Stegun, 7.1.26. It errs by under 2e-7, so near 0 the series is closer."""
    t = 1.0 / fma(choose(x, x, 0.0 - x), 0.3275911, 1.0)
    high = fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741)
    size = 1.0 - fma(fma(high, t, -0.284496736), t, 0.254829592) * t * exp(0.0 - x * x)
    series = x * fma(fma(x * x, 0.1, -1 / 3), x * x, 1.0) * (2 / math.sqrt(math.pi))
    return choose(0.02 - x * x, series, choose(x, size, 0.0 - size))


@inline
def _value(code: int, x: Any) -> Any:
    if code == EXP:
        return choose(-87.0 - x, 0.0, wide_exp(x))
    if code == LOG:
        return log(x)
    if code == LOG1P:  # The second term is what rounding took from the sum.
        whole = x + 1.0
        return log(whole) + choose(1.0 - x * x, (x - (whole - 1.0)) / whole, 0.0)
    if code == SQRT:
        return sqrt(x)
    if code == RSQRT:
        return 1.0 / sqrt(x)
    if code == RECIPROCAL:
        return 1.0 / x
    if code == ERF:
        return _erf(x)
    if code == IS_POSITIVE:
        return choose(x, 1.0, 0.0)
    if code == IS_ZERO:
        return is_zero(x)
    return truncate(x) if code == TRUNCATE else x


@inline
def _derivative(code: int, x: Any, y: Any) -> Any:
    if code == EXP:
        return y
    if code == LOG:
        return 1.0 / x
    if code == LOG1P:
        return 1.0 / (x + 1.0)
    if code == SQRT:
        return 0.5 / y
    if code == RSQRT:
        return y * y * y * -0.5
    if code == RECIPROCAL:
        return 0.0 - y * y
    return exp(0.0 - x * x) * (2 / math.sqrt(math.pi))


@routine(int64, MATRIX, MATRIX)
def apply(code: int, out: Floats, a: Floats) -> None:
    for i in range(len(out)):
        for j in range(out.shape[1] if code <= COS else 0):
            out[i, j] = math.sin(a[i, j]) if code == SIN else math.cos(a[i, j])
        for j in range(0, 0 if code <= COS else out.shape[1], WIDTH):
            store(out, i, j, _value(code, load(a, i, j)))


@routine(int64, MATRIX, MATRIX, MATRIX, MATRIX, MATRIX)
def apply_backward(code: int, out: Floats, a: Floats, dout: Floats, da: Floats, to: Floats) -> None:
    """`da` becomes its gradient, added `to` that."""
    for i in range(len(out)):
        for j in range(out.shape[1] if code <= COS else 0):
            factor = math.cos(a[i, j]) if code == SIN else -math.sin(a[i, j])
            da[i, j] = to[i, j] + dout[i, j] * factor
        for j in range(0, 0 if code <= COS else out.shape[1], WIDTH):
            factors = _derivative(code, load(a, i, j), load(out, i, j))
            store(da, i, j, fma(load(dout, i, j), factors, load(to, i, j)))
