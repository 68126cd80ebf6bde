"""The parts of a policy, each compiled if it can be."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from memtape.compile.graph import GraphBreak
from memtape.compile.record import StandIn
from memtape.kernels.jit import on_kernels
from memtape.memory.compiled import Form, Part, call_memory
from memtape.ops.context import plan_threads
from memtape.policy.encoder import Encoder
from memtape.policy.viewer import view_sizes
from memtape.tape.views import View

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks", "forward"


def hooked(*modules: nn.Module) -> bool:
    """Whether a hook or a new `forward` waits for a call of `modules`, which kernels skip."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return True
    return any(vars(module).get(name) for module in modules for name in _HOOKS)


def encoder_of(trunk: Any) -> Part:
    views = getattr(trunk.encoder, "views", {})
    return Part.of(trunk.encoder, _call_encoder, _form(trunk, trunk.input_size, views))


def memory_of(trunk: Any) -> Part:
    return Part.of(trunk.memory, call_memory, _form(trunk, trunk.encoded_size, trunk.memory.views))


def heads_of(policy: Any) -> dict[str, Part]:
    """By the names of `Policy.every_head`. One that gives another width has a break."""
    found, trunks = {}, list(policy.trunks().values())
    for name, (head, size) in policy.every_head().items():
        width = trunks[0 if name == "parameters" else -1].output_size
        found[name] = part = Part.of(head, _call_head, {None: ((width,), torch.float32)})
        if part.graph and part.graph.outputs[0].example.shape[1:] != (size,):
            part.graph, part.broken = None, "its output has another shape than it should"
    return found


def parts_of(policy: Any) -> dict[str, Part]:
    """By the names that `explain` gives them."""
    found: dict[str, Part] = {}
    for key, trunk in policy.trunks().items():
        whose = "" if key == "actor" else "critic's "
        found |= {f"{whose}encoder": encoder_of(trunk), f"{whose}memory": memory_of(trunk)}
    heads = heads_of(policy).items()
    return found | {f"{'policy' if k == 'parameters' else k} head": part for k, part in heads}


def threads_for(most: int | None, policies: Collection[Any]) -> tuple[int, int]:
    """As `plan_threads`."""
    parts = (parts_of(own).values() for own in policies if on_kernels(own.scaler.empty))
    return plan_threads(most, policies, [x.module for own in parts for x in own if x.graph])


def _form(trunk: Any, width: int, views: Mapping[str, View]) -> Form:
    """A view that is no float32 tensor of a fixed shape has no dtype."""
    form: Form = {None: ((width,), torch.float32)}
    sizes = view_sizes(views, trunk.observations, trunk.actions.feature_size)
    for name, view in views.items():
        if name not in sizes or view._shifts is None or view.pad == "none":
            form[name] = (), None
        else:
            frames = () if isinstance(view.offsets, int | np.integer) else (len(view._shifts),)
            form[name] = (*frames, sizes[name]), torch.float32
    return form


def _call_encoder(encoder: Any, rows: Mapping[Any, Tensor], segments: Any, state: None) -> Any:
    if not isinstance(encoder, Encoder):
        return [encoder(rows[None])], None
    y = encoder(rows[None], StandIn("the raw observation"), segments.views)
    if y.shape != (len(rows[None]), encoder.output_size) or y.dtype is not torch.float32:
        raise GraphBreak("its output has another shape or dtype than it should")
    return [y], None


def _call_head(head: Any, rows: Mapping[Any, Tensor], segments: Any, state: None) -> Any:
    return [head(rows[None])], None
