"""Measure whatever has no result yet, and rewrite the tables of docs/results.md.

It can be stopped at any time, and goes on from there.
"""

import argparse
import itertools
import multiprocessing
import os
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed

from benchmarks.paths import SCORES_PAGE, SCORES_TABLES
from benchmarks.report import headlines
from benchmarks.scores import auto, auto_page, files, page, plan, study, tasks
from benchmarks.scores.train import score


def main() -> None:
    known = ["auto", study.PRESET, *tasks.names()]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scores", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--only",
        nargs="+",
        choices=[*known, "hold-out"],
        metavar="NAME",
        help=f"go on with auto or its hold-out, or train one again: {', '.join(known[1:])}",
    )
    choice.add_argument(
        "--report-only", action="store_true", help="rewrite the page from the saved results"
    )
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time")
    options = parser.parse_args()

    saved = files.load_all()
    names = [] if options.report_only else options.only or [n for n in known if n not in saved]
    pool = ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"))
    try:
        if study.PRESET in names:
            files.save(study.PRESET, study.measure(options.jobs))
        _train([name for name in names if name in tasks.names()], pool)
        if "auto" in names:
            _measure([auto.SPEED, auto.VIEW_SPEED, *plan.jobs()], pool)
        if "hold-out" in names:
            _measure(plan.hold_out(), pool)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        results = auto.load()
        text = page.rewritten(SCORES_TABLES.read_text(), files.load_all(), results)
        SCORES_TABLES.write_text(auto_page.with_tables(text, results))
        SCORES_PAGE.write_text(auto_page.rewritten(SCORES_PAGE.read_text(), results))
        auto_page.plot(results, SCORES_PAGE.parent / "images" / "auto.png")
        headlines.write()
        print(f"Wrote {SCORES_PAGE}")


def _measure(planned: list[plan.Job], pool: Executor) -> None:
    done = auto.load()
    left = [job for job in planned if job not in done]
    # A stage resumes the one before, so two stages never run at once.
    for _, jobs in itertools.groupby(left, lambda job: job.steps):
        pending = {pool.submit(auto.measure, job): job for job in jobs}
        for future in as_completed(pending):
            auto.append(pending[future], future.result())
            print(pending[future], future.result(), flush=True)


def _train(names: list[str], pool: Executor) -> None:
    entries = {name: tasks.entry(name) for name in names}
    pending = {
        name: [pool.submit(score, entry, seed) for seed in entry.seeds]
        for name, entry in entries.items()
    }
    for name, entry in entries.items():
        runs = [future.result() for future in pending[name]]
        files.save(name, {"settings": entry.settings, "episodes": entry.episodes, "runs": runs})
        print(name, *(run["greedy"] for run in runs), flush=True)


if __name__ == "__main__":
    main()
