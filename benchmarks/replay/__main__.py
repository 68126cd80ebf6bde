"""Measure whatever of DQN and SAC has no saved result yet, and rewrite results/replay.md."""

import argparse
from pathlib import Path

import torch

from benchmarks import peers_venv
from benchmarks.paths import RESULTS, ROOT
from benchmarks.replay import page, scores, speed

PAGE = RESULTS / "replay.md"


def main() -> None:
    names = ["buffer", "peers", *scores.TASKS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    parser.add_argument("--only", nargs="*", choices=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--seeds", nargs="+", type=int, default=scores.SEEDS)
    parser.add_argument("--again", action="store_true", help="replace saved results")
    parser.add_argument("--peers-python", type=Path, help="in place of building an environment")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in names if options.only is None else options.only:
        saved = scores.load()
        seeds = [None] if name not in scores.TASKS else scores.TASKS[name].seeds
        for seed in seeds:
            finished = (name, seed) in saved and saved[name, seed].get("finished", True)
            if seed not in (None, *options.seeds) or (finished and not options.again):
                continue
            if name == "buffer":
                scores.save(name, found=speed.buffer())
            elif name == "peers":
                wanted = Path(__file__).with_name("requirements.txt")
                python = options.peers_python or peers_venv.build(ROOT / ".venv-replay", wanted)
                scores.save(name, found=speed.peers(python))
            else:
                scores.train(name, seed)
    PAGE.write_text(page.rewritten(PAGE.read_text(), scores.load()))


if __name__ == "__main__":
    main()
