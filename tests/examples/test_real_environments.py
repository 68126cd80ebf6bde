"""The examples of many agents, images and views: small by default, whole with `-m slow`."""

import importlib
from pathlib import Path

import pytest
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import parallel_api_test

pytestmark = pytest.mark.filterwarnings("error::memtape.errors.Diagnostic")
every_seed = pytest.mark.parametrize("seed", range(3))


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module


def test_three_agents(example):
    module = example("three_agents")
    parallel_api_test(module.GoHome(), 20)
    for memory in ("lstm", "none"):
        assert 0 < module.main(memory, steps=1000) < 0.4


def test_image_recall(example):
    module = example("image_recall")
    check_env(module.ImageRecall(), skip_render_check=True)
    for memory in ("gru", "none"):
        assert module.main(memory, steps=700) == pytest.approx(0.2, abs=0.05)


def test_image_recall_with_2704_features_and_a_gru_of_that_size(example):
    assert 0 <= example("image_recall").main(steps=24, wide=True, envs=1) <= 1


@pytest.mark.parametrize("views", [True, False])
def test_pendulum_views(example, views):
    assert -2000 < example("pendulum_views").main(views, steps=2000, episodes=1) < -250


@pytest.mark.slow
@every_seed
def test_three_agents_go_home_only_with_memory(example, seed):
    main = example("three_agents").main
    assert main("lstm", seed) > 0.9 and main("none", seed) < 0.4


@pytest.mark.slow
@every_seed
def test_a_gru_closes_half_the_gap_on_images(example, seed):
    main = example("image_recall").main
    assert main("gru", seed) >= (main("none", seed) + 1) / 2


@pytest.mark.slow
@every_seed
def test_views_swing_the_pendulum_up(example, seed):
    main = example("pendulum_views").main
    assert main(True, seed) > -250 > main(False, seed)
