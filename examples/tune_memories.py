"""Sweep over memories with Ray Tune, and stop the weak ones early.

python examples/tune_memories.py
"""

from pathlib import Path

from ray import tune
from ray.tune.schedulers import ASHAScheduler

from memtape.ray import local_ray
from memtape.ray.tune import Trainable


def sweep(memories, steps, folder):
    tuner = tune.Tuner(
        Trainable,
        param_space={
            "env": "memtape/StatelessCartPole-v0",
            "memory": tune.grid_search(memories),
            "steps": steps,
            "until_return": 475,
        },
        tune_config=tune.TuneConfig(
            metric="mean_return",
            mode="max",
            scheduler=ASHAScheduler(
                "steps", max_t=steps, grace_period=steps // 4, reduction_factor=2
            ),
        ),
        run_config=tune.RunConfig(
            storage_path=str(Path(folder).resolve()),
            checkpoint_config=tune.CheckpointConfig(
                checkpoint_frequency=10, checkpoint_at_end=True
            ),
            verbose=0,
        ),
    )
    return tuner.fit()


if __name__ == "__main__":
    with local_ray():  # On a cluster, call ray.init(address=...) in its place.
        results = sweep(["lstm", "gru", "attention", "stack", "none"], 200_000, "runs/sweeps")
    for result in results:
        metrics = result.metrics
        print(f"{result.config['memory']:10} {metrics['mean_return']:4.0f} at {metrics['steps']:,}")
    print("Best run folder:", results.get_best_result().checkpoint.path)
