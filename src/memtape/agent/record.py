"""A policy's *record*: what decides its actions besides its settings and its tensors.

A record is a dict, in which any key may be absent:

- `masks`, `normalizers`: the attributes of `Policy`.
- `frozen`, `eval`: the parameters that do not learn, and the modules that are in eval mode.
- `changed`, `constants`: attributes of a user's modules, as `attributes.divide` gives them.
- `sample`: the inputs at a few steps of training, if the policy runs any code of a user's.
- `probe`: its outputs for those, which show whether that code still does the same.
- `lost`: the edits to its code that matter, and that no file can hold.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from memtape.agent.attributes import attributes_of, divide, set_attributes
from memtape.agent.code import Code, Edits
from memtape.agent.sharing import has_users_parts
from memtape.ops.context import RNGScope
from memtape.policy.policy import Policy
from memtape.state.columns import Columns, tree_to_device
from memtape.state.tree import select
from memtape.tape.segments import Segments
from memtape.tape.tape import Tape

Record = dict[str, Any]
_SAMPLE_STEPS = 16
#: Other processors round differently.
_TOLERANCE = 1e-3


class Live(NamedTuple):
    """What only the process that trains a run has of it."""

    #: What the names in its settings stand for.
    pinned: dict[str, Any]
    edits: dict[str, Edits]


class Keeper:
    """Keeps the record of a policy that has just been built."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self.code, self._first = policy, Code(policy), attributes_of(policy)
        self._learned = [x for x in policy.parameters() if x.requires_grad]
        self._sample: Columns | None = None

    def see(self, tape: Tape | None) -> None:
        if self._sample is None and tape is not None:
            rows = np.arange(min(len(tape), _SAMPLE_STEPS))
            self._sample = tree_to_device(select(tape.columns["inputs"], rows), torch.device("cpu"))

    def record(self) -> Record:
        policy = self._policy
        changed, constants = divide(attributes_of(policy), self._first)
        is_own = has_users_parts(policy) or self.code.edits().changes
        return {
            "masks": policy.masks,
            "normalizers": policy.normalizers,
            "frozen": [name for name, x in policy.named_parameters() if not x.requires_grad],
            "eval": [path for path, part in policy.named_modules() if not part.training],
            "changed": changed,
            "constants": constants,
            "sample": self._sample if is_own else None,
        }

    def restore(self, record: Record) -> None:
        policy = self._policy
        first = {}
        for path, changed in divide(attributes_of(policy), self._first)[0].items():
            first[path] = {key: x for key, x in self._first.get(path, {}).items() if key in changed}
        set_attributes(policy, first, policy.device)
        apply_record(policy, record)
        for path, own in record.get("constants", {}).items():
            self._first.setdefault(path, {}).update(own)
        learned = set(map(id, self._learned))
        for name, parameter in policy.named_parameters():
            if id(parameter) in learned and "frozen" in record:
                parameter.requires_grad_(name not in record["frozen"])
        self._sample = record.get("sample") or self._sample


def apply_record(policy: Policy, record: Record) -> None:
    """All that acting depends on."""
    policy.masks, policy.normalizers = record.get("masks"), record.get("normalizers", {})
    for key in ("constants", "changed"):
        set_attributes(policy, record.get(key, {}), policy.device)
    for path, part in policy.named_modules() if "eval" in record else ():
        part.training = path not in record["eval"]


def probe(policy: Policy, sample: Columns, seed: int = 0) -> Tensor:
    """The parameters of the actions, if `sample` were an episode. `policy` is a spare one."""
    steps = len(sample[next(iter(policy.observations.columns))])
    with RNGScope(seed).active(), torch.no_grad():
        output = policy(dict(sample), Segments([steps]), policy.initial_state(1))
    return output.parameters * policy.sample.gain


def is_close(found: Tensor, wanted: Tensor) -> bool:
    limit = _TOLERANCE * max(float(wanted.abs().max()), 1)
    return found.shape == wanted.shape and not bool(((found - wanted).abs() > limit).any())
