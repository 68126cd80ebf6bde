"""Measure memtape beside its peers, and rewrite results/speed.md and the manual's figures."""

import argparse
import sys
import time

from benchmarks import peers_venv, results
from benchmarks.groups import GROUPS
from benchmarks.launch import RunnerError
from benchmarks.paths import PAGE, RESULTS
from benchmarks.report import headlines, page


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--only",
        nargs="+",
        choices=list(GROUPS),
        metavar="NAME",
        help=f"measure these groups and keep the others' results: {', '.join(GROUPS)}",
    )
    choice.add_argument(
        "--report-only", action="store_true", help="rewrite the page from the saved results"
    )
    options = parser.parse_args()

    failed = []
    if not options.report_only:
        if sys.platform != "linux":
            parser.error("measuring needs Linux, to pin processes and read their peak memory")
        names = options.only or list(GROUPS)
        if set(names) - {"own", "release", "cores", "precision", "horizon", "items"}:  # No peers.
            peers_venv.build()
        failed = [name for name in names if not _measure(name)]

    if runs := page.saved():
        page.write(runs, PAGE)
        headlines.write()
    print(f"Wrote {PAGE}" if runs else f"No results in {RESULTS} to report")
    if failed:
        print(f"Failed, and any earlier results kept: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed or not runs else 0


def _measure(name: str) -> bool:
    """Measure and save one group. A failure is printed, so that the other groups still run."""
    print(name, flush=True)
    start = time.perf_counter()
    try:
        measurements = GROUPS[name].measure()
    except RunnerError as error:
        print(error, file=sys.stderr)
        return False
    results.save(results.stamp(measurements, time.perf_counter() - start), RESULTS / f"{name}.json")
    return True


if __name__ == "__main__":
    sys.exit(main())
