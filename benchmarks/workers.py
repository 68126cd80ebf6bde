"""Steady steps per second with one Ray worker and with two, and what an iteration sends.

    python -m benchmarks.workers

The environment burns 1 ms of CPU time a step. Each worker has the same rollout, so two take twice
the steps in an iteration. It needs two idle cores, and takes about three minutes.
"""

import statistics
import time

import gymnasium as gym

import memtape as mt
from memtape.ray import local_ray

ROLLOUT = {"envs": 16, "steps": 128}
WARM_UP, ITERATIONS, ROUNDS = 2, 6, 2


class Burning(gym.Wrapper):
    def __init__(self, seconds: float) -> None:
        super().__init__(gym.make("memtape/StatelessCartPole-v0"))
        self.seconds = seconds

    def step(self, action):
        # CPU time, so that a worker that has to share its core gains nothing by waiting.
        end = time.thread_time() + self.seconds
        while time.thread_time() < end:
            pass
        return super().step(action)


def measure(workers: int) -> tuple[float, dict]:
    """The steps per second of wall time after the warm-up, and the last iteration's metrics."""
    marks = []

    def mark(metrics: dict) -> bool:
        marks.append((time.perf_counter(), metrics["steps"]))
        return len(marks) == WARM_UP + ITERATIONS

    with mt.PPO(
        Burning, env_args={"seconds": 1e-3}, workers=workers, rollout=ROLLOUT, threads=1
    ) as ppo:
        began = time.perf_counter()
        ppo.train(callback=mark)
        state = sum(tensor.nbytes for tensor in ppo._trainer.state().tensors.values())
    (start, first), (end, last) = marks[WARM_UP - 1], marks[-1]
    extra = {"state": state, "first": marks[0][0] - began}
    return (last - first) / (end - start), ppo.metrics | extra


def main() -> None:
    rates: dict[int, list[float]] = {0: [], 1: [], 2: []}
    with local_ray(log_to_driver=False):
        for _ in range(ROUNDS):
            for workers, own in rates.items():
                rate, metrics = measure(workers)
                own.append(rate)
                print(
                    f"workers = {workers}: {rate:,.0f} steps/s; "
                    f"first iteration after {metrics['first']:.1f} s",
                    flush=True,
                )
    means = {workers: statistics.fmean(own) for workers, own in rates.items()}
    print(f"two workers against one: {means[2] / means[1]:.2f}×")
    print(f"two workers against no Ray: {means[2] / means[0]:.2f}×")
    print(
        f"in an iteration each worker puts {metrics['team_bytes']:,} bytes into "
        f"{metrics['team_sums']} sums, and the driver gets {metrics['state']:,} bytes"
    )


if __name__ == "__main__":
    main()
