"""Recurrent double DQN in TorchRL and Tianshou. It runs in their environment.

Each line of standard input is "library episodes length updates", and gets the CPU seconds of that
many updates in reply. All episodes have one length, so neither library has to pad.
"""

import functools
import sys
import time
from collections.abc import Callable

import gymnasium as gym
import numpy as np
import torch
from torch import nn

SIZE, OBSERVED, ACTIONS, STORED = 64, 4, 2, 100


def torchrl(episodes: int, length: int) -> Callable[[], object]:
    """The buffer holds whole sequences, which is quicker than slicing them from a flat one."""
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule, TensorDictSequential
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
    from torchrl.modules import LSTMModule, QValueModule
    from torchrl.objectives import DQNLoss, SoftUpdate

    model = TensorDictSequential(
        TensorDictModule(nn.Sequential(nn.Linear(OBSERVED, SIZE), nn.Tanh()), "observation", "x"),
        LSTMModule(SIZE, SIZE, in_key="x", out_key="h", default_recurrent_mode=True),
        TensorDictModule(nn.Linear(SIZE, ACTIONS), "h", "action_value"),
        QValueModule(action_space="categorical"),
    )
    loss = DQNLoss(model, action_space="categorical", delay_value=True, double_dqn=True)
    loss.make_value_estimator(gamma=0.99)
    target = SoftUpdate(loss, tau=0.05)
    optimiser = torch.optim.Adam(loss.parameters(), 1e-3, fused=True)
    seen, steps = torch.randn(STORED, length + 1, OBSERVED), torch.arange(length)[:, None]
    first, last = ((steps == at).expand(STORED, -1, -1) for at in (0, length - 1))
    after = {"observation": seen[:, 1:], "reward": torch.randn(STORED, length, 1)}
    after |= {"done": last, "terminated": last, "is_init": torch.zeros_like(first)}
    now = {"observation": seen[:, :-1], "action": torch.randint(ACTIONS, (STORED, length))}
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(STORED), batch_size=episodes)
    buffer.extend(TensorDict(now | {"is_init": first, "next": after}, [STORED, length]))

    def update() -> None:
        loss(buffer.sample())["loss"].backward()
        optimiser.step()
        optimiser.zero_grad()
        target.step()

    return update


def tianshou(episodes: int, length: int) -> Callable[[], object]:
    """It encodes a stack of `length` steps for each sample, and learns from the last alone."""
    from tianshou.algorithm.modelfree.dqn import DQN, DiscreteQLearningPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Batch, ReplayBuffer
    from tianshou.utils.net.common import Recurrent

    model = Recurrent(
        layer_num=1, state_shape=OBSERVED, action_shape=ACTIONS, hidden_layer_size=SIZE
    )
    policy = DiscreteQLearningPolicy(model=model, action_space=gym.spaces.Discrete(ACTIONS))
    learner = DQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-3), target_update_freq=20)
    policy.is_within_training_step = True
    buffer = ReplayBuffer(10 * length, stack_num=length, ignore_obs_next=True)
    for step in range(10 * length):
        seen = np.random.randn(OBSERVED).astype(np.float32)
        ends = {"terminated": step % length == length - 1, "truncated": False}
        buffer.add(Batch(obs=seen, obs_next=seen, act=step % ACTIONS, rew=seen[0], info={}, **ends))
    return lambda: learner.update(buffer, episodes)


@functools.cache
def prepared(library: str, episodes: int, length: int) -> Callable[[], object]:
    return {"torchrl": torchrl, "tianshou": tianshou}[library](episodes, length)


if __name__ == "__main__":
    torch.set_num_threads(1)
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        library, *numbers = line.split()
        episodes, length, updates = map(int, numbers)
        update, began = prepared(library, episodes, length), time.process_time()
        for _ in range(updates):
            update()
        print(time.process_time() - began, file=replies, flush=True)
