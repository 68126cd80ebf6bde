"""Which encoders and heads can be traced."""

from torch import nn
from torch.nn.modules import module as torch_module

from memtape.ops.kernels.dense import Dense
from memtape.policy.counts import PastCounts
from memtape.policy.heads import AppendDeviations

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks", "forward"


def hooked(*modules: nn.Module) -> bool:
    """Whether a hook or a new `forward` waits for a call of `modules`, which fusing would skip."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return True
    return any(vars(module).get(name) for module in modules for name in _HOOKS)


def is_dense(module: nn.Module) -> bool:
    """Whether `module` is a default encoder or head, with no hook."""
    if type(module) is PastCounts:
        return is_dense(module.head) and not hooked(module)
    layers = list(module) if type(module) is nn.Sequential else [module]
    ours = all(type(layer) in (Dense, AppendDeviations) for layer in layers)
    return ours and not hooked(module, *layers)
