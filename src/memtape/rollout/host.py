"""Stepping a group of plain environments in this process. Nothing here imports PyTorch."""

import contextlib
import faulthandler
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from memtape.errors import EnvError, Error
from memtape.rollout.drivers import LOST, Event, explained
from memtape.rollout.normalizers import Normalizers, normalizers_of, pooled, set_normalizers

#: An environment's number, its events, and whether they ended an episode.
Outcome = tuple[int, list[Event], bool]


RESTART = "To replace an environment that fails, set rollout.restarts"
SPENT = "Environments have been replaced as often as rollout.restarts allows"


def lost(cause: str | None) -> Event:
    return None, LOST, 0.0, None, cause


def blame(error: Exception, who: str, when: str, fix: str = "") -> EnvError:
    """`fix` is for a failure, and not for a breach of the interface."""
    if isinstance(error, EnvError):
        return EnvError(f"{who} {error}")
    kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
    return EnvError(f"{who} raised an error {when}: {kind}{error}" + f"\n{fix}" * bool(fix))


class Host:
    """`make` gives a new environment's driver.

    With `restarts`, one that raises is replaced. A step or reset that takes over `seconds` ends
    the process, which no Python code could do while a simulator holds the interpreter's lock.
    """

    #: Whether a step may answer for others than it was asked for, and whether any has yet to.
    is_async = is_busy = False

    def __init__(
        self,
        make: Callable[[], Any],
        numbers: Sequence[int],
        restarts: int = 0,
        seconds: float | None = None,
    ) -> None:
        self._make, self._restarts, self._seconds = make, restarts, seconds
        self._frozen, self._seeds = False, np.random.default_rng()
        self.drivers: dict[int, Any] = {}
        self._steps = dict.fromkeys(numbers, 0)
        made = set()
        for number in numbers:
            try:
                driver = self.drivers[number] = make()
                inner = id(getattr(driver.env, "unwrapped", driver.env))
                if inner in made:
                    raise EnvError(
                        "is the same object as an earlier one; create a new environment in each "
                        "call of the function, or set rollout.envs = 1"
                    )
                made.add(inner)
            except Exception as error:
                self.close()
                raise blame(error, f"environment {number}", "while being made") from error

    def spaces(self) -> dict[Any, tuple[Any, Any]]:
        """Each agent's observation and action space."""
        number, driver = next(iter(self.drivers.items()))
        try:
            return driver.spaces()
        except Exception as error:
            raise blame(error, f"environment {number}", "when asked for its spaces") from error

    def normalizers(self) -> Normalizers:
        return pooled(normalizers_of(driver.env) for driver in self.drivers.values())

    def normalize(self, saved: Normalizers, frozen: bool, needed: Collection[str]) -> None:
        self._frozen = frozen
        for driver in self.drivers.values():
            set_normalizers(driver.env, saved, frozen, needed)

    def reset(self, seed: int | None) -> list[Outcome]:
        if seed is not None:
            self._seeds = np.random.default_rng([seed, *self.drivers])
        seeds = {number: None if seed is None else seed + number for number in self.drivers}
        return [(number, self.restart(number, own), False) for number, own in seeds.items()]

    def step(self, actions: Mapping[int, Mapping[Any, Any]], restart: bool) -> list[Outcome]:
        """Step the environments in `actions`, and with `restart` reset those that end."""
        outcomes = []
        for number, given in actions.items():
            try:
                events, over = self._timed(self.drivers[number].step, given)
            except Exception as error:
                when = f"at step {self._steps[number]} of its episode"
                outcomes.append((number, self._replace(number, explained(error), when), False))
                continue
            self._steps[number] += 1
            if over and restart:
                events += self.restart(number)
            outcomes.append((number, events, over))
        return outcomes

    def restart(self, number: int, seed: int | None = None) -> list[Event]:
        self._steps[number] = 0
        try:
            return self._timed(self.drivers[number].reset, seed)
        except Exception as error:
            return self._replace(number, error, "in reset")

    def _timed(self, method: Callable[[Any], Any], argument: Any) -> Any:
        if self._seconds is None:
            return method(argument)
        faulthandler.dump_traceback_later(self._seconds, exit=True)
        try:
            return method(argument)
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _replace(self, number: int, error: Exception, when: str) -> list[Event]:
        """An event for each failure, and then those of a new episode."""
        events, who = list[Event](), f"environment {number}"
        kept = normalizers_of(self.drivers[number].env)
        while len(events) < self._restarts and not isinstance(error, EnvError):
            events.append(lost(str(blame(error, who, when))))
            with contextlib.suppress(Exception):
                self._timed(lambda env: env.close(), self.drivers[number].env)
            try:
                driver = self.drivers[number] = self._make()
                set_normalizers(driver.env, kept, self._frozen, ())
                self._steps[number] = 0
                return events + self._timed(driver.reset, int(self._seeds.integers(2**30)))
            except Exception as again:
                error, when = again, "while being replaced"
        raise blame(error, who, when, SPENT if events else RESTART) from error

    def close(self) -> None:
        for driver in self.drivers.values():
            # An environment that has failed may fail again here, and hide the first error.
            with contextlib.suppress(Exception):
                driver.env.close()
        self.drivers = {}
