"""What is measured of `mt.Auto`, in the order in which it is measured."""

import csv
import itertools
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
STAGES = (100_000, 300_000, 600_000, 1_000_000)
SEEDS, ORDINARY_STEPS = (0, 1, 2), 200_000
ORDINARY = ("CartPole-v1", "Pendulum-v1", "Acrobot-v1")
_OWN, _OUTSIDE = "benchmarks.scores.small_tasks:", "benchmarks.scores.outside:"


def _grid(name: str) -> dict[str, Any]:
    return {"env": f"minigrid:MiniGrid-{name}-v0", "model": {"drop_keys": ["mission"]}}


def _positions(robot: str) -> dict[str, Any]:
    return {"env": f"{_OUTSIDE}positions", "env_args": {"task": f"{robot}-v5"}}


def _minatar(game: str) -> dict[str, Any]:
    return {"env": f"{_OUTSIDE}minatar", "env_args": {"game": game}}


def family_steps(task: str) -> int:
    """For a task of the next three tables. Catch has bsuite's 10,000 episodes."""
    return 90_000 if task == "Catch" else 1_000_000


CONTROL = {
    name: {"env": name}
    for name in ("LunarLander-v3", "BipedalWalker-v3", "Hopper-v5", "Walker2d-v5", "HalfCheetah-v5")
} | {"HalfCheetah-positions": _positions("HalfCheetah")}
ARCADE = {
    "Breakout": _minatar("breakout"),
    "SpaceInvaders": _minatar("space_invaders"),
    "Freeway": _minatar("freeway"),
}
#: Nothing is ever tuned on these.
HOLD_OUT = {
    "Ant-v5": {"env": "Ant-v5"},
    "Reacher-v5": {"env": "Reacher-v5"},
    "Walker2d-positions": _positions("Walker2d"),
    "MiniGrid-LavaCrossingS9N2": _grid("LavaCrossingS9N2"),
    "MiniGrid-DoorKey-16x16": _grid("DoorKey-16x16"),
    "Seaquest": _minatar("seaquest"),
    "Catch": {"env": f"{_OUTSIDE}Catch"},
}
#: Tasks whose rewards are sparse or misleading, or that need a board read or a state tracked. Each
#: has its settings, its goal, the steps between two evaluations, and the most steps.
SEARCHES: dict[str, tuple[dict[str, Any], float, int, int]] = {
    "MiniGrid-DoorKey-8x8": (_grid("DoorKey-8x8"), 0.9, 250_000, 1_000_000),
    "MiniGrid-KeyCorridorS3R3": (_grid("KeyCorridorS3R3"), 0.8, 250_000, 2_000_000),
    "MiniGrid-MultiRoom-N4-S5": (_grid("MultiRoom-N4-S5"), 0.6, 250_000, 2_000_000),
    "MountainCarContinuous-v0": ({"env": "MountainCarContinuous-v0"}, 90, 100_000, 1_000_000),
    **{
        f"DeepSea{n}": (
            {"env": f"{_OUTSIDE}DeepSea", "env_args": {"size": n}},
            0.9,
            2500 * n,
            10_000 * n,
        )
        for n in (10, 20, 30)
    },
    **{
        name: ({"env": _OWN + name}, 0.9, 100_000, 1_000_000)
        for name in ("FarReward", "Lock", "ShapeRecall", "ShellGame", "Parity")
    },
}
#: The mean return of 100 training episodes that each library races to, and its most CPU seconds.
RACES, RACE_SECONDS = {"LunarLander-v3": 200, "Hopper-v5": 1500, "MiniGrid-DoorKey-5x5": 0.9}, 420
_ITEMS = "benchmarks.scores.item_tasks:"
#: Tasks with a pointer: their settings, their steps, and five times their count of items.
POINTING: dict[str, tuple[dict[str, Any], int, int]] = {
    "CuedPick": ({"env": _ITEMS + "CuedPick", "model": {"pointer": "items"}}, 100_000, 40),
    "Routing": ({"env": _ITEMS + "Routing", "model": {"pointer": True}}, 50_000, 80),
}
#: BabyAI 1.1's episodes to 99% success, at its best for each level, and our most steps.
LEVELS = {
    "GoToRedBall": (155_000, 1_000_000),
    "GoToLocal": (242_000, 1_000_000),
    "PickupLoc": (710_000, 3_000_000),
}
_GAMES = "benchmarks.scores.game_tasks:"


def _poker(name: str, **args: Any) -> dict[str, Any]:
    return {"env": _GAMES + "Poker", "env_args": {"name": f"{name}_poker", **args}}


#: For self-play: the settings, and the steps of each run.
GAMES = {
    "Kuhn poker": (_poker("kuhn"), [500_000]),
    "Leduc poker": (_poker("leduc"), [1_500_000, 3_000_000]),
    "Leduc poker, from memory": (_poker("leduc", latest=True), [1_500_000]),
    "Tic-tac-toe": ({"env": "pettingzoo:classic/tictactoe-v3"}, [400_000, 800_000]),
    "Connect Four": ({"env": "pettingzoo:classic/connect_four-v3"}, [2_000_000, 3_500_000]),
}
_ROLES = {name: {"agents": [f"{name}_*"]} for name in ("speaker", "listener")}
TEAMS = {
    "Couriers": ({"env": _GAMES + "Couriers"}, 20_000),
    "Couriers, with a toll": ({"env": _GAMES + "Couriers", "env_args": {"toll": 100}}, 20_000),
    "simple_spread": ({"env": "mpe2:mpe/simple_spread-v4"}, 50_000),
    "simple_speaker_listener": (
        {"env": "mpe2:mpe/simple_speaker_listener-v4", "policies": _ROLES},
        50_000,
    ),
}
WITH_STATE = "auto with the state"
_OTHERS: dict[str, dict[str, Any]] = {
    **{name: own[0] for name, own in (GAMES | TEAMS).items()},
    **{name: own[0] for name, own in POINTING.items()},
    **{level: {"env": f"minigrid:BabyAI-{level}-v0"} for level in LEVELS},
    "MiniGrid-DoorKey-5x5": _grid("DoorKey-5x5"),
    "Door100": {"env": "memtape/Door-v0", "env_args": {"length": 100}},
    "CueRecall300": {"env": "memtape/CueRecall-v0", "env_args": {"length": 300}},
    "StatelessCartPole": {"env": "memtape/StatelessCartPole-v0", "until_return": 475},
    "MiniGrid-MemoryS11": {
        "env": "minigrid:MiniGrid-MemoryS11-v0",
        "env_args": {"agent_view_size": 3},  # As the published score has it.
        "model": {"drop_keys": ["mission"]},
    },
} | {name: {"env": name} for name in (*ORDINARY, "MountainCar-v0")}
_OTHERS |= {name: own[0] for name, own in SEARCHES.items()} | CONTROL | ARCADE | HOLD_OUT
#: These stop at the first stage whose greedy return reaches the goal.
GOALS = {"Door100": 0.95, "CueRecall300": 0.9, "MiniGrid-MemoryS11": 0.96}
GOAL_STAGES = {"Door100": 50_000, "CueRecall300": 50_000, "MiniGrid-MemoryS11": 500_000}
GOALS |= {name: own[1] for name, own in SEARCHES.items()}
GOAL_STAGES |= {name: own[2] for name, own in SEARCHES.items()}

#: One task of each family. An ablation leaves out those on which its ingredient is not at work.
_MEMORY, _CONTROL, _SPARSE, _ARCADE = _PANEL = (
    "CountRecallEasy",
    "LunarLander-v3",
    "MiniGrid-MultiRoom-N4-S5",
    "Breakout",
)
#: A change to `auto`, and its tasks. On the first, the ingredient that it removes should matter.
ABLATIONS: dict[str, tuple[dict[str, Any], list[str]]] = {
    "no pruning": ({"model": {"prune": False}}, ["Hopper-v5", _CONTROL, _MEMORY]),
    "no phases": ({"model": {"phases": False}}, ["ShellGame"]),
    "no KL target": ({"ppo": {"kl_target": None}}, ["Hopper-v5", *_PANEL]),
    "one discount, 0.99": ({"ppo": {"horizons": [], "gamma": 0.99}}, [*_PANEL]),
    "GRU for hybrid": (
        {"memory": "gru", "model": {"action_counts": True}},
        ["AutoencodeEasy", _MEMORY, _SPARSE, _ARCADE],
    ),
    "no action counts": (
        {"model": {"action_counts": False}},
        ["BattleshipEasy", _MEMORY, _SPARSE, _ARCADE],
    ),
    "no joint actions": ({"model": {"joint_actions": 0}}, ["BattleshipEasy"]),
    "no action marks": ({"model": {"action_marks": False}}, ["BattleshipEasy"]),
    "no pointer to entries": ({"model": {"pointer": False}}, ["ConcentrationEasy"]),
    "Adam for SOAP": ({"ppo": {"optimizer": "adam"}}, [*_PANEL]),
    "no barrier": ({"ppo": {"barrier": 0}}, ["Door100", *_PANEL]),
    "no novelty": ({"ppo": {"novelty_until": 0}}, [_SPARSE, _ARCADE]),
    "cuts without context": (
        {"rollout": {"envs": 16, "overrun": 0}, "ppo": {"context": 0}},
        ["CueRecall300", _MEMORY, _CONTROL, _ARCADE],
    ),
    "always bootstrap": (
        {"ppo": {"time_limit": "bootstrap"}},
        ["ConcentrationEasy", "ConcentrationHard", _SPARSE],
    ),
}
#: What these guard against comes late in a run, so they also go to 1M steps.
_LONG = ("no pruning", "Hopper-v5"), ("no pruning", "Walker2d-v5"), ("no KL target", "Hopper-v5")
_ABLATION_STEPS = {_CONTROL: 200_000, _SPARSE: 250_000, _ARCADE: 150_000}

#: `mt.PPO`'s defaults, the latest release's `mt.Auto`, actions drawn evenly, and RL Zoo's PPO.
PEERS = "ppo", "release", "random", "zoo race"
RACERS = "race", "zoo race"


@dataclass(frozen=True)
class Job:
    """`learner` is `auto`, or one of `ABLATIONS`, `PEERS` or `RACERS`."""

    task: str
    learner: str
    seed: int
    steps: int

    def settings(self) -> dict[str, Any]:
        own = _OTHERS.get(self.task) or {"env": f"popgym:popgym-{self.task}-v0"}
        ablation = ABLATIONS[self.learner][0] if self.learner in ABLATIONS else {}
        changes = ablation | own | {"seed": self.seed, "threads": 1}
        if "model" in ablation and "model" in own:
            changes["model"] = ablation["model"] | own["model"]
        if self.learner == WITH_STATE:
            changes["model"] = {"critic_state": True}
        return changes if self.learner in PEERS else mt.preset("auto", **changes)

    def stages(self) -> list[int]:
        if self.task in GOALS:
            stage = GOAL_STAGES[self.task]
            return list(range(stage, self.steps + 1, stage))
        earlier = [steps for steps in STAGES if steps < self.steps]
        is_scored = self.task in PUBLISHED and self.learner == "auto"
        return [*earlier, self.steps] if is_scored else [self.steps]


def ablation_pairs() -> list[tuple[Job, Job]]:
    """Each run of `auto` as it is, and the same with a change."""
    short = [(name, task) for name, (_, tasks) in ABLATIONS.items() for task in tasks]
    runs = [(*pair, _ABLATION_STEPS.get(pair[1], 300_000)) for pair in short]
    runs += [(*pair, 1_000_000) for pair in _LONG]
    return [(Job(task, "auto", 1, steps), Job(task, name, 1, steps)) for name, task, steps in runs]


def ablations() -> list[Job]:
    return [job for pair in ablation_pairs() for job in pair]


def _family(tasks: dict[str, Any], learners: list[str], seeds: list[int]) -> list[Job]:
    return [Job(t, name, k, family_steps(t)) for t in tasks for name in learners for k in seeds]


def items() -> list[Job]:
    """A level stops once it is solved."""
    pointing = [
        Job(task, "auto", seed, own[1]) for task, own in POINTING.items() for seed in (0, 1)
    ]
    levels = [Job(x, "auto", seed, own[1]) for x, own in LEVELS.items() for seed in (0, 1)]
    return [*pointing, *levels]


def games() -> list[Job]:
    played = [
        Job(x, "auto", seed, steps)
        for x, (_, budgets) in GAMES.items()
        for steps in budgets
        for seed in (0, 1)
    ]
    teams = itertools.product(TEAMS.items(), ("auto", WITH_STATE), (0, 1))
    return [*played, *(Job(x, learner, seed, own[1]) for (x, own), learner, seed in teams)]


def hold_out() -> list[Job]:
    """These are run only when they are asked for, once the setting is final."""
    return [*_family(HOLD_OUT, ["auto"], [0, 1]), *_family(HOLD_OUT, ["ppo", "release"], [0])]


def jobs() -> list[Job]:
    """Every task at a short stage comes before any at a longer one, so each mean is of all 39."""

    def others(seed: int) -> list[Job]:
        budgets = {"StatelessCartPole": 500_000} | dict.fromkeys(ORDINARY, ORDINARY_STEPS)
        paired = [Job(t, name, seed, n) for t, n in budgets.items() for name in ("auto", "ppo")]
        return [Job("CueRecall300", "auto", seed, 2_000_000), *paired]

    planned = [
        *(Job("Door100", "auto", seed, 500_000) for seed in SEEDS),
        *(job for seed in SEEDS for job in others(seed)),
        *(Job(task, "auto", seed, own[3]) for task, own in SEARCHES.items() for seed in (0, 1)),
        *(Job("MiniGrid-MemoryS11", "auto", seed, 2_000_000) for seed in (0, 1)),
        *_family(CONTROL, ["auto", "ppo", "random"], [0, 1]),
        *_family(ARCADE, ["auto"], [0, 1]),
        *(Job(t, "auto", seed, steps) for seed in (0, 1) for steps in STAGES for t in PUBLISHED),
        *(Job(task, "ppo", seed, STAGES[-1]) for seed in (0, 1) for task in PUBLISHED),
        *(Job(task, learner, 0, 0) for task in RACES for learner in RACERS),
        *items(),
        *games(),
        *ablations(),
    ]
    return list(dict.fromkeys(planned))
