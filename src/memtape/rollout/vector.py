"""A Gymnasium vector environment, in any autoreset mode. Slot `i` is environment `i`."""

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import optree
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from memtape.envs import MASK_KEY, mask_in
from memtape.errors import EnvError
from memtape.indexing import Indices, any_of
from memtape.rollout.drivers import SOLE_AGENT, Where
from memtape.rollout.envs import Envs, Report, as_rewards, final_legal, last_infos, located, placed
from memtape.rollout.finals import FINAL_KEYS, final_in, protect_finals
from memtape.rollout.host import blame
from memtape.rollout.infos import info_of, is_bare, numbers_in
from memtape.rollout.masking import vector_source
from memtape.rollout.normalizers import Normalizers, normalizers_of, set_normalizers
from memtape.spaces.masks import first_legal, legal_actions
from memtape.state.columns import BadRow, Columns


class VectorEnvs(Envs):
    """It cannot step a subset, so a slot with no stream is stepped too, and its result dropped."""

    def __init__(self, env: Any, masks: str) -> None:
        self._env, self.count = env, env.num_envs
        self.spaces = {SOLE_AGENT: (env.single_observation_space, env.single_action_space)}
        # Gymnasium 1.2.2 shares `metadata` between environments, so the attribute comes first.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode, self._is_guess = AutoresetMode(mode or AutoresetMode.NEXT_STEP), not mode
        if self._mode is AutoresetMode.SAME_STEP:
            protect_finals(env.unwrapped)
        self._all = np.arange(self.count)
        self._masks = vector_source(env, masks)
        #: The slots whose episodes ended at the latest step, and the actions that were sent.
        self._ended = np.zeros(self.count, bool)
        self._sent: Any = None

    def normalizers(self) -> Normalizers:
        return normalizers_of(self._env)

    def normalize(self, saved: Normalizers, frozen: bool, needed: Collection[str]) -> None:
        set_normalizers(self._env, saved, frozen, needed)

    def reset(self, seed: int | None) -> dict[str, Report]:
        #: The ticks so far, and the tick at which each slot's episode began.
        self._tick, self._began = 0, np.zeros(self.count, np.int64)
        self._live, self._ready = np.ones(self.count, bool), self._all
        self.running = True
        waiting = self._all
        if self._ended.any() and _keeps_pending_resets(self._env, self._mode):
            # Those slots reset themselves once more at the next step, and begin one tick late.
            waiting = np.flatnonzero(~self._ended)
            self._began += self._ended
        observations, info = self._guarded(self._env.reset, seed=seed)
        self._ended = self._ended & (not self._is_guess)
        columns = self._observe(observations, self._all)
        self._require_everyone(len(next(iter(columns.values()))), info)
        self._reset_keys = {key for slot in self._all for key in info_of(slot, info)}
        return self._report(waiting, observations, info, {})

    def step(self, actions: Mapping[str, Any], restart: bool) -> dict[str, Report]:
        acted = self._waiting
        if acted is self._all:
            self._sent = actions[self._name]
        elif len(acted):
            self._sent = self._sent.copy()
            self._sent[acted] = actions[self._name]
        batch = self._policy.actions.to_batch(self._sent)
        try:
            observations, rewards, terminated, truncated, info = self._env.step(batch)
        except Exception as error:
            raise self._blame(error) from error
        if len(rewards) != self.count or "env_id" in info:
            self._require_everyone(len(rewards), info)
        if self._is_guess:
            self._check_guess(rewards, np.logical_or(terminated, truncated), info)
        try:
            rewards = as_rewards(rewards if acted is self._all else rewards[acted])
        except BadRow as bad:
            raise EnvError(placed(bad, self._where(acted))) from None
        fields, waiting = {"paid": acted, "rewards": rewards}, self._ready
        self.steps += len(acted)
        self._tick += 1
        ended = self._ended = np.logical_or(terminated, truncated)
        if any_of(ended):
            fields |= self._endings(ended, terminated, observations, info)
            if not restart:
                self._live = self._live & ~ended
                waiting = self._ready = self._live.nonzero()[0]
                self.running = len(waiting) > 0
            if self._mode is AutoresetMode.NEXT_STEP:
                waiting = (self._live & ~ended).nonzero()[0]
            elif self._mode is AutoresetMode.DISABLED:
                observations, info = self._reset_some(ended, info)
        return self._report(waiting, observations, info, fields)

    def _require_everyone(self, answered: int, info: Any) -> None:
        is_numbered = isinstance(info, Mapping) and "_env_id" not in info
        order: Any = info.get("env_id") if is_numbered else None
        is_shuffled = np.ndim(order) == 1 and list(order) != sorted(order) == self._all.tolist()
        if answered != self.count or is_shuffled:
            how = "in another order" if is_shuffled else f"for {answered} of its {self.count}"
            raise EnvError(
                f"the vector environment answered {how} environments; make it answer for all, in "
                "order, at every call. EnvPool takes a batch_size only with no wrapper around it"
            )

    def _check_guess(self, rewards: Any, ended: Any, info: Any) -> None:
        """It has not said when it resets. A step that only resets earns and ends nothing."""
        if any(key in info_of(slot, info) for slot in ended.nonzero()[0] for key in FINAL_KEYS):
            self._mode, self._is_guess = AutoresetMode.SAME_STEP, False
        elif (self._ended & (ended | (np.ravel(rewards) != 0))).any():
            raise EnvError(
                "the vector environment states no autoreset mode, and does not reset at the step "
                'after an ending, which is the default; set its metadata["autoreset_mode"] to '
                "gymnasium.vector.AutoresetMode.SAME_STEP or DISABLED, whichever it follows"
            )

    def _endings(self, ended: Any, terminated: Any, observations: Any, info: Any) -> dict[str, Any]:
        slots = (ended if self._ready is self._all else ended & self._live).nonzero()[0]
        stopped = np.asarray(terminated, bool)[slots]
        fields: dict[str, Any] = {"terminated": slots}
        if not all(stopped.tolist()):
            fields["terminated"] = slots[stopped]
            cut = fields["truncated"] = slots[~stopped]
            if self._mode is AutoresetMode.SAME_STEP:
                infos = [info_of(slot, info) for slot in cut]
                finals = [final_in(own, observations) for own in infos]
                # The method already answers for the next episode.
                masks = [
                    self._masks.find_final(final, own.get("final_info"), lambda: None)
                    for final, own in zip(finals, infos, strict=True)
                ]
                convert = self._policy.observations.from_list
                fields["finals"] = located(convert, finals, self._where(cut))
            else:
                fields["finals"], masks = self._observe(observations, cut), []
                if self._masks.may_find(observations, not is_bare(info)):
                    with contextlib.suppress(Exception):  # As in `find_final`.
                        masks = list(map(self._mask_reader(observations, info), cut))
            fields["final_legal"] = final_legal(self._policy, masks)
        if not is_bare(info):
            order = [*fields["terminated"], *fields.get("truncated", ())]
            fields["infos"] = last_infos([self._last_numbers(slot, info) for slot in order])
        self.episodes += len(slots)
        self._began[slots] = self._tick + (self._mode is AutoresetMode.NEXT_STEP)
        return fields

    def _last_numbers(self, slot: int, info: Any) -> dict[str, float]:
        own = info_of(slot, info)
        if self._mode is AutoresetMode.SAME_STEP and "final_info" in own:
            # The rest is the new episode's, but for what a vector wrapper has added.
            last = own.pop("final_info")
            added = own.keys() - self._reset_keys if self._env is not self._env.unwrapped else ()
            own = {key: own[key] for key in added} | (last or {})
        return numbers_in(own)

    def _reset_some(self, ended: Any, info: Any) -> tuple[Any, Any]:
        observations, fresh = self._guarded(self._env.reset, options={"reset_mask": ended.copy()})
        return observations, [info_of(slot, fresh if ended[slot] else info) for slot in self._all]

    def _report(
        self, waiting: Indices, observations: Any, info: Any, fields: dict[str, Any]
    ) -> dict[str, Report]:
        self._waiting, legal = waiting, None
        columns = self._observe(observations, waiting) if len(waiting) else {}
        if self._masks.may_find(observations, not isinstance(info, dict) or MASK_KEY in info):
            mask_of = self._mask_reader(observations, info)
            masks = self._guarded(lambda: [mask_of(slot) for slot in waiting])
            if any(mask is not None for mask in masks):
                read = functools.partial(legal_actions, self._policy.actions)
                legal = located(read, masks, self._where(waiting))
                # With no other source, each mask is the observation's, and none need be compared.
                alone = isinstance(info, dict) and MASK_KEY not in info and not self._masks.method
                held = mask_in(observations)
                observed = (optree.tree_map(operator.itemgetter(slot), held) for slot in waiting)
                self._policy.note_masks(() if alone else masks, observed)
            self._keep_idle_legal(mask_of)
        report = Report(**fields, waiting=waiting, envs=waiting, observations=columns, legal=legal)
        return {self._name: report}

    def _keep_idle_legal(self, mask_of: Callable[[Any], Any]) -> None:
        """A slot that runs on off the tape still must not be sent an illegal action."""
        idle, actions = np.flatnonzero(~self._live), self._policy.actions
        if len(idle):
            self._sent = self._sent.copy()
        for slot in idle:
            # A final observation may allow nothing; the action after it is ignored.
            with contextlib.suppress(BadRow, EnvError):
                self._sent[slot, : actions.choices] = first_legal(actions, mask_of(slot))

    def _observe(self, observations: Any, slots: Indices) -> Columns:
        rows = None if slots is self._all else slots
        try:
            return self._policy.observations.from_batch(observations, rows)
        except BadRow as bad:
            raise EnvError(placed(bad, self._where(slots))) from None

    def _mask_reader(self, observations: Any, info: Any) -> Callable[[Any], Any]:
        source, held = self._masks, mask_in(observations)
        if isinstance(info, dict):
            info = {key: info[key] for key in (MASK_KEY, f"_{MASK_KEY}") if key in info}
        called = source.method and functools.cache(source.method)

        def mask_of(slot: int) -> Any:
            observed = {MASK_KEY: optree.tree_map(operator.itemgetter(slot), held)}
            return source.find(observed, info_of(slot, info), called and (lambda: called()[slot]))

        return mask_of

    def _guarded(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            raise self._blame(error) from error

    def _blame(self, error: Exception) -> Exception:
        return blame(error, "the vector environment", f"after {self.steps} steps")

    def _where(self, slots: Indices) -> Where:
        return lambda i: (slots[i], SOLE_AGENT, self._tick - self._began[slots[i]])

    def locate(self, policy: str) -> Where:
        return self._where(self._waiting)

    def close(self) -> None:
        # Once one of its processes has died, AsyncVectorEnv waits for ever or leaves the others.
        inner = self._env.unwrapped
        processes = inner.processes if isinstance(inner, AsyncVectorEnv) else []
        with contextlib.suppress(Exception):  # It would hide the error that led here.
            self._env.close(**({"timeout": 1} if processes else {}))
        for process in processes:
            process.kill()
            process.join()
        inner.closed = True


def _keeps_pending_resets(env: Any, mode: AutoresetMode) -> bool:
    """Whether an autoreset that is due survives `reset`, and swallows the next action."""
    inner = env.unwrapped
    unshared = isinstance(inner, AsyncVectorEnv) and not inner.shared_memory
    return unshared and mode is AutoresetMode.NEXT_STEP
