"""A ModelV2's `view_requirements` as memtape views."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from ray.rllib.models.torch.attention_net import AttentionWrapper
from ray.rllib.policy.view_requirement import ViewRequirement

from memtape.errors import Error
from memtape.rllib.actions import ActionLayout
from memtape.rllib.models.observations import ObservationForm
from memtape.tape.views import View

#: RLlib's policy adds these to every model's own.
_ALWAYS = {
    "prev_actions": ViewRequirement("actions", shift=-1),
    "prev_rewards": ViewRequirement("rewards", shift=-1),
}
#: What `custom_loss` gets without asking.
_LOSS_COLUMNS = ("actions", "rewards", "advantages", "value_targets")


class Requirements:
    """Attributes:
    views: what memtape has to show.
    windows: for each entry of the state that is a window of earlier outputs, its shifts.
    per_sequence: the keys that have a row for each sequence, where others have one for each step.
    """

    def __init__(self, model: Any, form: ObservationForm, layout: ActionLayout) -> None:
        self._form, self._layout = form, layout
        self._flat_actions = not model.model_config.get("_disable_action_flattening")
        self._columns: dict[str, str] = {}
        self.views: dict[str, View] = {}
        self.windows: dict[int, np.ndarray] = {}
        self.per_sequence: set[str] = set()
        for key, view in (_ALWAYS | model.view_requirements).items():
            where = f"{type(model).__name__}.view_requirements[{key!r}]"
            column, shifts = view.data_col or key, _shifts(view)
            state = re.fullmatch(r"state_out_(\d+)", column)
            if state and key == f"state_in_{state[1]}" and shifts.max() < 0:
                if shifts.tolist() != [-1]:
                    self.windows[int(state[1])] = shifts
            elif (state or key in _LOSS_COLUMNS) and key == column and not shifts.any():
                continue
            elif column not in ("obs", "actions", "rewards") or view.index is not None:
                raise Error(
                    f"{where} asks for {column!r}, which memtape cannot show; a view may show "
                    "obs, actions or rewards, and state_in_i earlier values of state_out_i"
                )
            elif shifts.max() > (0 if column == "obs" else -1):
                raise Error(
                    f"{where} looks {shifts.max()} steps ahead in {column!r}, which is not known "
                    "while acting; shift the column inside custom_loss, or write an mt.Loss"
                )
            elif view.batch_repeat_value not in (1, model.model_config["max_seq_len"]):
                raise Error(f"{where} has a batch_repeat_value other than 1 or max_seq_len")
            else:
                # RLlib drops a window's axis if it has one step, but its own wrapper indexes it.
                kept = isinstance(model, AttentionWrapper) and isinstance(view.shift, str)
                offsets = shifts.tolist() if kept or len(shifts) > 1 else int(shifts[0])
                self._columns[key] = column
                if column == "obs":
                    self.views |= form.views(key, offsets)
                else:
                    source: Any = column.removesuffix("s")
                    self.views[key] = View(source, offsets, pad="zeros", raw=True)
                if view.batch_repeat_value > 1:
                    self.per_sequence.add(key)

    def read(self, views: Mapping[str, Any]) -> dict[str, Any]:
        layout, inputs = self._layout, {}
        for key, column in self._columns.items():
            if column == "obs":
                inputs[key] = self._form.read(key, views)
            elif column == "actions":
                inputs[key] = self.actions(layout.stored(views[key]))
            else:
                inputs[key] = views[key].squeeze(-1)
        return inputs

    def actions(self, stored: Any) -> Any:
        return self._layout.in_rllib_form(stored, self._flat_actions)


def _shifts(view: Any) -> np.ndarray:
    """From `shift` itself, since models change it after `shift_arr` has been derived."""
    if not isinstance(view.shift, str):
        return np.atleast_1d(view.shift)
    first, last, *stride = map(int, view.shift.split(":"))
    return np.arange(first, last + 1, *stride)
