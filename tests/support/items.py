"""One task for each way to show items: the marked one pays."""

import gymnasium as gym
from gymnasium import spaces

ITEM = spaces.Box(0, 1, (2,))
SHOWN = {
    "list": lambda n: spaces.Sequence(ITEM, stack=True),
    "graph": lambda n: spaces.Graph(ITEM, spaces.Discrete(2)),
    "rows": lambda n: spaces.Box(0, 1, (n, 2)),
    "board": lambda n: spaces.Box(0, 1, (2, n // 2, 2)),
}


class Marked(gym.Env):
    """A list or a graph has from 0 to `count` items. With `mixed`, the action has other parts."""

    def __init__(self, shown="list", count=6, mixed=False, masks=False):
        self.shown, self.count, self.mixed, self.masks = shown, count, mixed, masks
        self.observation_space = spaces.Dict(things=SHOWN[shown](count), order=spaces.Text(20))
        self.action_space = pick = spaces.Discrete(count, start=int(mixed))
        if mixed:
            self.action_space = spaces.Dict(
                how=spaces.Discrete(3), pick=pick, way=spaces.Discrete(2)
            )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show()

    def show(self, count=None):
        draws, varies = self.np_random, self.shown in ("list", "graph")
        if count is None:
            count = int(draws.integers(self.count + 1)) if varies else self.count
        self.rows, self.right = draws.random((count, 2), "f") / 2, int(draws.integers(count or 1))
        self.rows[self.right : self.right + 1, 0] = 1
        things = self.rows.reshape(2, -1, 2) if self.shown == "board" else self.rows
        if self.shown == "graph":
            links = draws.integers(count or 1, size=(2 * count, 2))
            things = spaces.GraphInstance(self.rows, draws.integers(2, size=2 * count), links)
        self.legal = draws.random(self.count) < (0.5 if self.masks else 1)
        self.legal[self.right] = True
        info = {"action_mask": self.legal} if self.masks else {}
        return {"things": things, "order": "take it" if self.time % 2 else ""}, info

    def best(self):
        return {"how": 0, "pick": self.right + 1, "way": 1} if self.mixed else self.right

    def step(self, action):
        index = action["pick"] - 1 if self.mixed else action
        assert self.legal[index] and (index < len(self.rows) or index == self.legal.argmax())
        reward, self.time = float(index == self.right), self.time + 1
        seen, info = self.show()
        return seen, reward, False, self.time == 4, info


def demonstrations(count, **args):
    env, episodes = Marked(**args), []
    for seed in range(count):
        episode = {"observations": [env.reset(seed=seed)[0]], "actions": [], "rewards": []}
        for _ in range(4):
            episode["actions"].append(env.best())
            seen, reward, *_ = env.step(env.best())
            episode["observations"].append(seen)
            episode["rewards"].append(reward)
        episodes.append(episode)
    return episodes
