"""Parameters, bytes, and the code that does the work."""

import sys
from collections.abc import Iterator, Mapping

from torch import nn

from memtape.analysis.explain.shapes import growth
from memtape.analysis.explain.text import Section, size
from memtape.analysis.explain.watch import Seen
from memtape.ops.kernels.jit import on_kernels
from memtape.ops.switch import switches_in
from memtape.policy.fused.policy import FusedPolicy
from memtape.policy.fused.step import FusedStep
from memtape.rollout.vector import VectorEnvs
from memtape.run.trainer import Trainer
from memtape.state.tree import count_bytes


def parameters(seen: Seen) -> Section:
    policy = seen.policy
    parts: dict[str, list[nn.Module]] = {}
    for prefix, trunk in (("", policy.actor), ("critic's ", policy.critic)):
        if trunk is not None:
            parts[f"{prefix}encoder"] = [trunk.embedders, trunk.encoder]
            parts[f"{prefix}memory"] = [trunk.memory]
    parts |= {f"{name} head": [policy.head(name)] for name in ("policy", *policy.heads)}
    counts = {name: sum(map(_count, modules)) for name, modules in parts.items()}
    counts["total"] = _count(policy)
    width = len(f"{counts['total']:,}")
    return [[[name, f"{count:>{width},}"] for name, count in counts.items()]]


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def memory(trainer: Trainer, seen: Mapping[str, Seen]) -> Section:
    weights = sum(4 * _count(policy) for policy in trainer.policies.values())
    weights += sum(12 * _count(learner) for learner in trainer.learners.values())
    tapes = count_bytes([own.tape.columns for own in seen.values() if own.tape is not None])
    limit = trainer.settings.rollout.state_limit_bytes
    assert trainer.collector.limit is not None
    rate = sum(growth(own) * own.streams for own in seen.values())
    state = f"{size(trainer.collector.limit.used)} now, and bounded"
    if rate:
        state = (
            f"{size(trainer.collector.limit.used)} now, growing by {size(rate)} a step; at that "
            f"rate, episodes of {limit / rate:,.0f} steps reach the limit of {size(limit)}"
        )
    rows = [
        ["model", f"{size(weights)} for weights, gradient and Adam"],
        ["tape", f"{size(tapes)} a rollout"],
        ["state", state],
    ]
    if sys.platform != "win32":
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        peak = size(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit)
        rows.append(["process", f"{peak} at its peak in this iteration, libraries included"])
    return [rows]


def fast_paths(trainer: Trainer) -> Section:
    settings, first = trainer.settings, next(iter(trainer.policies.values()))
    kernels = on_kernels(first.scaler.empty)
    layers = [layer for own in trainer._modules().values() for layer in own.modules()]
    rows = [list(row) for row in dict.fromkeys(_layer_paths(layers, kernels, first.device.type))]
    rows.append(["loss", "Numba: its terms and their gradient" if kernels else "plain PyTorch"])
    for name, policy in trainer.policies.items():
        whose = f" of {name}" if len(trainer.policies) > 1 else ""
        if off := [switch.name for switch in switches_in(policy) if not switch]:
            rows.append([f"pruned{whose}", f"{', '.join(off)}: not needed here; see model.prune"])
        if kernels and FusedStep(policy).traced:
            rows.append([f"acting{whose}", "Numba: the memory's step and the heads as one kernel"])
        if name in trainer.learners and getattr(FusedPolicy.of(policy), "trunks", None):
            rows.append([f"trunk{whose}", "Numba: learning with no PyTorch between the kernels"])
    envs = "stepped one by one in this process"
    if isinstance(trainer.collector.envs, VectorEnvs):
        envs = "stepped together as one vector environment"
    elif settings.rollout.processes:
        envs = f"stepped in {settings.rollout.processes} subprocesses"
    rows.append(["environments", f"{settings.rollout.envs}, {envs}"])
    rows.append(["threads", "up to {} for kernels, and {} for PyTorch".format(*trainer.threads)])
    if not kernels and first.device.type == "cpu":
        return ["MEMTAPE_KERNELS=0 has turned the Numba kernels off.", rows]
    return [rows]


def _layer_paths(layers: list[nn.Module], kernels: bool, device: str) -> Iterator[tuple[str, str]]:
    library = "cuDNN's" if device == "cuda" else "PyTorch's"
    for layer in layers:
        kind = type(layer)
        if work := vars(kind).get("_work") if kind.__module__.startswith("memtape.") else None:
            name, ours, theirs = work
            text = f"Numba: {ours}" if kernels else theirs
            yield name, text.format(kind=getattr(layer, "kind", "").upper(), library=library)
        elif isinstance(layer, nn.Conv2d):
            yield "images", f"{library} convolutions"
        elif kind.__module__.partition(".")[0] not in ("memtape", "torch"):
            how = {
                None: "",
                True: ", called for each time step",
                False: ", called for each step of each episode; `batched = True` is faster",
            }
            yield kind.__name__, "plain PyTorch" + how[getattr(layer, "batched", None)]
