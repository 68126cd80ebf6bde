"""Views against a slow reference, built from what the environment itself recorded."""

import functools

import gymnasium as gym
import numpy as np
import optree
import pytest
import torch
from gymnasium import spaces
from support.tapes import BARE, Counter, collect, plain, start
from support.worlds import Sampled

import memtape as mt
from memtape.state.tree import count_bytes

FLAT = {
    "box": spaces.Box(-1, 1, (2, 2)),
    "pair": spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)]),
}
OTHERS = {
    "graph": spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Box(0, 1, (1,))),
    "image": spaces.Box(0, 255, (5, 5), np.uint8),
    "items": spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
}
ACTIONS = spaces.Tuple([spaces.Discrete(3, start=2), spaces.Box(-1, 1, (2,))])
#: Offsets from the latest step that a column can show, as they are written and as numbers.
FORMS = [(0, 0), (-3, -3), ([0], [0]), ([-1, -6, 0], [-1, -6, 0]), ("{}:{}", [-2, -1, 0])]
PADS = ["zeros", "first", "none"]


def all_views(column, raw):
    lag = column != "observation"
    yield mt.View(column, "episode", raw=raw), None
    for written, numbers in FORMS:
        numbers = (np.array(numbers) - lag).tolist()
        offsets = written.format(numbers[0], numbers[-1]) if isinstance(written, str) else numbers
        for pad in PADS:
            yield mt.View(column, offsets, pad=pad, raw=raw), numbers


def leaves_of(log, view, space):
    """Each leaf of the view's column: its value at every step, and its blank."""
    if view.column == "reward":
        return [([[reward] for reward in log["reward"]], [0])]
    if view.column == "action":
        return [([spaces.flatten(ACTIONS, action) for action in log["action"]], np.zeros(5))]
    rows = []
    for one in log["observation"]:
        row = [one["box"], *one["pair"]]
        if "graph" in one:
            nodes, edges, links = one["graph"]
            edges, links = ([] if x is None else x for x in (edges, links))
            row[1:1] = links, edges, nodes, one["image"], one["items"]
        rows.append(row if view.raw else [spaces.flatten(space, one)])
    variable = (1, 2, 3, 5) if len(rows[0]) > 3 else ()
    return [
        (values, [] if index in variable else np.zeros_like(values[0]))
        for index, values in enumerate(zip(*rows, strict=True))
    ]


def reference(values, blank, view, numbers, step):
    known = step + (view.column == "observation")
    if numbers is None:
        return values[:known]
    filler = values[0] if view.pad == "first" and known else blank
    steps = np.atleast_1d(numbers) + step
    frames = [values[t] if t >= 0 else filler for t in steps if t >= 0 or view.pad != "none"]
    return frames[0] if isinstance(numbers, int) and view.pad != "none" else frames


def rounded(nested):
    """Lists of float32 values, whatever held them."""
    if isinstance(nested, list | tuple):
        return [rounded(entry) for entry in nested]
    return np.asarray(nested, np.float32).tolist()


def watchers(asked, seen):
    """Each kind of module that may ask for views. Each adds (a step's box, its views) to `seen`."""
    asked = asked | {"now": mt.View("observation", raw=True)}

    def note(views, single=False):
        flat = {name: plain(optree.tree_leaves(view)) for name, view in views.items()}
        for n in [None] if single else range(len(flat["now"][0])):
            seen.append({k: v if single else [leaf[n] for leaf in v] for k, v in flat.items()})

    class Encoder(mt.Encoder):
        views, output_size = asked, 4

        def forward(self, features, observation, views):
            note(views)
            return features[:, :4]

    class Memory(mt.Memory):
        views, output_size = asked, 4

        def forward(self, x, segments, state):
            note(segments.views)
            return x[:, :4], state

    class Cell(mt.Cell):
        views, output_size = asked, 4

        def initial_state(self):
            return torch.zeros(1)

        def step(self, x, state, views):
            note(views, single=not self.batched)
            return x[..., :4], state

    class BatchedCell(Cell):
        batched = True

    return {
        "encoder": {"memory": "none", "model": BARE | {"encoder": Encoder}},
        **{c.__name__: {"memory": c, "model": BARE} for c in (Memory, Cell, BatchedCell)},
    }


def check(views, asker, parts, **settings):
    episodes, seen, space = [], [], spaces.Dict(parts)
    asked = {str(index): view for index, (view, _) in enumerate(views)}
    env = functools.partial(Sampled, space, ACTIONS, (1, 12), episodes)
    trainer = start(env, steps=5, **watchers(asked, seen)[asker], **settings)
    for _ in range(4):
        trainer.iterate()
    assert len(episodes) > 3 and max(len(log["action"]) for log in episodes) > 7
    assert len(seen) >= 2 * 40
    places = {
        repr(one["box"].tolist()): (episode, step)
        for episode, log in enumerate(episodes)
        for step, one in enumerate(log["observation"])
    }

    @functools.cache
    def expected(episode, step):
        return [
            rounded([reference(*leaf, view, numbers, step) for leaf in leaves(episode, index)])
            for index, (view, numbers) in enumerate(views)
        ]

    leaves = functools.cache(lambda e, index: leaves_of(episodes[e], views[index][0], space))
    for found in seen:
        for name, wanted in zip(asked, expected(*places[repr(found["now"][0])]), strict=True):
            assert found[name] == wanted, asked[name]


def flat_views():
    for column in ("observation", "action", "reward"):
        yield from all_views(column, raw=False)


every_asker = pytest.mark.parametrize("asker", ["encoder", "Memory", "Cell", "BatchedCell"])


@every_asker
def test_every_offset_and_padding_of_every_column(asker):
    check(list(flat_views()), asker, FLAT, ppo={"epochs": 1, "bptt_steps": 3})


@every_asker
def test_raw_views_of_every_kind_of_space(asker):
    views = list(all_views("observation", raw=True))
    check(views if asker == "Cell" else views[::5], asker, FLAT | OTHERS)


@pytest.mark.parametrize("index", range(1, 16, 2))
def test_a_view_alone_keeps_just_enough_rows(index):
    # Beside a view of the whole episode, every row would be kept.
    columns = ("observation", True), ("action", False), ("reward", True)
    check([list(all_views(*column))[index] for column in columns], "Memory", FLAT | OTHERS)


def test_many_views_store_nothing_twice():
    def stored(*offsets):
        asked = {str(n): mt.View("observation", offset) for n, offset in enumerate(offsets)}
        env = functools.partial(Sampled, spaces.Dict(FLAT), lengths=(50, 50))
        trainer = start(env, **watchers(asked, [])["Memory"])
        tape = collect(trainer, 3)[-1]
        return count_bytes(tape.columns), count_bytes(
            trainer.collector.actors["default"].streams.state
        )

    assert stored(-9) == stored(-9, "-9:0", [-4, -2], -1)
    assert stored(-9)[0] == stored(0)[0] and stored(-9)[1] < stored("episode")[1]


def test_a_view_is_scaled_as_the_features_are_unless_it_is_raw():
    seen = []

    class Encoder(mt.Encoder):
        views = {
            "now": mt.View("observation"),
            "paid": mt.View("reward", -1),
            "raw": mt.View("observation", raw=True),
        }
        output_size = 4

        def forward(self, features, observation, views):
            seen.append((features, views))
            return features

    model = {"encoder": Encoder, "previous_action": False, "previous_reward": True}
    trainer = start(lambda: Sampled(spaces.Box(100, 200, (3,)), lengths=(50, 50)), model=model)
    trainer.iterate()
    trainer.iterate()
    features, views = seen[-1]
    assert torch.equal(features, torch.cat([views["now"], views["paid"]], 1))
    assert views["now"].abs().max() < 5 and views["raw"].min() >= 100


@pytest.mark.parametrize(("pad", "padding"), [("first", "reset"), ("zeros", "zero")])
@pytest.mark.parametrize(
    "space", [spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (6, 6, 3), np.uint8), spaces.Dict(FLAT)]
)
def test_a_stack_gives_the_encoder_what_a_wrapper_would(space, pad, padding):
    def inputs(env, memory):
        seen = []

        class Encoder(mt.Encoder):
            output_size = 1

            def forward(self, features, observation, views):
                seen.append(plain((features, observation)))
                return features.new_zeros(len(features), 1)

        trainer = start(env, steps=5, memory=memory, model=BARE | {"encoder": Encoder})
        for _ in range(3):
            trainer.iterate()
        assert len(seen) > 3 * 5 + 3
        return seen

    def wrapped():
        return gym.wrappers.FrameStackObservation(Sampled(space), 4, padding_type=padding)

    stack = {"kind": "stack", "frames": 4, "pad": pad}
    assert inputs(lambda: Sampled(space), stack) == inputs(wrapped, "none")


def test_a_stack_gives_the_default_encoder_what_a_wrapper_would():
    space = spaces.Box(-1, 1, (3,))

    def calls(env, memory):
        trainer = start(env, memory=memory, model=BARE)
        trainer.iterate()
        return [y.tolist() for y, _ in trainer.policies["default"].actor.memory.calls]

    wrapped = calls(lambda: gym.wrappers.FrameStackObservation(Sampled(space), 4), Counter)
    assert calls(lambda: Sampled(space), "stack+support.tapes:Counter") == wrapped


@every_asker
@pytest.mark.parametrize(
    ("column", "offsets"),
    [("observation", 1), ("observation", "-2:1"), ("action", 0), ("reward", [-1, 0])],
)
def test_a_view_of_the_future_is_refused_by_name(column, offsets, asker):
    settings = watchers({"peek": mt.View(column, offsets)}, [])[asker]
    with pytest.raises(mt.Error, match=f"'peek' asks for the {column} at offset .* future"):
        start(lambda: Sampled(spaces.Dict(FLAT)), **settings)


@pytest.mark.parametrize(
    ("args", "pad", "message"),
    [
        (("obs", 0), None, "cannot show 'obs'"),
        *((("action", bad), None, "offsets") for bad in ("0:-5", "all", [], -1.5, [[-1]], None)),
        (("action", -1), "zero", "cannot pad with 'zero'"),
        (("action", "episode"), "first", "nothing to pad"),
    ],
)
def test_a_malformed_view_is_refused(args, pad, message):
    with pytest.raises(mt.Error, match=message):
        mt.View(*args, pad=pad)


def test_an_image_has_no_flat_view():
    settings = watchers({"past": mt.View("observation", -1)}, [])["Memory"]
    with pytest.raises(mt.Error, match=r"'past' cannot give observation\.graph.* raw=True"):
        start(lambda: Sampled(spaces.Dict(OTHERS)), **settings)
