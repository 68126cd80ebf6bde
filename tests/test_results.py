"""The results page says what the result files say, and those come from today's presets."""

import pytest

import memtape as mt
from benchmarks.paths import SCORES_PAGE, SCORES_TABLES
from benchmarks.scores import auto, auto_page, families, files, page, plan, study, tasks
from benchmarks.scores.train import PUBLISHED_BATCH, best_batch, score

RESULTS, AUTO = files.load_all(), auto.load()


def test_the_page_is_built_from_the_result_files():
    text = SCORES_TABLES.read_text()
    assert auto_page.with_tables(text, AUTO) == text != auto_page.with_tables(text, {})
    assert page.rewritten(text, RESULTS, AUTO) == text != page.rewritten(text, {}, AUTO)
    text = SCORES_PAGE.read_text()
    assert auto_page.rewritten(text, AUTO) == text != auto_page.rewritten(text, {})


def test_every_result_of_auto_is_of_a_planned_job_with_todays_settings():
    assert len(AUTO) == len(auto.RESULTS.read_text().splitlines())
    assert AUTO.keys() <= {auto.SPEED, auto.VIEW_SPEED, *plan.jobs(), *plan.hold_out()}
    assert len(plan.PUBLISHED) == 39 and not any(job.task in plan.HOLD_OUT for job in plan.jobs())


def test_a_mean_is_given_only_for_all_tasks():
    results = {plan.Job(task, "auto", 0, plan.STAGES[0]): {"greedy": 1} for task in plan.PUBLISHED}
    assert "**1.000**" in auto_page.means(results)
    results.popitem()
    assert "**" not in auto_page.means(results)


def test_gains_are_over_random_play_and_need_every_run():
    returns = {"auto": 30, "ppo": 10, "random": -10}
    results = {
        plan.Job(task, learner, seed, plan.family_steps(task)): {"greedy": value + seed}
        for task in plan.CONTROL
        for learner, value in returns.items()
        for seed in (0, 1)
    }
    assert families.gains(results) == dict.fromkeys(plan.CONTROL, 2)
    results.popitem()
    assert families.gains(results) == {}


def test_a_score_is_the_same_when_an_earlier_stage_was_run_before(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "STAGES", (1, 5000))
    early, late = (plan.Job("HigherLowerEasy", "ppo", 0, steps) for steps in plan.STAGES)
    monkeypatch.setattr(auto, "EPISODES", 8)
    auto.append(early, auto.measure(early, tmp_path / "stopped"), tmp_path / "results")
    assert list(auto.load(tmp_path / "results")) == [early]
    found = auto.measure(late, tmp_path / "stopped")
    whole = auto.measure(late, tmp_path / "whole")
    assert found["greedy"] == whole["greedy"] and found["trained"] == whole["trained"] == 8192


@pytest.mark.parametrize("name", tasks.names())
def test_each_result_has_the_settings_and_seeds_of_its_entry(name):
    result = RESULTS[name]
    seeds = tuple(run["seed"] for run in result["runs"])
    assert tasks.Entry(result["settings"], result["episodes"], seeds) == tasks.entry(name)


def test_the_study_has_the_settings_of_its_preset():
    assert RESULTS[study.PRESET]["settings"] == mt.preset(study.PRESET)


def test_mmer_is_the_best_whole_batch():
    returns = [None, 0.2, 0.9, 0.1, 0.3, 0.3, 1.0]
    rows = [
        {"steps": (i + 1) * PUBLISHED_BATCH // 2, "mean_return": r} for i, r in enumerate(returns)
    ]
    assert best_batch(rows) == 0.5


def test_a_score_is_greedy_and_mmer_is_from_training():
    settings = {"env": "memtape/CueRecall-v0", "env_args": {"length": 1}, "steps": 8192}
    found = score(tasks.Entry(settings, 50, (0,)), 0)
    assert found["steps"] == 8192 and found["greedy"] == 1 and 0.2 < found["mmer"] < 0.9


def test_every_ablation_changes_the_settings():
    assert all(plain.settings() != changed.settings() for plain, changed in plan.ablation_pairs())
