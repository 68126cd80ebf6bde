"""The space of an environment's `state()`, which travels with that of its observations."""

import copy
from typing import Any


def with_state(space: Any, state: Any) -> Any:
    """It still equals `space`, since an actor depends on no state."""
    if state is state_of(space):
        return space
    space = copy.copy(space)
    space.critic_state = state
    return space


def state_of(space: Any) -> Any:
    return getattr(space, "critic_state", None)
