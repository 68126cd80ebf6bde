"""Which axis of a Box holds its channels."""

import functools

import numpy as np
import pytest
from gymnasium import spaces
from support.runs import small
from support.worlds import Sampled

import memtape as mt
from memtape.analysis.explain.report import explain
from memtape.spaces.observations import Observations


def box(*shape, dtype=np.uint8):
    return spaces.Box(0, 1, shape, dtype)


@pytest.mark.parametrize(
    ("board", "planes"),
    [
        ((8, 8), 111),
        ((8, 8), 12),
        ((10, 9), 14),
        ((6, 7), 2),
        ((19, 19), 17),
        ((210, 160), 3),
        ((5, 20), 4),
    ],
)
@pytest.mark.parametrize("frames", [(), (4,)])
def test_the_guess_finds_the_planes_at_either_end(board, planes, frames):
    for shape in (*frames, *board, planes), (*frames, planes, *board):
        (part,) = Observations(box(*shape)).parts
        assert part.kind == "image" and shape[part.channel_axis] == planes


@pytest.mark.parametrize(
    ("space", "layout", "channels", "shown"),
    [
        (box(6, 8, 12), "auto", [6], "6 channels of 8 × 12 (a guess"),
        (box(6, 8, 12), "channels_last", [12], "channels_last: 12 channels of 6 × 8"),
        (box(3, 3, 2), "channels_last", [2], "2 channels of 3 × 3"),
        (box(6, 6, dtype=np.float32), "channels_first", [1], "1 channel of 6 × 6"),
        (box(8, 8), "flat", [], "flat"),
        (spaces.Dict(a=box(5, 5, 6), b=box(2, 30)), "channels_first", [5], "flat (a guess"),
        (spaces.Dict(a=box(5, 5, 6), b=box(5, 5, 7)), {"b": "channels_first"}, [6, 5], "5 × 7"),
    ],
)
def test_a_layout_can_be_given_and_is_shown(space, layout, channels, shown, tmp_path):
    ppo = small(
        "none", functools.partial(Sampled, space), model={"layout": layout, "boards": False}
    )
    ppo.train(32, out=tmp_path)
    encoders = mt.load(tmp_path)._policy.actor.embedders
    assert [encoder.convolutions[0].in_channels for encoder in encoders] == channels
    assert shown in str(explain(ppo.settings)["Policy"])


@pytest.mark.parametrize(
    ("space", "layout", "message"),
    [
        (spaces.Dict(a=box(4)), "flat", "would be ignored"),
        (box(4), "channels_last", "2 to 4 axes"),
        (box(8, 8), {"image": "flat"}, "one word in place of the table"),
        (spaces.Dict(image=box(8, 8)), {"imgae": "flat"}, "did you mean 'image'"),
    ],
)
def test_a_layout_that_cannot_apply_is_refused(space, layout, message):
    with pytest.raises(mt.Error, match=message):
        Observations(space, layout=layout)


def test_weights_of_another_layout_are_refused_even_where_they_fit(tmp_path):
    env, model = functools.partial(Sampled, box(6, 6, 6)), {"normalize": False}
    first = model | {"layout": "channels_first"}
    small("none", env, model=first).save(tmp_path)
    with pytest.raises(mt.Error, match=r"set model\.layout to 'channels_first'"):
        small("none", env, model=model | {"layout": "channels_last"}, weights=tmp_path)
    assert small("none", env, weights=tmp_path).settings.model.layout == "channels_first"
    small("none", env, model=first, weights=tmp_path)
