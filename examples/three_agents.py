"""Three agents with action masks, and separate actor and critic LSTMs of size 30.

Each agent is shown its home on a board of 3 × 3 cells, is herded around for four steps, and is
paid 1 if it then goes home. Six cells are open at that step, so guessing scores 1/6.

    python examples/three_agents.py [--memory none] [--seed 1]
"""

import argparse

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import memtape as mt

CELLS, LAST_STEP = 9, 5


class GoHome(ParallelEnv):
    """An agent sees its home as −1 at step 0, and after that how many agents are on each cell."""

    metadata = {"name": "go_home"}
    possible_agents = ["red", "green", "blue"]
    observations = spaces.Dict(
        observation=spaces.Box(-1, 3, (CELLS,)), action_mask=spaces.MultiBinary(CELLS)
    )
    actions = spaces.Discrete(CELLS)
    generator = None

    def observation_space(self, agent):
        return self.observations

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        if seed is not None or self.generator is None:
            self.generator = np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        self.homes = self.generator.integers(CELLS, size=3)
        boards = -np.eye(CELLS, dtype=np.float32)[self.homes]
        return self.observe(boards), {agent: {} for agent in self.agents}

    def step(self, actions):
        cells = np.array([actions[agent] for agent in self.agents])
        if not self.masks[range(3), cells].all():
            raise ValueError(f"one of the cells {cells} is closed")
        over = self.time == LAST_STEP
        self.time += 1
        results = (
            self.observe([np.bincount(cells, minlength=CELLS).astype(np.float32)] * 3),
            dict(zip(self.agents, ((cells == self.homes) * float(over)).tolist(), strict=True)),
            dict.fromkeys(self.agents, over),
            dict.fromkeys(self.agents, False),
            {agent: {} for agent in self.agents},
        )
        self.agents = [] if over else self.agents
        return results

    def observe(self, boards):
        # Two random cells are open on the way: too few to carry the home in one's own position.
        draws, last = self.generator.random((3, CELLS)), self.time == LAST_STEP
        if last:
            draws[range(3), self.homes] = -1
        self.masks = (draws.argsort(1).argsort(1) < (6 if last else 2)).astype(np.int8)
        return {
            agent: {"observation": board, "action_mask": mask}
            for agent, board, mask in zip(self.agents, boards, self.masks, strict=True)
        }


def main(memory="lstm", seed=0, steps=80_000):
    ppo = mt.PPO(
        GoHome,
        seed=seed,
        memory={"kind": memory} | ({} if memory == "none" else {"size": 30}),
        model={"critic": "separate"},
        rollout={"envs": 32, "steps": 36},
    )
    result = ppo.train(steps=steps)
    ppo.close()
    print(
        f"{result.mean_return:.2f} of the last 100 agents went home, after {result.steps:,} steps"
    )
    return result.mean_return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--memory", default="lstm")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=80_000)
    main(**vars(parser.parse_args()))
