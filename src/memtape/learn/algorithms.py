"""Finding an algorithm's learner, which is imported only then."""

import pkgutil

from memtape.learn.learner import Learner


def learner_class(algorithm: str) -> type[Learner]:
    """The module or package `learn.NAME` has a class `NAME` in capitals."""
    return pkgutil.resolve_name(f"memtape.learn.{algorithm}:{algorithm.upper()}")
