"""Tracing a step, and writing it once it has been verified."""

import contextlib
import importlib.util
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor, nn

from memtape.agent.export.step import blank_inputs, step
from memtape.agent.export.verify import dtype_of, verify
from memtape.envs import MASK_KEY
from memtape.errors import Error
from memtape.kernels.jit import eager
from memtape.memory.export.carry import Carry, refusal
from memtape.policy.policy import Policy
from memtape.store.atomic import write_whole

# Tracing learns little from an empty tensor, so the example's growing state is a few steps old.
_EXAMPLE_STEPS = 3
_ANY = torch.export.Dim.DYNAMIC
_SHAPES: Any = importlib.import_module("torch.fx.experimental._config")


class Exported(NamedTuple):
    #: The dtype and shape of each input and output. A growing axis is a name.
    inputs: dict[str, tuple[str, list[Any]]]
    outputs: dict[str, tuple[str, list[Any]]]
    #: The largest difference from the policy's own parameters.
    error: float


class _Step(nn.Module):
    def __init__(self, policy: Policy, inputs: list[str], example: Carry) -> None:
        super().__init__()
        self.policy, self.inputs, self.state = policy, inputs, list(example.after)
        self.starts = example.starts
        self.training = False  # Not `eval()`, which would change the mode of each of its parts.

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        carry = Carry(dict(zip(self.state, tensors[len(self.inputs) :], strict=True)), self.starts)
        outputs = step(self.policy, dict(zip(self.inputs, tensors, strict=False)), carry)
        return [*outputs.values(), *(carry.after[name] for name in self.state)]


@torch.no_grad()
def export(policy: Policy, path: Path, *, mask: bool = False, noise: bool = False) -> Exported:
    """`policy` has no critic. One that acts under masks always gets that input."""
    for package in ("onnx", "onnxscript", "onnxruntime"):
        if importlib.util.find_spec(package) is None:
            raise Error(f"export needs {package}; pip install 'memtape[onnx]'")
    space = policy.observation_space
    if mask and not policy.actions.logits:
        raise Error("the mask would be ignored, since every action is continuous; leave it out")
    is_observed = isinstance(space, spaces.Dict) and MASK_KEY in space.spaces
    mask = mask or bool(policy.masks) or is_observed
    inputs = blank_inputs(policy, mask and policy.actions.logits > 0, noise)
    with eager():
        state: dict[str, Tensor] = {}
        starts: dict[str, Any] = {}
        for _ in range(_EXAMPLE_STEPS):
            carry = Carry(state, starts)
            outputs, state = step(policy, inputs, carry), carry.after
        content = _trace(policy, inputs, list(outputs), carry)
    session, error = verify(content, policy, _culprits(policy))
    write_whole(path, content)
    ports = (session.get_inputs(), session.get_outputs())
    found = [{p.name: (dtype_of(p), p.shape) for p in side} for side in ports]
    return Exported(found[0], found[1], error)


def _trace(policy: Policy, inputs: dict[str, Tensor], outputs: list[str], carry: Carry) -> bytes:
    state = list(carry.after)
    example = [x.clone() for x in (*inputs.values(), *carry.after.values())]
    axes = [dict.fromkeys(carry.growing.get(name, ()), _ANY) for name in state]
    ragged = {name for part in policy.observations.parts if part.is_ragged for name in part.columns}
    try:
        # Without this switch, a growing axis is taken never to be 0 or 1 long.
        with _quiet(), _SHAPES.patch(backed_size_oblivious=True):
            module = _Step(policy, list(inputs), carry)
            shapes: Any = ([{0: _ANY} if name in ragged else {} for name in inputs] + axes,)
            program = torch.export.export(module, (example,), dynamic_shapes=shapes, strict=False)
            sizes = program.range_constraints.items()  # Those of inputs are named s0, s1 and so on.
            if any(limits.upper < 2**62 for size, limits in sizes if str(size).startswith("s")):
                raise ValueError("it branches on the size of its state")
            traced: Any = torch.onnx.export(
                program,
                input_names=[*inputs, *(f"state.{name}" for name in state)],
                output_names=[*outputs, *(f"next_state.{name}" for name in state)],
                verbose=False,
            )
            for node in traced.model.graph.all_nodes():  # They hold this machine's paths.
                node.metadata_props.clear()
            return traced.model_proto.SerializeToString()
    except Error:
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise refusal(_culprits(policy), f"PyTorch cannot trace it ({cause})") from error


def _culprits(policy: Policy) -> str:
    kinds = {type(module) for module in policy.modules()}
    own = (k for k in kinds if k.__module__.partition(".")[0] not in ("memtape", "torch"))
    return " or ".join(sorted(kind.__name__ for kind in own)) or "the policy"


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's remarks are about its own insides. Verification decides."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
