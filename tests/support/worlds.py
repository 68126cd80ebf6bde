"""Small Gymnasium environments whose every step is known. Subprocesses import this: no PyTorch."""

import copy
import os

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Clock(gym.Env):
    """Observes [episode, step, the action that it was last sent + 1], and pays `1 + step`.

    Episode `i` has `lengths[i]` steps, in a cycle. With `by_seed`, the cycle starts at the seed.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Discrete(3)

    def __init__(self, lengths=(2,), truncates=False, by_seed=False, copies_final=False):
        self.lengths, self.truncates, self.by_seed = lengths, truncates, by_seed
        self.episode, self.shift, self.copies_final = -1, 0, copies_final
        # Like many simulators, it writes every observation into one buffer.
        self.buffer = np.zeros(3, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.by_seed and seed is not None:
            self.shift = seed
        self.episode, self.time = self.episode + 1, 0
        self.buffer[:] = self.episode, 0, 0
        return self.buffer, {}

    def step(self, action):
        self.time += 1
        self.buffer[:] = self.episode, self.time, action + 1
        over = self.time == self.lengths[(self.episode + self.shift) % len(self.lengths)]
        # Gymnasium's same-step autoreset keeps the final observation without copying it.
        observation = self.buffer.copy() if over and self.copies_final else self.buffer
        return observation, self.reward(), over and not self.truncates, over and self.truncates, {}

    def reward(self):
        return float(self.time)


class Faulty(Clock):
    """The third to be reset returns `observation` or `reward` from its fourth step."""

    def __init__(self, order, **wrong):
        super().__init__((9,))
        self.order, self.wrong = order, wrong

    def reset(self, *, seed=None, options=None):
        self.order.append(self)
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        wrong = self.wrong if self.time == 4 and self.order.index(self) == 2 else {}
        return wrong.get("observation", observation), wrong.get("reward", reward), *rest


class Failing(Clock):
    """Leaves a file named after its process in `folder`. The first to reach step `at` fails."""

    def __init__(self, folder, how="raise", at=12):
        super().__init__((50,))
        self.folder, self.how, self.at = folder, how, at
        open(os.path.join(folder, f"{os.getpid()}.pid"), "w").close()

    def step(self, action):
        print("an environment may print")
        if self.time == self.at:
            try:
                os.mkdir(os.path.join(self.folder, "failed"))
            except FileExistsError:
                return super().step(action)
            if self.how == "die":
                os.kill(os.getpid(), 9)
            raise KeyError("the simulator lost its socket")
        return super().step(action)


class Sampled(gym.Env):
    """Observes samples of any space, refuses actions outside its own, and keeps its `episodes`."""

    def __init__(self, observation_space, action_space=None, lengths=(1, 9), episodes=None):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = action_space or spaces.Discrete(2)
        self.lengths, self.episodes = lengths, [] if episodes is None else episodes

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.left = self.np_random.integers(*self.lengths, endpoint=True)
        self.log = {"observation": [], "action": [], "reward": []}
        self.episodes.append(self.log)
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        self.left -= 1
        reward, truncates = self.np_random.normal(), bool(self.np_random.integers(2))
        self.log["action"].append(action)
        self.log["reward"].append(reward)
        over = bool(self.left == 0)
        return self.observe(), reward, over and not truncates, over and truncates, {}

    def observe(self):
        self.log["observation"].append(self.observation_space.sample())
        return self.log["observation"][-1]


class Doors(gym.Env):
    """Open the door shown at step 0 at the end. The open doors change, and a shut one raises."""

    action_space = spaces.Discrete(4, start=10)

    def __init__(self, source="observation", stuck_at=None):
        self.source, self.stuck_at = source, stuck_at
        self.observation_space = spaces.Dict(cue=spaces.Discrete(5))
        if source == "observation":
            self.observation_space["action_mask"] = spaces.MultiBinary(4)
        if source == "method":
            self.action_masks = lambda: self.mask.astype(bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.door = 0, int(self.np_random.integers(4))
        self.length = self.np_random.integers(2, 7)
        return self.observe()

    def step(self, action):
        assert self.mask[action - 10], f"door {action} is shut"
        self.time += 1
        over = bool(self.time == self.length)
        observation, info = self.observe(shut=over)
        return observation, float(over and action - 10 == self.door), over, False, info

    def observe(self, shut=False):
        self.mask = np.zeros(4, np.int8)
        if not shut and self.time != self.stuck_at:
            self.mask[[self.door if self.time else 0, self.np_random.integers(4)]] = 1
        masks = {"action_mask": self.mask}
        observation = {"cue": 4 if self.time else self.door}
        return (
            observation | (masks if self.source == "observation" else {}),
            masks if self.source == "info" else {},
        )


def vector(make, count, mode, kind="sync"):
    """A function that gives `count` of `make()` as one of Gymnasium's vector environments."""
    mode = gym.vector.AutoresetMode[mode]
    if kind == "sync":
        return lambda: gym.vector.SyncVectorEnv([make] * count, copy=False, autoreset_mode=mode)
    return lambda: gym.vector.AsyncVectorEnv(
        [make] * count, shared_memory=kind == "shared", autoreset_mode=mode
    )


def wide():
    return Sampled(spaces.Box(-1, 1, (96, 36)))


class Flat(gym.Env):
    """Every flat kind of observation and action, with a mask."""

    def __init__(self):
        self.observation_space = spaces.Dict(
            grid=spaces.Box(-5, 90, (2, 3)),
            card=spaces.Discrete(3, start=1),
            dice=spaces.MultiDiscrete([[2, 3]]),
            lamps=spaces.MultiBinary(2),
        )
        self.action_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 2, (2,))])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.step((0, [0]))[::4]

    def step(self, action):
        mask = np.arange(3) != self.np_random.integers(3)
        ends = self.np_random.random(2) < 0.05
        info = {"action_mask": (mask.astype(np.int8), None)}
        return self.observation_space.sample(), action[0] - float(action[1][0]), *ends, info
