"""What a configuration does to observations before its model sees them."""

from dataclasses import dataclass
from typing import Any

from memtape.rllib.config.keys import Keys
from memtape.rllib.module.install import pieces_of


@dataclass
class Preparation:
    filtered: bool = False
    flat: bool = False
    frames: int = 1
    previous_action: bool = False
    previous_reward: bool = False


def read_preparation(keys: Keys) -> Preparation:
    preparation = Preparation()
    if keys["observation_filter"] in ("NoFilter", "MeanStdFilter", "ConcurrentMeanStdFilter"):
        preparation.filtered = keys.mapped("observation_filter", "model.normalize") != "NoFilter"
    key = "env_to_module_connector"
    for piece in _pieces(keys, key, keys.mapped(key, "model"), None, None, None):
        name = type(piece).__name__ if type(piece).__module__.startswith("ray.rllib.") else None
        if name == "MeanStdFilter" and piece.de_mean_to_zero and piece.de_std_to_one:
            preparation.filtered = True
        elif name == "FlattenObservations" and not piece._keys_to_remove:
            preparation.flat = True
        elif name == "FrameStacking":
            preparation.frames = piece.num_frames
            keys.not_needed("learner_connector", "one stack serves acting and learning")
            for own in _pieces(keys, "learner_connector", keys["learner_connector"], None, None):
                if type(own).__name__ != name:
                    keys.unsupported("learner_connector", f"memtape has no {type(own).__name__}")
        elif (
            name == "PrevActionsPrevRewards" and max(piece.n_prev_actions, piece.n_prev_rewards) < 2
        ):
            preparation.previous_action = bool(piece.n_prev_actions)
            preparation.previous_reward = bool(piece.n_prev_rewards)
        else:
            fix = "wrap the environment, or write an mt.Encoder with views"
            keys.unsupported(key, f"memtape has nothing like this {type(piece).__name__}; {fix}")
    return preparation


def _pieces(keys: Keys, key: str, *call: Any) -> list[Any]:
    try:
        return pieces_of(*call)
    except Exception as error:
        keys.unsupported(key, f"it failed without an environment ({type(error).__name__}: {error})")
        return []
