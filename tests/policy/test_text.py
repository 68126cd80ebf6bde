"""Text among the observations."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import memtape as mt
from memtape.spaces.text import MOST_WORDS, codes_of

COLOURS = "red", "green", "blue"


class Told(gym.Env):
    """Name the row that holds the colour which the text asks for first."""

    observation_space = spaces.Dict(board=spaces.Box(0, 3, (5, 5), np.uint8), text=spaces.Text(40))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        board, rows = np.zeros((5, 5), np.uint8), self.np_random.permutation(3)
        board[rows, 2], (wanted, other, _) = [1, 2, 3], self.np_random.permutation(3)
        self.right = rows[wanted]
        self.seen = {"board": board, "text": f"{COLOURS[wanted]}, and not {COLOURS[other]}"}
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.right), True, False, {}


def test_text_steers_by_its_words_and_their_order_and_a_new_word_is_harmless(tmp_path):
    settings = {"rollout": {"envs": 64, "steps": 4}, "ppo": {"minibatch_steps": 64}, "threads": 1}
    run = mt.Auto(Told, memory="none", **settings)
    run.train(8000, out=tmp_path)
    agent, env, right = mt.load(tmp_path), Told(), []
    for seed in range(100):
        seen, _ = env.reset(seed=seed)
        for text in seen["text"], seen["text"].upper().replace("AND", "AND SURELY"):
            agent.reset()
            right.append(agent.act(seen | {"text": text}) == env.right)
    assert min(np.mean(right[::2]), np.mean(right[1::2])) > 0.9


def test_words_are_split_alike_in_any_case_spacing_and_script():
    assert codes_of("Go  to\nthe BALL!").tolist() == codes_of("go to the ball !").tolist()
    assert [len(codes_of(x)) for x in ("", " ", "größe_2", "赤いボール", "\ud800")] == [
        0,
        0,
        1,
        5,
        1,
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (7, "is a int; make it a str"),
        ("a " * (MOST_WORDS + 1), "past the limit of 1,024 words"),
        ("a" * 10**7, "past the limit of 1,024 words and 65,536 characters"),
    ],
    ids=["number", "words", "characters"],
)
def test_bad_text_is_refused(text, message):
    with pytest.raises(mt.Error, match=message):
        mt.PPO(Told).agent().act(Told().reset(seed=0)[0] | {"text": text})


@pytest.mark.parametrize("processes", [0, 1])
def test_a_mission_needs_no_setting_and_no_environment_to_load(processes, tmp_path):
    rollout = {"envs": 2, "steps": 16, "processes": processes}
    with mt.PPO("minigrid:BabyAI-GoToLocal-v0", rollout=rollout, threads=1) as run:
        run.train(64, out=tmp_path)
    agent, (seen, _) = mt.load(tmp_path), gym.make("BabyAI-GoToLocal-v0").reset(seed=0)
    found = []
    for mission in seen["mission"], "":
        agent.reset()
        agent.act(seen | {"mission": mission})
        found.append(agent.probabilities())
    assert not np.array_equal(*found)
