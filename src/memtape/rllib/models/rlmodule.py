"""Models of RLlib's newer stack: `TorchRLModule`, with or without state."""

from typing import Any

import numpy as np
import optree
import torch
from gymnasium import spaces
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.core.distribution.torch import torch_distribution as distributions
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor

from memtape.errors import ContractError, Error
from memtape.rllib.models.hosted import Hosted, Rectangle, fresh, with_own_modules
from memtape.rllib.models.modelv2 import require_class
from memtape.rllib.models.observations import ObservationForm
from memtape.tape.segments import Segments

DEFAULT_MODULE = (
    "ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module:DefaultPPOTorchRLModule"
)
_DISTRIBUTIONS = (
    distributions.TorchCategorical,
    distributions.TorchDiagGaussian,
    distributions.TorchMultiCategorical,
    distributions.TorchMultiDistribution,
)


class RLModule(Hosted):
    """Args:
    module, catalog: each a `module:Class`.
    config: the module's `model_config`.
    flat, filtered: do what the connectors `FlattenObservations` and `MeanStdFilter` do.
    """

    model: Any

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        module: str = DEFAULT_MODULE,
        config: dict[str, Any] | None = None,
        catalog: str | None = None,
        flat: bool = False,
        filtered: bool = False,
        batched: bool = True,
    ) -> None:
        super().__init__(action_space, batched)
        self._form = ObservationForm(observation_space, flat=flat, filtered=filtered)
        self.views = self._form.views("obs", 0)
        if flat:
            observation_space = spaces.Box(-np.inf, np.inf, (spaces.flatdim(observation_space),))
        self.model = require_class(module, TorchRLModule)(
            observation_space=observation_space,
            action_space=action_space,
            inference_only=False,
            model_config={"vf_share_layers": False} | with_own_modules(config),
            catalog_class=catalog and require_class(catalog, PPOCatalog.__base__),
        )
        if not isinstance(self.model, ValueFunctionAPI):
            raise Error(f"{module} gives PPO no values; add RLlib's ValueFunctionAPI to it")
        _require_known_distribution(module, self.model)

    def first_state(self) -> Any:
        return self.model.get_initial_state()

    def inputs(self, segments: Segments) -> dict[str, Any]:
        return {"obs": self._form.read("obs", segments.views)}

    def run(self, call: Rectangle) -> tuple[Tensor, Tensor, Any]:
        model, batch = self.model, self._batch(call)
        if not torch.is_grad_enabled():
            outputs = model.forward_exploration(self._batch(call))
            values = model.compute_values(batch)
        elif isinstance(batch["obs"], dict):
            # RLlib asks for values first, and masking modules unpack the batch in that call.
            values = model.compute_values(batch)
            outputs = model.forward_train(batch)
        else:
            outputs = model.forward_train(batch)
            values = model.compute_values(batch, embeddings=outputs.get("embeddings"))
        name, after = type(model).__name__, outputs.get("state_out", {})
        if "action_dist_inputs" not in outputs:
            raise ContractError(f"{name} returned no ACTION_DIST_INPUTS; PPO needs them")
        if not torch.is_grad_enabled() and bool(after) != model.is_stateful():
            raise ContractError(
                f"{name} has to return STATE_OUT if, and only if, get_initial_state returns a dict "
                "with something in it; a state that starts empty can be a tensor with 0 rows"
            )
        parameters = outputs["action_dist_inputs"]
        return parameters.reshape(-1, parameters.shape[-1]), values, after

    def _batch(self, call: Rectangle) -> dict[str, Any]:
        batch = fresh(call.inputs)
        if not self.model.is_stateful():
            return batch
        shape, device = (call.sequences, call.length), optree.tree_leaves(batch)[0].device
        batch = optree.tree_map(lambda rows: rows.unflatten(0, shape), batch)
        batch["state_in"] = fresh(call.state)
        if torch.is_grad_enabled() or call.length > 1:
            batch["seq_lens"] = torch.full(shape[:1], call.length, device=device)
            batch["loss_mask"] = torch.ones(shape, dtype=torch.bool, device=device)
        return batch


def _require_known_distribution(name: str, model: Any) -> None:
    for kind in ("exploration", "train"):
        try:
            distribution = getattr(model, f"get_{kind}_action_dist_cls")()
        except ValueError:  # RLlib has no default for this space, where memtape has.
            continue
        # The catalogue binds a distribution's arguments in a subclass of its own.
        own = not distribution.__module__.startswith(("ray.rllib.core.", "abc"))
        if own or not issubclass(distribution, _DISTRIBUTIONS):
            raise Error(
                f"{name} samples from {distribution.__name__}, but memtape samples from "
                "categorical and Gaussian distributions only; remove action_dist_cls"
            )
