"""A checkpoint's tensors, checked as a conversion takes them."""

from collections.abc import Mapping

import numpy as np

from decab_jax.errors import InputError

_FLOATS = ("float64", "float32", "float16", "bfloat16")


class Tensors:
    def __init__(self, named: Mapping[str, np.ndarray]) -> None:
        self._left = dict(named)

    def take(self, name: str, *shape: int) -> np.ndarray:
        """In float32."""
        if name not in self._left:
            raise InputError(f"its weights lack {name}")
        tensor = self._left.pop(name)
        if tensor.shape != shape:
            raise InputError(f"{name} has shape {tensor.shape}, where config.json implies {shape}")
        if tensor.dtype.name not in _FLOATS:
            raise InputError(f"{name} is {tensor.dtype.name}, not one of {', '.join(_FLOATS)}")
        if not np.isfinite(tensor := tensor.astype(np.float32, copy=False)).all():
            raise InputError(f"{name} holds values that are not finite")
        return tensor

    def require_all_taken(self, *, except_for: tuple[str, ...]) -> None:
        """A layer left over means another network than the config's. The exceptions are parts of names."""
        if extra := sorted(name for name in self._left if set(name.split(".")).isdisjoint(except_for)):
            raise InputError(f"its weights include {extra[0]}, for which config.json has no place")
