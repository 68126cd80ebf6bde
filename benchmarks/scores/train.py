"""Training one entry on one seed, and its two scores."""

import collections
import statistics
import time
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import memtape as mt
from benchmarks.scores.tasks import Entry

#: The steps in one batch of Morad et al. 2023, whose best mean return is their score.
PUBLISHED_BATCH = 65_536


def score(entry: Entry, seed: int) -> dict[str, float]:
    rows: list[dict[str, Any]] = []
    began = time.process_time()
    with warnings.catch_warnings(), mt.PPO(**entry.settings, seed=seed, threads=1) as ppo:
        warnings.simplefilter("ignore", mt.Diagnostic)
        steps = ppo.train(callback=rows.append).steps
        seconds = time.process_time() - began
        greedy = ppo.evaluate(entry.episodes, greedy=True).mean_return
    assert greedy is not None
    return {
        "seed": seed,
        "steps": steps,
        "seconds": round(seconds),
        "greedy": round(greedy, 4),
        "mmer": round(best_batch(rows), 4),
    }


def best_batch(rows: Iterable[Mapping[str, Any]]) -> float:
    """MMER: the best training return, averaged over as many steps as the paper's batch has."""
    batches = collections.defaultdict(list)
    for row in rows:
        last = row["steps"]
        if row["mean_return"] is not None:
            batches[(last - 1) // PUBLISHED_BATCH].append(row["mean_return"])
    if last % PUBLISHED_BATCH and len(batches) > 1:  # A short batch could win by luck.
        del batches[max(batches)]
    return max(map(statistics.fmean, batches.values()))
