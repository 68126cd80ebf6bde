"""Parameters, bytes, and the code that does the work."""

import sys
from collections.abc import Mapping

from torch import nn

from memtape.analysis.explain.shapes import growth
from memtape.analysis.explain.text import Section, size
from memtape.analysis.explain.watch import Seen
from memtape.kernels.jit import on_kernels
from memtape.ops.switch import switches_in
from memtape.policy.compiled.parts import parts_of
from memtape.policy.compiled.step import CompiledStep
from memtape.rollout.pool import Pool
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
    trend = "and bounded"
    if rate:
        reach = f"episodes of {limit / rate:,.0f} steps reach the limit of {size(limit)}"
        trend = f"growing by {size(rate)} a step; at that rate, {reach}"
    rows = [
        ["model", f"{size(weights)} for weights, gradient and Adam"],
        ["tape", f"{size(tapes)} a rollout"],
        ["state", f"{size(trainer.collector.limit.used)} now, {trend}"],
    ]
    if sys.platform != "win32":
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        peak = size(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit)
        rows.append(["process", f"{peak} at its peak in this iteration, libraries included"])
    return [rows]


def fast_paths(trainer: Trainer) -> Section:
    settings, first = trainer.settings, next(iter(trainer.policies.values()))
    kernels, rows = on_kernels(first.scaler.empty), []
    for name, policy in trainer.policies.items():
        whose = f" of {name}" if len(trainer.policies) > 1 else ""
        if any(trunk.embedders for trunk in policy.trunks().values()):
            rows.append([f"embedders{whose}", "eager, but for attention among items"])
        for role, part in parts_of(policy).items() if kernels else ():
            rows.append([role + whose, f"eager: {part.broken}" if part.broken else "compiled"])
        if off := [switch.name for switch in switches_in(policy) if not switch]:
            rows.append([f"pruned{whose}", f"{', '.join(off)}: not needed here; see model.prune"])
        if kernels and CompiledStep.of(policy):
            rows.append([f"acting{whose}", "one kernel for all that is compiled"])
    envs = "stepped one by one in this process"
    if isinstance(trainer.collector.envs, VectorEnvs):
        envs = "stepped together as one vector environment"
    elif isinstance(trainer.collector.envs._host, Pool):
        envs = "stepped by an asynchronous pool"
    elif settings.rollout.processes:
        envs = f"stepped in {settings.rollout.processes} subprocesses"
    rows.append(["environments", f"{settings.rollout.envs}, {envs}"])
    rows.append(["threads", "up to {} for kernels, and {} for PyTorch".format(*trainer.threads)])
    if not kernels and first.device.type == "cpu":
        return ["MEMTAPE_KERNELS=0 has turned the Numba kernels off.", rows]
    return [rows]
