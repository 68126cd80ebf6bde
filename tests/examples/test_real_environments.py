"""The examples of many agents, images and views: small by default, whole with `-m slow`."""

import warnings

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import parallel_api_test

from memtape.run.advice import Advice

pytestmark = pytest.mark.filterwarnings("error::memtape.errors.Diagnostic")
every_seed = pytest.mark.parametrize("seed", range(3))


def control(main, *args):
    """A run without memory is meant not to learn, and may say so."""
    with warnings.catch_warnings(action="ignore", category=Advice):
        return main(*args)


def test_three_agents(example):
    module = example("three_agents")
    parallel_api_test(module.GoHome(), 20)
    assert module.main("lstm", steps=25_000) > 0.6  # Guessing scores 1/6.


def test_the_first_image_alone_gives_every_answer(example):
    env = example("image_recall").ImageRecall()
    check_env(env, skip_render_check=True)
    for seed in range(20):
        image, _ = env.reset(seed=seed)
        lit = (image == 255).any(-1)
        row, column = lit.all(1).argmax(), lit.all(0).argmax()
        *colour, opaque = image[row, column]
        answer = [row, column, example("image_recall").COLOURS.tolist().index(colour), opaque > 0]
        steps = [env.step(np.array(answer)) for _ in range(4)]
        assert sum(step[1] for step in steps) == pytest.approx(1)
        assert steps[-1][2] and max(step[0].max() for step in steps) < 32


@pytest.mark.parametrize("memory", ["gru", "none"])
def test_image_recall(example, learns, memory):
    example("image_recall").main(memory, steps=700)


@pytest.mark.slow
def test_image_recall_with_2704_features_and_a_gru_of_that_size(example, learns):
    example("image_recall").main(steps=24, wide=True, envs=1)
    assert max(weight.numel() for weight in learns[0].policy.parameters()) >= 3 * 2704**2


@pytest.mark.parametrize("views", [True, False])
def test_pendulum_with_views_and_without(example, learns, views):
    example("pendulum_views").main(views, steps=2000, episodes=1)


@pytest.mark.slow
@every_seed
def test_three_agents_go_home_only_with_memory(example, seed):
    main = example("three_agents").main
    assert main("lstm", seed) > 0.9 and main("none", seed) < 0.4


@pytest.mark.slow
@every_seed
def test_a_gru_closes_half_the_gap_on_images(example, seed):
    main = example("image_recall").main
    assert main("gru", seed) >= (control(main, "none", seed) + 1) / 2


@pytest.mark.slow
@every_seed
def test_views_swing_the_pendulum_up(example, seed):
    main = example("pendulum_views").main
    assert main(True, seed) > -250 > control(main, False, seed)
