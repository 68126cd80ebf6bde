"""The operations among the rows of a segment, against one segment at a time."""

import pytest
import torch
from support.compare import assert_same
from support.compiled import assert_learns_as_eager

import memtape as mt
from memtape.kernels import threads

REFERENCES = {
    "sum_within": lambda x: x.sum(0).expand_as(x),
    "max_within": lambda x: x.amax(0).expand_as(x),
    "softmax_within": lambda x: x.softmax(0),
}
each_operation = pytest.mark.parametrize("name", REFERENCES)


@each_operation
@pytest.mark.parametrize("lengths", [[1], [7], [3, 1, 40, 2]], ids=str)
def test_it_is_the_reference(name, lengths):
    # Rounded, so that there are ties, and far from 0, so that a softmax could overflow.
    x = (100 + 2 * torch.randn(sum(lengths), 2, 3)).round().requires_grad_()
    assert_same(
        lambda: getattr(mt.ops, name)(x, mt.Segments(lengths)),
        lambda: torch.cat([REFERENCES[name](run) for run in x.split(lengths)]),
        [x],
    )


class Among(mt.Memory):
    def __init__(self, name, width):
        super().__init__()
        self.name, self.output_size, self.layer = name, width, torch.nn.Linear(5, width)

    def forward(self, x, segments, state):
        y = self.layer(x)
        return getattr(mt.ops, self.name)(y, segments) * y.tanh(), state


@each_operation
@pytest.mark.parametrize("width", [1, 16, 37])
def test_it_is_compiled(name, width):
    assert assert_learns_as_eager(Among(name, width), 5) == ""


def test_threads_do_not_cut_a_segment(monkeypatch):
    monkeypatch.setattr(threads, "_THREAD_WORK", 1)
    with threads.use(2):
        assert assert_learns_as_eager(Among("softmax_within", 4), 5) == ""


@each_operation
def test_it_takes_no_rows_and_refuses_too_few(name):
    assert getattr(mt.ops, name)(torch.zeros(0, 3), None).shape == (0, 3)
    with pytest.raises(ValueError, match=r"got x of shape \[4, 3\]; give \[5, 3\]"):
        getattr(mt.ops, name)(torch.zeros(4, 3), [0, 2, 5])
