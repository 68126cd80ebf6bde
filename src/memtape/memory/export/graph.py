"""One step of the graph memory. The edges into a node are a weight for each row of its logs."""

from typing import Any

import torch
from torch import Tensor

from memtape.memory.export.carry import Carry, Views, refusal
from memtape.memory.graph.distance import Nearest, Radius, pick_features
from memtape.memory.graph.fixed import All, Hops
from memtape.memory.graph.learned import Salient, TopK

_NEVER = -1e30


def step_graph(memory: Any, x: Tensor, views: Views, carry: Carry, name: str) -> Tensor:
    nodes = carry.append(f"{name}.0.nodes", x, memory.window)
    features = None
    for view in memory.views:
        compared = pick_features(views[view], memory.features)
        features = carry.append(f"{name}.features", compared, None)
    steps = carry.steps_of(nodes)
    earlier = (steps >= 0) & (steps < carry.step)
    fixed, weights = torch.zeros_like(earlier), torch.zeros_like(nodes[:, 0])
    for i, rule in enumerate(memory.rules):
        if isinstance(rule, TopK):
            scores = nodes @ rule.query(x)[0]
            weights = weights + _softmax(scores, _best(scores, earlier, rule.count))
        elif isinstance(rule, Salient):
            scores = nodes @ rule.salience
            kept = _salient(rule.count, scores[0], carry, f"{name}.rule{i}")
            weights = weights + _softmax(scores, _among(steps, kept) & earlier)
        else:
            fixed = fixed | _links(rule, steps, earlier, features, carry.step) & earlier
    count = fixed.float().sum().clamp(min=1) if memory.aggregate == "mean" else 1
    weights = weights + fixed.float() / count
    for depth, layer in enumerate(memory.layers):
        if depth:
            nodes = carry.append(f"{name}.{depth}.nodes", x, memory.window)
        x = layer(torch.cat([x, weights[None] @ nodes], 1))
    return x


def _links(rule: Any, steps: Tensor, earlier: Tensor, features: Any, now: Tensor) -> Tensor:
    if isinstance(rule, Hops):
        sources = [now - hop for hop in rule.hops] + [now * 0] * rule.first
        return _among(steps, torch.stack(sources))
    if isinstance(rule, All):
        return earlier
    if not isinstance(rule, Nearest | Radius):
        name = getattr(rule, "name", type(rule).__name__)
        raise refusal(f"the edge rule {name}", "it is a Python function; use built-in rules")
    if rule.cosine:
        closeness = rule.closeness(features[:1], features)[0]
    else:
        closeness = -(features - features[:1]).square().sum(1).sqrt()
    if isinstance(rule, Radius):
        return closeness > -rule.limit
    return _best(closeness, earlier, int(rule.limit))


def _among(values: Tensor, chosen: Tensor) -> Tensor:
    return (values[:, None] == chosen).float().sum(1) > 0


def _best(scores: Tensor, allowed: Tensor, count: int) -> Tensor:
    """ONNX gives a tie to the first row, which is the latest, as the rules do."""
    padded = torch.cat([scores.masked_fill(~allowed, _NEVER), torch.full((count,), _NEVER)])
    return _among(torch.arange(scores.shape[0]), padded.topk(count).indices) & allowed


def _softmax(scores: Tensor, chosen: Tensor) -> Tensor:
    return scores.masked_fill(~chosen, _NEVER).softmax(0) * chosen.float()


def _salient(count: int, score: Tensor, carry: Carry, name: str) -> Tensor:
    """The steps kept so far. This one then takes a free place, or that of one it beats."""
    steps = carry.get(f"{name}.steps", torch.full((count,), -1))
    scores = carry.get(f"{name}.scores", torch.zeros(count))
    free = carry.step < count
    place = torch.where(free, carry.step, scores.argmin())
    taken = (torch.arange(count) == place) & (free | (score > scores))
    carry.after[f"{name}.steps"] = torch.where(taken, carry.step, steps)
    carry.after[f"{name}.scores"] = torch.where(taken, score, scores)
    return steps
