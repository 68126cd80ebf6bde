"""Steps per second on CUDA beside one CPU core: `python -m benchmarks.cuda`."""

import statistics

import torch

import memtape as mt

CASES = [("lstm", 64, 32), ("lstm", 256, 32), ("lstm", 512, 256), ("attention", 128, 256)]


def rate(kind: str, size: int, envs: int, device: str) -> float:
    """The median of three iterations that follow a first one."""
    rates: list[float] = []
    ppo = mt.PPO(
        "memtape/StatelessCartPole-v0",
        memory={"kind": kind, "size": size},
        rollout={"envs": envs},
        ppo={"lr": 1e-9},
        device=device,
        threads=1,
    )
    ppo.train(4 * 128 * envs, callback=lambda metrics: rates.append(metrics["steps_per_second"]))
    return statistics.median(rates[1:])


if __name__ == "__main__":
    print(f"| Memory | Size | Environments | One core | {torch.cuda.get_device_name()} | Ratio |")
    print("|---|---|---|---|---|---|")
    for kind, size, envs in CASES:
        cpu, cuda = (rate(kind, size, envs, device) for device in ("cpu", "cuda"))
        print(
            f"| {kind} | {size} | {envs} | {cpu:,.0f} | {cuda:,.0f} | {cuda / cpu:.1f}× |",
            flush=True,
        )
