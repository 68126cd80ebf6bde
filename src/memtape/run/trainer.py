"""One process's part of a run: collect, learn, count."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np
from torch import nn

from memtape.agent.policies import (
    Router,
    build_policy,
    find_device,
    key_orders,
    load_weights,
    require_same_spaces,
    under,
)
from memtape.agent.record import Keeper, Live, Record
from memtape.agent.sharing import protect
from memtape.errors import Error
from memtape.learn.adam import following
from memtape.learn.algorithms import learner_class
from memtape.learn.averaging import Averaging
from memtape.learn.extra import measuring
from memtape.learn.group import ProcessGroup
from memtape.learn.traits import prune
from memtape.ops.context import RNGScope, using_precision, using_threads
from memtape.ops.switch import Switch, switches_in
from memtape.policy.compiled.parts import threads_for
from memtape.policy.contract import Spaces
from memtape.policy.policy import Policy
from memtape.rollout.actor import Actor
from memtape.rollout.collector import Collector, Rollout
from memtape.rollout.drivers import SOLE_AGENT
from memtape.rollout.envs import Envs
from memtape.rollout.limit import Limits
from memtape.rollout.logged import LoggedEnvs
from memtape.rollout.make import names_function, open_envs
from memtape.rollout.normalizers import Normalizers
from memtape.rollout.plain import PlainEnvs
from memtape.rollout.scripts import Script
from memtape.rollout.spare import InUse
from memtape.rollout.trials import Trials
from memtape.rollout.vector import VectorEnvs
from memtape.run.gradient_limit import GradientLimit
from memtape.run.rivalry import Rivalry
from memtape.run.stats import Stats
from memtape.settings.names import pinning
from memtape.settings.resolve import learner_settings, policies_of, reads_state
from memtape.settings.sections import Settings
from memtape.settings.sizes import require_usable_sizes
from memtape.store.buffers import Buffers, saves_buffers
from memtape.store.checkpoint import State
from memtape.tape.buffer import Buffer
from memtape.tape.tape import Tape

#: The stream of a seed's global generators for making environments.
MAKING = 2


class Training(Protocol):
    """What the training loop drives: a `Trainer`, or something that drives a group of them.

    Attributes:
        settings: with `rollout.envs` filled in.
        spaces: each policy's observation and action space.
        stats: the whole run's counts, current after `iterate` and `restore`.
        in_use: the user's environments that are being stepped in this process.
    """

    settings: Settings
    spaces: dict[str, Spaces]
    policies: dict[str, Policy]
    stats: Stats
    in_use: InUse

    def iterate(self) -> dict[str, Any]: ...

    def state(self) -> State:
        """A copy of all that training has changed. It is asked for after errors and `close` too."""

    def live(self) -> Live: ...

    def restore(self, state: State) -> None: ...

    def buffers(self) -> Buffers:
        """What is to be saved of the replay buffers. They are too large to be in `state`."""

    def refill(self, buffers: Buffers) -> None: ...

    def change_task(self, env_args: dict[str, Any]) -> None:
        """Go on in new environments. If they cannot be made or do not fit, nothing changes."""

    def close(self) -> None: ...


class Trainer:
    """Every member of a `group` starts from the same weights, and plays other episodes.

    `orders` are as `key_orders` gives them, for weights that are to be loaded.
    """

    def __init__(
        self,
        settings: Settings,
        group: ProcessGroup | None = None,
        orders: Mapping[str, Spaces] | None = None,
    ) -> None:
        require_usable_sizes(settings)
        self.group, self._pinned = group or ProcessGroup(), dict[str, Any]()
        device = find_device(settings.device)
        self.router, learner = Router(settings), learner_class(settings.algorithm)
        self.offline = learner.offline
        if self.offline and settings.rollout.trial > 1:
            raise Error(
                f"rollout.trial would be ignored by {settings.algorithm}; join each trial into one "
                "episode, in the data and in the environment"
            )
        envs, self.in_use = self._open(settings)
        self._envs: Envs | None = envs
        self._collector: Collector | None = None
        rollout = dataclasses.replace(settings.rollout, envs=envs.count)
        self.settings = dataclasses.replace(settings, rollout=rollout)
        self.rng_scope = RNGScope(settings.seed, device)
        try:
            self.spaces = self.router.spaces(envs.spaces, orders)
            for script in self.router.scripts.values():
                Script(script)
            _require_whole_trials(settings, envs)
            self._first_normalizers = envs.normalizers()
            # One thread, since the QR behind orthogonal weights rounds differently with more.
            with self.rng_scope.active(), using_threads(1, 1), pinning(self._pinned):
                self.policies: dict[str, Policy] = {}
                for name, spaces in self.spaces.items():
                    protect(policy := build_policy(settings, name, spaces))
                    self.policies[name] = policy.to(device)
                self.learners = {
                    name: learner(self.policies[name], learner_settings(settings, name), self.group)
                    for name, own in policies_of(settings).items()
                    if not own.frozen
                }
        except BaseException:
            self.close()
            raise
        self.generator = np.random.default_rng([settings.seed, self.group.rank])
        if self.group.rank:
            self._derive_random(0)
        names = list(self.policies), list(self.learners)
        self.stats = Stats(*names, settings.rollout.trial, list(self.router.scripts))
        learning = [agent for agent in envs.spaces if self.router(agent) in self.learners]
        self._rivalry = Rivalry(learning) if len(learning) > 1 else None
        self._magnets: dict[str, Averaging] = {}
        self.threads = threads_for(settings.threads, self.policies.values())
        most = settings.rollout.tape_limit_bytes
        self._limits = {name: GradientLimit(own, most) for name, own in self.learners.items()}
        self._off: list[Switch] = []
        self.keepers = {name: Keeper(policy) for name, policy in self.policies.items()}

    def _open(self, settings: Settings) -> tuple[Envs, InUse]:
        """Environments that draw from the global generators are made the same each time."""
        if settings.data and not settings.env:
            return LoggedEnvs(settings.data), InUse()
        in_use, scope = InUse(), RNGScope(settings.seed, stream=MAKING + self.group.rank)
        with scope.active(), pinning(self._pinned):
            wrap = None if settings.rollout.processes else in_use.add
            return open_envs(settings, wrap, reads_state(settings)), in_use

    def change_task(self, env_args: dict[str, Any]) -> None:
        settings = dataclasses.replace(self.settings, env_args=env_args)
        envs, in_use = self._open(settings)
        try:
            spaces = self.router.spaces(envs.spaces, key_orders(self.spaces, self.records()))
            require_same_spaces(self.spaces, spaces)
        except Error:
            envs.close()
            raise
        self.close()
        self.settings, self.spaces, self._envs, self.in_use = settings, spaces, envs, in_use
        for buffer in self._buffers().values():  # Their rewards are the old task's.
            buffer.clear()

    @property
    def collector(self) -> Collector:
        """After `close`, this opens the environments again and begins new episodes."""
        if self._collector is None:
            if self._envs is None:
                self._envs, self.in_use = self._open(self.settings)
            envs, trial = self._envs, self.settings.rollout.trial
            envs.normalize_for(self.policies.values(), frozen=False)
            # Between two episodes of a trial, a vector environment's slot may sit out a tick.
            waits = list(envs.spaces) != [SOLE_AGENT] or (trial > 1 and type(envs) is VectorEnvs)
            waits |= envs.is_uneven
            if isinstance(envs, PlainEnvs) and self._rivalry and self.stats.competes is None:
                envs.games = self._rivalry.games
            envs = Trials(envs, trial) if trial > 1 else envs
            self.router.bind(envs, self.policies, self.generator)
            actors = {
                name: Actor(
                    policy,
                    self.generator,
                    records=name in self.learners,
                    takes_turns=waits,
                    segment_steps=getattr(self.learners.get(name), "segment_steps", None),
                    recalls=getattr(self.learners.get(name), "recalls", 0),
                    explores=name in self.learners and self.learners[name].explores,
                )
                for name, policy in self.policies.items()
            }
            episodes = [learner.episodes for learner in self.learners.values()]
            for own in episodes:
                own.abandon()
            limit = Limits(self.settings.rollout, actors, episodes)
            self._collector = Collector(envs, actors, limit, int(self.generator.integers(2**30)))
        return self._collector

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """The run's generators, threads and precision, for collecting and learning."""
        threads, precision = using_threads(*self.threads), using_precision(self.settings.precision)
        with self.rng_scope.active(), threads, precision, pinning(self._pinned):
            yield

    def iterate(self) -> dict[str, Any]:
        """One rollout and its update. With several policies, a metric is `policy/metric`."""
        try:
            with self.working(), contextlib.ExitStack() as stack:
                for name, magnet in self._magnets.items():
                    with following(learner := self.learners[name]):
                        learner.magnet = stack.enter_context(magnet.iteration(learner.adam))
                return self._iterate()
        except BaseException:
            # Environments and streams may be half way through a tick.
            self.close()
            raise

    def _iterate(self) -> dict[str, Any]:
        for policy in self.policies.values() if self.stats.steps == self.stats.began else ():
            policy.masks = None  # This task's are about to show.
        self._require_known_scale()
        # A part that loaded weights have turned on has not followed the running episodes.
        if self._collector is not None and any(map(bool, self._off)):
            self.close()
        rollout = self.collect()
        if self._first_normalizers and self._envs is not None and not self.offline:
            self._note_normalizers(self._envs.normalizers())
        learned = self.learn(rollout.tapes)
        self._off = [x for own in self.policies.values() for x in switches_in(own) if not x]
        self.stats.add(rollout, self.group)
        if self._rivalry and self.stats.competes is None and isinstance(self._envs, PlainEnvs):
            self.stats.competes = self._rivalry.decide(self.group)
            self._envs.games = self._rivalry.games if self.stats.competes is None else None
            self._make_magnets()
        restarts = {"restarts": self.stats.restarts} if self.settings.rollout.restarts else {}
        return self.stats.metrics() | {"state_bytes": rollout.state_bytes} | restarts | learned

    def _make_magnets(self) -> None:
        self._magnets = {}
        for name, learner in self.learners.items():
            learner.magnet = None
            if self.stats.competes and vars(learner.section).get("magnet"):
                self._magnets[name] = Averaging(learner.adam, recent=4, least=0)

    def _require_known_scale(self) -> None:
        is_new = self._first_normalizers.get("obs_rms", {"count": 1})["count"] < 1
        if self.settings.data and is_new and not any(x.normalizers for x in self.policies.values()):
            raise Error(
                "a new NormalizeObservation would scale observations otherwise than the data has "
                "them; remove it, since memtape scales them itself, and give raw observations. Or "
                "set its obs_rms to the statistics that the data was recorded with"
            )

    def _note_normalizers(self, now: Normalizers) -> None:
        """Those that the user has fixed come with every new environment, and need no keeping."""
        first = self._first_normalizers
        moving = {name: own for name, own in now.items() if own["count"] != first[name]["count"]}
        for policy in self.policies.values():
            policy.normalizers = moving

    def collect(self) -> Rollout:
        """This iteration's steps: played, or for an offline learner read."""
        if not self.offline:
            return self.collector.collect(self.settings.rollout)
        ((name, learner),) = self.learners.items()
        tape = learner.read()
        counts = (0, 0) if tape is None else (len(tape), len(tape.lengths))
        return Rollout({name: tape}, *counts, {}, 0)

    def learn(self, tapes: Mapping[str, Tape | None]) -> dict[str, float]:
        """Update each policy, and only then its statistics, so that replay is exact."""
        metrics: dict[str, float] = {}
        for name, learner in self.learners.items():
            tape, prefix = tapes.get(name), f"{name}/" if len(self.policies) > 1 else ""
            learner.episodes.add(tape)
            self.keepers[name].see(tape)
            self._limits[name].check()
            with following(learner), measuring(learner.losses, self.group) as losses:
                own = learner.update(self.stats.steps, self.generator)
            metrics |= {prefix + key: value for key, value in (own | losses).items()}
            inputs = None if tape is None else tape.columns["inputs"]
            learner.policy.update_statistics(inputs, self.group.sum)
            prune(learner.policy, tape, self.group)
        return metrics

    def state(self) -> State:
        """A policy's tensors are `NAME/policy.*`, and its optimiser's stand beside them."""
        tensors = {
            prefix + key: value.detach().to("cpu", copy=True).contiguous()
            for prefix, module in self._modules().items()
            for key, value in module.state_dict().items()
        }
        tensors |= {f"lead.{k}": x.lead.to("cpu", copy=True) for k, x in self._magnets.items()}
        tensors |= {f"random.{key}": state for key, state in self.rng_scope.tensors().items()}
        data = {"tally": self.stats.state(), "generator": self.generator.bit_generator.state}
        for learner in self.learners.values():
            data |= learner.notes()
        return State(tensors, data).with_records(self.records())

    def records(self) -> dict[str, Record]:
        return {name: keeper.record() for name, keeper in self.keepers.items()}

    def live(self) -> Live:
        return Live(self._pinned, {name: own.code.edits() for name, own in self.keepers.items()})

    def restore(self, state: State) -> None:
        """Go on from the `state` of a group of any size. Running episodes start anew."""
        for prefix, module in self._modules().items():
            load_weights(module, state.tensors, prefix)
        for name, record in state.records().items():
            self.keepers[name].restore(record)
        for learner in self.learners.values():
            learner.resumed(state.data)
        self.stats.restore(state.data["tally"])
        self._make_magnets()
        for name, magnet in self._magnets.items():
            magnet.lead.copy_(state.tensors.get(f"lead.{name}", magnet.lead))
        if self._collector is not None:  # Its environments are in the middle of episodes.
            self.close()
        if self.group.rank:
            self._derive_random(self.stats.iteration)
            return
        self.generator.bit_generator.state = state.data["generator"]
        self.rng_scope.load(under("random.", state.tensors))

    def buffers(self) -> Buffers:
        saved = self._buffers() if saves_buffers(self.settings) else {}
        return {name: [buffer.contents()] for name, buffer in saved.items()}

    def refill(self, buffers: Buffers) -> None:
        """Take this member's share. It follows `restore`."""
        for name, buffer in self._buffers().items():
            if name in buffers:
                buffer.refill(buffers[name], self.group.rank, self.group.size)

    def _buffers(self) -> dict[str, Buffer]:
        found = {name: learner.episodes for name, learner in self.learners.items()}
        return {name: own for name, own in found.items() if isinstance(own, Buffer)}

    def _modules(self) -> dict[str, nn.Module]:
        frozen = [name for name in self.policies if name not in self.learners]
        modules: dict[str, nn.Module] = {f"{name}/policy.": self.policies[name] for name in frozen}
        return modules | {f"{name}/": learner for name, learner in self.learners.items()}

    def _derive_random(self, iteration: int) -> None:
        """Only rank 0's random state is saved, so the others' follow from where the run stands."""
        self.generator = np.random.default_rng([self.settings.seed, self.group.rank, iteration])
        seed = int(self.generator.integers(2**62))
        self.rng_scope = RNGScope(seed, find_device(self.settings.device))

    def close(self) -> None:
        """Close the environments. The weights and counts stay."""
        if self._envs is not None:
            self._envs.close()
        self._envs = self._collector = None
        self.in_use = InUse()


def _require_whole_trials(settings: Settings, envs: Envs) -> None:
    rollout = settings.rollout
    is_own = type(envs) is VectorEnvs and names_function(settings.env)
    if is_own and rollout.trial > 1 and rollout.steps == "episode":
        raise Error(
            'under rollout.steps = "episode", a vector environment plays on while its other slots '
            "finish, which would put it out of step with rollout.trial; return one plain "
            "environment, or give rollout.steps as a number"
        )
