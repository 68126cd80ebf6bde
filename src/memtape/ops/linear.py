"""A linear layer with its activation."""

from torch import Tensor

from memtape.kernels.dense import Activation, activation_code, apply_dense
from memtape.kernels.jit import no_autocast
from memtape.ops.arguments import require, require_alike


@no_autocast
def dense(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none"
) -> Tensor:
    """`activation(x @ weight.T + bias)` in one pass, as `[..., outputs]`.

    Args:
        x: `[..., inputs]`.
        weight: `[outputs, inputs]`, as in `torch.nn.Linear`.
        bias: `[outputs]`, or None.
        activation: `"none"`, `"tanh"`, `"relu"` or `"sigmoid"`.
    """
    code = activation_code(activation)
    require("dense", "weight", weight, ("outputs", "inputs"), "a row for each output")
    outputs, inputs = weight.shape
    leading = getattr(x, "shape", ())[:-1]
    require("dense", "x", x, (*leading, inputs), "as wide as the weight")
    bias = weight.new_zeros(outputs) if bias is None else bias
    require("dense", "bias", bias, (outputs,), "an entry for each row of the weight")
    require_alike("dense", x=x, weight=weight, bias=bias)
    if len(leading) == 1:
        return apply_dense(x, weight, bias, code)
    return apply_dense(x[None].flatten(0, -2), weight, bias, code).view(*leading, outputs)
