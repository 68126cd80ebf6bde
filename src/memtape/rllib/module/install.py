"""Putting a memtape memory into an RLlib configuration."""

import functools
from collections.abc import Mapping
from typing import Any

from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from memtape.errors import Error
from memtape.rllib.module.module import BEFORE, STEP, Before, MemoryModule
from memtape.settings.given import given_in
from memtape.settings.resolve import resolve


def with_memory(
    config: Any,
    memory: Any,
    *,
    model: Mapping[str, Any] | None = None,
    bptt_steps: int | None = None,
) -> Any:
    """A copy of the `PPOConfig` `config` in which every policy is a memtape model.

    Call it last: a later `env_to_module_connector` or new policies would undo it.

    Args:
        memory: a kind, a section or a class, as for `mt.PPO`.
        model: memtape's `model` section. To scale observations, use RLlib's `MeanStdFilter`.
        bptt_steps: the longest run of steps that a gradient follows; by default, all that an
            episode takes between two updates.
    """
    _require_suitable(config)
    if (model or {}).get("normalize"):
        raise Error("model.normalize would be ignored in RLlib; use its MeanStdFilter connector")
    model = {**(model or {}), "normalize": False}
    ppo = {"bptt_steps": bptt_steps}
    settings = resolve({"env": "RLlib's", "memory": memory, "model": model, "ppo": ppo})
    model_config = {
        "memory": settings.memory,
        "model": settings.model,
        "bptt_steps": bptt_steps,
        "given": given_in(settings),
    }
    spec = functools.partial(RLModuleSpec, module_class=MemoryModule, model_config=model_config)
    config = config.copy(copy_frozen=False)
    for_each = MultiRLModuleSpec(rl_module_specs={name: spec() for name in config.policies})
    config.rl_module(rl_module_spec=for_each if config.is_multi_agent else spec())
    own = config._env_to_module_connector
    return config.env_runners(env_to_module_connector=functools.partial(_connectors, own))


def _require_suitable(config: Any) -> None:
    if getattr(getattr(config, "algo_class", None), "__name__", None) != "PPO":
        raise Error(f"with_memory got a {type(config).__name__}; give it a PPOConfig")
    if not config.enable_rl_module_and_learner:
        raise Error("with_memory needs RLlib's new API stack; remove the api_stack(...) call")
    if config.episode_lookback_horizon < 1:
        raise Error("with_memory reads each episode's last step; set episode_lookback_horizon to 1")
    if config._rl_module_spec is not None or config._model_config:
        raise Error(
            "with_memory would replace the module that this config sets; remove rl_module(...), "
            "and give the layers as model={'encoder': [64]}"
        )


def _connectors(own: Any, env: Any = None, spaces: Any = None, device: Any = None) -> list[Any]:
    return [*pieces_of(own, env, spaces, device), AddStepBefore()]


def pieces_of(make: Any, *given: Any) -> list[Any]:
    """What a connector function makes. Older ones take only the first of what is `given`."""
    if make is None:
        return []
    try:
        pieces = make(*given)
    except TypeError as error:
        if "positional argument" not in str(error):
            raise
        pieces = make(given[0])
    return list(pieces) if isinstance(pieces, list | tuple) else [pieces]


class AddStepBefore(ConnectorV2):
    """Tells the module each episode's last step, through which it finds the episode's state."""

    def __call__(self, *, batch: dict[str, Any], episodes: list[Any], **_: Any) -> Any:
        for episode in self.single_agent_episode_iterator(episodes):
            before = Before()
            if episode.t:
                step = episode.get_extra_model_outputs(STEP, -1)
                before = Before(step, episode.get_actions(-1), episode.get_rewards(-1))
            self.add_batch_item(batch, BEFORE, before, episode)
        return batch
