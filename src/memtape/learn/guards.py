"""The checks that stop an update before it can harm the weights."""

import numpy as np
from torch import Tensor

from memtape.errors import Error
from memtape.kernels.jit import Floats
from memtape.learn.group import ProcessGroup
from memtape.tape.episodes import Batch


def replay_error(
    found: tuple[Batch, Floats] | None, limit: float, group: ProcessGroup, algorithm: str
) -> float:
    """The group's largest gap between learning and acting. Raises past `limit`.

    `found` is a batch without context and its gaps, before any update.
    """
    gaps, where = np.zeros(1, np.float32), ""
    if found is not None:
        gaps = np.abs(found[1])
        # A carried step was taken with earlier weights, and a NaN has its own message.
        gaps[found[0]["carried"] | np.isnan(gaps)] = 0
    members = np.zeros(group.size, np.float32)
    members[group.rank] = gaps.max()
    error = float(group.sum(members).max())
    if error > limit:
        if found is not None and gaps.max() > limit:
            where = f" at {found[0].where(int(gaps.argmax()))}"
        raise Error(
            f"replay_error is {error:.3g}{where}, past {algorithm}.replay_limit = {limit:g}: with "
            "the same weights, learning computes other outputs than acting did. Usual causes "
            "are dropout or batch normalisation, randomness outside segments.choose, state kept on "
            "the module or changed in place, and reading a later row. mt.check(memory) names the "
            "cause"
        )
    return error


def not_finite(what: str, found: tuple[Batch, Tensor] | None, algorithm: str) -> Error:
    """`found` is a batch and a term for each of its steps, or None if it ran on another worker."""
    where = "on another worker"
    if found is not None:
        broken = ~found[1].detach().isfinite().cpu().numpy()
        where = f"at {found[0].where(int(broken.argmax()))}"
        if not broken.any():
            where = f"in the minibatch that begins {where}"
    return Error(
        f"the {what} is NaN or infinite {where}, so the update was not applied. Look for a "
        f"division, root or logarithm in a custom encoder, memory or loss, or lower {algorithm}.lr"
    )
