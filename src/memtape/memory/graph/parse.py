"""From the text of edge rules to the rules."""

import math
from collections.abc import Sequence

from memtape.errors import Error, suggest
from memtape.memory.graph.distance import Nearest, Radius
from memtape.memory.graph.fixed import All, Function, Hops
from memtape.memory.graph.learned import Salient, TopK
from memtape.memory.graph.rule import Rule
from memtape.settings.memory import is_function_rule
from memtape.settings.names import find_function

_FORMS = ["back:K", "first", "all", "nearest:K", "radius:R", "topk:K", "salient:K"]


def parse_rules(texts: Sequence[str], input_size: int, metric: str | None) -> list[Rule]:
    if not texts:
        raise Error(f"memory.edges is empty; add a rule: {', '.join(_FORMS)} or module:function")
    hops, first = [], False
    rules: list[Rule] = []
    for text in texts:
        if is_function_rule(text):
            rules.append(Function(find_function(text), text))
            continue
        match [word.strip() for word in text.lower().split(":")]:
            case ["first"]:
                first = True
            case ["all"]:
                rules.append(All())
            case ["back", count]:
                hops.append(_count(text, count))
            case ["nearest", count]:
                rules.append(Nearest(_count(text, count), metric))
            case ["radius", radius]:
                rules.append(Radius(_radius(text, radius), metric))
            case ["topk", count]:
                rules.append(TopK(_count(text, count), input_size))
            case ["salient", count]:
                rules.append(Salient(_count(text, count), input_size))
            case _:
                raise Error(f"unknown edge rule {text!r}; {suggest(text, _FORMS)}")
    return [Hops(hops, first), *rules] if hops or first else rules


def _count(text: str, number: str) -> int:
    if not number.isdecimal() or int(number) < 1:
        raise Error(
            f"the edge rule {text!r} needs a whole number of 1 or more: edges point only to "
            "earlier steps, never to the present or the future"
        )
    return int(number)


def _radius(text: str, number: str) -> float:
    try:
        radius = float(number)
    except ValueError:
        radius = math.nan
    if not radius > 0:
        raise Error(f"the edge rule {text!r} needs a distance above 0, as in radius:0.5")
    return radius
