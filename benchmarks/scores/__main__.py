"""Train the presets and the study, and rewrite the tables of docs/results.md."""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from benchmarks.paths import SCORES_PAGE
from benchmarks.scores import files, page, study, tasks
from benchmarks.scores.train import score


def main() -> None:
    known = [study.PRESET, *tasks.names()]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scores", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--only",
        nargs="+",
        choices=known,
        metavar="NAME",
        help=f"train these and keep the others' results: {', '.join(known)}",
    )
    choice.add_argument(
        "--report-only", action="store_true", help="rewrite the page from the saved results"
    )
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time")
    options = parser.parse_args()

    names = [] if options.report_only else options.only or known
    if study.PRESET in names:
        files.save(study.PRESET, study.measure(options.jobs))
    _train([name for name in names if name != study.PRESET], options.jobs)
    SCORES_PAGE.write_text(page.rewritten(SCORES_PAGE.read_text(), files.load_all()))
    print(f"Wrote {SCORES_PAGE}")


def _train(names: list[str], jobs: int) -> None:
    entries = {name: tasks.entry(name) for name in names}
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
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
