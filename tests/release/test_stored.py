"""Runs and agent states of format 1 open whole, and a seed gives the run that it gave."""

import json
import shutil

import pytest

import memtape as mt
from memtape.cli.main import main
from release.behaviour import DATA, STEPS, act, assert_holds, go_on, read, train
from release.cases import STORED, TRAINED

THEN = read("stored")
# Another CPU rounds differently, and each update widens the gap.
ACTING, LEARNING = {"rel": 1e-4, "abs": 2e-5}, {"rel": 5e-3, "abs": 2e-4}
each_agent = pytest.mark.parametrize(
    ("name", "policy"), [(name, policy) for name in THEN for policy in THEN[name]["agents"]]
)


@pytest.fixture
def folder(name, tmp_path):
    return shutil.copytree(DATA / "format-1" / name, tmp_path / name)


@each_agent
def test_an_agent_takes_the_actions_that_it_took(name, policy, folder):
    then, agent = THEN[name]["agents"][policy], mt.load(folder, policy or None, seed=7)
    assert_holds(act(agent, then, False), then["sampled"], "sampled", **ACTING)
    agent.reset()
    assert_holds(act(agent, then, True), then["greedy"], "greedy", **ACTING)


@each_agent
def test_an_agent_goes_on_from_its_saved_state(name, policy, folder):
    then, agent = THEN[name]["agents"][policy], mt.load(folder, policy or None)
    agent.load_state(DATA / "states" / f"{name}{policy and '-'}{policy}.safetensors")
    assert_holds(act(agent, then, False, start=STEPS), then["sampled"][STEPS:], **ACTING)


@pytest.mark.parametrize("name", THEN)
def test_a_run_evaluates_and_resumes_as_it_did(name, folder):
    assert_holds(go_on(folder), THEN[name]["resumed"], **LEARNING)
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["iteration"] for line in lines] == [1, 2, 3]
    for policy in THEN[name]["agents"]:
        mt.load(folder, policy or None)


@pytest.mark.parametrize("name", ["cartpole"])
def test_every_file_of_a_run_still_serves(name, folder, tmp_path):
    then = THEN[name]["agents"][""]
    for checkpoint in "latest", "previous", "best":
        by_name = mt.load(folder, checkpoint=checkpoint, seed=0)
        by_file = mt.load(folder / "checkpoints" / f"{checkpoint}.safetensors", seed=0)
        assert act(by_name, then, False) == act(by_file, then, False)
    assert main(["eval", str(folder), "--episodes", "2"]) == 0
    assert main(["plot", str(folder), "--metric", "kl", "--out", str(tmp_path / "kl.svg")]) == 0
    again = ["--steps", "48", "--out", str(tmp_path / "again")]
    assert main(["train", str(folder / "settings.json"), *again]) == 0
    first = json.loads((tmp_path / "again" / "metrics.jsonl").read_text())
    steady = {key: value for key, value in THEN[name]["first"][0].items() if value != "any"}
    assert_holds(first, steady, **LEARNING)


@pytest.mark.parametrize("name", [*STORED, *TRAINED])
def test_a_seed_gives_the_metrics_that_it_gave(name):
    then = THEN[name]["first"] if name in STORED else read("trained")[name]
    with mt.PPO(**(STORED | TRAINED)[name]) as run:
        assert_holds(train(run, len(then)), then, **LEARNING)
