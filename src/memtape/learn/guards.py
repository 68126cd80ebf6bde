"""The checks that stop an update before it can harm the weights."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from memtape.errors import Error
from memtape.learn.team import Team
from memtape.ops.kernels.jit import Floats
from memtape.policy.policy import Output
from memtape.state.columns import Columns
from memtape.state.indexing import Indices
from memtape.tape.segments import Segments
from memtape.tape.tape import Tape


@dataclass(frozen=True)
class Replay:
    """A minibatch as the current weights see it."""

    tape: Tape
    rows: Indices
    segments: Segments
    inputs: Columns
    batch: dict[str, Tensor]
    output: Output
    log_prob: Tensor
    entropy: Tensor


class Gaps(NamedTuple):
    """Replayed less recorded log-probabilities, at `rows` of `tape`."""

    tape: Tape
    rows: Indices
    values: Floats


def replay_error(found: Gaps | None, limit: float, team: Team) -> float:
    """The largest gap in the whole team. Raises past `limit`."""
    gaps, where = np.zeros(1, np.float32), ""
    if found is not None:
        gaps = np.abs(found.values)
        # A carried step was taken with earlier weights, and a NaN has its own message.
        gaps[found.tape.columns["carried"][found.rows] | np.isnan(gaps)] = 0
    members = torch.zeros(team.size)
    members[team.rank] = float(gaps.max())
    error = float(team.sum(members).max())
    if error > limit:
        if found is not None and gaps.max() > limit:
            where = f" at {_where(found.tape, found.rows[gaps.argmax()])}"
        raise Error(
            f"replay_error is {error:.3g}{where}, past ppo.replay_limit = {limit:g}: with the same "
            "weights, learning computes other probabilities than acting did. Usual causes are "
            "dropout or batch normalisation, randomness outside segments.choose, state kept on the "
            "module or changed in place, and reading a later row. mt.check(memory) names the cause"
        )
    return error


def not_finite(what: str, replay: Replay | None) -> Error:
    where = "on another worker"
    if replay is not None:
        terms = replay.log_prob + replay.output.values + replay.batch["advantage"]
        broken = ~terms.detach().isfinite().cpu().numpy()
        where = f"at {_where(replay.tape, replay.rows[broken.argmax()])}"
        if not broken.any():
            where = f"in the minibatch that begins {where}"
    return Error(
        f"the {what} is NaN or infinite {where}, so the update was not applied. Look for a "
        "division, root or logarithm in a custom encoder, memory or loss, or lower ppo.lr"
    )


def _where(tape: Tape, row: int) -> str:
    env, step = (tape.columns[name][row] for name in ("env", "step"))
    return f"environment {env}, step {step} of the episode"
