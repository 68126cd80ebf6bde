"""Where an environment gives its action mask. Nothing here imports PyTorch."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from memtape.envs import MASK_KEY, mask_in
from memtape.errors import EnvError

#: The method that sb3-contrib reads.
METHOD = "action_masks"
_PLACES = {
    "observation": f'observation["{MASK_KEY}"]',
    "info": f'info["{MASK_KEY}"]',
    "method": f"{METHOD}()",
}


class MaskSource:
    """Finds masks as `rollout.masks` says. A `method` that a wrapper has added comes first."""

    def __init__(
        self, setting: str, method: Callable[[], Any] | None = None, from_wrapper: bool = False
    ) -> None:
        self.setting, self.method = setting, method
        order = {"auto": list(_PLACES), "none": []}.get(setting, [setting])
        self._order = sorted(order, key=lambda place: place != "method") if from_wrapper else order

    def may_find(self, observation: Any, has_info: bool) -> bool:
        """False if `find` is sure to give None."""
        if self.setting != "auto":
            return self.setting != "none"
        return has_info or self.method is not None or mask_in(observation) is not None

    def find(self, observation: Any, info: Any, method: Callable[[], Any] | None = None) -> Any:
        for place in self._order:
            if place == "method":
                mask = call() if (call := method or self.method) else None
            else:
                mask = mask_in(info if place == "info" else observation)
            if mask is not None:
                return mask
        if self.setting in _PLACES:
            raise EnvError(
                f"gives no mask in {_PLACES[self.setting]}, where rollout.masks says that it is; "
                'give one at every step, or set rollout.masks = "auto"'
            )
        return None

    def find_final(self, observation: Any, info: Any, method: Any = None) -> Any:
        """The mask after an episode's last step, which an environment need not be able to give."""
        if not self.may_find(observation, bool(info)):
            return None
        try:
            return copy.deepcopy(self.find(observation, info, method))
        except Exception:
            return None


def plain_source(env: Any, setting: str) -> MaskSource:
    if not env.has_wrapper_attr(METHOD):
        return MaskSource(setting)
    method = env.get_wrapper_attr(METHOD)
    if not callable(method):  # A property, or an attribute that each step replaces.
        return MaskSource(setting, lambda: env.get_wrapper_attr(METHOD), _wrapper_adds(env))
    return MaskSource(setting, method, _wrapper_adds(env))


def vector_source(env: Any, setting: str) -> MaskSource:
    """Its method is the vector environment's own, or calls that of each environment inside."""
    inner = env.unwrapped
    for owner in (env, inner):
        if hasattr(owner, METHOD):
            return MaskSource(setting, getattr(owner, METHOD), owner is not inner)
    if not (hasattr(inner, "call") and all(inner.call("has_wrapper_attr", METHOD))):
        return MaskSource(setting)
    # Of an environment in another process, only the outermost wrapper can be seen.
    local = getattr(inner, "envs", None)
    added = _wrapper_adds(local[0]) if local else METHOD in inner.call("__dir__")[0]
    return MaskSource(setting, lambda: inner.call(METHOD), added)


def _wrapper_adds(env: Any) -> bool:
    return isinstance(env, gym.Wrapper) and (METHOD in dir(env) or _wrapper_adds(env.env))
