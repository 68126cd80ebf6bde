"""Print this source's speed over that of an earlier commit. The two take turns on one core."""

import argparse
import statistics

from benchmarks import launch, turns

WORKS = ["default", "learn Auto", "learn DQN", "act lstm"]
WARM_UPS = 2


def _line(name: str, ratios: list[float]) -> str:
    low, median, high = statistics.quantiles(ratios, n=4)
    return f"{name}: {median:.2f} (quartiles {low:.2f} and {high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--works", nargs="*", default=WORKS, help="lines for memtape_turns.py")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--starts", type=int, default=7, help="launches with a warm kernel cache")
    options = parser.parse_args()

    sources = turns.sources(options.commit)
    with turns.serving(sources["now"]) as now, turns.serving(sources["release"]) as earlier:
        for name in options.works:
            ratios = [now(name) / earlier(name) for _ in range(WARM_UPS + options.rounds)]
            print(_line(name, ratios[WARM_UPS:]), flush=True)

    def start(version: str) -> float:
        variables = {"PYTHONPATH": str(sources[version])}
        return launch.run_each("memtape_turns:first_update", [{}], variables=variables)[0].median

    if options.starts:
        ratios = [start("release") / start("now") for _ in range(1 + options.starts)]
        print(_line("warm start", ratios[1:]))


if __name__ == "__main__":
    main()
