"""A checkpoint's policy, built again and shown to be the one that was trained."""

import contextlib
import dataclasses
from collections.abc import Mapping

from torch import nn

from memtape.agent.policies import build_policy, fitting, load_weights, require_same_spaces, under
from memtape.agent.record import Record, apply_record, is_close, probe
from memtape.agent.sharing import built_apart
from memtape.errors import Error
from memtape.learn.algorithms import learner_class
from memtape.ops.context import RNGScope
from memtape.policy.contract import Spaces, contract_of, is_fixed_in_a_run, require_same_contract
from memtape.policy.policy import Policy
from memtape.settings.names import pinning
from memtape.settings.resolve import policies_of
from memtape.settings.saved import to_json
from memtape.settings.sizes import require_usable_sizes
from memtape.spaces.state import state_of, with_state
from memtape.store.checkpoint import Checkpoint

_ANYWAY = "pass verify=False (--no-verify) to take the weights with the code as it is"


def acting_policy(saved: Checkpoint, name: str, critic: bool = False) -> Policy:
    """A policy of its own on the CPU, by default with no critic."""
    record = _record_for(saved, name)
    if saved.live is None:
        _require_same_code(saved, name, record)
    return _build(saved, name, record, critic)


def fitted(saved: Checkpoint, spaces: dict[str, Spaces]) -> Checkpoint:
    """For an environment with these `spaces`. Only a pointer's count of items may differ."""
    resized = {}
    for name, own in saved.spaces.items():
        trained = contract_of(saved.settings, name, own)
        if trained["model.pointer"] and own != spaces[name]:
            wanted = contract_of(saved.settings, name, spaces[name])
            require_same_contract(trained, wanted, "use an environment with the same items")
            _require_same_code(saved, name, {} if saved.live else _record_for(saved, name))
            resized[name] = with_state(spaces[name][0], state_of(own[0])), spaces[name][1]
    require_same_spaces(saved.spaces | resized, spaces)
    return (
        dataclasses.replace(unverified(saved), spaces=saved.spaces | resized) if resized else saved
    )


def require_same_policies(saved: Checkpoint, policies: Mapping[str, nn.Module]) -> None:
    """Raise unless `policies`, which have its settings, can be what `saved` was in training."""
    for name, policy in policies.items():
        _require_same_code(saved, name, _record_for(saved, name))
        fitting(policy.state_dict(), under(f"{name}/policy.", saved.state.tensors))
        _require_same_meaning(saved, name)


def _require_same_code(saved: Checkpoint, name: str, record: Record) -> None:
    if record.get("lost"):
        raise Error(
            f"the policy was trained with {', '.join(record['lost'])} replaced after it was built, "
            f"which no file can hold; make that change in a class of your own, and {_ANYWAY}"
        )
    if "probe" in record and not is_close(
        probe(_build(saved, name, record), record["sample"]), record["probe"]
    ):
        raise Error(
            "the model's code no longer computes what it did in training: a class, or a global or "
            f"class attribute that it reads, has changed. Put that back, or {_ANYWAY}"
        )


def _require_same_meaning(saved: Checkpoint, name: str) -> None:
    sides = saved.written or saved.settings, saved.settings
    trained, wanted = (contract_of(side, name, saved.spaces[name]) for side in sides)
    fix = "set that back, or begin a new run with these weights and weights_parts = ['*']"
    require_same_contract(trained, wanted, fix, is_fixed_in_a_run)


def _build(saved: Checkpoint, name: str, record: Record, critic: bool = False) -> Policy:
    settings, live = saved.settings, saved.live
    require_usable_sizes(settings)
    with RNGScope(settings.seed).active(), pinning(live and live.pinned):
        policy = built_apart(lambda: build_policy(settings, name, saved.spaces[name]))
        if live is not None:
            live.edits[name].repeat_in(policy)
        load_weights(policy.cpu(), saved.state.tensors, f"{name}/policy.")
    _require_same_meaning(saved, name)
    apply_record(policy, record)
    policy.is_mixed = bool(saved.state.data.get("tally", {}).get("competes"))
    if learner_class(settings.algorithm).offline:
        policy.eval()  # It has never acted in train mode.
    if not critic:
        policy.drop_critic()
    return policy.requires_grad_(False)


def _record_for(saved: Checkpoint, name: str) -> Record:
    """Less what has been overruled by changing the settings that it was written with."""
    record = saved.state.records().get(name, {})
    sides = [policies_of(x).get(name) for x in (saved.written or saved.settings, saved.settings)]
    if len({str(side and to_json([side.model, side.memory])) for side in sides}) == 1:
        return record
    return {key: x for key, x in record.items() if key not in ("constants", "probe")}


def unverified(saved: Checkpoint) -> Checkpoint:
    records = {
        name: {key: x for key, x in record.items() if key not in ("probe", "lost")}
        for name, record in saved.state.records().items()
    }
    return dataclasses.replace(saved, state=saved.state.with_records(records))


def with_probes(saved: Checkpoint) -> Checkpoint:
    """A live checkpoint, with what another process needs to tell whether it has the same code."""
    if saved.live is None:
        return saved
    records = saved.state.records()
    for name, record in records.items():
        if edits := saved.live.edits[name].names():
            record["lost"] = edits
        if record.get("sample") is None:
            continue
        # A model that cannot be built again is still saved, and says so when it is loaded.
        with contextlib.suppress(Exception):
            policy = _build(saved, name, record)
            first, second = (probe(policy, record["sample"], seed) for seed in (0, 1))
            if is_close(first, second):  # Another PyTorch may draw other numbers.
                record["probe"] = first
            unedited = {name: saved.live.edits[name]._replace(changes={})}
            bare = dataclasses.replace(saved, live=saved.live._replace(edits=unedited))
            if edits and is_close(probe(_build(bare, name, record), record["sample"]), first):
                del record["lost"]
    return dataclasses.replace(saved, state=saved.state.with_records(records), live=None)
