"""A trained policy at work."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memtape.agent.graphs import Graphs
from memtape.agent.policies import acting_policy, choose_policy
from memtape.errors import Error
from memtape.policy.policy import Policy
from memtape.policy.streams import Streams
from memtape.rollout.envs import as_rewards
from memtape.spaces.masks import legal_actions, masks_of_batch
from memtape.state.columns import BadRow, Columns
from memtape.state.indexing import Indices
from memtape.store.checkpoint import read_checkpoint
from memtape.store.trees import read_tree, require_fitting_state, write_tree


def load(
    run: str | os.PathLike[str],
    policy: str | None = None,
    *,
    checkpoint: str = "latest",
    seed: int | None = None,
    trust: bool = False,
) -> "Agent":
    """The agent of a run folder or a checkpoint file. No environment is built.

    Args:
        policy: which one, or an agent that follows it, if the run has several.
        checkpoint: `"latest"`, `"previous"` or `"best"`.
        seed: of the actions that are not greedy.
        trust: let the run name any code, that in its folder too.
    """
    saved = read_checkpoint(run, checkpoint, trust=trust, unused=("env", "ray_address"))
    name = choose_policy(saved.settings, policy)
    acting = acting_policy(saved.settings, name, saved.spaces[name], saved.state.tensors)
    return Agent(acting, seed, saved.settings.rollout.masks)


class Agent:
    """Raw observations in, valid actions out. `mt.load` and `ppo.agent` make one.

    It keeps a memory for each environment, numbered from 0. `act` serves environment 0.
    """

    def __init__(self, policy: Policy, seed: int | None = None, masks: str = "auto") -> None:
        self._policy, self._reads_masks = policy, masks in ("auto", "observation")
        self._streams = Streams(policy, np.random.default_rng(seed))
        self._graphs = Graphs(policy)
        self._grow(1)
        self.observation_space, self.action_space = policy.observation_space, policy.actions.space

    def reset(self, envs: Any = None) -> None:
        """Begin new episodes: everywhere, or in `envs`, given as numbers or as a flag for each."""
        slots = np.arange(len(self._streams.steps)) if envs is None else self._slots(envs)
        self._streams.restart(slots)
        self._graphs.restart(slots)

    def act(
        self, observation: Any, reward: float = 0.0, greedy: bool = True, *, mask: Any = None
    ) -> Any:
        """The next action. `reward` is what the one before it earned.

        `mask` is in the form that the action space's `sample` takes. By default it is the
        observation's `action_mask`, if there is one.
        """
        return self.act_batch([observation], [reward], greedy, masks=[mask])[0]

    def act_batch(
        self,
        observations: Any,
        rewards: Any = None,
        greedy: bool = True,
        *,
        masks: Any = None,
        envs: Any = None,
    ) -> Any:
        """An action for each of the environments `envs`, which are 0, 1, ... by default.

        A list of observations gives a list of actions. Anything else is taken as a vector
        environment's batch, and gives a batch that it takes.
        """
        actions, listed = self._policy.actions, isinstance(observations, list)
        if listed and not observations:
            return []
        slots = None if envs is None else self._slots(envs)
        try:
            reader = self._policy.observations
            columns = reader.from_list(observations) if listed else reader.from_batch(observations)
            count = len(next(iter(columns.values())))
            slots = self._slots(np.arange(count)) if slots is None else slots
            rewards = (
                np.zeros(count)
                if rewards is None
                else as_rewards(np.atleast_1d(np.array(rewards, object)))
            )
            masks = masks_of_batch(observations, masks, count, self._reads_masks)
            for name, given in {"envs": slots, "rewards": rewards, "masks": masks}.items():
                if len(given) != count:
                    raise Error(f"got {count} observations but {len(given)} {name}; give one each")
            legal = (
                legal_actions(actions, masks) if any(mask is not None for mask in masks) else None
            )
            stored = self._step(slots, columns, rewards, legal, greedy)
        except BadRow as bad:
            known = slots is not None and bad.index < len(slots)
            env = slots[bad.index] if slots is not None and known else bad.index
            raise Error(f"environment {env}: {bad}") from None
        return actions.to_list(stored) if listed else actions.to_batch(stored)

    @torch.no_grad()
    def _step(
        self, slots: Indices, columns: Columns, rewards: Any, legal: Any, greedy: bool
    ) -> Any:
        streams = self._streams
        # No action of this episode has earned the reward that is passed with its first step.
        streams.previous["previous_reward"][slots] = 0
        streams.pay(slots, np.where(streams.steps[slots] > 0, rewards, 0))
        step = streams.act(slots, columns, legal, greedy=greedy)
        self._graphs.add(slots, step.steps)
        return step.actions

    def graph(self, env: int = 0) -> Tensor:
        """A graph memory's edges so far, as a sparse `[T, T]`: entry (i, j) is step i reading j."""
        return self._graphs.matrix(int(self._slots(env)[0]))

    @property
    def state(self) -> dict[str, Any]:
        """All that the agent remembers. Later steps leave it unchanged; assign it to go back.

        `memory` is the policy's state, whose leaves hold an entry for each environment. That of
        an environment whose `steps` is 0 is replaced at its next step.
        """
        streams = self._streams
        return {
            "memory": streams.state,
            "steps": streams.steps.copy(),
            **{name: rows.copy() for name, rows in streams.previous.items()},
            "graph": self._graphs.edges,
            "random": streams.generator.bit_generator.state,
        }

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        require_fitting_state(self.state, state)
        streams = Streams(self._policy, self._streams.generator)
        with torch.no_grad():
            streams.grow(len(state["steps"]))
        streams.state, streams.steps = state["memory"], state["steps"].copy()
        streams.previous = {name: state[name].copy() for name in streams.previous}
        streams.generator.bit_generator.state = state["random"]
        self._streams, self._graphs.edges = streams, state["graph"]

    def save_state(self, path: str | os.PathLike[str]) -> None:
        """Write `state` as one safetensors file."""
        write_tree(Path(path), self.state)

    def load_state(self, path: str | os.PathLike[str]) -> None:
        self.state = read_tree(Path(path))

    def _slots(self, envs: Any) -> Indices:
        given = np.atleast_1d(envs)
        slots = given.nonzero()[0] if given.dtype == bool or not given.size else given
        if (
            slots.ndim != 1
            or slots.dtype.kind not in "iu"
            or len(set(slots[slots >= 0])) < len(slots)
        ):
            raise Error(f"envs is {envs!r}; give different numbers from 0, or a flag for each")
        self._grow(int(slots.max(initial=0)) + 1)
        return slots.astype(np.int64)

    def _grow(self, count: int) -> None:
        if count > len(self._streams.steps):
            with torch.no_grad():
                self._streams.grow(count)
            self._graphs.grow(count)
