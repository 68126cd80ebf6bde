"""Runs, replay buffers and agent states of every released format open whole."""

import json
import shutil
import warnings

import optree
import pytest
from support.runs import rows

import memtape as mt
from memtape.cli.main import main
from memtape.store.checkpoint import read_checkpoint
from memtape.store.storage import FORMAT
from release.behaviour import DATA, STEPS, act, state_path
from release.cases import demonstrations

THEN = {
    f"{file.parent.name}/{name}": agents
    for file in sorted(DATA.glob("*/acted.json"))
    for name, agents in json.loads(file.read_text()).items()
}
each_agent = pytest.mark.parametrize(
    ("name", "policy"), [(name, policy) for name in THEN for policy in THEN[name]]
)


@pytest.fixture
def folder(name, tmp_path):
    return shutil.copytree(DATA / name, tmp_path / "run")


def assert_same(now, then):
    """Another CPU rounds differently."""
    assert optree.tree_leaves(now) == pytest.approx(optree.tree_leaves(then), rel=1e-4, abs=2e-5)


def resumed(folder):
    given = {"data": demonstrations()} if read_checkpoint(folder).settings.data else {}
    return mt.Run.resume(folder, **given)


@each_agent
def test_an_agent_takes_the_actions_that_it_took(name, policy, folder):
    then, agent = THEN[name][policy], mt.load(folder, policy or None, seed=7)
    assert_same(act(agent, then, False), then["sampled"])
    agent.reset()
    assert_same(act(agent, then, True), then["greedy"])


@each_agent
def test_an_agent_goes_on_from_its_saved_state(name, policy, folder):
    then, agent = THEN[name][policy], mt.load(folder, policy or None)
    agent.load_state(state_path((DATA / name).parent, name.partition("/")[2], policy))
    assert_same(act(agent, then, False, start=STEPS), then["sampled"][STEPS:])


@pytest.mark.parametrize("name", THEN)
def test_a_run_resumes_as_it_stood_and_is_rewritten_in_todays_format(name, folder):
    before = rows(folder)
    with (
        warnings.catch_warnings(action="error", category=mt.errors.Fallback),
        resumed(folder) as run,
    ):
        for policy, then in THEN[name].items():
            assert_same(act(run.agent(policy or None), then, True), then["greedy"])
        assert run.result.steps == before[-1]["steps"] and run.evaluate(2).episodes == 2
        run.train(10**6, callback=lambda _: True)
    assert rows(folder)[:-1] == before
    assert json.loads((folder / "run.json").read_text())["format"] == FORMAT
    with resumed(folder) as again:
        for policy, then in THEN[name].items():
            ours, theirs = (one.agent(policy or None) for one in (run, again))
            assert act(ours, then, True) == act(theirs, then, True)


@pytest.mark.parametrize("name", ["format-2/dqn", "format-2/dqn-windows", "format-2/sac"])
def test_a_buffer_keeps_every_step_and_gains_none(name, folder):
    with resumed(folder) as run:
        (learner,) = run._trainer.learners.values()
        assert learner.episodes.steps == rows(folder)[-1]["buffer_steps"] > 0
        assert run.iterate()["updates"] > 0


@pytest.mark.parametrize("name", ["format-2/dqn"])
def test_a_masked_dqn_gives_the_values_that_it_gave(name, folder):
    then, agent = THEN[name][""], mt.load(folder, critic=True)
    assert_same(
        [agent.value() for t in range(STEPS) if act(agent, then, True, t, t + 1)], then["values"]
    )


@pytest.mark.parametrize("name", ["format-2/best"])
def test_a_best_that_training_returns_chose_is_kept(name, folder):
    then, steps = THEN[name][""], read_checkpoint(folder, "best").state.data["tally"]["steps"]
    actions = act(mt.load(folder, checkpoint="best"), then, True)
    assert steps < rows(folder)[-1]["steps"]
    with resumed(folder) as run:
        run.train(run.result.steps + 1)
    assert act(mt.load(folder / f"checkpoints/best-{steps}.safetensors"), then, True) == actions


@pytest.mark.parametrize("name", ["format-1/cartpole"])
def test_every_file_of_a_run_still_serves(name, folder, tmp_path):
    then = THEN[name][""]
    for checkpoint in "latest", "previous", "best":
        by_name = mt.load(folder, checkpoint=checkpoint, seed=0)
        by_file = mt.load(folder / "checkpoints" / f"{checkpoint}.safetensors", seed=0)
        assert act(by_name, then, False) == act(by_file, then, False)
    assert main(["eval", str(folder), "--episodes", "2"]) == 0
    assert main(["plot", str(folder), "--metric", "kl", "--out", str(tmp_path / "kl.svg")]) == 0
    again = ["--steps", "48", "--out", str(tmp_path / "again")]
    assert main(["train", str(folder / "settings.json"), *again]) == 0
