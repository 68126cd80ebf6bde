"""What is measured of `mt.Auto`, in the order in which it is measured."""

import csv
from dataclasses import dataclass
from typing import Any

import memtape as mt
from benchmarks.paths import PACKAGE

#: For each of POPGym's 39 tasks. The page names the sources.
PUBLISHED = {
    row["task"]: row
    for row in csv.DictReader((PACKAGE / "scores/published.csv").read_text().splitlines())
}
#: A POPGym run is scored at each of these steps, and goes on from its checkpoint there.
STAGES = (100_000, 200_000, 1_000_000, 3_000_000, 5_000_000)
SEEDS, ORDINARY_STEPS = (0, 1, 2), 150_000
ORDINARY = ("CartPole-v1", "Pendulum-v1", "Acrobot-v1")
_OTHERS: dict[str, dict[str, Any]] = {
    "Door100": {"env": "memtape/Door-v0", "env_args": {"length": 100}},
    "CueRecall300": {"env": "memtape/CueRecall-v0", "env_args": {"length": 300}},
    "StatelessCartPole": {"env": "memtape/StatelessCartPole-v0", "until_return": 475},
    "MiniGrid-MemoryS11": {
        "env": "minigrid:MiniGrid-MemoryS11-v0",
        "model": {"drop_keys": ["mission"]},
    },
} | {name: {"env": name} for name in ORDINARY}
#: These stop at the first stage whose greedy return reaches the goal.
GOALS = {"Door100": 0.95, "CueRecall300": 0.9}
GOAL_STAGE = 50_000

ABLATIONS: dict[str, dict[str, Any]] = {
    "one discount, 0.99": {"ppo": {"horizons": [], "gamma": 0.99, "gae_lambda": 0.95}},
    "GRU for hybrid": {"memory": "gru", "model": {"action_counts": True}},
    "no action counts": {"model": {"action_counts": False}},
    "no joint actions": {"model": {"joint_actions": 0}},
    "Adam for SOAP": {"ppo": {"optimizer": "adam"}},
    "no barrier": {"ppo": {"barrier": 0}},
    "cuts without context": {"rollout": {"overrun": 0}, "ppo": {"context": 0}},
    "always bootstrap": {"ppo": {"time_limit": "bootstrap"}},
}
ABLATED = ("AutoencodeEasy", "BattleshipEasy", "CountRecallEasy")
#: Only Battleship has a MultiDiscrete action or a time limit.
_ONLY_BATTLESHIP = ("no joint actions", "always bootstrap")


@dataclass(frozen=True)
class Job:
    """`learner` is `auto`, `ppo` for `mt.PPO`'s defaults, or one of `ABLATIONS`."""

    task: str
    learner: str
    seed: int
    steps: int

    def settings(self) -> dict[str, Any]:
        own = _OTHERS.get(self.task) or {"env": f"popgym:popgym-{self.task}-v0"}
        changes = ABLATIONS.get(self.learner, {}) | own | {"seed": self.seed, "threads": 1}
        return changes if self.learner == "ppo" else mt.preset("auto", **changes)

    def stages(self) -> list[int]:
        if self.task in GOALS:
            return list(range(GOAL_STAGE, self.steps + 1, GOAL_STAGE))
        earlier = [steps for steps in STAGES if steps < self.steps and self.task in PUBLISHED]
        return [*earlier, self.steps]


def jobs() -> list[Job]:
    """Every task at a short stage comes before any at a longer one, so each mean is of all 39."""

    def suite(steps: int, seed: int = 0, learner: str = "auto") -> list[Job]:
        return [Job(task, learner, seed, steps) for task in PUBLISHED]

    def others(seed: int) -> list[Job]:
        budgets = {"StatelessCartPole": 500_000} | dict.fromkeys(ORDINARY, ORDINARY_STEPS)
        paired = [Job(t, name, seed, n) for t, n in budgets.items() for name in ("auto", "ppo")]
        return [Job("CueRecall300", "auto", seed, 2_000_000), *paired]

    return [
        *(Job("Door100", "auto", seed, 500_000) for seed in SEEDS),
        *others(SEEDS[0]),
        *suite(STAGES[0]),
        *others(SEEDS[1]),
        *others(SEEDS[2]),
        *(
            Job(task, name, 0, STAGES[0])
            for name in ABLATIONS
            for task in (["BattleshipEasy"] if name in _ONLY_BATTLESHIP else ABLATED)
        ),
        *suite(STAGES[1]),
        *suite(STAGES[2]),
        *suite(STAGES[2], seed=1),
        *suite(STAGES[2], 0, "ppo"),
        *suite(STAGES[2], 1, "ppo"),
        *suite(STAGES[3]),
        *suite(STAGES[4]),
        Job("MiniGrid-MemoryS11", "auto", 0, 10_000_000),
    ]
