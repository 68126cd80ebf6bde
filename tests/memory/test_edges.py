import gymnasium as gym
import numpy as np
import pytest
import torch

import memtape as mt
from memtape.memory.graph.distance import pick_features


def graph(*edges, **more):
    return mt.make_memory({"kind": "graph", "size": 4, "edges": list(edges)} | more, 3)


def read_edges(memory, seen):
    segments = mt.Segments([len(seen)])
    segments.views, segments.reads = dict.fromkeys(memory.views, seen), []
    memory(torch.randn(len(seen), 3), segments, memory.initial_state(1))
    (reads,) = segments.reads
    return sorted(zip(reads.rows.tolist(), reads.steps.tolist(), strict=True))


def test_rules_combine_and_an_edge_counts_once():
    memory = graph("back:2", "first", lambda step: [step // 2] if step else [])
    assert read_edges(memory, torch.zeros(5, 1)) == [
        *[(1, 0), (2, 0), (2, 1)],
        *[(3, 0), (3, 1), (4, 0), (4, 2)],
    ]


def test_a_function_sees_the_observations_so_far():
    def same_card(step, features):
        assert len(features) == step + 1
        return (features[:-1, 0] == features[-1, 0]).nonzero()[:, 0]

    cards = torch.tensor([[1.0], [2.0], [1.0], [2.0], [1.0]])
    assert read_edges(graph(same_card), cards) == [(2, 0), (3, 1), (4, 0), (4, 2)]


def test_a_random_function_is_replayed_from_its_record():
    mt.check(graph(lambda step: torch.randint(step, (2,)) if step else []), 3)


def test_the_latest_of_equally_near_nodes_is_chosen():
    assert read_edges(graph("nearest:1"), torch.zeros(4, 2)) == [(1, 0), (2, 1), (3, 2)]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("frist", "unknown edge rule 'frist'; did you mean 'first'"),
        ("back", "unknown edge rule 'back'"),
        ("back:0", "'back:0' needs a whole number of 1 or more"),
        ("back:-1", "'back:-1' .* never to the present or the future"),
        ("topk:many", "'topk:many' needs a whole number"),
        ("radius:nan", "'radius:nan' needs a distance above 0"),
        ("os:getcwd", "standard library"),
        (lambda t: [], r"write it as function\(step\)"),
        (lambda step: [step], "links step 0 to step 0, which is itself or a future node"),
        (lambda step: [step - 1], "links step 0 to step -1, which is a missing node"),
        (lambda step: 0.5, "returned 0.5 at step 0"),
    ],
)
def test_a_bad_rule_is_refused_by_name(rule, message):
    with pytest.raises(mt.Error, match=message):
        read_edges(graph(rule), torch.zeros(3, 1))


def test_features_are_picked_by_key_or_index():
    observation = {"card": torch.tensor([7]), "body": {"at": torch.tensor([[1.0, 2.0]])}}
    assert pick_features(observation, ["card", "body"]).tolist() == [[7, 1, 2]]
    assert pick_features(observation, [1]).tolist() == [[2]]
    with pytest.raises(mt.Error, match="no key 'cart'; did you mean 'card'"):
        pick_features(observation, ["cart"])
    with pytest.raises(mt.Error, match="has 3 values, so no index 3"):
        pick_features(observation, [3])


def test_the_checker_samples_a_given_space():
    space = gym.spaces.Dict(at=gym.spaces.Box(0, 1, (2,)), card=gym.spaces.Discrete(3))
    mt.check(graph("nearest:2", features=["at"]), 3, observation_space=space)


@torch.no_grad()
def test_a_salient_step_reads_only_k_old_rows(monkeypatch):
    memory, counts, read = graph("salient:4", layers=1), [], mt.Log.read
    _, state = memory(torch.randn(5000, 3), mt.Segments([5000]), memory.initial_state(1))
    monkeypatch.setattr(mt.Log, "read", lambda *args: counts.append(len(args[1])) or read(*args))
    memory(torch.randn(1, 3), mt.Segments([1], np.array([5000])), state)
    assert counts and max(counts) == 4
