"""What to write in place of an unknown setting, which may be another library's name for one."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from memtape.errors import suggest
from memtape.settings.sections import ALGORITHMS, Settings

#: Names from Stable-Baselines3, RLlib and CleanRL, and the setting that each stands for. The
#: first that the algorithm has is meant, and * is its section. After a colon stands how the meaning
#: differs, in which case the user's value is not repeated. Those of one algorithm come first.
_NAMES = {
    "lambda n_step n_steps": (
        "*.return_lambda: it blends returns of all lengths, and 0 gives one step"
    ),
    "train_batch_size train_batch_size_per_learner batch_size": "*.batch_steps",
    "tau target_update_interval target_network_frequency target_network_update_freq": (
        "dqn.target_rate: the target network moves this share of the way at each update"
    ),
    "total_timesteps n_timesteps timesteps_total": "steps",
    "env_id": "env",
    "env_wrapper wrapper_class": "wrappers: it is a list",
    "eval_env": "eval.env",
    "restart_failed_sub_environments": "rollout.restarts: it counts them",
    "env_kwargs env_config": "env_args",
    "n_envs num_envs": "rollout.envs",
    "num_envs_per_env_runner num_envs_per_worker": "rollout.envs: it counts those of all runners",
    "n_steps num_steps rollout_fragment_length": "rollout.steps",
    "train_batch_size train_batch_size_per_learner": "rollout.min_steps",
    "batch_mode": "rollout.steps: the value episode collects whole episodes",
    "num_env_runners num_rollout_workers num_workers": (
        "rollout.processes: they only step the environments, which rollout.envs counts"
    ),
    "num_learners": "workers",
    "cuda num_gpus": "device: it takes cpu, cuda or cuda:N",
    "learning_rate lr_schedule": "*.lr",
    "anneal_lr": "*.lr: a schedule is a list of [step, value] points",
    "discount discount_factor": "*.gamma",
    "lambda lambda_ lam": "*.gae_lambda",
    "batch_size minibatch_size sgd_minibatch_size": "*.minibatch_steps",
    "num_minibatches": "*.minibatches",
    "n_epochs update_epochs num_epochs num_sgd_iter": "*.epochs",
    "clip_range clip_coef clip_param": "*.clip",
    "ent_coef entropy_coeff entropy_coeff_schedule": "*.entropy",
    "ent_coef alpha initial_alpha": "*.target_entropy: the weight adapts by itself to reach this",
    "vf_coef vf_loss_coeff": "*.value_weight",
    "grad_clip": "*.max_grad_norm",
    "target_kl": "*.kl_stop: it is the limit itself, which is 1.5 times Stable-Baselines3's value",
    "kl_coeff": "*.kl_penalty",
    "tau": "*.target_rate",
    "learning_starts num_steps_sampled_before_learning_starts": "*.start_steps",
    "buffer_size replay_buffer_config": "*.buffer_bytes: it counts bytes, not steps",
    "train_freq gradient_steps train_frequency training_intensity": (
        "*.replay_ratio: it is the number of replayed steps for each new one"
    ),
    "target_update_interval target_network_frequency target_network_update_freq": (
        "*.target_rate: the target network moves this share of the way at each update"
    ),
    "burn_in burn_in_len": "*.context",
    "norm_obs": "model.normalize",
    "observation_filter": "model.normalize: it is true or false",
    "norm_reward": "*.scale_returns",
    "max_seq_len": "*.bptt_steps",
    "max_seq_len replay_sequence_length": "*.window",
    "policy_kwargs model_config": (
        "model.encoder: it lists the layers' widths, and memory.size is the memory's"
    ),
    "net_arch fcnet_hiddens": "model.encoder: it lists the widths of the layers before the memory",
    "post_fcnet_hiddens head_fcnet_hiddens": "model.policy_head",
    "features_extractor_class custom_model": "model.encoder: it takes a subclass of mt.Encoder",
    "features_extractor_kwargs": "model.encoder_args",
    "activation_fn fcnet_activation": "model.activation: it takes a name, such as relu",
    "vf_share_layers shared_lstm enable_critic_lstm": "model.critic: it is shared or separate",
    "policy use_lstm use_attention": "memory.kind: it takes lstm, attention, none and others",
    "n_stack frame_stack": "memory.frames: it goes with the memory kind stack",
    "lstm_hidden_size lstm_cell_size attention_dim hidden_size": "memory.size",
    "n_lstm_layers attention_num_transformer_units": "memory.layers",
    "attention_num_heads": "memory.heads",
    "attention_memory_inference attention_memory_training": (
        "memory.window: it counts the current step too"
    ),
    "lstm_use_prev_action": "model.previous_action",
    "lstm_use_prev_reward": "model.previous_reward",
    "eval_freq evaluation_interval": "eval.every_steps: it counts the steps of all environments",
    "n_eval_episodes": "eval.episodes",
    "evaluation_duration": "eval.episodes: it never counts steps",
    "deterministic": "eval.greedy",
}
#: Names for what is no setting here: what to do in Python, and on the command line.
_OTHERS = {
    "tensorboard_log log_dir": (
        "train(out=DIR) keeps TensorBoard events in the run folder",
        "--out DIR keeps TensorBoard events in the run folder",
    ),
    "verbose progress_bar": (
        "train(progress=True) shows progress",
        "progress is shown unless --quiet is given",
    ),
    "epsilon exploration_fraction exploration_initial_eps exploration_final_eps start_e end_e": (
        "dqn draws a rate of exploration for each episode by itself, so leave it out",
    )
    * 2,
    "callback callbacks": ("pass it as train(callback=...)", "callbacks are given in Python"),
    "capture_video render_env": (
        "mt.video(run, 'play.mp4') films a run",
        "memtape eval RUN --video play.mp4 films a run",
    ),
}
_command: ContextVar[Sequence[str] | None] = ContextVar("command", default=None)


@contextlib.contextmanager
def on_command_line(words: Sequence[str]) -> Iterator[None]:
    """Within the block, hints are written as flags, or for the settings file among `words`."""
    token = _command.set(words)
    try:
        yield
    finally:
        _command.reset(token)


def hint(
    path: str,
    key: str,
    value: Any,
    siblings: Iterable[str],
    algorithm: str,
    accepts: Callable[[str, Any], bool],
) -> str:
    """The end of the message about `key`, which is none of the `siblings` at `path`.

    `accepts` says whether a setting could have a value.
    """
    for names, advice in _OTHERS.items():
        if key in names.split():
            return advice[_command.get() is not None]
    target, note = meant(key, algorithm)
    if target is None:
        return note or suggest(key, siblings)
    if not (note or accepts(target, value)):
        note = f"it is: {_field(target).metadata['help']}"
    outer = path.split(".")[:2]
    if outer[0] == "policies" and target.startswith(("memory.", "model.")):
        target = ".".join([*outer, target])
    shown = _written(f"{path}.{key}".lstrip("."), target, ... if note else value)
    return f"did you mean {target!r}? Write {shown}" + (f"; {note}" if note else "")


def meant(key: str, algorithm: str) -> tuple[str | None, str]:
    """The setting that has the name `key` in some section or library, if any, and a remark."""
    shared = [field.name for field in dataclasses.fields(Settings) if field.name not in ALGORITHMS]
    entries = [entry for names, entry in _NAMES.items() if key in names.split()]
    entries = entries or [f"*.{key}", *(f"{name}.{key}" for name in shared), key]

    def find(algorithm: str) -> tuple[str, str] | None:
        parts = (entry.replace("*", algorithm).partition(": ") for entry in entries)
        others = tuple(f"{name}." for name in ALGORITHMS if name != algorithm)
        own = ((to, note) for to, _, note in parts if _field(to) and not to.startswith(others))
        return next(own, None)

    users = " and ".join(filter(find, ALGORITHMS))
    return find(algorithm) or (None, users and f"{algorithm} has nothing like it, unlike {users}")


def _field(name: str) -> Any:
    """That of the setting with this dotted name, or None."""
    section, field = Settings, None
    for key in name.split("."):
        if (field := getattr(section, "__dataclass_fields__", {}).get(key)) is None:
            break
        section = field.type
    return field


def _written(given: str, target: str, value: Any) -> str:
    """`target` set to `value`, in the form in which the unknown setting was `given`."""
    plain = isinstance(value, bool | int | float | str) and len(str(value)) < 40
    words, keys = _command.get(), target.split(".")
    if words is None:
        text = repr(value) if plain else "..."
        for key in reversed(keys[1:]):
            text = f"{{{key!r}: {text}}}"
        return f"{keys[0]}={text}"
    text = json.dumps(value) if plain else "..."
    flags = [word[2:].partition("=")[0].replace("-", "_") for word in words if word[:2] == "--"]
    if any(f".{given}." in f".{flag}." for flag in flags):
        return f"--{target.replace('_', '-')} {text}"
    if any(word.lower().endswith((".toml", ".toml.txt")) for word in words):
        section = ".".join(keys[:-1])
        return f"{keys[-1]} = {text} " + (f"under [{section}]" if section else "before any section")
    for key in reversed(keys):  # JSON, which is YAML too.
        text = f'{{"{key}": {text}}}'
    return text[1:-1]
