"""Stepping a group of plain environments in this process. Nothing here imports PyTorch."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from memtape.errors import EnvError, Error
from memtape.rollout.drivers import Event, explained
from memtape.rollout.normalizers import Normalizers, normalizers_of, pooled, set_normalizers

#: An environment's number, its events, and whether they ended an episode.
Outcome = tuple[int, list[Event], bool]


def blame(error: Exception, who: str, when: str) -> EnvError:
    if isinstance(error, EnvError):
        return EnvError(f"{who} {error}")
    kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
    return EnvError(f"{who} raised an error {when}: {kind}{error}")


class Host:
    """`make` gives a new environment's driver."""

    def __init__(self, make: Callable[[], Any], numbers: Sequence[int]) -> None:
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

    def normalize(self, *how: Any) -> None:
        for driver in self.drivers.values():
            set_normalizers(driver.env, *how)

    def reset(self, seed: int | None) -> list[Outcome]:
        seeds = {number: None if seed is None else seed + number for number in self.drivers}
        return [(number, self.restart(number, own), False) for number, own in seeds.items()]

    def step(self, actions: Mapping[int, Mapping[Any, Any]], restart: bool) -> list[Outcome]:
        """Step the environments in `actions`, and with `restart` reset those that end."""
        outcomes = []
        for number, given in actions.items():
            try:
                events, over = self.drivers[number].step(given)
            except Exception as error:
                when = f"at step {self._steps[number]} of its episode"
                raise blame(explained(error), f"environment {number}", when) from error
            self._steps[number] += 1
            if over and restart:
                events += self.restart(number)
            outcomes.append((number, events, over))
        return outcomes

    def restart(self, number: int, seed: int | None = None) -> list[Event]:
        self._steps[number] = 0
        try:
            return self.drivers[number].reset(seed)
        except Exception as error:
            raise blame(error, f"environment {number}", "in reset") from error

    def close(self) -> None:
        for driver in self.drivers.values():
            # An environment that has failed may fail again here, and hide the first error.
            with contextlib.suppress(Exception):
                driver.env.close()
        self.drivers = {}
