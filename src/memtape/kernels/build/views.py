"""Arrays that own nothing. Counting references to them is much of the compiler's work."""

from typing import Any

from numba import types
from numba.extending import lower_cast, models, register_model


class View(types.Array):
    """Its slices are views too. Where it meets an array in one variable, both become arrays."""

    def __init__(self, dtype: Any, ndim: int, layout: str) -> None:
        super().__init__(dtype, ndim, layout, name=f"view({dtype}, {ndim}d, {layout})")

    def copy(self, *args: Any, **changes: Any) -> Any:
        return borrowed(super().copy(*args, **changes))


@register_model(View)
class _ViewModel(models.ArrayModel):
    def traverse(self, builder: Any) -> list[Any]:
        """The parts whose references are counted."""
        return []


@lower_cast(View, View)
@lower_cast(View, types.Array)
@lower_cast(types.Array, View)
def _convert(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    return value


def borrowed(kind: Any) -> Any:
    """The type `kind`, with views in place of its arrays."""
    if isinstance(kind, types.BaseTuple):
        return types.Tuple(list(map(borrowed, kind)))
    return View(kind.dtype, kind.ndim, kind.layout) if isinstance(kind, types.Array) else kind


def general(kind: Any) -> Any:
    """One type for all constants of a type, and one for all matrices of floats."""
    if isinstance(kind, types.Array) and (kind.dtype, kind.ndim) == (types.float32, 2):
        return View(kind.dtype, 2, "A")
    return types.unliteral(kind)
