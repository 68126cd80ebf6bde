"""Recall the first symbol 1,000 steps later, through an edge to step 0."""

import argparse

import memtape as mt


def main(seed=0, length=1000, steps=3_000_000):
    ppo = mt.PPO(
        "memtape/CueRecall-v0",
        env_args={"length": length},
        seed=seed,
        memory={"kind": "graph", "edges": ["back:1", "first"]},
        # Whole episodes let the gradient follow the edge back to step 0. They are long, so fewer
        # at a time give more updates.
        rollout={"steps": "episode", "envs": 16},
        # Without it, a policy can stop exploring before it has learned every symbol.
        ppo={"entropy": 0.01},
    )
    result = ppo.train(steps=steps, until_return=0.95, progress=True)
    print(f"the last episodes averaged {result.mean_return:.2f}, after {result.steps:,} steps")
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--length", type=int, default=1000)
    main(**vars(parser.parse_args()))
