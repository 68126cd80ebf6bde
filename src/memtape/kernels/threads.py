"""Sharing a kernel's rows between cores.

Kernels are serial and release the GIL. Numba's own parallel mode would change PyTorch's thread
count and break forked children.
"""

import bisect
import contextlib
import contextvars
import functools
import itertools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from memtape.indexing import Indices
from memtape.kernels.jit import holding

T = TypeVar("T")

#: What waking a thread and running its Python cost the others, counted in multiply-adds.
_THREAD_WORK = 5_000_000
_count = contextvars.ContextVar("threads", default=1)


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def use(most: int) -> contextlib.AbstractContextManager[int]:
    """Let kernels use up to `most` threads inside the block, for calls from this thread."""
    return holding(_count, most)


@functools.cache
def _pool(_process: int, workers: int) -> ThreadPoolExecutor:
    """Keyed by process, since a fork does not inherit threads."""
    return ThreadPoolExecutor(workers, "memtape")


def worth(work: int) -> int:
    """The number of threads n for which `work / n + n * _THREAD_WORK` is about least."""
    return max(min(_count.get(), math.isqrt(work // _THREAD_WORK)), 1)


def split(offsets: Indices, work: int) -> list[slice]:
    """Runs of segments with about equal row counts, as many as `work` multiply-adds pay for."""
    parts = worth(work)
    if parts < 2:
        return [slice(0, len(offsets) - 1)]
    # A segment goes to the run that holds its middle.
    ends, total = offsets.tolist(), offsets.item(-1)
    cuts = {0, len(ends) - 1}
    for part in range(1, parts):
        cut = bisect.bisect(ends, target := total * part / parts)
        cuts.add(cut - (ends[cut - 1] + ends[cut] >= 2 * target))
    return list(itertools.starmap(slice, itertools.pairwise(sorted(cuts))))


def run(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """The results of `jobs`, the first of which runs on this thread. All have its context."""
    if len(jobs) == 1:
        return [jobs[0]()]
    pool = _pool(os.getpid(), max(_count.get() - 1, 1))
    with use(1):  # The others are busy.
        others = [pool.submit(contextvars.copy_context().run, job) for job in jobs[1:]]
        try:
            return [jobs[0](), *(future.result() for future in others)]
        except BaseException:  # The others write by address, into what the caller is about to free.
            wait(others)
            raise
