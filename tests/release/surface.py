"""The public names, signatures, settings and flags, as JSON."""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
from unittest import mock

import torch

import memtape as mt
from memtape.cli.main import main
from release.behaviour import plain

MODULES = ["memtape", "memtape.ray", "memtape.ray.tune", "memtape.rllib"]
KINDS = ["none", "stack", "lstm", "gru", "attention", "graph", "ffm", "mingru", "lru"]
SPECIAL = ["__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"]


def names(module):
    module = importlib.import_module(module)
    return {n: describe(getattr(module, n)) for n in getattr(module, "__all__", ["Trainable"])}


def describe(thing):
    if not inspect.isclass(thing):
        return {"parameters": parameters(thing)} if callable(thing) else {}
    ours = [base for base in thing.__mro__ if base.__module__.startswith("memtape")]
    members = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    members = sorted(name for name in members if name[0] != "_" or name in SPECIAL)
    bases = [base for base in thing.__mro__[1:] if base not in ours or base.__name__ in dir(mt)]
    found = {
        "bases": {base.__name__: {} for base in bases if base.__name__ not in ("ABC", "Generic")},
        "abstract": sorted(getattr(thing, "__abstractmethods__", [])),
        "members": {name: describe(getattr(thing, name, None)) for name in members},
    }
    # Only memtape makes these two, from private parts.
    if thing not in (mt.Agent, mt.Minibatch) and any("__init__" in vars(base) for base in ours):
        found["parameters"] = parameters(thing)
    return found


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else shown(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def shown(default):
    return type(default).__name__ if dataclasses.is_dataclass(default) else repr(default)


def attributes():
    with mt.PPO("memtape/CueRecall-v0", rollout={"envs": 1}) as run:
        instances = [run, run.agent(), mt.Log(1), mt.Sparse(1), mt.Segments([1])]
        instances += [mt.Ragged.from_list([torch.zeros(1)]), mt.View("observation", [-1])]
    public = [[name for name in dir(one) if name[0] != "_"] for one in instances]
    return {type(i).__name__: dict.fromkeys(n) for i, n in zip(instances, public, strict=True)}


def settings():
    def resolved(**given):
        with mt.PPO("memtape/CueRecall-v0", **given) as run:
            return plain(dataclasses.asdict(run.settings))

    return {"run": resolved(), "memories": {k: resolved(memory=k)["memory"] for k in KINDS}}


def flags(command):
    """Those of the parser that `memtape COMMAND --help` prints."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
    ):
        main([command, "--help"])
    actions = print_help.call_args.args[0]._actions
    found = {"positional": [[a.nargs, a.default] for a in actions if not a.option_strings]}
    found["required"] = [a.option_strings for a in actions if a.option_strings and a.required]
    for action in actions:
        facts = {"count": action.nargs, "choices": dict.fromkeys(action.choices or [])}
        # A setting's default is held by `settings`.
        facts |= {} if action.dest == "settings" else {"default": action.default}
        found |= dict.fromkeys(action.option_strings, facts)
    return plain(found)


def presets():
    with contextlib.redirect_stdout(io.StringIO()) as out:
        main(["presets", "--json"])
    return {name: plain(mt.preset(name)) for name in json.loads(out.getvalue())}
