"""`Host`s in subprocesses.

They are started afresh and not through `multiprocessing`, so a script needs no `__main__` guard
and no subprocess imports PyTorch.
"""

import contextlib
import os
import pickle
import random
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import numpy as np

from memtape.errors import EnvError, Error
from memtape.rollout.host import Outcome
from memtape.rollout.normalizers import Normalizers, pooled

_GRACE_SECONDS = 3
#: Options for `Popen` that keep the terminal's Ctrl-C from a subprocess.
UNINTERRUPTED: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":
    UNINTERRUPTED = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}


class Processes:
    """What `Host` offers, for `envs` environments shared between `count` subprocesses."""

    def __init__(self, make: Callable[[], Any], envs: int, count: int) -> None:
        self._shares = [share.tolist() for share in np.array_split(np.arange(envs), count)]
        try:
            # The caller's own generator gives each subprocess the seed of its global ones.
            openings = [
                (cloudpickle.dumps((make, share)), random.getrandbits(32)) for share in self._shares
            ]
        except (TypeError, pickle.PicklingError) as error:
            raise Error(
                f"the environment cannot be sent to a subprocess ({error}); create what cannot be "
                "pickled inside its function, or set rollout.processes = 0"
            ) from error
        self._children: list[Any] = []
        self.close = weakref.finalize(self, _stop, self._children)
        try:
            for index in range(count):
                self._children.append(_start())
                self._send(index, sys.path)
            self._call("open", openings)
        except BaseException:
            self.close()
            raise

    def spaces(self) -> dict[Any, tuple[Any, Any]]:
        return self._call("spaces", [()])[0]

    def normalizers(self) -> Normalizers:
        return pooled(self._call("normalizers", [()] * len(self._shares)))

    def normalize(self, *how: Any) -> None:
        self._call("normalize", [how] * len(self._shares))

    def reset(self, seed: int | None) -> list[Outcome]:
        replies = self._call("reset", [(seed,)] * len(self._shares))
        return [outcome for reply in replies for outcome in reply]

    def step(self, actions: Mapping[int, Mapping[Any, Any]], restart: bool) -> list[Outcome]:
        shares = [{n: actions[n] for n in share if n in actions} for share in self._shares]
        calls = [(own, restart) for own in shares]
        return [outcome for reply in self._call("step", calls) for outcome in reply]

    def _call(self, method: str, arguments: list[Any]) -> list[Any]:
        for index, args in enumerate(arguments):
            self._send(index, (method, args))
        return [self._receive(index) for index in range(len(arguments))]

    def _send(self, index: int, message: Any) -> None:
        try:
            pickle.dump(message, self._children[index].stdin)
            self._children[index].stdin.flush()
        except OSError:
            raise self._died(index) from None

    def _receive(self, index: int) -> Any:
        try:
            result, trace = pickle.load(self._children[index].stdout)
        except (EOFError, pickle.UnpicklingError):
            raise self._died(index) from None
        if trace is not None:
            raise EnvError(result) from RuntimeError(f"in the subprocess:\n{trace}")
        return result

    def _died(self, index: int) -> EnvError:
        child, share = self._children[index], self._shares[index]
        self.close()
        code = child.returncode
        cause = f"signal {-code}" if code < 0 else f"exit code {code}"
        return EnvError(
            f"the process of environments {share[0]} to {share[-1]} died with {cause}; run with "
            "rollout.processes = 0 to find out why"
        )


def _start() -> Any:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "memtape.rollout.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={"OMP_NUM_THREADS": "1"} | dict(os.environ),
        # Ctrl-C is for the parent, which saves the run and then closes the pipes.
        **UNINTERRUPTED,
    )


def _stop(children: list[Any]) -> None:
    for child in children:
        for pipe in (child.stdin, child.stdout):
            with contextlib.suppress(OSError):
                pipe.close()
    deadline = time.monotonic() + _GRACE_SECONDS
    for child in children:
        try:
            child.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
