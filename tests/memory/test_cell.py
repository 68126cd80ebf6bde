import pytest
import torch
from support.compare import assert_same
from support.runs import History
from torch import nn

import memtape as mt
from memtape.memory.cell import as_memory


def train(memory, steps=60, **more):
    settings = {"rollout": {"envs": 2, "steps": 10}, "env_args": {"length": [3, 25]}} | more
    ppo = mt.PPO("memtape/CueRecall-v0", memory=memory, **settings)
    ppo.train(steps=steps)
    return ppo


def test_a_history_that_grows_from_nothing_passes_and_trains():
    mt.check(History(4), input_size=4)
    assert train(History).metrics["replay_error"] < 1e-5


def test_shapes_dtypes_and_values_reach_learning_unchanged():
    def state_at(step):
        return {
            "wide": torch.full((3 if step % 2 else 5,), float(step)),
            "step": torch.tensor(step),
            "flags": torch.arange(step) % 3 == 0,
            "sparse": torch.eye(step).to_sparse(),
            **({"sometimes": (step, None)} if step % 4 else {}),
        }

    learned = set()

    class Changing(History):
        def initial_state(self):
            return state_at(0)

        def step(self, x, state):
            step = int(state["step"])
            torch.testing.assert_close(state, state_at(step), rtol=0, atol=0)
            learned.update([step] * torch.is_grad_enabled())
            return x, state_at(step + 1)

    train(Changing, env_args={"length": 25}, ppo={"bptt_steps": 3})
    assert learned == set(range(25))


def test_a_first_state_with_an_extra_axis_works_if_step_takes_it():
    class Squeezes(History):
        def initial_state(self):
            return torch.zeros(1, 2704)

        def step(self, x, state):
            return x + state.mean(), state.flatten() + x.mean()

    assert train(Squeezes).metrics["replay_error"] < 1e-5


class Recurrent(mt.Cell):
    def __init__(self, input_size, size=8, first=(), batched=False):
        super().__init__()
        self.cell, self.output_size = nn.GRUCell(input_size, size), size
        self.first, self.batched = nn.Parameter(torch.randn(*first, size)), batched

    def initial_state(self):
        return {"h": self.first}

    def step(self, x, state):
        h = self.cell(x, state["h"])
        return h, {"h": h}


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("first", [[1], [4]])
def test_a_first_state_that_step_cannot_take_is_named_with_both_shapes(first, batched):
    memory = {"kind": Recurrent, "args": {"first": first, "batched": batched}}
    shapes = rf"x \[(2, )?64\] and state\.h float32 \[(2, )?{first[0]}, 8\]"
    with pytest.raises(mt.ContractError, match=rf"(?s)step 0 on {shapes}.*make those shapes agree"):
        train(memory)


def test_a_batched_cell_equals_the_same_cell_stepped_alone():
    cell, x, calls = Recurrent(3), torch.randn(16, 3, requires_grad=True), []
    cell.cell.register_forward_hook(lambda module, args, output: calls.append(len(output)))

    def run(batched):
        cell.batched = batched
        memory = as_memory(cell)
        return memory(x, mt.Segments([2, 5, 1, 5, 3]), memory.initial_state(5))[0]

    run(True)
    assert calls == [5, 4, 3, 2, 2]
    assert_same(lambda: run(True), lambda: run(False), [x, *cell.parameters()])
    mt.check(Recurrent(3, batched=True), 3)


def test_a_batched_cell_may_not_grow():
    class Growing(History):
        batched = True

        def step(self, x, state):
            return x, torch.cat([state, x[:, None]], 1)

    with pytest.raises(
        mt.ContractError, match=r"\[2, 0, 64\] and came out as float32 \[2, 1, 64\]"
    ):
        train(Growing)


def test_constructor_arguments_are_passed_or_refused():
    assert train({"kind": Recurrent, "size": 5}).metrics["replay_error"] < 1e-5
    with pytest.raises(mt.Error, match=r"memory.size would be ignored"):
        train({"kind": History, "size": 5})
    with pytest.raises(mt.Error, match=r"cannot build History.*'depth'"):
        train({"kind": History, "args": {"depth": 2}})
    with pytest.raises(mt.Error, match=r"an instance of History.*pass the class"):
        train(History(64))


class KeepsPeaks(mt.Memory):
    """Uses every kind of leaf: a set that grows and shrinks, a log, and a sparse matrix."""

    def __init__(self, input_size):
        super().__init__()
        self.output_size = input_size

    def initial_state(self, episodes):
        peaks = mt.Ragged(torch.zeros(0, self.output_size), [0] * episodes)
        return peaks, mt.Log(episodes), mt.Sparse(episodes)

    def forward(self, x, segments, state):
        peaks, log, matrix = state
        kept, outputs = [peaks[i] for i in range(len(segments))], []
        for row, i in zip(x, segments.index, strict=True):
            kept[i] = torch.cat([kept[i][kept[i][:, 0] > row[0] + 1e-3], row[None]])
            outputs.append(kept[i].mean(0))
        log = log.append(x, segments.lengths)
        places = {"rows": segments.steps, "columns": 0 * segments.steps}
        matrix = matrix.add_entries(**places, values=x[:, 0], lengths=segments.lengths)
        y = torch.stack(outputs) + log.read(segments.index, segments.steps // 2)
        return y, (mt.Ragged.from_list(kept), log, matrix)


def test_a_memory_with_every_kind_of_leaf_passes_and_trains():
    mt.check(KeepsPeaks(4), 4)
    assert train(KeepsPeaks, ppo={"bptt_steps": 4}).metrics["replay_error"] < 1e-5


def test_state_that_doubles_is_refused_before_it_passes_the_limit():
    sizes = []

    class Doubles(History):
        def initial_state(self):
            return {"junk": torch.zeros(1)}

        def step(self, x, state):
            sizes.append(state["junk"].nbytes * 2)
            return x, {"junk": state["junk"].repeat(2)}

    rollout = {"envs": 1, "steps": 100, "state_limit_bytes": 1 << 20}
    with pytest.raises(mt.Error, match=r"state_limit_bytes = 1,048,576.*state\.actor.*Raise the"):
        train(Doubles, rollout=rollout, env_args={"length": 100})
    assert 1 << 18 < max(sizes) <= 1 << 20


def test_a_log_past_the_limit_is_named():
    rollout = {"envs": 2, "steps": 100, "state_limit_bytes": 20_000}
    with pytest.raises(mt.Error, match=r"largest leaf is state\.actor\.nodes\[0\]"):
        train({"kind": "graph", "edges": ["first"]}, rollout=rollout, env_args={"length": 100})
