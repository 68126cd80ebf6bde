"""Reinforcement learning with memory that may grow, shrink and be sparse.

Importing the package registers its Gymnasium tasks. The names below load on first use, and
PyTorch with them.
"""

import importlib
from typing import TYPE_CHECKING, Any

from memtape.envs import register_tasks
from memtape.errors import ContractError, Diagnostic, EnvError, Error
from memtape.startup import loading

if TYPE_CHECKING:
    from memtape import ops
    from memtape.agent.agent import Agent, load
    from memtape.analysis.plots.curves import plot
    from memtape.analysis.video import video
    from memtape.learn.extra import Loss, Minibatch
    from memtape.memory.build import make_memory
    from memtape.memory.cell import Cell
    from memtape.memory.check import check
    from memtape.memory.contract import Memory
    from memtape.policy.encoder import Encoder
    from memtape.policy.heads import Head
    from memtape.run.algorithms import BC, DQN, PPO, SAC, Auto
    from memtape.run.callbacks import Callback
    from memtape.run.match import match
    from memtape.run.result import Match, Result
    from memtape.run.run import Run
    from memtape.settings.memory import MemorySettings
    from memtape.settings.model import ModelSettings
    from memtape.settings.ppo import PPOSettings
    from memtape.settings.presets import preset
    from memtape.settings.sections import EvalSettings, PolicySettings, RolloutSettings
    from memtape.state.log import Log
    from memtape.state.ragged import Ragged
    from memtape.state.sparse import Sparse
    from memtape.tape.segments import Segments
    from memtape.tape.views import View

_HOMES = {
    "Agent": "agent.agent",
    "Auto": "run.algorithms",
    "BC": "run.algorithms",
    "Callback": "run.callbacks",
    "Cell": "memory.cell",
    "DQN": "run.algorithms",
    "Encoder": "policy.encoder",
    "EvalSettings": "settings.sections",
    "Head": "policy.heads",
    "Log": "state.log",
    "Loss": "learn.extra",
    "Match": "run.result",
    "Memory": "memory.contract",
    "MemorySettings": "settings.memory",
    "Minibatch": "learn.extra",
    "ModelSettings": "settings.model",
    "PPO": "run.algorithms",
    "PPOSettings": "settings.ppo",
    "PolicySettings": "settings.sections",
    "Ragged": "state.ragged",
    "Result": "run.result",
    "RolloutSettings": "settings.sections",
    "Run": "run.run",
    "SAC": "run.algorithms",
    "Segments": "tape.segments",
    "Sparse": "state.sparse",
    "View": "tape.views",
    "check": "memory.check",
    "load": "agent.agent",
    "make_memory": "memory.build",
    "match": "run.match",
    "plot": "analysis.plots.curves",
    "preset": "settings.presets",
    "video": "analysis.video",
}

__all__ = [
    "BC", "DQN", "PPO", "SAC", "Agent", "Auto", "Callback", "Cell", "ContractError", "Diagnostic",
    "Encoder", "EnvError", "Error", "EvalSettings", "Head", "Log", "Loss", "Match", "Memory",
    "MemorySettings", "Minibatch", "ModelSettings", "PPOSettings", "PolicySettings", "Ragged",
    "Result", "RolloutSettings", "Run", "Segments", "Sparse", "View", "check", "load",
    "make_memory", "match", "ops", "plot", "preset", "video",
]  # fmt: skip
__version__ = "0.1.0"

register_tasks()


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'memtape' has no attribute {name!r}")
    with loading():
        if name == "ops":
            return importlib.import_module("memtape.ops")
        value = getattr(importlib.import_module(f"memtape.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__
