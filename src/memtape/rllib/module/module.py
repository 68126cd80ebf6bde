"""A memtape policy as an RLModule.

To RLlib it has no state, so its batches stay flat and nothing is padded.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import optree
import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.models.catalog import Catalog
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor

from memtape.envs import MASK_KEY
from memtape.errors import Error
from memtape.indexing import take
from memtape.policy.distribution import ILLEGAL
from memtape.policy.policy import Output, Policy
from memtape.rllib.actions import ActionLayout
from memtape.rllib.module.steps import Entry, Segment, Step, gather, replay
from memtape.settings import names
from memtape.state.columns import tree_to_device
from memtape.state.tree import Tree, select
from memtape.tape.segments import Segments

#: The column in which each step is stored, and the one that tells a step what came before it.
STEP, BEFORE = "memtape_step", "memtape_before"


class Before:
    """The step before, its action and its reward. All are None at the start of an episode."""

    def __init__(self, step: Step | None = None, action: Any = None, reward: Any = None) -> None:
        self.step, self.action, self.reward = step, action, reward


class MemoryModule(TorchRLModule, ValueFunctionAPI):
    def setup(self) -> None:
        config = self.model_config
        names.given.update(config["given"])
        actions = self.action_space
        self.policy = Policy(self.observation_space, actions, config["model"], config["memory"])
        if self.policy.pointers:
            raise Error("model.pointer is not for RLlib's learners; set it to false, or use mt.PPO")
        self.action_dist_cls = Catalog._get_dist_cls_from_action_space(actions, framework="torch")
        self._layout = ActionLayout(actions)
        self._longest = config["bptt_steps"] or np.inf
        self._version = object()

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        # Segments end here and not in a connector, which has run before new weights arrive.
        self._version = object()

    def _forward(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        befores = batch[BEFORE]
        output, inputs, segments, state = self._step(batch[Columns.OBS], befores)
        rows, steps = (inputs, segments._choices), np.empty(len(befores), object)
        for i, before in enumerate(befores):
            segment = before.step and before.step.segment
            if not self._goes_on(before.step):
                start = int(segments.starts[i])
                if segment is not None:
                    segment.live = None
                snapshot = select(state, np.array([i])) if start else None
                segment = Segment(start, snapshot, self._version)
            steps[i] = segment.add((rows, i), (output.state, i))
        return self._distribution(output.parameters, batch) | {STEP: steps}

    def _goes_on(self, step: Step | None) -> bool:
        return (
            step is not None
            and step.segment.version is self._version
            and step.place + 1 == step.segment.length < self._longest
        )

    def _step(self, obs: Any, befores: Sequence[Before]) -> tuple[Output, Any, Segments, Tree]:
        """One step of each episode: the output, and the inputs, segments and state behind it."""
        policy, count = self.policy, len(befores)
        inputs = policy.observations.from_batch(optree.tree_map(lambda x: x.cpu().numpy(), obs))
        previous = {
            "previous_action": np.zeros((count, policy.actions.feature_size), np.float32),
            "previous_reward": np.zeros((count, 1), np.float32),
        }
        numbers = np.zeros(count, np.int64)
        for i, before in enumerate(befores):
            if before.step is not None:
                numbers[i] = before.step.segment.start + before.step.place + 1
                previous["previous_reward"][i] = before.reward
                if "previous_action" in policy.extras:
                    previous["previous_action"][i] = self._layout.features(before.action)
        inputs |= {name: previous[name] for name in sorted(policy.extras)}
        segments, state = Segments._single(numbers), self._state_after([b.step for b in befores])
        output = policy(tree_to_device(inputs, policy.device), segments, state)
        return output, inputs, segments, state

    def _state_after(self, steps: Sequence[Step | None]) -> Tree:
        entries: dict[int, Entry] = {}
        new, lost = [], {}
        for i, step in enumerate(steps):
            if step is None:
                new.append(i)
            elif step.segment.live and step.place + 1 == step.segment.length:
                entries[i] = step.segment.live
            else:
                lost[i] = step
        if new:
            state = self.policy.initial_state(len(new))
            entries |= {i: (state, place) for place, i in enumerate(new)}
        if lost:
            state = replay(self.policy, list(lost.values()), keep_state=True)[0].state
            entries |= {i: (state, place) for place, i in enumerate(lost)}
        return gather([entries[i] for i in range(len(steps))])

    def _forward_train(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        parameters, values = self._replay(batch[STEP])
        return self._distribution(parameters, batch) | {Columns.EMBEDDINGS: values}

    def _replay(self, steps: Sequence[Step]) -> tuple[Tensor, Tensor]:
        """Run each segment that has one of `steps` once, and pick their rows."""
        lasts: dict[Segment, Step] = {}
        for step in steps:
            if step.place >= lasts.get(step.segment, step).place:
                lasts[step.segment] = step
        output, segments = replay(self.policy, list(lasts.values()), keep_state=False)
        offsets = dict(zip(lasts, segments.offsets.tolist(), strict=False))
        rows = np.array([offsets[step.segment] + step.place for step in steps])
        return take(output.parameters, rows), take(output.values, rows)

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> Tensor:
        if embeddings is not None:
            return embeddings
        with torch.no_grad():
            values = self._replay(batch[STEP])[1]
            # After each chunk RLlib adds a row for the bootstrap value. It has the next
            # observation, and repeats the last step and its action.
            extra = np.flatnonzero(~batch[Columns.LOSS_MASK].cpu().numpy())
            actions = optree.tree_map(lambda x: x.cpu().numpy(), batch[Columns.ACTIONS])
            rewards = batch[Columns.REWARDS].cpu().numpy()
            befores = [
                Before(batch[STEP][i], optree.tree_map(itemgetter(i), actions), rewards[i - 1])
                for i in extra
            ]
            values[extra] = self._step(select(batch[Columns.OBS], extra), befores)[0].values
        return values

    def _distribution(self, parameters: Tensor, batch: dict[str, Any]) -> dict[str, Any]:
        obs, padding = batch[Columns.OBS], (0, 2 * self.policy.actions.values)
        if isinstance(obs, dict) and MASK_KEY in obs:
            illegal = torch.nn.functional.pad(obs[MASK_KEY].flatten(1) == 0, padding)
            parameters = parameters.masked_fill(illegal, ILLEGAL)
        return {Columns.ACTION_DIST_INPUTS: parameters[:, self._layout.to_rllib]}
