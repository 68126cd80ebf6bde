"""The setting `weights`: a new run begins as the same policy as another, or is refused."""

import contextlib
import dataclasses
import fnmatch
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from memtape.agent.acting import acting_policy
from memtape.agent.policies import choose_policy, fitting, key_orders, under
from memtape.agent.record import Record, is_close, probe
from memtape.errors import Error, suggest
from memtape.learn.algorithms import learner_class
from memtape.ops.linear import Dense
from memtape.policy.attention import Reader as ItemReader
from memtape.policy.contract import Spaces, contract_of, require_same_contract
from memtape.policy.counts import ActionCounts
from memtape.policy.heads import Head
from memtape.policy.policy import Policy
from memtape.run.trainer import Training
from memtape.settings.resolve import policies_of
from memtape.settings.sections import Settings
from memtape.spaces.layouts import require_same_layouts
from memtape.store.checkpoint import Checkpoint, State

Reader = Callable[[str], Checkpoint]
_ACTING = "actor.", "policy_head.", "scaler."
#: The tensors that each word of `weights_parts` stands for.
_PARTS = {
    "encoder": ["scaler", "*.boards", "*.embedders", "*.encoder"],
    "memory": ["actor.memory", "critic.memory"],
    "heads": ["*_head", "*.looks"],
}
_IN_PART = (
    "Use the memory, model and spaces that trained them, or take only what fits, as in "
    'weights_parts = ["encoder", "memory"]'
)


class Source(NamedTuple):
    """The policy `name` of a checkpoint."""

    saved: Checkpoint
    name: str

    @property
    def orders(self) -> Spaces:
        return key_orders(self.saved.spaces, self.saved.state.records())[self.name]


def read_sources(settings: Settings, read: Reader) -> dict[str, Source]:
    """By the name of the policy that is to take its weights from each."""
    sources = {}
    for name, policy in policies_of(settings).items():
        if policy.weights:
            with _naming(settings, name):
                saved = read(policy.weights)
                # Edits by hand say nothing of how the weights were trained.
                saved = dataclasses.replace(saved, settings=saved.written or saved.settings)
                wanted = name if len(saved.spaces) > 1 else None
                sources[name] = Source(saved, choose_policy(saved.settings, wanted))
    if settings.weights_parts and not sources:
        raise Error("weights_parts would be ignored; name the run that has them as weights")
    return sources


@contextlib.contextmanager
def _naming(settings: Settings, name: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        is_shared = policies_of(settings)[name].weights == settings.weights
        raise Error(f"{'weights' if is_shared else f'policies.{name}.weights'}: {error}") from None


def take_first_weights(trainer: Training, sources: Mapping[str, Source]) -> None:
    if not sources:
        return
    settings, state = trainer.settings, trainer.state()
    records = state.records()
    for name, source in sources.items():
        with _naming(settings, name):
            weights = _weights(trainer, name, source, under(f"{name}/policy.", state.tensors))
            state.tensors.update({f"{name}/policy.{key}": x for key, x in weights.items()})
            records[name] |= _record(trainer, name, source, weights)
            _verify(trainer, name, source, state.with_records(records))
        is_uncritical = _judges(source.saved.settings) != _judges(settings)
        if is_uncritical and not settings.weights_parts and f"{name}/warm_up" in state.tensors:
            state.tensors[f"{name}/warm_up"].fill_(1)
        if "trained_on" in state.data and "trained_on" in source.saved.state.data:
            state.data["trained_on"] = source.saved.state.data["trained_on"]
    trainer.restore(state.with_records(records))


def _weights(
    trainer: Training, name: str, source: Source, own: dict[str, Tensor]
) -> dict[str, Tensor]:
    settings, (saved, theirs), policy = trainer.settings, source, trainer.policies[name]
    if (space := saved.spaces[theirs][0]) == trainer.spaces[name][0]:
        sides = policies_of(saved.settings)[theirs], policies_of(settings)[name]
        require_same_layouts(space, *(side.model and side.model.layout for side in sides))
    given, parts = under(f"{theirs}/policy.", saved.state.tensors), settings.weights_parts
    if parts:
        own, given = _only(parts, own, given)
    elif _judges(saved.settings) != _judges(settings):
        own = {key: x for key, x in own.items() if key.startswith(_ACTING)}
        given = {key: x for key, x in given.items() if key.startswith(_ACTING)}
    weights, sample = fitting(own, given, _IN_PART), learner_class(saved.settings.algorithm).sample
    if not parts:
        trained = contract_of(saved.settings, theirs, saved.spaces[theirs])
        wanted = contract_of(settings, name, trainer.spaces[name])
        # A probe shows what a class's arguments do, and an object among them cannot be compared.
        has_probe = "probe" in saved.state.records()[theirs]
        fix = _IN_PART[0].lower() + _IN_PART[1:]
        unchecked = ("args",) if has_probe else ()
        require_same_contract(trained, wanted, fix, lambda key: not key.endswith(unchecked))
        if sample.squashed != policy.sample.squashed:
            raise Error(
                "only sac squashes its actions with tanh, so the policy head would give other "
                'actions here; set weights_parts = ["encoder", "memory"]'
            )
    return _with_gain(weights, policy, sample.gain / policy.sample.gain, bool(parts))


def _judges(settings: Settings) -> tuple[str, int]:
    """Critics that differ in this value other things."""
    return settings.algorithm, len(settings.ppo.horizons)


def _with_gain(
    weights: dict[str, Tensor], policy: Policy, factor: float, in_part: bool
) -> dict[str, Tensor]:
    """`weights`, changed so that the policy head's output is `factor` times what it was."""
    if factor == 1:
        return weights
    layers = _output_layers(policy)
    if layers is None and not in_part:
        raise Error(
            "dqn's policy head gives values where others give logits, and one of your own cannot "
            'be rescaled; set weights_parts = ["encoder", "memory"]'
        )
    scaled = [key for key in weights if key.rpartition(".")[0] in (layers or ())]
    return weights | {key: weights[key] * factor for key in scaled}


def _output_layers(policy: Policy) -> list[str] | None:
    """The paths of those that the logits are proportional to, or None with a user's head."""
    parts = dict(policy.named_modules())
    head = [path for path in parts if path.startswith("policy_head")]
    if any(isinstance(parts[path], Head) for path in head):
        return None
    counts = [path for path, part in parts.items() if isinstance(part, ActionCounts)]
    last = [path for path in head if isinstance(parts[path], Dense)][-1:]
    last += [f"{path}.scores" for path, part in parts.items() if isinstance(part, ItemReader)]
    return [*last, *(f"{path}.{layer}" for path in counts for layer in ("rule", "mark", "point"))]


def _record(trainer: Training, name: str, source: Source, taken: Mapping[str, Tensor]) -> Record:
    """What the new policy takes of the old one's, for the modules whose weights it takes."""
    record, policy = source.saved.state.records()[source.name], trainer.policies[name]
    settings, modules = trainer.settings, dict(policy.named_modules())
    # A trunk's part, such as its encoder, or a head.
    parts = {_part_of(key) for key in taken}
    paths = [path for path in modules if _part_of(path) in parts or not settings.weights_parts]
    offline = [learner_class(x.algorithm).offline for x in (source.saved.settings, settings)]
    resting = paths if offline == [True, False] else set(paths) & set(record.get("eval", ()))
    found: Record = {
        key: {path: own for path, own in record[key].items() if path in paths}
        for key in ("changed", "constants")
        if key in record
    }
    found["eval"] = [path for path, part in modules.items() if not part.training or path in resting]
    if settings.weights_parts:
        return found
    return found | {key: record[key] for key in ("masks", "normalizers", "sample") if key in record}


def _part_of(path: str) -> tuple[str, ...]:
    names = tuple(path.split("."))
    return names[:2] if names[0] in ("actor", "critic") else names[:1]


def _verify(trainer: Training, name: str, source: Source, state: State) -> None:
    record = source.saved.state.records()[source.name]
    if trainer.settings.weights_parts or not (record.get("lost") or "probe" in record):
        return
    new = Checkpoint(trainer.settings, trainer.spaces, state, 0.0, live=trainer.live())
    if record.get("lost") or not is_close(
        probe(acting_policy(new, name), record["sample"]), record["probe"]
    ):
        raise Error(
            "this model's code or arguments do not compute what those of that run did; use the "
            'same, or take its tensors as they are with weights_parts = ["*"]'
        )


def _only(parts: list[str], *sides: dict[str, Any]) -> list[dict[str, Any]]:
    """The tensors of each side that `parts` name."""
    names, chosen = [key for side in sides for key in side], set[str]()
    for part in parts:
        patterns = [form for own in _PARTS.get(part, [part]) for form in (own, f"{own}.*")]
        if not (found := [key for form in patterns for key in fnmatch.filter(names, form)]):
            known = {*_PARTS, *(key.partition(".")[0] for key in names)} - {part}
            raise Error(f"no tensor belongs to {part!r} in weights_parts; {suggest(part, known)}")
        chosen.update(found)
    return [{key: x for key, x in side.items() if key in chosen} for side in sides]
