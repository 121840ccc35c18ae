"""Resizes a grid as PyTorch's bicubic `interpolate` does, without antialiasing or aligned corners.

`jax.image.resize` has another kernel (a = −0.5), and drops the taps beyond an edge, which PyTorch clamps.
"""

import jax
import jax.numpy as jnp
import numpy as np

_A = -0.75  # The free parameter of Keys's cubic.


def resize(grid: jax.Array, height: int, width: int) -> jax.Array:
    """(H, W, C) to (height, width, C)."""
    rows, columns = _weights(grid.shape[0], height), _weights(grid.shape[1], width)
    return jnp.einsum("ih,jw,hwc->ijc", rows, columns, grid, precision=jax.lax.Precision.HIGHEST)


def _weights(inputs: int, outputs: int) -> np.ndarray:
    """The (outputs, inputs) matrix that resizes one axis."""
    centres = (np.arange(outputs)[:, None] + 0.5) * inputs / outputs - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d = np.abs(taps - centres)
    cubic = np.where(d <= 1, (_A + 2) * d**3 - (_A + 3) * d**2 + 1, _A * (d - 1) * (d - 2) ** 2)
    matrix = np.zeros((outputs, inputs), np.float32)
    np.add.at(matrix, (np.arange(outputs)[:, None], taps.clip(0, inputs - 1)), cubic)
    return matrix
