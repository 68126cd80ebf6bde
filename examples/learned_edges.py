"""Learn what to keep in episodes of at most 64 steps, then recall it after 10,000."""

import argparse

import gymnasium as gym

import memtape as mt


def evaluate(agent, length, episodes):
    envs = gym.make_vec("memtape/CueRecall-v0", episodes, length=length)
    observations, _ = envs.reset(seed=0)
    for _ in range(length):
        observations, rewards, *_ = envs.step(agent.act_batch(observations, greedy=True))
    return rewards.mean()


def main(seed=0, steps=200_000, length=10_000, episodes=100):
    ppo = mt.PPO(
        "memtape/CueRecall-v0",
        env_args={"length": [2, 64]},
        seed=seed,
        # No rule points at step 0: the memory has to find out that it is worth keeping.
        memory={"kind": "graph", "edges": ["salient:4"]},
        rollout={"steps": "episode"},
    )
    ppo.train(steps=steps, until_return=0.99, progress=True)
    score = evaluate(ppo.agent(), length, episodes)
    print(f"{episodes} greedy episodes of {length:,} steps averaged {score:.2f}")
    return score


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
