"""`Host`s in subprocesses.

They are started afresh and not through `multiprocessing`, so a script needs no `__main__` guard
and no subprocess imports PyTorch.
"""

import contextlib
import os
import pickle
import random
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import connection
from typing import Any

import cloudpickle
import numpy as np

from memtape.errors import EnvError, Error
from memtape.rollout.drivers import Event
from memtape.rollout.host import RESTART, SPENT, Outcome, lost
from memtape.rollout.normalizers import Normalizers, pooled
from memtape.settings.sections import RolloutSettings

_GRACE_SECONDS = 3
#: Options for `Popen` that keep the terminal's Ctrl-C from a subprocess.
UNINTERRUPTED: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":
    UNINTERRUPTED = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}


class _Died(EnvError):
    pass


class Processes:
    """What `Host` offers, for `envs` environments shared between subprocesses."""

    def __init__(self, make: Callable[[], Any], envs: int, rollout: RolloutSettings) -> None:
        self._shares = [x.tolist() for x in np.array_split(np.arange(envs), rollout.processes)]
        self._rollout, limits = rollout, (rollout.restarts, rollout.step_seconds)
        self.is_async = bool(rollout.ready)
        try:
            self._openings = [cloudpickle.dumps((make, share, *limits)) for share in self._shares]
        except (TypeError, pickle.PicklingError) as error:
            raise Error(
                f"the environment cannot be sent to a subprocess ({error}); create what cannot be "
                "pickled inside its function, or set rollout.processes = 0"
            ) from error
        # The caller's own generator gives each subprocess the seed of its global ones.
        self._seeds = random.Random(random.getrandbits(32))
        #: The subprocesses that owe an answer to a step, and the answers that none has taken.
        self._owing: list[int] = []
        self._answers: list[Outcome] = []
        self._asked: dict[int, Any] = {}
        #: What a new subprocess needs to scale as the one before it did.
        self._normalizing: list[Any] = [{}, False, ()]
        self._children: list[Any] = []
        self.close = weakref.finalize(self, _stop, self._children)
        try:
            for index in range(rollout.processes):
                self._children.append(_start())
                self._open(index)
            for index in range(rollout.processes):
                self._receive(index)
        except BaseException:
            self.close()
            raise

    def _open(self, index: int) -> None:
        self._send(index, sys.path)
        self._send(index, ("open", (self._openings[index], self._seeds.getrandbits(32))))

    @property
    def is_busy(self) -> bool:
        return bool(self._owing or self._answers)

    def spaces(self) -> dict[Any, tuple[Any, Any]]:
        return self._call([0], "spaces")[0]

    def normalizers(self) -> Normalizers:
        self._normalizing[0] = pooled(self._call(range(len(self._shares)), "normalizers"))
        return self._normalizing[0]

    def normalize(self, *how: Any) -> None:
        self._normalizing = list(how)
        self._call(range(len(self._shares)), "normalize", *how)

    def reset(self, seed: int | None) -> list[Outcome]:
        self._gather(len(self._owing))
        self._answers = []
        return self._ask(dict.fromkeys(range(len(self._shares)), ("reset", (seed,))), 0)

    def step(self, actions: Mapping[int, Mapping[Any, Any]], restart: bool) -> list[Outcome]:
        """Under `rollout.ready`, the answers are of whichever environments are ready."""
        shares = [{n: actions[n] for n in share if n in actions} for share in self._shares]
        calls = {index: ("step", (own, restart)) for index, own in enumerate(shares) if own}
        return self._ask(calls, self._rollout.ready)

    def _ask(self, calls: Mapping[int, Any], least: int) -> list[Outcome]:
        for index, call in calls.items():
            self._send(index, call)
        self._asked.update(calls)
        self._owing += calls
        self._gather(min(least or len(self._owing), len(self._owing)))
        answers, self._answers = self._answers, []
        return answers

    def _gather(self, least: int) -> None:
        while least > 0:
            ready = list(self._owing)
            if least < len(ready):
                pipes = {self._children[index].stdout: index for index in ready}
                ready = [pipes[pipe] for pipe in connection.wait(list(pipes))]
            for index in ready:
                self._owing.remove(index)
                try:
                    self._answers += self._receive(index)
                except _Died as death:
                    self._answers += self._replace(index, death)
            least -= len(ready)

    def _replace(self, index: int, death: _Died) -> list[Outcome]:
        """The episodes that were going on in it begin anew."""
        (method, args), causes = self._asked[index], list[Event]()
        going = list(args[0]) if method == "step" else self._shares[index]
        while len(causes) < self._rollout.restarts:
            causes.append(lost(str(death)))
            self._children[index] = _start()
            try:
                self._open(index)
                self._receive(index)
                for call in (
                    ("normalize", self._normalizing),
                    ("reset", [self._seeds.getrandbits(30)]),
                ):
                    self._send(index, call)
                    begun = self._receive(index)
            except _Died as again:
                death = again
                continue
            first = {going[0]: causes}
            return [(n, first.get(n, [lost(None)]) + x, False) for n, x, _ in begun if n in going]
        self.close()
        raise EnvError(f"{death}\n{SPENT if causes else RESTART}") from None

    def _call(self, indices: Sequence[int], method: str, *args: Any) -> list[Any]:
        self._gather(len(self._owing))
        for index in indices:
            self._send(index, (method, args))
        return list(map(self._receive, indices))

    def _send(self, index: int, message: Any) -> None:
        with contextlib.suppress(OSError):  # Reading its answer shows that it has died.
            pickle.dump(message, self._children[index].stdin)
            self._children[index].stdin.flush()

    def _receive(self, index: int) -> Any:
        try:
            result, trace = pickle.load(self._children[index].stdout)
        except (EOFError, pickle.UnpicklingError):
            raise self._died(index) from None
        if trace is not None:
            raise EnvError(result) from RuntimeError(f"in the subprocess:\n{trace}")
        return result

    def _died(self, index: int) -> _Died:
        child, share = self._children[index], self._shares[index]
        _stop([child])
        code, seconds = child.returncode, self._rollout.step_seconds
        cause = f"signal {-code}" if code < 0 else f"exit code {code}"
        if code == 1 and seconds:
            cause += f", as it does when a step passes rollout.step_seconds = {seconds:g}"
        return _Died(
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
    for child in [child for child in children if child.returncode is None]:
        try:
            child.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
        if child.returncode and hasattr(os, "killpg"):  # It has not closed what it started.
            with contextlib.suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)
