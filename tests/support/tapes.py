"""Collecting tapes, and looking at them."""

import numpy as np
import optree
import torch

import memtape as mt
from memtape.policy.distribution import log_prob_entropy
from memtape.run.trainer import Trainer
from memtape.settings.resolve import resolve
from memtape.tape.episodes import Episodes


class Growing(mt.Cell):
    """Its state gains a row at every step."""

    output_size = 4

    def __init__(self, input_size):
        super().__init__()
        self.layer = torch.nn.Linear(input_size, 4)

    def initial_state(self):
        return torch.zeros(0, 4)

    def step(self, x, state):
        state = torch.cat([state, self.layer(x).tanh()[None]])
        return state.mean(0), state


class Counter(mt.Memory):
    """Gives its input and how many steps it has seen before, and keeps all that it gave."""

    def __init__(self, input_size):
        super().__init__()
        self.output_size, self.calls = input_size + 1, []

    def initial_state(self, episodes):
        return torch.zeros(episodes)

    def forward(self, x, segments, state):
        within = torch.tensor(segments.steps - segments.starts[segments.index])
        y = torch.cat([x, (state[segments.index] + within)[:, None]], 1)
        self.calls.append((y.detach(), segments.steps.copy()))
        return y, state + torch.tensor(segments.lengths)


MEMORIES = [
    *("none", "stack", "lstm", "gru", "attention", "graph", "ffm", "mingru", "lru", "stack+lstm"),
    "support.tapes:Growing",
]
#: The memory is handed the observation as it is.
BARE = {"encoder": [], "normalize": False, "previous_action": False}
BRIEF = {"epochs": 1, "minibatches": 1}


def start(env, envs=2, steps=8, **settings):
    rollout = {"envs": envs, "steps": steps} | settings.pop("rollout", {})
    return Trainer(resolve({"env": env, "rollout": rollout, "ppo": BRIEF} | settings))


def collect(trainer, rollouts=1, policy="default"):
    tapes = [trainer.collect().tapes[policy] for _ in range(rollouts)]
    return [tape for tape in tapes if tape is not None]


def column(tapes, name):
    """A column of several tapes, or of their inputs or outputs."""
    found = [
        t.columns | {"value": t.columns["outputs"]["value"][:, 0]} | t.columns["inputs"]
        for t in tapes
    ]
    found = [t.columns["outputs"] | columns for t, columns in zip(tapes, found, strict=True)]
    return np.concatenate([np.asarray(columns[name]) for columns in found])


def by_env(tapes, name):
    """Each environment's rows of a column, in the order in which it played them."""
    envs, rows = column(tapes, "env"), column(tapes, name)
    return [rows[envs == env] for env in np.unique(envs)]


def whole_batch(tape, policy, **options):
    episodes = Episodes()
    episodes.add(tape)
    return episodes.batch(np.arange(len(tape.lengths)), policy.initial_state, **options)


@torch.no_grad()
def replay_gaps(policy, tape):
    """How far learning's log-probabilities and values are from the recorded ones, at most."""
    batch = whole_batch(tape, policy)
    output, actions = policy.replay(batch), torch.tensor(batch["action"])
    new, old = output.parameters, torch.tensor(batch["outputs"]["parameters"])
    values = torch.tensor(batch["outputs"]["value"][:, 0])
    gap = (
        log_prob_entropy(policy.actions, new, actions)[0]
        - log_prob_entropy(policy.actions, old, actions)[0]
    )
    return float(gap.abs().max()), float((output.values - values).abs().max())


def sharpen(trainer):
    """A new policy is nearly uniform whatever it recalls, which would hide a wrong state."""
    with torch.no_grad():
        for policy in trainer.policies.values():
            for parameter in policy.policy_head.parameters():
                parameter.mul_(100 if parameter.ndim == 2 else 1)
    return trainer


def plain(tree):
    """A tree of tensors, arrays and `Ragged`s as nested lists."""

    def visit(leaf):
        if isinstance(leaf, mt.Ragged):
            return [visit(leaf[run]) for run in range(len(leaf))]
        return leaf.tolist()

    return optree.tree_map(visit, tree)


def contents(tapes):
    return [plain((tape.columns, tape.lengths, tape.starts)) for tape in tapes]
