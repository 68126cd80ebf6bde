"""Small grids are read cell by cell."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.runs import small
from support.worlds import Sampled

import memtape as mt
from memtape.kernels import jit

BOARDS = {
    "codes": spaces.Box(0, 4, (7, 5, 3), np.uint8),
    "bytes": spaces.Box(0, 255, (6, 6), np.uint8),
    "signs": spaces.Box(-1, 1, (2, 6, 7), np.int8),
    "planes": spaces.Box(0, 1, (10, 10, 4), bool),
    "numbers": spaces.Box(-3, 9, (5, 5, 2), np.float64),
    "marks": spaces.Box(0, 3, (2, 6, 5, 1), np.uint8),
    "shares": spaces.Box(0, 1, (3, 5, 6)),
    "frames": spaces.Box(0, 2, (2, 5, 5, 3), np.uint8),
}


def run_on(space, memory="none", **model):
    return small(memory, functools.partial(Sampled, space), model=model)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("name", BOARDS)
def test_the_kernel_gives_the_plain_features(name, normalize):
    run = run_on(space := BOARDS[name], normalize=normalize, previous_action=False)
    run.train(32)
    space.seed(0)
    policy, seen = run.policy, [space.sample() for _ in range(5)]
    inputs = policy.observations.from_list([*seen, np.ones_like(seen[0])])
    inputs = {key: torch.as_tensor(x) for key, x in inputs.items()}
    found, _ = policy.actor.encoder_input(inputs, policy.scaler)
    with jit.eager():
        plain, _ = policy.actor.encoder_input(inputs, policy.scaler)
    unused = plain.shape[1] - found.shape[1]
    torch.testing.assert_close(
        torch.nn.functional.pad(found, (0, unused)), plain, atol=1e-4, rtol=1e-4
    )
    assert not policy.actor.embedders


def test_a_marked_cell_shows_alike_anywhere_and_its_centre_says_where():
    policy = run_on(spaces.Box(0, 3, (9, 9), np.uint8)).policy
    boards = torch.zeros(2, 9, 9, dtype=torch.uint8)
    boards[0, 0, 8] = boards[1, 4, 2] = 2
    planes = policy.actor.boards[0].features(boards, policy.scaler)[:, -3 * 103 :].view(2, 3, -1)
    assert planes[:, :, -2].tolist() == [[0, 1, 0]] * 2
    torch.testing.assert_close(
        planes[:, 1, -4:-2], torch.tensor([[-8.0, 8], [0, -4]]), atol=0.01, rtol=0
    )


@pytest.mark.parametrize("memory", ["gru", "stack+gru"])
def test_the_encoders_input_grows_as_planes_are_taken(memory):
    run = run_on(spaces.Box(0, 255, (7, 7, 3), np.uint8), memory=memory)
    trunk, sizes = run.policy.actor, []
    for _ in range(2):
        sizes.append(trunk.input_size)
        assert run.iterate()["replay_error"] < 1e-4
    assert sizes[0] < sizes[1] <= trunk.encoder[0].in_features


def test_a_pair_of_marks_shows_alike_anywhere():
    policy = run_on(spaces.Box(0, 2, (9, 9), np.uint8)).policy
    boards = torch.zeros(3, 9, 9, dtype=torch.uint8)
    boards[0, 0, :2] = boards[1, 7, 5:7] = torch.tensor([1, 2])
    boards[2, 7, 5:7] = torch.tensor([2, 1])
    before_the_planes = policy.actor.boards[0].features(boards, policy.scaler)[:, : -2 * 103]
    pairs = before_the_planes[:, -25:].view(3, 5, 5)
    assert pairs.nonzero().tolist() == [[0, 2, 3], [1, 2, 3], [2, 2, 1]]


def test_the_planes_of_bytes_go_to_the_codes_that_are_seen_and_stay_theirs():
    (board,) = run_on(spaces.Box(0, 255, (5, 5, 3), np.uint8)).policy.actor.boards
    x = torch.zeros(1, 5, 5, 3, dtype=torch.uint8)
    x[0, 0, 0] = torch.tensor([9, 200, 2])
    board.update(x, lambda counts: counts)
    assert (board.places >= 0).nonzero().tolist() == [[0, 8], [2, 1]]
    board.update(torch.arange(75).view(1, 5, 5, 3) % 16, lambda counts: counts)
    assert (board.places[0, 8], board.places[2, 1]) == (0, 1)
    assert board.places[board.places >= 0].sort().values.tolist() == list(range(14))


@pytest.mark.parametrize(
    ("space", "model"),
    [
        (spaces.Box(0, 1, (20, 20, 1)), {}),
        (spaces.Box(0, 255, (19, 19, 8), np.uint8), {}),
        (BOARDS["codes"], {"boards": False}),
        (BOARDS["codes"], {"encoder": []}),
    ],
)
def test_larger_images_and_the_setting_get_convolutions(space, model):
    actor = run_on(space, **model).policy.actor
    assert len(actor.embedders) == 1 and not actor.boards


@pytest.mark.parametrize("name", ["bytes", "marks"])
def test_a_stack_of_boards_is_replayed_and_exported(name, tmp_path):
    run = run_on(BOARDS[name], {"kind": "stack", "frames": 2})
    run.train(64)
    assert run.metrics["replay_error"] < 1e-4
    run.agent().export(tmp_path / "policy.onnx")  # It compares the two.


class Reach(gym.Env):
    observation_space, action_space = spaces.Box(0, 2, (11, 11), np.uint8), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.place, self.goal), self.left = self.np_random.integers(11, size=(2, 2)), 30
        return self.observe(), {}

    def observe(self):
        board = np.zeros((11, 11), np.uint8)
        board[*self.goal], board[*self.place] = 2, 1
        return board

    def step(self, action):
        self.place = (self.place + [(0, 1), (1, 0), (0, -1), (-1, 0)][action]).clip(0, 10)
        self.left, found = self.left - 1, bool((self.place == self.goal).all())
        return self.observe(), float(found), found, not self.left, {}


@pytest.mark.slow
def test_auto_walks_to_a_mark_anywhere():
    (run := mt.Auto(Reach)).train(240_000)
    assert run.evaluate(100).mean_return > 0.9
