import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from decab_jax.training.muon import scale_by_muon
from decab_jax.training.optimizer import OptimizerSpec, make_optimizer, make_schedule


def descend(spec, gradients):
    optimizer, weight = make_optimizer(spec, steps=10), jnp.array(2.0)
    state = optimizer.init(weight)
    for gradient in gradients:
        update, state = optimizer.update(jnp.array(gradient), state, weight)
        weight = optax.apply_updates(weight, update)
    return weight


def test_sgd_is_nesterov_with_l2_in_the_gradient():
    weight, velocity = 2.0, 0.0
    for gradient in (1.0, -3.0, 0.5):
        gradient += 0.1 * weight
        velocity = 0.9 * velocity + gradient
        weight -= 0.03 * (gradient + 0.9 * velocity)
    spec = OptimizerSpec(name="sgd", learning_rate=0.03, l2=0.1, weight_decay=0.0)
    assert descend(spec, (1.0, -3.0, 0.5)) == pytest.approx(weight, rel=1e-6)


def test_adam_decays_weights_apart_from_the_gradient():
    spec = OptimizerSpec(learning_rate=0.1, weight_decay=0.04)
    assert descend(spec, [7.0]) == pytest.approx(2 * (1 - 0.1 * 0.04) - 0.1, rel=1e-6)


@pytest.mark.parametrize(
    ("fields", "rates"),
    [({}, [1, 1, 1, 1, 1]), ({"schedule": "cosine", "warmup": 0.2}, [0, 0.5, 1, 0.5, 0])],
)
def test_schedules(fields, rates):
    schedule = make_schedule(OptimizerSpec(learning_rate=1.0, **fields), steps=100)
    np.testing.assert_allclose([schedule(step) for step in (0, 10, 20, 60, 100)], rates, atol=1e-6)


def test_muon_descends_along_a_kernels_singular_vectors_alike_and_leaves_the_rest_to_adam():
    gradients = {
        "kernel": np.random.default_rng(0).normal(size=(3, 3, 4, 6)) * np.arange(1, 7),
        "bias": np.array([-9.0]),
    }
    weights = jax.tree.map(jnp.zeros_like, gradients)
    optimizer = make_optimizer(OptimizerSpec(name="muon", learning_rate=0.1), steps=10)
    updates, _ = optimizer.update(gradients, optimizer.init(weights), weights)
    left, _, right = np.linalg.svd(gradients["kernel"].reshape(36, 6), full_matrices=False)
    # Five Newton-Schulz steps bring singular values only near 1. A root mean square of 0.2 needs 0.2 √36.
    sizes = left.T @ updates["kernel"].reshape(36, 6) @ right.T / (-0.1 * 0.2 * 6)
    np.testing.assert_allclose(sizes, np.eye(6), atol=0.35)
    assert 0.1 <= updates["bias"].item() <= 0.2


def test_muon_in_batches_gives_the_updates_and_state_of_optaxs_muon():
    shapes = [(3, 3, 3, 8), (3, 3, 8, 8), (1, 1, 8, 16), (3, 3, 8, 16), (1, 1, 16, 16), (16, 4), (4,)]
    kernel = optax.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)
    numbers = [kernel if len(shape) == 4 else None for shape in shapes]
    one_by_one = optax.chain(
        optax.contrib.muon(1.0, beta=0.9, consistent_rms=0.2, muon_weight_dimension_numbers=numbers),
        optax.scale(-1.0),
    )
    generator = np.random.default_rng(0)
    params, *gradients = ([generator.normal(size=x).astype(np.float32) for x in shapes] for _ in range(3))
    gradients[0][1][:] = 0

    def run(optimizer):
        first, state = optimizer.update(gradients[0], optimizer.init(params), params)
        return first, optimizer.update(gradients[1], state, params)

    with jax.default_matmul_precision("highest"):
        found, expected = jax.jit(lambda: (run(scale_by_muon(0.9)), run(one_by_one)))()
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=2e-5), found, expected)
