"""Write one step of a trained policy as ONNX, normalisation included.

Feed zeros to every state.NAME at an episode's start, and then each next_state.NAME. The file is
written only if it matches the policy in ONNX Runtime.
"""

import argparse
from pathlib import Path
from typing import Any

from memtape.cli.output import add_output_flags, reporting, table
from memtape.cli.saved import add_checkpoint, add_policy, output_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, or a checkpoint file")
    parser.add_argument("--out", metavar="FILE", help="where to write (default: RUN/policy.onnx)")
    parser.add_argument("--mask", action="store_true", help="add an input for the action mask")
    text = "add an input that samples actions (default: if it was trained against itself)"
    parser.add_argument("--noise", action=argparse.BooleanOptionalAction, help=text)
    add_policy(parser)
    add_checkpoint(parser)
    add_output_flags(parser, progress=False)


def run(args: argparse.Namespace) -> None:
    name = "policy.onnx" if args.policy is None else f"policy-{Path(args.policy).name}.onnx"
    path = output_path(args.out, [args.run], name, [".onnx"])
    with reporting(args) as report:
        from memtape.agent.agent import load
        from memtape.agent.export.verify import EPISODES

        how = {key: getattr(args, key) for key in ("checkpoint", "trust", "verify")}
        exported = load(args.run, args.policy, **how)._export(path, args.mask, args.noise)
        rows = [*_rows("input", exported.inputs), *_rows("output", exported.outputs)]
        text = (
            f"Wrote {path}. Over {sum(EPISODES)} steps in ONNX Runtime, it differs from the "
            f"policy by at most {exported.error:.1e}.\n{table(rows, '  ')}"
        )
        report({"file": str(path), **exported._asdict()}, text)


def _rows(side: str, ports: dict[str, tuple[str, list[Any]]]) -> list[list[str]]:
    return [
        [side, name, dtype, f"[{', '.join(str(n) if isinstance(n, int) else 'T' for n in shape)}]"]
        for name, (dtype, shape) in ports.items()
    ]
