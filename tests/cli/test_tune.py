import json
import os
import sys
from pathlib import Path

import pytest
import yaml
from support.runs import SMALL_FLAGS, Counter, command

from memtape.analysis import compare, tune
from memtape.settings.ranges import Span, parse_ranges, usual_ranges
from memtape.settings.resolve import resolve
from memtape.settings.sections import ALGORITHMS

#: The score is 5 times `pay`, whatever is learned.
PAID = "--algorithm ppo --env support.runs:Counter --rollout.envs 2 --rollout.steps 8"
PAID += " --ppo.epochs 1 --steps 80"
SEARCH = f"tune {PAID} --memory none --episodes 2 --seeds 2 --out t --json"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def in_process(monkeypatch):
    """Spares the start of processes. The list that it gives counts down iterations to a stop."""
    left = [10**9]

    def stopping(metrics):
        left[0] -= 1
        return left[0] < 0

    def run_jobs(jobs, processes, progress, train=compare._train):
        outcomes = [train(job, stopping) for job in jobs if left[0] >= 0]
        if left[0] < 0:
            raise KeyboardInterrupt
        return outcomes

    monkeypatch.setattr(compare, "run_jobs", run_jobs)
    monkeypatch.setattr(tune, "run_jobs", run_jobs)
    return left


def test_a_search_is_stopped_resumed_pruned_and_checked(capsys, in_process):
    words = f"{SEARCH} --trials 10 --range env-args.pay=1.5..3"
    in_process[0] = 12
    assert command(capsys, words)[0] == 130
    study = tune.Search({}, {}, 0, Path("t")).study()
    before = [trial.params for trial in study.trials]
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "COMPLETE", "RUNNING"]

    in_process[0] = 10**9
    found = json.loads(command(capsys, words)[1])
    tried = [trial.params for trial in study.trials]
    assert tried[:4] == [*before, before[2]] and len(tried) == 11
    pay = found["best"]["env_args.pay"]
    assert pay == pytest.approx(max(one["env_args.pay"] for one in tried), abs=0.005)
    assert found["trials"] == 10 and found["pruned"] > 0
    assert found["check"] == {"tuned": [pytest.approx(5 * pay)] * 2, "untuned": [5, 5]}
    assert {path.name for path in Path("t/check").glob("*/*")} == {"seed-1", "seed-2"}
    trained = json.loads(command(capsys, "train t/best.yaml --json")[1])
    assert trained["mean_return"] == pytest.approx(5 * pay)

    assert json.loads(command(capsys, words)[1]) == found and len(study.trials) == 11
    assert "another `ranges`" in command(capsys, f"{SEARCH} --range env-args.pay=1,2")[2]


def test_ranges_come_from_a_file_and_each_memory_gets_its_own_keys(capsys, in_process):
    Path("a.toml").write_text(
        '[ranges]\nmemory = ["none", "gru"]\n"memory.size" = "4..8"\nmodel.encoder = [[4], [4, 4]]'
    )
    status, out, err = command(capsys, f"tune a.toml {PAID} --trials 4 --seeds 1 --episodes 1")
    assert status == 0 and "failed" not in err and "did no better there" in out
    best = yaml.safe_load(Path("runs/tune-Counter/best.yaml").read_text())
    assert "ranges" not in best and resolve(best).model.encoder in ([4], [4, 4])


def test_a_failed_trial_is_reported_and_the_others_count(capsys, in_process):
    status, out, err = command(capsys, f"{SEARCH} --trials 6 --range env_args.fail_after=3,null")
    assert status == 0 and "gears jammed" in err
    assert json.loads(out)["best"] == {"env_args.fail_after": None}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_algorithm_has_default_ranges(algorithm):
    values = {"env": "a", "algorithm": algorithm} | ({"data": "b"} if algorithm == "bc" else {})
    ranges = parse_ranges(usual_ranges(resolve(values), {"memory.size"}), values)
    assert ranges[f"{algorithm}.lr"] == Span(1e-4, 1e-2, False) and "memory.size" not in ranges


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--range ppo.lrr=1..2", "ppo.lrr, which is no setting; did you mean 'ppo.lr'"),
        ("--range ent_coef=0..1", "did you mean 'ppo.entropy'"),
        ("--range ppo.lr=2..1", "give LOW..HIGH"),
        ("--range ppo.lr", "give LOW..HIGH"),
        ("--range ppo.lr=0..inf", "give LOW..HIGH"),
        ("--range ppo.gamma=0.5..2", "with ppo.gamma = 2.0: ppo.gamma"),
        ("--range ppo.minibatches=1.5..3", "Expected int"),
        ("--range bc.lr=0.1,0.2", "would be ignored"),
        ("--range memory=gru,lstm --range memory.window=4,8", "memory.window would be ignored"),
        ("--range ppo.epochs=1..3", "--ppo.epochs would be ignored"),
        ("--range seed=1..3", "the same in every trial"),
        ("--trials 0", "count from 1"),
    ],
)
def test_a_bad_search_is_refused_before_it_begins(flags, message, capsys):
    status, _, err = command(capsys, f"tune {SMALL_FLAGS} {flags}")
    assert status == 2 and message in err and not Path("runs").exists()


@pytest.mark.slow
def test_processes_share_a_search_that_beats_bad_settings(capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    Path("a.toml").write_text('env = "memtape/CueRecall-v0"\nenv_args.length = 3\nppo.lr = 1e-6')
    found = json.loads(command(capsys, "tune a.toml --steps 40000 --trials 8 --jobs 2 --json")[1])
    assert min(found["check"]["tuned"]) > 0.9 and max(found["check"]["untuned"]) < 0.6


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", sorted(set(ALGORITHMS) - {"ppo"}))
def test_every_learner_is_tuned_filmed_and_plotted(algorithm, capsys, in_process):
    env = "--env Pendulum-v1 --env-args.max-episode-steps 8"
    env = env if algorithm == "sac" else "--env memtape/CueRecall-v0 --env-args.length 4"
    if algorithm == "bc":
        command(capsys, f"train {env} --steps 1 --out teacher")
        command(capsys, "record teacher --episodes 20 --out data")
        env += " --data data"
    sizes = "--steps 640 --trials 2 --seeds 1 --episodes 2 --memory.size 8"
    for line in (
        f"tune --algorithm {algorithm} {env} {sizes} --out t",
        "eval t/check/untuned/seed-1 --episodes 2 --video a.gif",
        "plot t/check --metric mean_return,*loss",
    ):
        status, _, err = command(capsys, line)
        assert status == 0 and "failed" not in err, err


class Named(Counter):
    def __init__(self, name, **args):
        assert isinstance(name, str)
        super().__init__(**args)


def test_text_that_looks_like_a_number_stays_text_in_the_best_settings(capsys, in_process):
    Path("a.toml").write_text('[env_args]\nname = "1e3"')
    flags = f"--env {__name__}:Named --trials 1 --range env_args.pay=1,2"
    assert command(capsys, f"{SEARCH.replace('tune', 'tune a.toml')} {flags}")[0] == 0
    assert command(capsys, "train t/best.yaml")[0] == 0
