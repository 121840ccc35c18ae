"""Muon: orthogonal updates of Adam's size for convolutions' kernels, and NAdam for the rest."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax

_QUINTIC = (3.4445, -4.7750, 2.0315)  # Jordan et al.'s, which takes every singular value near to 1.
_ITERATIONS = 5
_ADAM_RMS = 0.2


def scale_by_muon(momentum: float) -> optax.GradientTransformation:
    kernel = optax.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)
    momenta = optax.contrib.muon(
        -1.0,  # A direction, like the other optimisers'.
        ns_steps=0,  # Optax would run a loop for each kernel, and a GPU would wait on all their launches.
        beta=momentum,
        adam_b1=momentum,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(
            lambda x: kernel if x.ndim == 4 else None, params
        ),
    )
    return optax.chain(momenta, optax.stateless(lambda updates, _: _orthogonalize_kernels(updates)))


def _orthogonalize_kernels(updates: optax.Updates) -> optax.Updates:
    leaves, tree = jax.tree.flatten(updates)
    tall = {n: x.reshape(-1, x.shape[3]) for n, x in enumerate(leaves) if x.ndim == 4}
    turned = {n for n, matrix in tall.items() if matrix.shape[0] < matrix.shape[1]}
    tall |= {n: tall[n].T for n in turned}
    for width in sorted({matrix.shape[1] for matrix in tall.values()}):
        group = [n for n, matrix in tall.items() if matrix.shape[1] == width]
        for n, matrix in zip(group, _orthogonalize([tall[n] for n in group]), strict=True):
            scaled = _ADAM_RMS * math.sqrt(len(matrix)) * matrix
            leaves[n] = (scaled.T if n in turned else scaled).reshape(leaves[n].shape)
    return jax.tree.unflatten(tree, leaves)


def _orthogonalize(matrices: Sequence[jax.Array]) -> list[jax.Array]:
    """Newton-Schulz for tall matrices of one width, as one batch. Rows of zeros change nothing."""
    height, (a, b, c) = max(map(len, matrices)), _QUINTIC
    x = jnp.stack([jnp.pad(matrix, ((0, height - len(matrix)), (0, 0))) for matrix in matrices])
    x /= jnp.linalg.matrix_norm(x, keepdims=True) + 1e-8
    for _ in range(_ITERATIONS):
        gram = x.mT @ x
        x = a * x + x @ (b * gram + c * gram @ gram)
    return [x[n, : len(matrix)] for n, matrix in enumerate(matrices)]
