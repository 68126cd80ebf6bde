"""One policy's model: memtape's own layers where they can express it, or else RLlib's."""

import dataclasses
from typing import Any, NamedTuple, get_args, get_type_hints

from gymnasium.spaces import Box
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.models.modelv2 import ModelV2
from ray.rllib.models.torch.attention_net import GTrXLNet
from ray.rllib.models.utils import get_filter_config
from ray.tune.registry import RLLIB_MODEL, _global_registry

from memtape.errors import Error
from memtape.rllib.config.connectors import Preparation
from memtape.rllib.config.keys import Keys, look_up
from memtape.rllib.config.source import as_dict
from memtape.rllib.config.world import Seat, find_dotted
from memtape.rllib.models.observations import every_key
from memtape.settings.model import ModelSettings
from memtape.settings.names import name_of
from memtape.spaces.observations import leaves_of

_OLD = PPOConfig().model
_NEW = dataclasses.asdict(DefaultModelConfig()) | {"vf_share_layers": False}
_PREVIOUS = {
    "previous_action": ("lstm_use_prev_action", "attention_use_n_prev_actions"),
    "previous_reward": ("lstm_use_prev_reward", "attention_use_n_prev_rewards"),
}
_NOT_NEEDED = {
    "memtape has no time axis, and pads nothing": "_time_major attention_memory_training",
    "memtape's log deviations do not depend on the input": "free_log_std log_std_clip_param",
    "memtape encodes observations and actions itself": "_disable_* framestack dim grayscale "
    "zero_mean always_check_shapes num_framestacks _use_default_native_models",
    "memtape reads the keys of both of RLlib's stacks": "uses_new_env_runners",
}


class Network(NamedTuple):
    memory: dict[str, Any]
    model: dict[str, Any]
    max_seq_len: int
    custom_loss: bool = False
    #: Whether learning is known to compute other probabilities than acting did.
    inexact: bool = False


def read_network(
    keys: Keys, seat: Seat, spec: Any, preparation: Preparation, space: Any, native: bool
) -> Network:
    """Args:
    spec: the policy's `RLModuleSpec`, if it has one.
    native: keep memtape's layers where they differ only from what RLlib chooses by default.
    """
    old = as_dict(keys["model"], "model") if keys.changed("model") else {}
    old |= as_dict(seat.overrides.get("model"), "model")
    for key in ("vf_share_layers", "_disable_preprocessor_api", "_disable_action_flattening"):
        if keys.changed(key):
            old[key] = keys.mapped(key, f"read as model.{key}")
    if old.get("lstm_use_prev_action_reward", -1) != -1:
        both = old.pop("lstm_use_prev_action_reward")
        old |= {"lstm_use_prev_action": both, "lstm_use_prev_reward": both}
    new = as_dict(keys["model_config"], "model_config")
    new |= as_dict(seat.overrides.get("model_config"), "model_config")
    new |= as_dict(getattr(spec, "model_config", None), "model_config")
    for key in ("model", "model_config", "rl_module_spec"):
        if keys.changed(key):
            keys.mapped(key, "memory and model")
    module = getattr(spec, "module_class", None)
    catalog = getattr(spec, "catalog_class", None)
    is_old = bool(Keys(old, _OLD, {}, {}).changes())
    # With no model given, the two stacks build the same network for all but an image.
    is_new = bool(new or module or catalog)
    is_new |= _is_float_image(space) and not is_old and bool(keys["enable_rl_module_and_learner"])
    if is_new and is_old:
        keys.unsupported("model", "the config also describes an RLModule; keep one of the two")
    given, prefix = (new, "model_config.") if is_new else (old, "model.")
    model = Keys(given, _OLD | _NEW, {}, keys.verdicts, prefix)
    for key in ("custom_action_dist", "custom_preprocessor"):
        model.unsupported(key, "memtape has its own distributions and encoders")
    custom = module or catalog or model["custom_model"]
    if keys.algorithm != "PPO":
        return _for_replay(keys, model, preparation, custom)
    length = model.mapped("max_seq_len", "ppo.bptt_steps")

    reason = "it is your own model"
    unlike: dict[str, tuple[str, bool]] = {}
    if not custom:
        memory, layers = _native(model, preparation)
        foreign, unlike = _foreign(model), _unlike_defaults(model, space, preparation)
        foreign += [what for what, hosted in unlike.values() if hosted and not native]
        if not foreign:
            for key, (what, _) in unlike.items():
                model.say(key, "unsupported", f"memtape's layers are used, and have no {what}")
            model.finish(_NOT_NEEDED, {})
            return Network(memory, layers, length)
        reason = f"memtape's layers have no {foreign[0]}"
        for key in [key for key in keys.verdicts if key.startswith(prefix)]:
            if not keys.verdicts[key].fatal and key != prefix + "max_seq_len":
                del keys.verdicts[key]

    if preparation.frames > 1 or preparation.previous_action or preparation.previous_reward:
        note = "an RLlib model gets no stacked or added inputs"
        keys.unsupported("env_to_module_connector", note)
    read = _NEW.keys() - {key for key, _ in _PREVIOUS.values()} if is_new else _OLD
    for key in (model.changes().keys() | unlike) - {"max_seq_len"}:
        if module is None and not model["custom_model"] and key not in read:
            if key not in _OLD | _NEW and look_up(key, _NOT_NEEDED):
                continue
            model.unsupported(key, f"RLlib's own network ignores it, and {reason}")
        else:
            note = f"memory.args.config: RLlib builds the network, since {reason}"
            model.say(key, "mapped", note)
    model.finish(_NOT_NEEDED, {})
    layers = {
        "encoder": "memtape.rllib:NoEncoder",
        "policy_head": "memtape.rllib:PolicyPart",
        "value_head": "memtape.rllib:ValuePart",
        "previous_action": False,
        "normalize": preparation.filtered,
        "keys": every_key(space),
    }
    args: dict[str, Any] = {"filtered": preparation.filtered}
    if is_new:
        args |= {"config": {"max_seq_len": length} | new, "flat": preparation.flat}
        args |= {k: name_of(v) for k, v in (("module", module), ("catalog", catalog)) if v}
        return Network({"kind": "memtape.rllib:RLModule", "args": args}, layers, length)
    config, own = model.changes(), _model_class(model["custom_model"])
    if own:
        config |= {key: value for key, value in old.items() if key not in _OLD}
    args["config"] = config | ({"custom_model": name_of(own)} if own else {})
    custom_loss = own is not None and own.custom_loss is not ModelV2.custom_loss
    inexact = length > 1 and (model["use_attention"] or issubclass(own or object, GTrXLNet))
    memory = {"kind": "memtape.rllib:ModelV2", "args": args}
    return Network(memory, layers, length, custom_loss, inexact)


def _for_replay(keys: Keys, model: Keys, preparation: Preparation, custom: Any) -> Network:
    """RLlib's own networks give logits and a value, so only memtape's layers serve."""
    memory, layers = _native(model, preparation)
    activation = model["fcnet_activation"]
    activation = {"swish": "silu"}.get(activation, activation)
    if activation in get_args(get_type_hints(ModelSettings)["activation"]):
        layers["activation"] = activation
    foreign = _foreign(model, layers.get("activation") and model["fcnet_activation"])
    model.mapped("fcnet_activation", "model.activation")
    if custom or foreign:
        what = "model of your own" if custom else foreign[0]
        note = f"{keys.algorithm} runs on memtape's layers, which have no {what}"
        keys.say(model.prefix[:-1], "unsupported", note, fatal=True)
    length = model.mapped("max_seq_len", "the window, if the model has a memory")
    model.finish(_NOT_NEEDED, {})
    return Network(memory, layers, length)


def _native(model: Keys, preparation: Preparation) -> tuple[dict[str, Any], dict[str, Any]]:
    encoder = [*model.mapped("fcnet_hiddens", "model.encoder")]
    encoder += model.mapped("post_fcnet_hiddens", "model.encoder")
    head = list(model.mapped("head_fcnet_hiddens", "model.policy_head and model.value_head"))
    layers: dict[str, Any] = {"encoder": encoder, "normalize": preparation.filtered}
    layers |= {"policy_head": head, "value_head": head} if head else {}
    memory: dict[str, Any] = {"kind": "none"}
    lstm, attention = (model.mapped(key, "memory.kind") for key in ("use_lstm", "use_attention"))
    if lstm and attention:
        raise Error("use_lstm and use_attention are both set; keep one")
    if lstm:
        memory = {"kind": "lstm", "size": model.mapped("lstm_cell_size", "memory.size")}
    elif attention:
        memory = {
            "kind": "attention",
            "size": model.mapped("attention_dim", "memory.size"),
            "layers": model.mapped("attention_num_transformer_units", "memory.layers"),
            "heads": model.mapped("attention_num_heads", "memory.heads"),
            "window": model.mapped("attention_memory_inference", "memory.window, less 1") + 1,
        }
    for name, (of_lstm, of_attention) in _PREVIOUS.items():
        key = of_lstm if lstm else of_attention if attention else None
        asked = key is not None and model.mapped(key, f"model.{name}")
        layers[name] = bool(asked) or getattr(preparation, name)
    if preparation.frames > 1:
        kind = "stack" if memory["kind"] == "none" else f"stack+{memory['kind']}"
        memory |= {"kind": kind, "frames": preparation.frames, "pad": "zeros"}
    # The recurrent wrappers of the older stack put both heads on the one memory.
    wrapped = (lstm or attention) and model.prefix == "model."
    shared = model.mapped("vf_share_layers", "model.critic") or wrapped
    return memory, layers | {"critic": "shared" if shared else "separate"}


def _foreign(model: Keys, activation: str | None = "tanh") -> list[str]:
    """The settings that memtape's own layers cannot follow. It judges the others of their kind."""
    foreign = []
    if model["use_attention"] and model["attention_dim"] % model["attention_num_heads"]:
        foreign.append("attention_num_heads that does not divide attention_dim")
    needs = {key: [width] for key, width in _widths(model).items()}
    needs |= {"attention_use_n_prev_actions": [0, 1], "attention_use_n_prev_rewards": [0, 1]}
    for layers in ("fcnet", "post_fcnet", "head_fcnet"):
        key = f"{layers}_activation"
        if model[f"{layers}_hiddens"] and model[key] != activation:
            foreign.append(f"{key} = {model[key]}")
        model.not_needed(key, f"memtape's layers are {activation}")
    for key, value in model.changes().items():
        family = key.partition("_")[0]
        if family in ("lstm", "attention") and key in _OLD | _NEW and not model[f"use_{family}"]:
            model.not_needed(key, f"use_{family} is off")
        elif key in needs and value in needs[key]:
            model.mapped(key, "memtape's attention has this size or input too")
        elif key in needs or key.startswith(("conv_", "attention_init", "encoder_", "no_final")):
            foreign.append(f"{key} = {value}")
        elif "_initializer" in key or key.endswith("_layernorm"):
            foreign.append(key)
    return foreign


def _widths(model: Keys) -> dict[str, int]:
    """Those of memtape's attention."""
    size, heads = model["attention_dim"], model["attention_num_heads"]
    return {"attention_head_dim": size // heads, "attention_position_wise_mlp_dim": size}


def _unlike_defaults(
    model: Keys, space: Any, preparation: Preparation
) -> dict[str, tuple[str, bool]]:
    """By key: what RLlib builds unasked and memtape does not, and whether it can run here."""
    plain = preparation == Preparation(preparation.filtered, preparation.flat)
    is_old, unlike = model.prefix == "model.", {}
    for key, width in _widths(model).items() if model["use_attention"] and is_old else ():
        if model[key] != width and not model.changed(key):
            unlike[key] = f"{key} = {model[key]}, RLlib's default, but {width}", plain
        elif not model.changed(key):
            model.mapped(key, "memtape's attention has this size too")
    shapes = [leaf.shape for _, leaf in leaves_of(space, ()) if isinstance(leaf, Box)]
    images = [shape for shape in shapes if len(shape) == 3 and not preparation.flat]
    if images and not model.changed("conv_filters"):
        runs = plain and not preparation.filtered and all(map(_has_filters, images))
        runs &= is_old or _is_float_image(space)
        unlike["conv_filters"] = "filters like RLlib's for this image", runs
    return unlike


def _is_float_image(space: Any) -> bool:
    """The only kind of image that the newer stack takes."""
    return isinstance(space, Box) and len(space.shape) == 3 and space.dtype == "float32"


def _has_filters(shape: tuple[int, ...]) -> bool:
    try:
        return bool(get_filter_config(shape[:2]))
    except ValueError:
        return False


def _model_class(given: Any) -> Any:
    if given is None or isinstance(given, type):
        return given
    if "." in given:
        return find_dotted(given)
    if not _global_registry.contains(RLLIB_MODEL, given):
        raise Error(
            f"no model is registered as {given!r}; call ModelCatalog.register_custom_model first, "
            "or give the class or its dotted path"
        )
    return _global_registry.get(RLLIB_MODEL, given)
