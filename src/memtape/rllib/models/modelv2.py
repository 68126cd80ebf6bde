"""Models of RLlib's older stack: `TorchModelV2` and `RecurrentNetwork`."""

import copy
from typing import Any

import numpy as np
import optree
import torch
from gymnasium import spaces
from ray.rllib.models.catalog import MODEL_DEFAULTS, ModelCatalog
from ray.rllib.models.preprocessors import get_preprocessor
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from ray.rllib.policy.sample_batch import SampleBatch
from torch import Tensor

from memtape.errors import ContractError, Error
from memtape.rllib.models.hosted import Hosted, Rectangle, fresh, with_own_modules
from memtape.rllib.models.observations import ObservationForm
from memtape.rllib.models.requirements import Requirements
from memtape.settings.names import find
from memtape.spaces.observations import leaves_of
from memtape.tape.segments import Segments


class ModelV2(Hosted):
    """The model that RLlib's catalogue builds from `config`, which is its `model` dict.

    Args:
        config: `custom_model` is a `module:Class`; without it, RLlib's own network is built.
        filtered: give the model observations that are scaled by running statistics.
    """

    model: Any

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        config: dict[str, Any] | None = None,
        filtered: bool = False,
        batched: bool = True,
    ) -> None:
        super().__init__(action_space, batched)
        defaults = copy.deepcopy(MODEL_DEFAULTS | {"vf_share_layers": False})
        config = defaults | with_own_modules(config)
        if config["custom_model"]:
            config["custom_model"] = require_class(config["custom_model"], TorchModelV2)
        if _wrapper_needs_nested_actions(config, action_space):
            config["_disable_action_flattening"] = True
        is_box = isinstance(observation_space, spaces.Box)
        flat = not (is_box or config["_disable_preprocessor_api"])
        form = ObservationForm(observation_space, flat=flat, filtered=filtered)
        if flat:
            preprocessor = get_preprocessor(observation_space, include_multi_binary=True)
            observation_space = preprocessor(observation_space, config).observation_space
        actions, outputs = _with_plain_sizes(action_space), self.output_size - 1
        self.model = ModelCatalog.get_model_v2(observation_space, actions, outputs, config, "torch")
        self.requirements = Requirements(self.model, form, self.layout)
        self.views = self.requirements.views
        #: Every model is shown rewards, but an agent is to demand them only for one that looks.
        self.unread_views = {"prev_rewards"} - self.model.view_requirements.keys()
        # RecurrentNetwork leaves its output time-major, and other models turn theirs back. With
        # one sequence, or one step, the two orders are the same.
        self.one_sequence = bool(config["_time_major"])

    def first_state(self) -> Any:
        state = list(self.model.get_initial_state())
        for i, shifts in sorted(self.requirements.windows.items()):
            if i == len(state):
                space = self.model.view_requirements[f"state_in_{i}"].space
                state.append(np.zeros(space.shape, space.dtype))
            state[i] = torch.stack([torch.as_tensor(state[i])] * -int(shifts.min()))
        return state

    def inputs(self, segments: Segments) -> dict[str, Any]:
        return self.requirements.read(segments.views)

    def batch(self, call: Rectangle) -> Any:
        """The model's `input_dict`, with the state and the sequence lengths in it."""
        columns = fresh(call.inputs)
        for key in self.requirements.per_sequence:
            columns[key] = optree.tree_map(lambda rows: rows[:: call.length], columns[key])
        state = fresh(call.state)
        for i, shifts in self.requirements.windows.items():
            state[i] = state[i][:, shifts]
        batch = SampleBatch(columns, _is_training=torch.is_grad_enabled())
        # The constructor and `__setitem__` would turn a list in the state into an array.
        dict.update(batch, {f"state_in_{i}": leaf for i, leaf in enumerate(state)})
        shape = (call.sequences,)
        batch["seq_lens"] = columns["prev_rewards"].new_full(shape, call.length, dtype=torch.int32)
        return batch

    def run(self, call: Rectangle) -> tuple[Tensor, Tensor, Any]:
        batch = self.batch(call)
        state = [dict.get(batch, f"state_in_{i}") for i in range(len(call.state))]
        # The model's `__call__` copies the batch, and only as a column does this survive that.
        dict.update(batch, is_training=batch.is_training)
        outputs, after = self.model(batch, state, batch["seq_lens"])
        self.unread_views -= batch.accessed_keys
        after = list(after)
        for i in self.requirements.windows:
            window = call.state[i]
            shape = (call.sequences, call.length, *window.shape[2:])
            if i >= len(after) or after[i].numel() != np.prod(shape):
                raise ContractError(
                    f"{type(self.model).__name__} views a window of state_out_{i}, so it has to "
                    f"return that state for every step, {list(shape)} in all"
                )
            after[i] = torch.cat([window, after[i].reshape(shape)], 1)[:, call.length :]
        return outputs, self.model.value_function(), after


def require_class(name: str, base: Any) -> Any:
    target = find(name)
    if not (isinstance(target, type) and issubclass(target, base)):
        raise Error(f"{name} is not a subclass of RLlib's {base.__name__}; name one that is")
    return target


def _wrapper_needs_nested_actions(config: dict[str, Any], space: Any) -> bool:
    """RLlib's wrappers miscount the categories of flattened actions, but for a `Discrete`."""
    lstm = config["use_lstm"] and config["lstm_use_prev_action"]
    attention = config["use_attention"] and config["attention_use_n_prev_actions"]
    kinds = spaces.Discrete, spaces.MultiDiscrete
    categories = any(isinstance(leaf, kinds) for _, leaf in leaves_of(space, ()))
    return bool(lstm or attention) and categories and not isinstance(space, spaces.Discrete)


class _Sizes(np.ndarray):
    def sum(self, *args: Any, **options: Any) -> Any:
        total = np.asarray(self).sum(*args, **options)
        return total if np.ndim(total) else int(total)


def _with_plain_sizes(space: Any) -> Any:
    """RLlib's `LSTMWrapper` adds sizes to a width, and `nn.LSTM` refuses a NumPy integer."""
    space = copy.deepcopy(space)
    for _, leaf in leaves_of(space, ()):
        if isinstance(leaf, spaces.Discrete):
            leaf.n = int(leaf.n)
        elif isinstance(leaf, spaces.MultiDiscrete):
            leaf.nvec = leaf.nvec.view(_Sizes)
    return space
