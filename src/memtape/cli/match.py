"""Let players play each other over all seats, and print how the first one did.

The game is the first run's, or its eval.env. --env, --env-args.KEY, --seed and --rollout.processes
override it.
"""

import argparse
import dataclasses

from memtape.cli.output import add_output_flags, reporting
from memtape.cli.saved import add_playing, to_play
from memtape.errors import Error
from memtape.run.progress import number
from memtape.settings.resolve import resolve
from memtape.startup import loading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "a run folder, a checkpoint file, random, or module:function"
    parser.add_argument("players", nargs="+", metavar="PLAYER", help=text)
    parser.add_argument("--games", type=int, default=200, metavar="N", help="(default: 200)")
    add_playing(parser, greedy="sample if it was trained against itself")
    add_output_flags(parser)


def run(args: argparse.Namespace) -> None:
    with reporting(args) as report:
        with loading():
            from memtape.agent.acting import unverified
            from memtape.run.match import as_player, play
            from memtape.store.checkpoint import Checkpoint

        players = [as_player(one, args.trust, args.checkpoint) for one in args.players]
        runs = [k for k, one in enumerate(players) if isinstance(one, Checkpoint)]
        if not runs and "env" not in args.settings:
            raise Error("no player is a run, so the game is unknown; name it with --env")
        if runs:
            settings = to_play(args.players[runs[0]], args, validates=True).settings
        else:
            settings = resolve(args.settings)
        if not args.verify:
            players = [unverified(x) if isinstance(x, Checkpoint) else x for x in players]
        how = {"greedy": args.greedy, "seed": settings.seed, "progress": not args.quiet}
        result = play(settings, players, args.games, **how)
        lines = {"95% interval": " to ".join(map(number, result.interval or ()))}
        lines |= {f"as {seat}": number(mean) for seat, mean in result.seats.items()}
        text = (
            f"{args.players[0]}: {result.wins:,} won, {result.draws:,} drawn and {result.losses:,} "
            f"lost, with a mean return of {number(result.mean_return)}"
        )
        text += "".join(f"\n  {title}: {line}" for title, line in lines.items())
        report(dataclasses.asdict(result), text)
