"""Games for self-play and for teams, and the yardsticks that they are judged by."""

import functools

import gymnasium as gym
import numpy as np
import pettingzoo


class Poker(pettingzoo.AECEnv):
    """OpenSpiel's `name`. With `latest`, a player sees only what is new since its last turn."""

    def __init__(self, name, latest=False):
        import pyspiel

        self.game, self.latest, self.metadata = pyspiel.load_game(name), latest, {}
        self.possible_agents, self._random = ["player_0", "player_1"], np.random.default_rng()
        size, moves = self.game.information_state_tensor_size(), self.game.num_distinct_actions()
        self._moves = gym.spaces.Discrete(moves)
        self._seen = gym.spaces.Dict(
            observation=gym.spaces.Box(0, 1, (size,)), action_mask=gym.spaces.MultiBinary(moves)
        )

    def observation_space(self, agent):
        return self._seen

    def action_space(self, agent):
        return self._moves

    def reset(self, seed=None, options=None):
        self._random = self._random if seed is None else np.random.default_rng(seed)
        self.agents, self._hand = list(self.possible_agents), self.game.new_initial_state()
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(3)
        )
        self.infos, self._known = {agent: {} for agent in self.agents}, [0, 0]
        self._go_on()

    def _go_on(self):
        hand = self._hand
        while hand.is_chance_node():
            cards = hand.legal_actions()
            hand.apply_action(cards[int(self._random.random() * len(cards))])
        if hand.is_terminal():
            self._cumulative_rewards = dict(zip(self.agents, hand.returns(), strict=True))
            self.terminations = dict.fromkeys(self.agents, True)
        else:
            self.agent_selection = self.agents[hand.current_player()]

    def view(self, hand, player, known):
        """The observation of `player`, and what it then knows."""
        whole = np.array(hand.information_state_tensor(player), np.float32)
        mask = np.array(hand.legal_actions_mask(player), np.int8)
        return {"observation": whole - known * self.latest, "action_mask": mask}, whole

    def observe(self, agent):
        player = self.possible_agents.index(agent)
        seen, self._shown = self.view(self._hand, player, self._known[player])
        return seen

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self._known[self._hand.current_player()] = self._shown
        self._hand.apply_action(int(action))
        return self._go_on()

    def exploitability(self, agent):
        """Exact. Each player's earlier turns are played again, for the agent's memory."""
        import pyspiel
        from open_spiel.python import policy

        table = policy.TabularPolicy(self.game)
        for row, target in enumerate(table.states):
            player, hand, known = target.current_player(), self.game.new_initial_state(), 0
            agent.reset()
            for action in target.history():
                if hand.current_player() == player:
                    seen, known = self.view(hand, player, known)
                    agent.act(seen, 0.0, mask=np.arange(self._moves.n) == action)
                hand.apply_action(action)
            agent.act(self.view(hand, player, known)[0], 0.0)
            table.action_probability_array[row] = agent.probabilities()
        return pyspiel.exploitability(self.game, policy.python_policy_to_pyspiel_policy(table))


class Couriers(pettingzoo.ParallelEnv):
    """Each courier sees only its own place and address, and all share their rewards.

    At each step they lose the mean distance that is left. At the end they pay a toll, which is
    drawn at the start with the deviation `toll`, and which only the state shows.
    """

    def __init__(self, toll=0.0, count=6, side=9, steps=40):
        self.possible_agents, self.metadata = [f"courier_{k}" for k in range(count)], {}
        self._deviation, self._side, self._steps = toll, side, steps
        self._seen, self._moves = gym.spaces.Box(-1, 1, (4,)), gym.spaces.Discrete(4)
        self._random = np.random.default_rng()

    def observation_space(self, agent):
        return self._seen

    def action_space(self, agent):
        return self._moves

    def reset(self, seed=None, options=None):
        self._random = self._random if seed is None else np.random.default_rng(seed)
        self.agents, self._left = list(self.possible_agents), self._steps
        self._places = self._random.integers(self._side, size=(len(self.agents), 2, 2))
        self._toll = self._deviation * self._random.normal()
        return self._observe(), {agent: {} for agent in self.agents}

    def _observe(self):
        rows = (self._places.reshape(-1, 4) * 2 / (self._side - 1) - 1).astype(np.float32)
        return dict(zip(self.possible_agents, rows, strict=True))

    def state(self):
        """Each courier's distance from its address, the time left, and the toll."""
        distances = np.abs(self._places[:, 0] - self._places[:, 1]).sum(1)
        return np.array([*distances, self._left, self._toll], np.float32)

    def step(self, actions):
        moves = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])[[actions[x] for x in self.agents]]
        here, address = self._places[:, 0], self._places[:, 1]
        here[:] = (here + moves).clip(0, self._side - 1)
        self._left -= 1
        reward = -np.abs(here - address).mean() - self._toll * (not self._left)
        each = functools.partial(dict.fromkeys, self.possible_agents)
        self.agents = self.agents if self._left else []
        return (
            self._observe(),
            each(float(reward)),
            each(not self._left),
            each(False),
            each({}),
        )


#: The cells of Connect Four, with 7 bits a column, that lie next to each other along a line.
_LINES = 1, 6, 7, 8


def search(observation, mask, generator, depth=4):
    """Connect Four: a move that wins within `depth` plies, or else any that does not lose so."""
    bits = 1 << (7 * np.arange(7) + np.arange(5, -1, -1)[:, None])
    mine, theirs = (int((bits * observation["observation"][..., k]).sum()) for k in (0, 1))
    values = {x: _value_of(mine, theirs, x, depth) for x in np.flatnonzero(mask).tolist()}
    return generator.choice([x for x, value in values.items() if value == max(values.values())])


def _value_of(mine, theirs, column, depth):
    mine |= ((mine | theirs) + (1 << 7 * column)) & (63 << 7 * column)
    if any((pairs := mine & (mine >> step)) & (pairs >> 2 * step) for step in _LINES):
        return depth
    free = [x for x in range(7) if depth > 1 and not (mine | theirs) >> (7 * x + 5) & 1]
    return -max((_value_of(theirs, mine, x, depth - 1) for x in free), default=0)
