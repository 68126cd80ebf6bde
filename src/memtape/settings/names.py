"""Classes and functions in settings, which hold them as `"module:name"`."""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from memtape.errors import Error, suggest

T = TypeVar("T")

#: What this process has been given in Python, importable or not. Workers get a pickled copy.
given: dict[str, Any] = {}
_pinned: ContextVar[dict[str, Any] | None] = ContextVar("pinned", default=None)


@contextlib.contextmanager
def pinning(found: dict[str, Any] | None) -> Iterator[None]:
    """Within the block, a name stands for what it first did, which is noted in `found`.

    A run so keeps its classes when a notebook defines them again.
    """
    token = _pinned.set(found)
    try:
        yield
    finally:
        _pinned.reset(token)


def name_of(target: Callable[..., Any]) -> str:
    """A name under which `find` returns `target`: in any process, if `target` can be imported."""
    module, path = getattr(target, "__module__", None), getattr(target, "__qualname__", None)
    # A partial, or another object that can be called, has no name of its own.
    base = name = f"{module}:{path}" if module and path else f"__main__:<{type(target).__name__}>"
    count = 1
    # An importable name stands for its latest definition; lambdas and local classes share theirs.
    while "<" in base and given.get(name, target) is not target:
        count += 1
        name = f"{base}#{count}"
    given[name] = target
    return name


def find(name: str) -> Any:
    """The object that `name` stands for. Its module is imported, and nothing is called."""
    pinned = _pinned.get()
    pinned = {} if pinned is None else pinned
    if name not in pinned:
        pinned[name] = given[name] if name in given else _import(name)
    return pinned[name]


def _import(name: str) -> Any:
    module, _, path = name.partition(":")
    if path and "<" in name:
        raise Error(
            f"{name} was a lambda or a partial, or was defined inside a function, so another "
            "process cannot import it; define it at the top level of a module"
        )
    if not module or module.startswith(".") or not all(map(str.isidentifier, path.split("."))):
        raise Error(f"{name!r} is not of the form module:name")
    if module.partition(".")[0] in sys.stdlib_module_names:
        raise Error(f"{name} is in the standard library; name your own class or function")
    try:
        target = importlib.import_module(module)
    except ImportError as error:
        raise Error(
            f"cannot import {name}: {error}. Install its package, or put its folder on PYTHONPATH"
        ) from error
    for part in path.split("."):
        if not hasattr(target, part):
            if module == "__main__":
                raise Error(
                    f"{path} was defined in the script that trained this run; move it to a module "
                    "that can be imported, or define it in this script too"
                )
            public = [entry for entry in dir(target) if not entry.startswith("_")]
            raise Error(f"{module} has no {path}; {suggest(part, public)}")
        target = getattr(target, part)
    return target


def find_class(name: str, *bases: type[Any]) -> Any:
    """The class `name`, which has to extend one of `bases`."""
    target = find(name)
    if isinstance(target, bases):
        raise Error(
            f"got an instance of {type(target).__name__}, but memtape builds it for the sizes of "
            "the run; pass the class, and a memory's arguments as memory.args"
        )
    if not (isinstance(target, type) and issubclass(target, bases)):
        wanted = " or ".join(f"mt.{base.__name__}" for base in bases)
        raise Error(f"{name} is not a subclass of {wanted}; extend it")
    return target


def find_function(name: str) -> Callable[..., Any]:
    """The callable `name`. One that a module merely took from the standard library is refused."""
    target = find(name)
    if not callable(target):
        raise Error(f"{name} is a {type(target).__name__}, which cannot be called; name a function")
    if name not in given and _is_standard(target):
        raise Error(f"{name} is from the standard library; name your own class or function")
    return target


def _is_standard(target: Any) -> bool:
    if not (inspect.isfunction(target) or inspect.ismethod(target) or inspect.isclass(target)):
        target = getattr(target, "func", type(target))  # A partial, or another callable object.
    return str(getattr(target, "__module__", "")).partition(".")[0] in sys.stdlib_module_names


def construct(target: Callable[..., T], offered: dict[str, Any], args: dict[str, Any]) -> T:
    """Call a user's class with `args`, and with those of `offered` that its signature names."""
    signature = inspect.signature(target)
    arguments = {key: value for key, value in offered.items() if key in signature.parameters} | args
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise Error(
            f"cannot build {target.__qualname__}: {error}. memtape passes {', '.join(offered)} to "
            "a constructor that names them; give other arguments a default, or set them in `args`"
        ) from error
    return target(**arguments)
