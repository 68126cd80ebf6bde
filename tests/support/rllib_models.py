"""Models and environments as RLlib's users write them."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.models.torch.recurrent_net import RecurrentNetwork
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from ray.rllib.policy.view_requirement import ViewRequirement
from torch import nn

WIDTH = 8


class Base(TorchModelV2, nn.Module):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        nn.Module.__init__(self)
        TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        self.embed = nn.Linear(int(np.prod(obs_space.shape)), WIDTH)
        self.logits, self.value = nn.Linear(WIDTH, num_outputs), nn.Linear(WIDTH, 1)

    def finish(self, features):
        self.features = features.reshape(-1, WIDTH)
        return self.logits(self.features)

    def sequences(self, input_dict, seq_lens):
        return self.embed(input_dict["obs_flat"]).tanh().view(len(seq_lens), -1, WIDTH)

    def forward(self, input_dict, state, seq_lens):
        return self.finish(self.embed(input_dict["obs_flat"]).tanh()), []

    def value_function(self):
        return self.value(self.features).squeeze(1)


class Accumulating(RecurrentNetwork, Base):
    """Its state gains a row at every step."""

    def get_initial_state(self):
        return [np.zeros((0, WIDTH))]

    def forward_rnn(self, inputs, state, seq_lens):
        inputs = inputs.transpose(0, 1) if self.time_major else inputs
        rows = torch.cat([state[0], self.embed(inputs).tanh()], 1)
        means = rows.cumsum(1) / torch.arange(1, rows.shape[1] + 1)[:, None]
        means = means[:, state[0].shape[1] :]
        return self.finish(means.transpose(0, 1) if self.time_major else means), [rows]


class GrowingEdges(Base):
    """A graph as nodes, edge indices and edge values. Each node reads the first and the last."""

    def get_initial_state(self):
        return [torch.zeros(0, WIDTH), torch.zeros(2, 0, dtype=torch.int64), torch.zeros(0)]

    def forward(self, input_dict, state, seq_lens):
        nodes, indices, values = state
        outputs = []
        for x in self.sequences(input_dict, seq_lens).unbind(1):
            t = nodes.shape[1]
            nodes = torch.cat([nodes, x[:, None]], 1)
            edges = torch.tensor([[t, t], [0, max(t - 1, 0)]]).expand(len(x), 2, 2)
            indices = torch.cat([indices, edges], 2)
            values = torch.cat([values, x[:, :2].sigmoid()], 1)
            sources = nodes.gather(1, indices[:, 1, :, None].expand(-1, -1, WIDTH))
            outputs.append(x + (sources * (values * (indices[:, 0] == t))[..., None]).sum(1))
        return self.finish(torch.stack(outputs, 1)), [nodes, indices, values]


class Undeclared(Base):
    """`get_initial_state` is empty, yet it sums its inputs."""

    def forward(self, input_dict, state, seq_lens):
        sums = self.sequences(input_dict, seq_lens).cumsum(1)
        sums = sums + state[0][:, None] if state else sums
        return self.finish(sums.tanh()), [sums[:, -1]]


class SparseState(Base):
    def get_initial_state(self):
        return [torch.zeros(0, WIDTH)]

    def forward(self, input_dict, state, seq_lens):
        rows = torch.cat([state[0].to_dense(), self.sequences(input_dict, seq_lens).relu()], 1)
        sums = rows.cumsum(1)[:, state[0].shape[1] :]
        return self.finish(sums.tanh()), [rows.detach().to_sparse()]


class Unbatched(Base):
    """Its state has no batch dimension, and it changes it in place."""

    def forward(self, input_dict, state, seq_lens):
        x = self.sequences(input_dict, seq_lens)[0]
        rows = torch.cat([state[0].mul_(1), x, x]) if state else torch.cat([x, x])
        sums = x.cumsum(0) + (state[0].sum(0) / 2 if state else 0)
        if state:
            state[0].data.numpy().fill(9)
        return self.finish(sums.tanh()), [rows]


class Viewing(Base):
    """Records its inputs."""

    KEYS = (
        "obs",
        "frames",
        "every_other",
        "last_obs",
        "prev_actions",
        "moves",
        "prev_rewards",
        "paid",
    )

    def __init__(self, obs_space, action_space, *args):
        super().__init__(obs_space, action_space, *args)
        self.seen = []
        self.view_requirements |= {
            "frames": ViewRequirement("obs", shift="-3:0", space=obs_space),
            "every_other": ViewRequirement("obs", shift="-4:0:2", space=obs_space),
            "last_obs": ViewRequirement("obs", shift=[-1], space=obs_space),
            "moves": ViewRequirement("actions", shift="-3:-1", space=action_space),
            "paid": ViewRequirement("rewards", shift=[-4, -1]),
        }

    def forward(self, input_dict, state, seq_lens):
        columns = {key: input_dict[key] for key in self.KEYS} | {"obs": input_dict["obs_flat"]}
        self.seen.append((input_dict.is_training, columns, seq_lens))
        return super().forward(input_dict, state, seq_lens)


class Reconstructing(Accumulating):
    """Its extra loss reads what the latest forward left."""

    POLICY_WEIGHT = 1.0

    def __init__(self, *args):
        super().__init__(*args)
        self.decode = nn.Linear(WIDTH, self.embed.in_features)
        nn.init.constant_(self.decode.bias, 1.0)  # Far off, and only the extra loss reaches it.

    def custom_loss(self, policy_loss, loss_inputs):
        assert len(loss_inputs["actions"]) == len(loss_inputs["rewards"]) == len(self.features)
        self.error = (self.decode(self.features) - loss_inputs["obs"]).square().mean()
        return [self.POLICY_WEIGHT * loss + self.error for loss in policy_loss]

    def metrics(self):
        return {"error": self.error.item()}


class GrowingModule(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        self.embed = nn.Linear(self.observation_space.shape[0], WIDTH)
        self.logits, self.value = nn.Linear(WIDTH, int(self.action_space.n)), nn.Linear(WIDTH, 1)

    def get_initial_state(self):
        return {"rows": np.zeros((0, WIDTH), np.float32)}

    def _forward(self, batch, **kwargs):
        old = batch["state_in"]["rows"]
        rows = torch.cat([old, self.embed(batch["obs"]).tanh()], 1)
        features = rows.cumsum(1)[:, old.shape[1] :].tanh()
        outputs = {"action_dist_inputs": self.logits(features), "state_out": {"rows": rows}}
        return outputs | {"embeddings": features}

    def compute_values(self, batch, embeddings=None):
        features = self._forward(batch)["embeddings"] if embeddings is None else embeddings
        return self.value(features).squeeze(-1)


class Counting(gym.Env):
    """Episodes of 7 steps that show their step and pay for it, whatever the action."""

    observation_space = spaces.Dict({"parity": spaces.Discrete(2), "t": spaces.Box(0, 99, (2,))})
    contexts = []

    def __init__(self, config):
        self.action_space = config.get("actions", spaces.Discrete(3))
        self.actions = []
        Counting.contexts.append(config)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def observe(self):
        return {"parity": self.t % 2, "t": np.array([self.t + 1, 2 * self.t], np.float32)}

    def step(self, action):
        assert self.action_space.contains(action)
        self.t += 1
        return self.observe(), float(self.t), self.t == 7, False, {}


class Turns(MultiAgentEnv):
    """Two agents take turns for 6 moves. A move pays its maker 1 and the other 10."""

    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = ["left", "right[0]"]
        self.observation_spaces = dict.fromkeys(self.agents, spaces.Box(0, 9, (1,)))
        self.action_spaces = {"left": spaces.Discrete(2), "right[0]": spaces.Discrete(3)}
        self.ending = (config or {}).get("ending", "terminated")

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"left": np.zeros(1, np.float32)}, {}

    def step(self, actions):
        mover, other = self.agents[self.t % 2], self.agents[1 - self.t % 2]
        assert list(actions) == [mover] and self.action_spaces[mover].contains(actions[mover])
        self.t += 1
        flags = [{"__all__": self.t == 6 and self.ending == e} for e in ("terminated", "truncated")]
        return {other: np.full(1, self.t, np.float32)}, {mover: 1.0, other: 10.0}, *flags, {}


class Timed(gym.Env):
    """Episodes of 30 steps, under no time limit."""

    def __init__(self, config):
        self.observation_space = config.get("observations", spaces.Box(0, 1, (2,)))
        self.action_space = config.get("actions", spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        return self.observation_space.sample(), 1.0, self.t == 30, False, {}


class Three(MultiAgentEnv):
    """Three agents act together or in turns for 30 steps."""

    def __init__(self, config):
        super().__init__()
        self.agents = self.possible_agents = ["a", "b", "c"]
        self.observation_spaces = dict.fromkeys(self.agents, spaces.Box(0, 1, (2,)))
        self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(2))
        self.turns = config.get("turns")

    def observe(self):
        due = [self.agents[self.t % 3]] if self.turns else self.agents
        return dict.fromkeys(due, np.zeros(2, np.float32))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def step(self, actions):
        self.t += 1
        rewards = dict.fromkeys(actions, 1.0)
        return self.observe(), rewards, {"__all__": self.t == 30}, {"__all__": False}, {}
