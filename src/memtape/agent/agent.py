"""A trained policy at work."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from memtape.agent.acting import acting_policy, unverified
from memtape.agent.graphs import Graphs
from memtape.agent.policies import choose_policy, under
from memtape.errors import Error
from memtape.indexing import Indices
from memtape.learn.returns import ReturnScale
from memtape.ops.context import RNGScope, usual_modes
from memtape.policy.distribution import ILLEGAL
from memtape.policy.policy import Policy
from memtape.policy.streams import Streams
from memtape.rollout.envs import as_rewards
from memtape.rollout.normalizers import needed_by, set_normalizers
from memtape.settings.sizes import MOST
from memtape.spaces.joint import JointActions
from memtape.spaces.masks import legal_actions, masks_of_batch
from memtape.state.columns import BadRow, Columns
from memtape.state.tree import select
from memtape.store.checkpoint import Checkpoint, read_checkpoint
from memtape.store.trees import read_tree, require_fitting_state, write_tree
from memtape.store.trust import NO_PLAY
from memtape.tape.history import widened

Method = TypeVar("Method", bound=Callable[..., Any])
_FIRST = np.zeros(1, np.int64)
_NO_REWARD = (
    "the policy reads rewards, and was given none; pass what its previous action earned, as in "
    "act(observation, reward) or act_batch(observations, rewards)"
)
_NO_MASK = (
    "the policy was trained under action masks, and was given none; pass the environment's, as in "
    "act(observation, mask=...) or act_batch(observations, masks=...), or all ones to allow all"
)


def load(
    run: str | os.PathLike[str],
    policy: str | None = None,
    *,
    checkpoint: str = "latest",
    seed: int | None = None,
    trust: bool = False,
    critic: bool = False,
    verify: bool = True,
) -> "Agent":
    """The agent of a run folder or a checkpoint file. No environment is built.

    Args:
        policy: which one, or an agent that follows it, if the run has several.
        checkpoint: `"latest"`, `"previous"` or `"best"`.
        seed: of the actions that are not greedy.
        trust: let the run name any code, that in its folder too.
        critic: run the critic too, for `agent.value`. Observations then need its keys.
        verify: refuse a model whose code no longer computes what it did in training.
    """
    saved = read_checkpoint(run, checkpoint, trust=trust, unused=("env", "ray_address", NO_PLAY))
    return make_agent(saved if verify else unverified(saved), policy, seed, critic)


def make_agent(saved: Checkpoint, policy: str | None, seed: int | None, critic: bool) -> "Agent":
    name, rollout = choose_policy(saved.settings, policy), saved.settings.rollout
    acting = acting_policy(saved, name, critic)
    if rollout.masks in ("info", "method"):
        acting.masks = acting.masks or "elsewhere"
    agent = Agent(acting, seed, rollout.masks, rollout.trial)
    if critic:
        if acting.observations.states:
            raise Error("the critic reads state(), which an agent is not given; leave out critic")
        own = under(f"{name}/", saved.state.tensors)
        if "return_scale.sums" not in own or "value" not in acting.heads:
            raise Error(
                f"the policy {name} has learned no value of a state in this run, as under ppo or "
                "dqn; leave out critic"
            )
        scale = ReturnScale()
        scale.sums.copy_(own["return_scale.sums"])
        # A learner from replay counts values in no less than its largest reward.
        agent._value_scale = max(scale.value(0), float(own.get("counts", (0, 0))[1])) or 1.0
        agent._legal_mean = saved.state.records()[name].get("legal_mean", False)
    return agent


def _is_plain(reward: Any) -> bool:
    return reward is None or (isinstance(reward, float | int) and abs(reward) < 1e30)


def _known_rewards(rewards: Any) -> Any:
    """With NaN for each that is None."""
    given = np.atleast_1d(np.array(rewards, object))
    missing = [reward is None for reward in given]
    given[missing] = 0.0
    return np.where(missing, np.nan, as_rewards(given))


def _alone(method: Method) -> Method:
    """One thread at a time, and under the modes that the policy was trained in."""

    @functools.wraps(method)
    def call(self: "Agent", *args: Any, **keywords: Any) -> Any:
        with self._lock.lock, usual_modes():
            return method(self, *args, **keywords)

    return call  # type: ignore[return-value]


class _Lock:
    """A copy of an agent gets a lock of its own."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    def __reduce__(self) -> Any:
        return _Lock, ()


class Agent:
    """Raw observations in, valid actions out. `mt.load` and `ppo.agent` make one.

    It keeps a memory for each environment, numbered from 0. `act` serves environment 0.
    Threads may share it.
    """

    def __init__(
        self, policy: Policy, seed: int | None = None, masks: str = "auto", trial: int = 1
    ) -> None:
        self._policy, self._reads_masks = policy, masks in ("auto", "observation")
        self._streams = Streams(policy, np.random.default_rng(seed))
        self._graphs, self._lock, self._trial = Graphs(policy), _Lock(), trial
        #: For each environment: the episodes of its trial that have ended, and the step at which.
        self._ended = np.zeros((0, 2), np.int64)
        #: For each environment that has acted: the outputs of that call, and its row in them.
        self._latest: dict[int, tuple[dict[str, Any], int]] = {}
        self._value_scale, self._legal_mean = 1.0, False
        #: The wrappers whose statistics the caller has yet to restore.
        self._unrestored = needed_by(policy.normalizers, policy.extras)
        self._grow(1)
        with usual_modes():
            self._streams.compile()
        self.observation_space, self.action_space = policy.observation_space, policy.actions.space

    @_alone
    def reset(self, envs: Any = None, *, new_trial: bool = False) -> None:
        """Begin new episodes: everywhere, or in `envs`, given as numbers or as a flag for each.

        Under `rollout.trial`, the memory lasts until that many episodes have ended, or until
        `new_trial`. An episode's last reward goes to the next call of `act`, as any other does.
        """
        slots = np.arange(len(self._streams.steps)) if envs is None else self._slots(envs)
        if self._trial > 1:
            ended, steps = self._ended, self._streams.steps[slots]
            ended[slots, 0] += steps > ended[slots, 1]
            ended[slots, 1] = steps
            slots = slots if new_trial else slots[ended[slots, 0] >= self._trial]
            ended[slots] = 0
        self._streams.restart(slots)
        self._graphs.restart(slots)

    def act(
        self,
        observation: Any,
        reward: float | None = None,
        greedy: bool | None = None,
        *,
        mask: Any = None,
    ) -> Any:
        """The next action. `reward` is what the one before it earned.

        It is `greedy` by default, unless it was trained against itself, where the best play may be
        mixed. `mask` is in the form that the action space's `sample` takes. By default it is the
        observation's `action_mask`, if there is one. A policy that was trained with rewards as an
        input, or under masks, demands them.
        """
        greedy = self._policy.is_greedy(greedy)
        try:
            unmasked = mask is None and not (self._policy.masks or isinstance(observation, dict))
            if unmasked and _is_plain(reward):
                return self._act_unmasked(observation, reward, greedy)
            return self.act_batch([observation], [reward], greedy, masks=[mask])[0]
        except Error as error:
            if count := self._batch_size(observation):
                raise Error(
                    f"act takes one observation, and this is a batch of {count}; use act_batch"
                ) from error
            raise

    def _act_unmasked(self, observation: Any, reward: float | None, greedy: bool) -> Any:
        """The usual case of `act`, without what a batch needs, which would double its time."""
        try:
            with self._lock.lock:
                columns = self._policy.observations.from_list([observation])
                stored = self._step(_FIRST, columns, reward, None, greedy)
        except BadRow as bad:
            raise Error(f"environment 0: {bad}") from None
        return self._policy.actions.to_list(stored)[0]

    def _batch_size(self, observation: Any) -> int:
        """0 unless it is a batch of observations, and no single one."""
        reader = self._policy.observations
        with contextlib.suppress(Error, BadRow):
            reader.from_list([observation])
            return 0
        read = reader.from_list if isinstance(observation, list) else reader.from_batch
        with contextlib.suppress(ValueError, TypeError, LookupError, BadRow):
            return len(next(iter(read(observation).values())))
        return 0

    @_alone
    def act_batch(
        self,
        observations: Any,
        rewards: Any = None,
        greedy: bool | None = None,
        *,
        masks: Any = None,
        envs: Any = None,
    ) -> Any:
        """An action for each of the environments `envs`, which are 0, 1, ... by default.

        A list of observations gives a list of actions. Anything else is taken as a vector
        environment's batch, and gives a batch that it takes.
        """
        actions, listed = self._policy.actions, isinstance(observations, list)
        greedy = self._policy.is_greedy(greedy)
        if listed and not observations:
            return []
        slots = None if envs is None else self._slots(envs)
        try:
            reader = self._policy.observations
            columns = reader.from_list(observations) if listed else reader.from_batch(observations)
            count = len(next(iter(columns.values())))
            slots = self._slots(np.arange(count)) if slots is None else slots
            rewards = np.full(count, np.nan) if rewards is None else _known_rewards(rewards)
            observed = self._reads_masks and self._policy.masks != "elsewhere"
            masks = masks_of_batch(observations, masks, count, observed)
            for name, given in {"envs": slots, "rewards": rewards, "masks": masks}.items():
                if len(given) != count:
                    raise Error(f"got {count} observations but {len(given)} {name}; give one each")
            missing = [index for index, mask in enumerate(masks) if mask is None]
            if missing and self._policy.masks:
                raise BadRow(missing[0], _NO_MASK)
            legal = legal_actions(actions, masks) if len(missing) < count else None
            stored = self._step(slots, columns, rewards, legal, greedy)
        except BadRow as bad:
            env = slots[bad.index] if slots is not None and bad.index < len(slots) else bad.index
            raise Error(f"environment {env}: {bad}") from None
        return actions.to_list(stored) if listed else actions.to_batch(stored)

    def _step(self, slots: Indices, seen: Columns, rewards: Any, legal: Any, greedy: bool) -> Any:
        """A reward that was not given is None or NaN."""
        streams = self._streams
        if self._unrestored:
            raise self._not_restored()
        # No action of this episode has earned the reward that is passed with its first step.
        if "previous_reward" in self._policy.extras:
            earned = np.where(streams.steps[slots] > 0, np.nan if rewards is None else rewards, 0)
            if (missing := np.isnan(earned)).any():
                if self._policy.reads_rewards:
                    raise BadRow(int(missing.argmax()), _NO_REWARD)
                earned[missing] = 0
            streams.previous["previous_reward"][slots, 0] = earned
        if streams.is_one_kernel:  # It records no edges.
            step = streams.act(slots, seen, legal, greedy=greedy)
        else:
            self._graphs.discard()
            with usual_modes(), torch.no_grad():
                step = streams.act(slots, seen, legal, greedy=greedy)
            self._graphs.add(slots, step.steps)
        outputs = step.outputs
        if self._policy.heads:
            outputs = outputs | {"unmasked": streams.unmasked.copy()}
        for row, slot in enumerate(slots.tolist()):
            self._latest[slot] = outputs, row
        return step.actions

    def restore_normalization(self, env: Any = None) -> dict[str, Any]:
        """Give the `NormalizeObservation` and `NormalizeReward` around `env` training's statistics.

        They then stay fixed. It returns the `mean` and `var` of each, under `obs_rms` and
        `return_rms`; with no `env`, applying those is left to the caller.
        """
        saved = self._policy.normalizers
        if env is not None:
            set_normalizers(env, saved, frozen=True, needed=needed_by(saved, self._policy.extras))
        self._unrestored = []
        return {name: {k: own[k].copy() for k in ("mean", "var")} for name, own in saved.items()}

    def _not_restored(self) -> Error:
        return Error(
            f"the policy was trained behind {' and '.join(self._unrestored)}, and a new wrapper "
            "would scale differently; first call agent.restore_normalization(env), in Python"
        )

    def probabilities(self, env: int = 0) -> Any:
        """What the latest action was drawn from, or would have been if it was greedy.

        For a discrete action it is an array, with 0 where a mask forbids. For a continuous one it
        is a dict of `mean` and `deviation`, on the scale of the space and before any clipping. An
        action of several parts gives a list, in the order of its flattened space.
        """
        actions, row = self._policy.actions, self._output(env, "parameters").astype(np.float64)
        parts: list[Any] = []
        for logits in np.split(row[: actions.logits], actions.offsets[1:-1])[: actions.choices]:
            mass = np.exp(logits - logits.max())
            parts.append(mass / mass.sum())
        if isinstance(actions, JointActions):
            return [np.bincount(column, parts[0]) for column in actions.table.T]
        means, logs = np.split(row[actions.logits :], 2)
        found: list[Any] = []
        for leaf in actions.leaves:
            if leaf.sizes:
                found += parts[leaf.columns]
                continue
            mean, log = (x[leaf.columns].reshape(leaf.space.shape) for x in (means, logs))
            deviation = leaf.scale * np.exp(log)
            found.append({"mean": leaf.shift + leaf.scale * mean, "deviation": deviation})
        return found[0] if len(found) == 1 else found

    def value(self, env: int = 0) -> float:
        """The discounted return that the critic expected at the latest step, as rewards count."""
        if "value" not in self._policy.heads:
            raise Error("this agent runs no critic; make it with critic=True")
        value, policy = float(self._output(env, "value")[0]), self._policy
        if policy.sample.gain != 1:  # DQN's value head gives the mean over the actions.
            rows = [self._output(env, name) for name in ("unmasked", "parameters")]
            for part, masked in np.split(np.stack(rows), policy.actions.offsets[1:-1], 1):
                legal = part[masked != ILLEGAL]
                value += float(legal.max() - (legal if self._legal_mean else part).mean())
        return value * self._value_scale

    @_alone
    def _output(self, env: int, head: str) -> Any:
        slot = int(self._slots(env)[0])
        if slot not in self._latest or not self._streams.steps[slot]:
            raise Error(f"environment {slot} has not acted since its reset; call act first")
        outputs, row = self._latest[slot]
        return outputs[head][row]

    @_alone
    def graph(self, env: int = 0) -> Tensor:
        """A graph memory's edges so far, as a sparse `[T, T]`: entry (i, j) is step i reading j."""
        slot = int(self._slots(env)[0])
        return self._graphs.matrix(slot, int(self._streams.steps[slot]))

    @property
    @_alone
    def state(self) -> dict[str, Any]:
        """All that the agent remembers. Later steps leave it unchanged; assign it to go back.

        `memory` is the policy's state, whose leaves hold an entry for each environment. That of
        an environment whose `steps` is 0 is replaced at its next step.
        """
        streams = self._streams
        return {
            "memory": streams.snapshot(),
            "steps": streams.steps.copy(),
            **{name: rows.copy() for name, rows in streams.previous.items()},
            "graph": self._graphs.edges,
            "random": streams.generator.bit_generator.state,
            **({"trial": self._ended.copy()} if self._trial > 1 else {}),
        }

    @state.setter
    @_alone
    def state(self, state: dict[str, Any]) -> None:
        if isinstance(state, dict) and "memory" in state:
            state = state | {"memory": widened(state["memory"], self._policy.observations.wide)}
        require_fitting_state(self.state, state)
        streams = Streams(self._policy, self._streams.generator)
        with torch.no_grad():
            streams.grow(len(state["steps"]))
        streams.steps = state["steps"].copy()
        # A copy, since the caller may go back to its state again.
        streams.state = select(state["memory"], np.arange(len(streams.steps)))
        streams.compile()
        streams.previous = {name: state[name].copy() for name in streams.previous}
        streams.generator.bit_generator.state = state["random"]
        self._streams, self._graphs.edges = streams, state["graph"]
        self._ended = np.array(state.get("trial", np.zeros((len(streams.steps), 2), np.int64)))
        self._latest = {}

    def export(
        self, path: str | os.PathLike[str], *, mask: bool = False, noise: bool | None = None
    ) -> None:
        """Write one step as an ONNX model, checked against the agent, as `memtape export` does.

        `mask` and `noise` add inputs for legal actions, and for sampling. By default it samples if
        `act` does.
        """
        self._export(Path(path), mask, noise)

    def _export(self, path: Path, mask: bool, noise: bool | None) -> Any:
        from memtape.agent.export.onnx import export

        if self._unrestored:
            raise self._not_restored()
        if self._policy.heads:
            raise Error("an export has no critic; make the agent without critic=True")
        noise = self._policy.is_mixed if noise is None else noise
        with self._lock.lock, RNGScope(0).active():
            return export(self._policy, path, mask=mask, noise=noise)

    def save_state(self, path: str | os.PathLike[str]) -> None:
        """Write `state` as one safetensors file."""
        write_tree(Path(path), self.state)

    def load_state(self, path: str | os.PathLike[str]) -> None:
        """Take the `state` that `save_state` wrote."""
        self.state = read_tree(Path(path))

    def _slots(self, envs: Any) -> Indices:
        given = np.atleast_1d(envs)
        slots = given.nonzero()[0] if given.dtype == bool or not given.size else given
        are_numbers = slots.ndim == 1 and slots.dtype.kind in "iu"
        if not are_numbers or len(set(slots[slots >= 0])) < len(slots):
            raise Error(f"envs is {envs!r}; give different numbers from 0, or a flag for each")
        self._grow(int(slots.max(initial=0)) + 1)
        return slots.astype(np.int64)

    def _grow(self, count: int) -> None:
        if count > MOST["envs"]:
            raise Error(f"environment {count - 1:,} is past the limit of {MOST['envs']:,} of them")
        if count > len(self._streams.steps):
            self._ended = np.pad(self._ended, ((0, count - len(self._ended)), (0, 0)))
            with usual_modes(), torch.no_grad():
                self._streams.grow(count)
            self._graphs.grow(count)
