"""A bridge to RLlib: its configurations and models here, and memtape's memories there."""

from memtape.errors import Error

try:
    import ray.rllib  # noqa: F401
except ImportError as error:
    raise Error(
        f"this needs RLlib, which cannot be imported ({error}); pip install 'memtape[ray]'"
    ) from error

from memtape.rllib.config.translate import translate
from memtape.rllib.envs import make_env
from memtape.rllib.models.custom_loss import CustomLoss
from memtape.rllib.models.ends import NoEncoder, PolicyPart, ValuePart
from memtape.rllib.models.modelv2 import ModelV2
from memtape.rllib.models.rlmodule import RLModule
from memtape.rllib.module.install import with_memory
from memtape.rllib.ppo import from_config

#: The classes and `make_env` are here because settings files name them.
__all__ = [
    "CustomLoss", "ModelV2", "NoEncoder", "PolicyPart", "RLModule", "ValuePart", "from_config",
    "make_env", "translate", "with_memory",
]  # fmt: skip
