"""Any nested spaces train with any memory and critic."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.tapes import BARE, MEMORIES, Counter, collect, column, sharpen, start
from support.worlds import Sampled

import memtape as mt


def pick(generator, options):
    return options[generator.integers(len(options))]


def draw_fixed(generator):
    shape = tuple(generator.integers(1, 4, generator.integers(3)).tolist())
    sizes, first = generator.integers(1, 5, shape or (2,)), int(generator.integers(-3, 4))
    low, high = pick(generator, [(-1, 1), (2, 7), (0, np.inf), (-np.inf, -3), (-np.inf, np.inf)])
    return pick(
        generator,
        [
            spaces.Box(low, high, shape, pick(generator, [np.float16, np.float32, np.float64])),
            spaces.Box(low, high, shape),
            spaces.Box(1, pick(generator, [4, 1000]), shape, pick(generator, [np.int16, np.int64])),
            spaces.Box(0, 1, shape, pick(generator, [np.bool_, np.uint8])),
            spaces.Discrete(sizes.flat[0], start=first),
            spaces.MultiDiscrete(sizes, start=np.full_like(sizes, first)),
            spaces.MultiBinary(shape or 3),
        ],
    )


def draw_observed(generator):
    item = draw_nested(generator, draw_fixed, 1)
    nodes, edges = (pick(generator, [spaces.Box(0, 1, (2,)), spaces.Discrete(3)]) for _ in "ne")
    shape = pick(generator, [(7, 7, 3), (2, 9, 6), (8, 8), (2, 6, 6, 3), (2, 3, 6, 6)])
    return pick(
        generator,
        [
            *(draw_fixed(generator) for _ in range(4)),
            spaces.Box(0, 255, shape, pick(generator, [np.uint8, np.float64])),
            spaces.Sequence(item, stack=pick(generator, [False, True])),
            spaces.Graph(nodes, pick(generator, [None, edges])),
        ],
    )


def draw_nested(generator, draw_leaf, depth=2):
    if not depth or generator.random() < 0.3:
        return draw_leaf(generator)
    parts = [draw_nested(generator, draw_leaf, depth - 1) for _ in range(generator.integers(1, 4))]
    return pick(
        generator, [spaces.Tuple(parts), spaces.Dict(list(zip("zab", parts, strict=False)))]
    )


@pytest.mark.parametrize(
    "seed", [*range(44), *(pytest.param(n, marks=pytest.mark.slow) for n in range(44, 440))]
)
def test_drawn_spaces_train_with_an_exact_replay(seed):
    generator = np.random.default_rng(seed)
    observed, acted = draw_nested(generator, draw_observed), draw_nested(generator, draw_fixed)
    # A list and an action may draw one key by chance, with more items than the action can name.
    model = {"previous_reward": pick(generator, [False, True]), "pointer": False}
    if generator.integers(2):
        model |= {"critic": "separate", "critic_memory": pick(generator, [None, *MEMORIES])}
    with mt.PPO(
        functools.partial(Sampled, observed, acted),
        memory=MEMORIES[seed % len(MEMORIES)],
        model=model,
        rollout={"envs": 2, "steps": pick(generator, [5, 7, "episode"])},
        ppo={"epochs": 1, "minibatches": 1, "bptt_steps": pick(generator, [None, 2])},
    ) as ppo:
        for _ in range(3):
            metrics = ppo._trainer.iterate()
            assert metrics["replay_error"] < 1e-4 and metrics["gradient_norm"] > 0
        observed.seed(seed)
        assert ppo.agent().act(observed.sample()) in acted


LARGE = spaces.Tuple([spaces.Box(0, 1, (200, 200, 5)), spaces.Box(-1, 1, (12, 3))])


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_large_frame_beside_a_table_trains_with_every_memory(memory):
    env = functools.partial(Sampled, LARGE, lengths=(3, 3))
    trainer = sharpen(start(env, 1, 2, memory=memory, model={"previous_reward": True}))
    assert max(trainer.iterate()["replay_error"] for _ in range(2)) < 1e-4


def test_an_encoder_sees_intact_frames():
    episodes, seen = [], []

    class Watcher(mt.Encoder):
        output_size = 36 + 2 + 1

        def forward(self, features, observation, views):
            seen.append(observation)
            return features

    env = functools.partial(Sampled, LARGE, lengths=(9, 9), episodes=episodes)
    start(env, 1, 3, model={"encoder": Watcher, "previous_reward": True}).iterate()
    *acting, _, learning = seen
    for part in range(2):
        expected = np.stack([observation[part] for observation in episodes[0]["observation"][:3]])
        np.testing.assert_array_equal(torch.cat([rows[part] for rows in acting]), expected)
        np.testing.assert_array_equal(learning[part], expected)


@pytest.mark.parametrize(
    ("space", "width"),
    [
        (spaces.Dict({key: spaces.Box(-1, 1, (2,)) for key in "abc"}), 6),
        (spaces.Tuple([spaces.Discrete(3, start=5), spaces.MultiDiscrete([2, 4])]), 9),
        (spaces.Tuple([spaces.Discrete(3), spaces.Box(-np.inf, np.inf, (2, 2))]), 7),
    ],
)
def test_the_input_at_t_is_the_action_and_reward_of_the_step_before(space, width):
    episodes, model = [], BARE | {"previous_action": True, "previous_reward": True}
    env = functools.partial(Sampled, spaces.Box(0, 1, (1,)), space, (6, 6), episodes)
    trainer = start(env, 1, 12, memory=Counter, model=model)
    trainer.iterate()
    expected = []
    for log in episodes[:2]:
        pairs = zip(log["action"][:5], log["reward"], strict=False)
        expected += [np.zeros(width + 1), *([*spaces.flatten(space, a), r] for a, r in pairs)]
    calls = [y[:, 1:-1].numpy() for y, _ in trainer.policies["default"].actor.memory.calls]
    np.testing.assert_allclose(np.concatenate(calls[:12]), expected, atol=1e-6)
    np.testing.assert_allclose(np.sort(calls[-1], 0), np.sort(expected, 0), atol=1e-6)


def test_images_stay_bytes_and_sets_stay_unpadded_on_the_tape():
    episodes = []
    space = spaces.Dict(
        image=spaces.Box(0, 255, (9, 9, 3), np.uint8), items=spaces.Sequence(spaces.Discrete(3))
    )
    (tape,) = collect(start(functools.partial(Sampled, space, None, (9, 9), episodes), 1))
    seen = episodes[0]["observation"][:8]
    assert column([tape], "observation.image").dtype == np.uint8
    items = tape.columns["inputs"]["observation.items"].values
    assert items.argmax(1).tolist() == [item for one in seen for item in one["items"]]
