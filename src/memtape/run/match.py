"""Players against each other, over all seats."""

import contextlib
import copy
import dataclasses
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from memtape.agent.acting import acting_policy
from memtape.agent.agent import Agent
from memtape.agent.policies import Router, require_same_spaces
from memtape.errors import Error, counted
from memtape.ops.context import RNGScope, using_threads
from memtape.policy.compiled.parts import threads_for
from memtape.policy.contract import Spaces, in_order_of
from memtape.policy.policy import Policy
from memtape.rollout.actor import Actor
from memtape.rollout.collector import Collector
from memtape.rollout.games import Games, teams_of
from memtape.rollout.limit import Limits
from memtape.rollout.make import open_envs
from memtape.rollout.plain import PlainEnvs
from memtape.rollout.scripts import RANDOM, Script, Scripts
from memtape.run.progress import Progress
from memtape.run.result import Match
from memtape.run.trainer import MAKING
from memtape.settings.names import name_of, pinning
from memtape.settings.resolve import policies_of, resolve
from memtape.settings.sections import Settings
from memtape.settings.sizes import MOST
from memtape.store.checkpoint import Checkpoint, read_checkpoint

Player = Checkpoint | Policy | Script
_ENVS = 32


def match(
    game: Any,
    players: Sequence[Any],
    games: int = 200,
    *,
    env_args: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    greedy: bool | None = None,
    seed: int = 0,
    trust: bool = False,
    progress: bool = False,
) -> Match:
    """Let `players` play each other, each with its own memory. The result is the first one's.

    Args:
        game, env_args, wrappers: a PettingZoo environment, as for training. The wrappers and the
            source of masks are by default the first run's.
        players: each a run, its folder, a checkpoint file, an agent, "random", or a script.
        games: it is rounded up, so that every player has every seat equally often.
        greedy: by default a player samples if it was trained against itself.
        trust: as for `mt.load`.
    """
    if isinstance(players, str) or not isinstance(players, Sequence):
        raise Error(f'players is {players!r}; give a list, such as [run, "random"]')
    found = [as_player(one, trust) for one in players]
    first = next((one.settings for one in found if isinstance(one, Checkpoint)), Settings())
    wrappers = first.wrappers if wrappers is None else wrappers
    values = {"env": game, "env_args": env_args or {}, "wrappers": wrappers, "seed": seed}
    settings = resolve(values | {"rollout": {"masks": first.rollout.masks}})
    return play(settings, found, games, greedy=greedy, seed=seed, progress=progress)


def as_player(given: Any, trust: bool = False, checkpoint: str = "latest") -> Player:
    if hasattr(given, "_checkpointer"):
        return given._checkpointer.checkpoint()
    if isinstance(given, Agent):
        if given._policy.heads:
            (policy := copy.deepcopy(given._policy)).drop_critic()
        return policy if given._policy.heads else given._policy
    if callable(given):
        return Script(name_of(given))
    if not isinstance(given, str | os.PathLike):
        raise Error(
            f"a player is a {type(given).__name__}; give a run, its folder, an agent, "
            '"random" or a function'
        )
    if given == RANDOM or (":" in str(given) and not os.path.exists(given)):
        return Script(str(given))
    return read_checkpoint(given, checkpoint, trust=trust, unused=("env", "ray_address"))


def seatings(agents: Sequence[Any], players: int) -> list[list[list[Any]]]:
    """For each turn of the table, each player's agents."""
    teams = teams_of(agents)
    sides = teams if len(teams) == players else [[agent] for agent in agents]
    if players < 2 or players not in (2, len(sides)) or len(sides) < 2:
        raise Error(
            f"{counted(players, 'player')} cannot share the seats {list(agents)}; give one for "
            "each seat or team, or two, of which the second takes all other seats"
        )
    turned = [sides[k:] + sides[:k] for k in range(len(sides))]
    return [[*own[: players - 1], [*chain(*own[players - 1 :])]] for own in turned]


def play(
    settings: Settings,
    players: Sequence[Player],
    games: int,
    *,
    greedy: bool | None = None,
    seed: Any = 0,
    longest: float | None = None,
    progress: bool = False,
    wrap: Callable[[Any], Any] | None = None,
    host: Checkpoint | None = None,
) -> Match:
    """In the environment of `settings`. A game that lasts `longest` steps counts as it stands.

    The agents that do not learn in the run `host` keep their seats.
    """
    if not isinstance(games, int | np.integer) or not 0 < games <= MOST["episodes"]:
        raise Error(f"games is {games!r}; give 1 or more, up to {MOST['episodes']:,}")
    count, generator = min(_ENVS, -(-int(games) // 2)), np.random.default_rng(seed)
    processes = min(settings.rollout.processes, count)
    rollout = dataclasses.replace(
        settings.rollout, envs=count, processes=processes, trial=1, ready=0
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(pinning(host.live.pinned if host and host.live else None))
        stack.enter_context(RNGScope(int(generator.integers(2**62)), stream=MAKING).active())
        envs = open_envs(dataclasses.replace(settings, rollout=rollout), wrap)
        stack.callback(envs.close)
        if not isinstance(envs, PlainEnvs) or len(envs.spaces) < 2:
            raise Error(f"{settings.env} has one agent; give a PettingZoo game, or evaluate a run")
        table = _Table(envs, players, greedy, generator, settings, longest, host)
        turns = seatings([x for x in envs.spaces if x not in table.fixed], len(players))
        each, returns = -(-int(games) // len(turns)), []
        bar = stack.enter_context(Progress(progress, 0, each * len(turns), "games"))
        for seating in turns:
            collector = table.seat(seating)
            for first in range(0, each, count):
                for game in table.round(collector)[: each - first]:
                    returns.append([statistics.fmean(map(game.__getitem__, x)) for x in seating])
                bar.update(len(returns), statistics.fmean(own[0] for own in returns))
    return Match.of(returns, ["+".join(map(str, own[0])) for own in turns], envs.steps)


class _Table:
    """Attributes:
    fixed: who plays each agent that no player may.
    """

    def __init__(
        self,
        envs: PlainEnvs,
        players: Sequence[Player],
        greedy: bool | None,
        generator: np.random.Generator,
        settings: Settings,
        longest: float | None,
        host: Checkpoint | None,
    ) -> None:
        self._envs, self._players, self._greedy, self._generator = envs, players, greedy, generator
        self._rollout = dataclasses.replace(settings.rollout, steps="episode")
        self._threads, self._longest = settings.threads, longest or np.inf
        self._built: dict[tuple[int, str], Policy] = {}
        self.fixed: dict[Any, Policy | Script] = {}
        for name, own in host.settings.policies.items() if host else ():
            if host and (own.script or own.frozen):
                kept = Script(own.script) if own.script else acting_policy(host, name)
                self.fixed |= {x: kept for x in envs.spaces if Router(host.settings)(x) == name}

    def seat(self, seating: list[list[Any]]) -> Collector:
        envs = self._envs
        chosen = {x: self._chosen(k, x) for k, agents in enumerate(seating) for x in agents}
        names = {agent: str(id(one)) for agent, one in (chosen | self.fixed).items()}
        both = {names[agent]: one for agent, one in (chosen | self.fixed).items()}

        def route(agent: Any) -> str:
            if agent not in names:
                raise Error(f"the agent {agent!r} has no seat; list it in possible_agents")
            return names[agent]

        policies = {name: one for name, one in both.items() if isinstance(one, Policy)}
        scripts = {name: one for name, one in both.items() if isinstance(one, Script)}
        envs.bind(policies, route, Scripts(scripts, route, envs.spaces, self._generator))
        actors, envs.running = {}, False
        for name, policy in policies.items():
            greedy = policy.is_greedy(self._greedy)
            greedy &= policy not in self.fixed.values()
            actors[name] = Actor(policy, self._generator, greedy=greedy)
        return Collector(envs, actors, Limits(self._rollout, actors, episodes=()))

    def _chosen(self, number: int, agent: Any) -> Policy | Script:
        player = self._players[number]
        if isinstance(player, Script):
            return player
        if isinstance(player, Checkpoint):
            if (key := (number, _policy_for(player.settings, agent))) not in self._built:
                self._built[key] = acting_policy(player, key[1])
            player = self._built[key]
        trained: Spaces = player.observation_space, player.actions.space
        found: Any = tuple(map(in_order_of, trained, self._envs.spaces[agent]))
        try:
            require_same_spaces({"": trained}, {"": found})
        except Error as error:
            raise Error(f"player {number + 1} cannot take the seat {agent!r}: {error}") from None
        return player

    @torch.no_grad()
    def round(self, collector: Collector) -> list[dict[Any, float]]:
        """One game in each environment, and its agents' returns."""
        envs, policies = self._envs, [actor.streams.policy for actor in collector.actors.values()]
        games = envs.games = Games()
        with using_threads(*threads_for(self._threads, policies) if policies else (1, 1)):
            collector.begin(int(self._generator.integers(2**30)))
            ticks, limit = 0, self._rollout.episode_limit_steps
            while envs.running and (ticks := ticks + 1) <= self._longest:
                if ticks > limit:
                    raise Error(f"a game is past {limit:,} steps; give it a time limit")
                collector.tick(restart=False)
        if envs.running:  # The streams of the games that were cut cannot go on.
            envs.running = False
            for actor in collector.actors.values():
                actor.streams.restart(np.arange(len(actor.streams.steps)))
        collector.finished()
        return [own for _, own in sorted((games.running | dict(games.ended)).items())]


def _policy_for(settings: Settings, agent: Any) -> str:
    """The one that learned in that seat, or else the only one that learned."""
    learning = [name for name, own in policies_of(settings).items() if not own.frozen]
    if (name := Router(settings).find(agent)) in learning:
        return name
    if len(learning) > 1:
        raise Error(
            f"none of the policies {', '.join(learning)} learned in the seat {agent!r}; give one "
            "of them as the player, with mt.load(run, policy)"
        )
    return learning[0]
