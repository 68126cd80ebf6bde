"""Turn an RLlib PPO, DQN, R2D2 or SAC configuration into memtape settings.

What became of each key goes to standard error.
"""

import argparse
import json
from pathlib import Path

from memtape.cli.output import say
from memtape.errors import Error
from memtape.settings.names import find
from memtape.settings.saved import from_json, require_saved, to_json
from memtape.store.atomic import write_whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    text = "an experiment or a config in YAML or JSON, or module:name of a config"
    add("config", metavar="FILE", help=text)
    add("--out", type=Path, help="a .yaml or .json file to write; standard output if not set")
    add("--overwrite", action="store_true", help="replace that file")
    add("--experiment", metavar="NAME", help="which one, if the file has several")
    text = "unsupported keys to do without"
    add("--ignore", metavar="KEY", nargs="+", action="extend", default=[], help=text)


def run(args: argparse.Namespace) -> None:
    out = args.out
    if out is None and args.overwrite:
        raise Error("--overwrite would be ignored; name the file to replace with --out")
    if out is not None and out.suffix.lower() not in (".yaml", ".yml", ".json"):
        raise Error(f"cannot write settings as {out.name}; end the name in .yaml or .json")
    if out is not None and out.exists() and not args.overwrite:
        raise Error(f"{out} exists; choose another name, or replace it with --overwrite")
    from memtape.rllib import translate
    from memtape.settings.given import given_in
    from memtape.settings.resolve import resolve
    from memtape.settings.yaml_text import format_yaml

    is_name = ":" in args.config and not Path(args.config).exists()
    config = find(args.config) if is_name else args.config
    translation = translate(config, experiment=args.experiment, ignore=args.ignore)
    values = to_json(translation.settings, exact=True)
    require_saved(from_json(values), "settings")
    for name in given_in(resolve(translation.settings)):
        if "<" in name:
            raise Error(
                f"a file cannot name {name}, which is a lambda or is defined inside a function; "
                "define it at the top level of a module, or call memtape.rllib.from_config"
            )
    say(str(translation))
    as_json = out is not None and out.suffix.lower() == ".json"
    text = json.dumps(values, indent=2) + "\n" if as_json else format_yaml(values)
    if out is None:
        print(text, end="")
    else:
        write_whole(out, text.encode())
        say(f"Wrote {out}; train with: memtape train {out}")
