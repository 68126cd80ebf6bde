"""What a run's settings may name unless the run is trusted. It may have come from anyone."""

import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NoReturn

from memtape.errors import Error
from memtape.rollout.make import names_function
from memtape.settings import names
from memtape.settings.saved import to_json
from memtape.settings.sections import Settings

#: Among the unused settings, it says that no environment or script will be built.
NO_PLAY = "no play"
OWN, FRAMEWORK, DEPENDENT = "own", "framework", "dependent"
_STANDARD = "is in the standard library"
_UNRELATED = "is from a package that does not depend on Gymnasium, PettingZoo, Ray or memtape"
_FRAMEWORKS = re.compile(r"(gymnasium|pettingzoo|memtape|ray\.rllib)(\.|$)")
#: Many packages have an extra for Ray that says nothing of them, unlike one for Gymnasium.
_REQUIRES = re.compile(r"(gym|gymnasium|pettingzoo|memtape)(?![\w.-])|ray(?![\w.-]|.*extra)", re.I)
_ENV_KEYS = {"env", "id", "creator"}
#: Settings whose text is never taken for a module's name.
_TEXT = {"agents", "keys", "drop_keys", "critic_keys", "features", "weights", "data", "ray_address"}
_ENV_CLASSES = {"Env", "VectorEnv", "AECEnv", "ParallelEnv"}
_THIS_MACHINE = re.compile(r"auto|local|(localhost|127(\.[0-9]{1,3}){3}|\[::1\]):[0-9]+")


def admit(settings: Settings, folder: Path | None, trust: bool, unused: Collection[str]) -> None:
    """Refuse what only a trusted run may name. A trusted run's own modules become importable."""
    values = to_json(settings)
    if "env" in unused:
        del values["env"], values["env_args"]
    if NO_PLAY in unused:
        del values["wrappers"], values["eval"]
        for policy in values["policies"].values():
            del policy["script"]
    found = [(path, name) for path, name in _names(values, ()) if name not in names.given]
    for _, name in found:
        module = name.partition(":")[0]
        if folder is not None and module not in sys.modules and _is_inside(module, folder):
            if not trust:
                _refuse(name, "lies inside the run folder")
            if str(folder) not in sys.path:
                sys.path.append(str(folder))
    if trust:
        return
    address = None if "ray_address" in unused else settings.ray_address
    if address is not None and not _THIS_MACHINE.fullmatch(address):
        raise Error(
            f"the run would join the Ray cluster at {address!r}, which could run code here. If it "
            "is yours, give it again as --ray-address, or pass --trust (ray_address= or trust=True "
            "in Python). --workers 0 resumes without it"
        )
    hosted = any(path[-1] == "kind" and name.startswith("memtape.") for path, name in found)
    for path, name in found:
        # A user's code reads its own arguments. Gymnasium and the RLlib bridge import from theirs.
        if path == ("wrappers",):
            _require_importable(name)
            _require_wrapper(name, settings)
        elif path in (("env",), ("eval", "env")) or ("env_args" in path and path[-1] in _ENV_KEYS):
            _require_importable(name)
            if names_function(name):
                _require_function(name, makes_envs=True)
        elif not _in_args(path) or (hosted and "args" in path):
            _require_importable(name)
            if path[-1] in ("edges", "script"):
                _require_function(name, makes_envs=False)


def _names(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each text that may name a module, with the keys that lead to it."""
    if isinstance(value, dict):
        for key, item in value.items():
            if path == ("wrappers",) and not key.startswith("__"):
                yield path, key
                yield from _names(item, ("wrappers", "env_args"))
            elif path == ("policies",) or key.startswith("__"):  # A policy's name, or a tag.
                yield from _names(item, (*path, "NAME") if path == ("policies",) else path)
            elif key not in _TEXT or _in_args(path):
                yield from _names(item, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from _names(item, path)
    elif isinstance(value, str):
        for text in re.split(r"\s*[+|]\s*", value.strip()) if path[-1] == "kind" else [value]:
            module, _, name = text.partition(":")
            is_name = name[:1].isidentifier() or (name and path[-1] in _ENV_KEYS)
            if is_name and re.fullmatch(r"[^./\\]+(\.[^./\\]+)*", module):
                yield path, text


def _in_args(path: tuple[str, ...]) -> bool:
    return any(key.endswith("args") for key in path)


def _refuse(name: str, reason: str) -> NoReturn:
    raise Error(
        f"the run names {name}, which {reason}. If the run is yours, or you trust its author, pass "
        "--trust (trust=True in Python)"
    )


def _is_inside(module: str, folder: Path) -> bool:
    """From a folder above it, `run.module` would reach a file inside as a namespace package."""
    parts = module.split(".")
    entries = [*sys.path, *([str(folder)] if _places(parts[0]) is None else [])]
    places = (
        os.path.join(entry, *parts[:count]) + suffix
        for entry in entries
        if not _is_site(Path(entry))
        for count in range(1, len(parts) + 1)
        for suffix in ("", *importlib.machinery.all_suffixes())
    )
    return any(Path(p).resolve().is_relative_to(folder) for p in filter(os.path.exists, places))


def _require_importable(name: str) -> None:
    module = name.partition(":")[0]
    home = _home(module)
    if home == _STANDARD or (home == _UNRELATED and module not in sys.modules):
        _refuse(name, home)
    if home != OWN and "__main__" in module:
        _refuse(name, "is a program")


def _require_function(name: str, makes_envs: bool) -> None:
    """The function itself counts, and not the module through which it is reached."""
    try:
        target = names.find_function(name)
    except Error:  # It is raised again where the function is needed, and may be changed before.
        return
    while isinstance(target, functools.partial):
        target = target.func
    module = str(getattr(target, "__module__", None) or "builtins")
    home = _home(module)
    if home == OWN or (makes_envs and _makes_envs(target, module, home)):
        return
    if home in (_STANDARD, _UNRELATED):
        _refuse(name, home)
    if makes_envs or home != DEPENDENT:
        _refuse(
            name, f"is not known to make {'an environment' if makes_envs else 'edges or actions'}"
        )


def _require_wrapper(name: str, settings: Settings) -> None:
    try:
        target = names.find_function(name)
    except Error:  # As for a function.
        return
    module = str(getattr(target, "__module__", None) or "builtins")
    if (home := _home(module)) == OWN:
        return
    if home in (_STANDARD, _UNRELATED):
        _refuse(name, home)
    bases = (kind.__name__ for kind in getattr(target, "__mro__", ()))
    if not (any(base.endswith("Wrapper") for base in bases) or module.startswith("supersuit.")):
        _refuse(name, "is not known to be a wrapper")
    args = (key for own in settings.wrappers if isinstance(own, dict) for key in own.get(name, ()))
    if any(re.search("file|folder|path|dir", key) for key in args):
        _refuse(name, "is told where to read or write")


def _makes_envs(target: Any, module: str, home: str) -> bool:
    if inspect.isclass(target) and _ENV_CLASSES & {base.__name__ for base in target.__mro__}:
        return True
    name = getattr(target, "__name__", type(target).__name__).lower()
    if home == FRAMEWORK:
        return bool(re.fullmatch(r"make(_vec)?|(\w+_)?env|(env|par)_fn", name))
    if home != DEPENDENT:
        return False
    # Its name says so, or its module deals in environments.
    used = vars(sys.modules[module]).values() if module in sys.modules else ()
    kinds = (kind for value in used if inspect.isclass(value) for kind in value.__mro__)
    return (
        bool(re.search("env|make", name))
        or any(kind.__name__ in _ENV_CLASSES for kind in kinds)
        or any(inspect.ismodule(value) and _FRAMEWORKS.match(value.__name__) for value in used)
    )


def _home(module: str) -> str:
    """Whose code `module` is, found without importing it."""
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names:
        return _STANDARD
    if _FRAMEWORKS.match(module):
        return FRAMEWORK
    home = OWN
    for parent in _places(top) or ():
        if parent == Path(sysconfig.get_path("stdlib")):
            return _STANDARD
        owns = re.compile(rf"^{re.escape(top)}[/.]", re.M)
        for package in importlib.metadata.distributions(path=[str(parent)]):
            if owns.search(package.read_text("RECORD") or ""):
                if top != "ray" and any(map(_REQUIRES.match, package.requires or ())):
                    return DEPENDENT
                home = _UNRELATED
        home = _UNRELATED if _is_site(parent) else home
    return home


def _places(top: str) -> list[Path] | None:
    """The folders that hold the top-level module `top`, or None if there is no such module."""
    try:
        spec = importlib.util.find_spec(top) if top != "__main__" else None
    except (ImportError, ValueError):  # It was made in memory, or is no name.
        return []
    if spec is None:
        return None
    return [Path(place).parent for place in spec.submodule_search_locations or [spec.origin or ""]]


def _is_site(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages")
