"""The checker, on memories that are broken in one way each."""

import pytest
import torch

import memtape as mt


class Total(mt.Cell):
    output_size = 4

    def initial_state(self):
        return {"total": torch.zeros(4), "rows": []}

    def step(self, x, state):
        total = 0.9 * state["total"] + x
        return total.tanh(), {"total": total, "rows": [*state["rows"], x]}


class ChangesTensor(Total):
    def step(self, x, state):
        state["total"] += x
        return state["total"].tanh(), state


class ChangesList(Total):
    def step(self, x, state):
        state["rows"].append(x)
        return super().step(x, state)


class Hides(Total):
    calls = 0

    def step(self, x, state):
        self.calls += 1
        return super().step(x + self.calls % 7, state)


class DropsOut(Total):
    def step(self, x, state):
        return super().step(torch.dropout(x, 0.5, True), state)


class DetachesState(Total):
    def step(self, x, state):
        return super().step(x, state | {"total": state["total"].detach()})


class DetachesOutput(Total):
    def step(self, x, state):
        return super().step(x.detach(), state)


class DetachesWeight(Total):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(4))

    def step(self, x, state):
        return super().step(x * self.gain.data, state)


class InfiniteSlope(Total):
    def step(self, x, state):
        return super().step(x + (0 * x).abs().sqrt(), state)


class Sums(mt.Memory):
    output_size = 4

    def initial_state(self, episodes):
        return {"sum": torch.zeros(episodes, 4)}

    def forward(self, x, segments, state):
        runs = zip(x.split(segments.lengths.tolist()), state["sum"], strict=True)
        y = torch.cat([self.run(rows, before) for rows, before in runs])
        return y, {"sum": y[self.last(segments)]}

    def run(self, rows, before):
        return before + rows.cumsum(0)

    def last(self, segments):
        return segments.offsets[1:] - 1


class ReadsFuture(Sums):
    def run(self, rows, before):
        return super().run(rows, before) + rows.mean(0)


class ReadsNeighbour(Sums):
    def forward(self, x, segments, state):
        return super().forward(x + x.roll(1, 0), segments, state)


class MasksByMultiplying(Sums):
    def forward(self, x, segments, state):
        return super().forward(x + 0 * x.sum(0), segments, state)


class IgnoresState(Sums):
    def run(self, rows, before):
        return rows.cumsum(0)


class KeepsFirstRow(Sums):
    def last(self, segments):
        return segments.offsets[:-1]


class GrowsTensor(Sums):
    def forward(self, x, segments, state):
        return x, {"sum": torch.cat([state["sum"], state["sum"]], 1)}


class ChangesForm(Sums):
    def forward(self, x, segments, state):
        return x, [state["sum"]]


class WrongWidth(Sums):
    output_size = 3


@pytest.mark.parametrize("memory", [Total, Sums])
def test_the_unbroken_memories_pass_and_leave_the_random_state(memory):
    before = torch.get_rng_state()
    mt.check(memory(), input_size=4)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("memory", "message"),
    [
        (ChangesTensor, r"state passed in is not changed.*step 0, state\.total differs.*Build new"),
        (ChangesList, r"state passed in is not changed.*step 0, state\.rows\[0\]"),
        (Hides, r"no state hides on the module.*step 0.*self\.calls.*Keep what changes"),
        (DropsOut, r"randomness is recorded.*step 0.*Remove dropout"),
        (ReadsFuture, r"nothing reads the future.*from step 1 on.*differs at step 0.*Let a row"),
        (ReadsNeighbour, r"nothing reads another episode.*episode 0 changes.*step 0 of episode 1"),
        (MasksByMultiplying, r"nothing reads another episode.*holds NaN.*torch\.where"),
        (IgnoresState, r"stepping equals one call.*differs at step 1.*Start each segment"),
        (KeepsFirstRow, r"stepping equals one call.*after step 1, state\.sum differs"),
        (DetachesState, r"gradients flow.*step 1 depends on earlier inputs.*Remove detach"),
        (DetachesOutput, r"gradients flow.*has no gradient"),
        (DetachesWeight, r"gradients flow.*no gradient reaches gain"),
        (InfiniteSlope, r"gradients flow.*gradient of x is NaN"),
        (GrowsTensor, r"state\.sum went in as float32 \[5, 4\] and came out as float32 \[5, 8\]"),
        (ChangesForm, r"keep the form of initial_state"),
        (WrongWidth, r"outputs of shape \[5, 4\].*output_size = 3"),
    ],
)
def test_a_failure_names_the_rule_the_place_and_the_fix(memory, message):
    with pytest.raises(mt.ContractError, match=message):
        mt.check(memory(), input_size=4)


def test_a_class_is_not_a_memory():
    with pytest.raises(mt.Error, match="expected an instance"):
        mt.check(Total, input_size=4)
