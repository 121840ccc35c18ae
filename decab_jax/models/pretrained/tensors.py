"""A checkpoint's tensors, checked as a conversion takes them."""

from collections.abc import Mapping

import numpy as np

from decab_jax.errors import InputError


class Tensors:
    def __init__(self, named: Mapping[str, np.ndarray]) -> None:
        self._left = dict(named)

    def take(self, name: str, *shape: int) -> np.ndarray:
        if name not in self._left:
            raise InputError(f"its weights lack {name}")
        tensor = self._left.pop(name)
        if tensor.shape != shape:
            raise InputError(f"{name} has shape {tensor.shape}, where config.json implies {shape}")
        return tensor

    def require_all_taken(self, *, except_prefixes: tuple[str, ...]) -> None:
        """A layer left over means another network than the config's."""
        if extra := sorted(name for name in self._left if not name.startswith(except_prefixes)):
            raise InputError(f"its weights include {extra[0]}, for which config.json has no place")
