"""A cell of one's own whose state is a sparse adjacency matrix that gains entries every step."""

import argparse

import torch
from torch import nn

import memtape as mt


class SparseGraph(mt.Cell):
    """Links each step to the one before it and to the first, and sums along those links."""

    def __init__(self, input_size):
        super().__init__()
        self.output_size = input_size
        self.mix = nn.Linear(2 * input_size, input_size)

    def initial_state(self):
        return torch.zeros(0, self.output_size), torch.zeros(0, 0).to_sparse()

    def step(self, x, state):
        nodes, adjacency = state
        t, nodes = len(nodes), torch.cat([nodes, x[None]])
        links = torch.tensor([[t, t], [max(t - 1, 0), 0]])
        indices = torch.cat([adjacency.indices(), links], 1)
        values = torch.cat([adjacency.values(), torch.ones(2)])
        size = t + 1, t + 1
        adjacency = torch.sparse_coo_tensor(indices, values, size, check_invariants=True).coalesce()
        neighbours = torch.sparse.mm(adjacency, nodes)[t]
        return self.mix(torch.cat([x, neighbours])).tanh(), (nodes, adjacency)


def main(seed=0, steps=50_000):
    mt.check(SparseGraph(4), input_size=4)
    ppo = mt.PPO(
        "memtape/CueRecall-v0",
        env_args={"length": [3, 8]},
        seed=seed,
        memory=SparseGraph,
        rollout={"steps": "episode"},
    )
    result = ppo.train(steps=steps, until_return=0.95, progress=True)
    print(f"the last episodes averaged {result.mean_return:.2f}, after {result.steps:,} steps")
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
