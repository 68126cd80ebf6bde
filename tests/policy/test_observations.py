"""Observation spaces, their checks and their default encoders."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import GraphInstance

import memtape as mt
from memtape.policy.policy import Policy
from memtape.spaces.observations import Observations
from memtape.state.columns import BadRow, tree_to_device

PAIR = spaces.Box(-9, 9, (2,))
GRAPH = spaces.Graph(PAIR, spaces.Discrete(3))


def values(space, observations):
    torch.manual_seed(0)
    model = mt.ModelSettings(previous_action=False)
    policy = Policy(space, spaces.Discrete(2), model, mt.MemorySettings(kind="lstm"))
    count = len(observations)
    inputs = tree_to_device(policy.observations.from_list(observations), policy.device)
    return policy(inputs, mt.Segments([1] * count), policy.initial_state(count)).values.detach()


def graph(nodes, links, edges=None):
    links = np.array(links, np.int32).reshape(-1, 2)
    return GraphInstance(nodes, np.arange(len(links)) % 3 if edges is None else edges, links)


def points(count):
    return np.random.default_rng(count).normal(size=(count, 2)).astype(np.float32)


@pytest.mark.parametrize(
    ("space", "make"),
    [
        (spaces.Sequence(PAIR), lambda n: tuple(points(n))),
        (spaces.Sequence(PAIR, stack=True), points),
        (spaces.Sequence(spaces.Dict(at=PAIR), stack=True), lambda n: {"at": points(n)}),
        (GRAPH, lambda n: graph(points(n), [(i, i // 2) for i in range(n)])),
        (GRAPH, lambda n: GraphInstance(points(n), None, None)),
    ],
)
def test_each_output_is_independent_of_the_rest_of_the_batch(space, make):
    observations = [make(count) for count in (0, 1, 50, 0)]
    alone = torch.cat([values(space, [observation]) for observation in observations])
    torch.testing.assert_close(values(space, observations), alone)
    assert len(set(alone.tolist())) == 3


def test_the_order_of_items_and_nodes_does_not_count_but_links_do():
    rows = points(3)
    same, flipped = values(spaces.Sequence(PAIR, stack=True), [rows, rows[::-1]])
    torch.testing.assert_close(same, flipped)
    graphs = graph(rows, [(0, 1)]), graph(rows[::-1], [(2, 1)]), graph(rows, [(1, 0)])
    first, renamed, reversed_, relabelled = values(GRAPH, [*graphs, graph(rows, [(0, 1)], [2])])
    torch.testing.assert_close(first, renamed)
    assert min(abs(first - reversed_), abs(first - relabelled)) > 1e-4


@pytest.mark.parametrize("stack", [False, True])
def test_items_are_flattened_as_gymnasium_does(stack):
    counts = spaces.MultiDiscrete([2, 3], start=[4, -1])
    item = spaces.Dict(a=spaces.Tuple([counts, PAIR]), b=spaces.MultiBinary(2))
    space = spaces.Sequence(item, stack=stack, seed=0)
    sample = space.sample((5, None))
    expected = np.array(spaces.flatten(space, sample), np.float32)
    found = Observations(space).from_list([sample])["observation"]
    np.testing.assert_array_equal(found.values, expected)


@pytest.mark.parametrize(
    "shape",
    [(5, 5, 1), (7, 7, 3), (3, 15, 15), (84, 84), (4, 84, 84), (210, 160, 3), (2, 3, 9, 40)],
)
def test_an_image_gets_convolutions_that_suit_its_size(shape):
    space = spaces.Box(0, 255, shape, np.uint8, seed=0)
    policy = Policy(space, spaces.Discrete(2), mt.ModelSettings(boards=False), mt.MemorySettings())
    (encoder,) = policy.actor.embedders
    assert sum(weights.numel() for weights in encoder.parameters()) < 1_000_000
    assert encoder.convolutions[0].in_channels <= 6
    assert len(set(values(space, [space.sample(), space.sample()]).tolist())) == 2


def test_keys_are_selected_and_dropped_by_dotted_path():
    space = spaces.Dict(
        action_mask=spaces.MultiBinary(2), arm=spaces.Dict(x=PAIR, y=PAIR), eye=spaces.Tuple([PAIR])
    )

    def kept(keys=None, drop=()):
        return [
            name.removeprefix("observation.") for name in Observations(space, keys, drop).columns
        ]

    assert kept() == ["arm.x", "arm.y", "eye.0"]
    assert kept(["arm", "action_mask"], ["arm.x"]) == ["action_mask", "arm.y"]
    assert kept(drop=["arm"]) == kept(["eye.0"]) == ["eye.0"]
    with pytest.raises(mt.Error, match=r"no key 'arm\.z'; did you mean"):
        kept(["arm.z"])
    with pytest.raises(mt.Error, match="no part of the observation is left"):
        kept(drop=["arm", "eye"])
    with pytest.raises(mt.Error, match="same dotted path"):
        Observations(spaces.Dict({"a.b": PAIR, "a": spaces.Dict(b=PAIR)}))


@pytest.mark.parametrize(
    ("space", "wrong", "message"),
    [
        (spaces.Discrete(3, start=1), 0, "is 0, which is not in Discrete"),
        (spaces.Discrete(3), 1.5, "is 1.5, which is not in"),
        (spaces.MultiDiscrete([2, 2]), [0, 2], "which is not in MultiDiscrete"),
        (spaces.Dict(a=PAIR), {"b": 1}, "observation.a is in the space but not"),
        (spaces.Tuple([PAIR]), (np.zeros(3),), r"observation.0 has the shape \(3,\).*\(2,\)"),
        (spaces.Box(0, 255, (5, 5), np.uint8), np.full((5, 5), 0.5), "no bytes"),
        (spaces.Box(0, 255, (5, 5), np.uint8), np.full((5, 5), 256), "no bytes"),
        (spaces.Sequence(PAIR), [np.zeros(3)], r"an item of observation has the shape \(3,\)"),
        (spaces.Sequence(PAIR), [np.zeros(2), [0, np.nan]], "an item of observation holds nan"),
        (spaces.Sequence(spaces.Discrete(3)), (-1,), "is -1, which is not in"),
        (spaces.Sequence(spaces.Dict(a=PAIR)), [{}], "items of observation do not fit"),
        (spaces.Sequence(PAIR), 3, "items of observation do not fit"),
        (GRAPH, {"nodes": []}, "not a GraphInstance"),
        (GRAPH, graph(points(2), [(0, 2)]), "2 nodes and 1 edges"),
        (GRAPH, graph(points(2), [(0, -1)]), "2 nodes and 1 edges"),
        (GRAPH, graph(points(2), [(0, 1)], [0, 0]), "2 nodes and 2 edges"),
        (GRAPH, GraphInstance(points(2), [0], np.zeros(3, int)), "2 nodes and 1 edges"),
    ],
)
def test_an_observation_that_does_not_fit_is_named(space, wrong, message):
    space.seed(0)
    with pytest.raises(BadRow, match=message) as caught:
        Observations(space).from_list([space.sample(), wrong, space.sample()])
    assert caught.value.index == 1
