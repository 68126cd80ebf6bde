"""The checks that stop an update before it can harm the weights."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from memtape.errors import Error
from memtape.learn.team import Team
from memtape.policy.policy import Output
from memtape.state.indexing import Indices
from memtape.tape.parts import Columns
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

    def where(self, index: int) -> str:
        env, step = (self.tape.columns[name][self.rows[index]] for name in ("env", "step"))
        return f"environment {env}, step {step} of the episode"


def replay_error(replay: Replay | None, limit: float, team: Team) -> float:
    """The largest gap between replayed and recorded log-probabilities. Raises past `limit`."""
    gaps, where = np.zeros(1), ""
    if replay is not None:
        gaps = (replay.log_prob.detach() - replay.batch["log_prob"]).abs().cpu().numpy()
        # A carried step was taken with earlier weights, and a NaN has its own message.
        gaps[replay.tape.columns["carried"][replay.rows] | np.isnan(gaps)] = 0
    members = torch.zeros(team.size)
    members[team.rank] = float(gaps.max())
    error = float(team.sum(members).max())
    if error > limit:
        if replay is not None and gaps.max() > limit:
            where = f" at {replay.where(int(gaps.argmax()))}"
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
        where = f"at {replay.where(int(broken.argmax()))}"
        if not broken.any():
            where = f"in the minibatch that begins {where}"
    return Error(
        f"the {what} is NaN or infinite {where}, so the update was not applied. Look for a "
        "division, root or logarithm in a custom encoder, memory or loss, or lower ppo.lr"
    )
