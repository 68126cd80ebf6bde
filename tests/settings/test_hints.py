"""A hint for an unknown setting can be typed as it stands, and then sets the right thing."""

import functools
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import yaml
from support.runs import command

import memtape as mt
from memtape.settings.hints import meant
from memtape.settings.resolve import resolve

CASES = [
    ("n_steps", 7, "rollout.steps"),
    ("n_envs", 7, "rollout.envs"),
    ("learning_rate", 0.25, "ppo.lr"),
    ("gamma", 0.25, "ppo.gamma"),
    ("ent_coef", 0.25, "ppo.entropy"),
    ("batch_size", 7, "ppo.minibatch_steps"),
    ("num_sgd_iter", 7, "ppo.epochs"),
    ("clip_coef", 0.25, "ppo.clip"),
    ("total_timesteps", 7, "steps"),
    ("lstm_hidden_size", 7, "memory.size"),
    ("norm_obs", False, "model.normalize"),
]
each_case = pytest.mark.parametrize(("key", "value", "target"), CASES)


def refusal(**values):
    with pytest.raises(mt.Error) as error:
        resolve({"env": "a"} | values)
    return str(error.value)


def value_at(target, values):
    return functools.reduce(getattr, target.split("."), resolve({"env": "a"} | values))


@each_case
def test_a_keyword_gets_a_keyword(key, value, target):
    for given in ({key: value}, {"eval": {key: value}}):
        typed = refusal(**given).partition("Write ")[2]
        assert value_at(target, eval(f"dict({typed})")) == value


@each_case
def test_a_flag_gets_a_flag_and_a_file_gets_a_line(key, value, target, capsys, tmp_path):
    text = str(value).lower()
    typed = command(capsys, f"train --env a --{key.replace('_', '-')}={text}")[2].split("Write ")[1]
    assert shlex.split(typed) == [f"--{target.replace('_', '-')}", text]

    (tmp_path / "a.toml").write_text(f"{key} = {text}")
    typed = command(capsys, "train --env a", tmp_path / "a.toml")[2].split("Write ")[1]
    line, section = re.match(r"(.*) (?:under (\[.*\])|before any section)", typed).groups("")
    assert value_at(target, tomllib.loads(f"{section}\n{line}")) == value

    (tmp_path / "a.yaml").write_text(f"{key}: {text}")
    typed = command(capsys, "train --env a", tmp_path / "a.yaml")[2].split("Write ")[1]
    assert value_at(target, yaml.safe_load(typed)) == value


def test_a_hint_suits_the_algorithm_and_the_policy():
    assert "Write bc={'lr': 0.1}" in refusal(algorithm="bc", learning_rate=0.1)
    assert "bc has nothing like it, unlike ppo" in refusal(algorithm="bc", ent_coef=0.1)
    assert "Write dqn={'batch_steps': 8}" in refusal(algorithm="dqn", batch_size=8)
    assert "Write sac={'target_entropy': ...}" in refusal(algorithm="sac", ent_coef=0.1)
    given = {"red": {"lstm_cell_size": 7}}
    assert "policies={'red': {'memory': {'size': 7}}}" in refusal(policies=given)


def test_a_value_of_another_meaning_is_not_repeated():
    assert "Write eval={'every_steps': ...}; it counts" in refusal(eval_freq=10)
    assert "memory.size" in refusal(policy_kwargs={"net_arch": [64]})
    assert "train(out=DIR)" in refusal(tensorboard_log="logs")


def test_the_page_for_users_of_stable_baselines3_agrees():
    page = (Path(__file__).parents[2] / "docs" / "stable-baselines3.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| `(\w+\.\w+)` \|", page.partition("## Settings")[2], re.M)
    assert len(rows) > 10 and [(key, meant(key, "ppo")[0]) for key, _ in rows] == rows
