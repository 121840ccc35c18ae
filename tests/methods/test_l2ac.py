"""L2AC on a real classifier and optimiser, against the same step in float64."""

import functools

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from scripted import ScriptedNetwork, make_method, run_loss, softmax

from decab_jax.evaluation.predictor import Predictor, Weights
from decab_jax.methods.context import Batch
from decab_jax.methods.fixmatch import FixMatch
from decab_jax.methods.l2ac import L2AC
from decab_jax.models.network import Network
from decab_jax.training.optimizer import OptimizerSpec, make_optimizer
from decab_jax.training.state import Learner, TrainState
from decab_jax.training.step import loss_and_gradients

RATE, DECAY, THRESHOLD, EYE = 0.1, 0.5, 0.7, np.eye(3)
RANDOM = np.random.default_rng(0)
# The last feature is dead, so Adam's second moment for it is zero, where its root has no derivative.
LABELED, WEAK, BALANCED, *STRONG = RANDOM.normal(size=(5, 6, 4)) * [1, 1, 1, 0]
LABELS, BALANCED_LABELS = np.array([0, 1, 1, 1, 2, 1]), np.arange(6) % 3
HEAD = RANDOM.normal(size=(5, 3))  # The kernel, and then the bias.
FIRST, SECOND = RANDOM.uniform(0.001, 0.01, (2, 5, 3)) * np.c_[[1, 1, 1, 0, 1]]
DELTA = RANDOM.normal(scale=0.5, size=31)  # All of Δ's parameters.


class Gain(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        return images * self.param("gain", nn.initializers.ones, ())


def layers(delta):
    first, second = delta[:16].reshape(4, 4), delta[16:].reshape(5, 3)
    return {"layers_0": dense(first), "layers_2": dense(second)}


def dense(matrix):
    return {"kernel": matrix[:-1].astype(np.float32), "bias": matrix[-1].astype(np.float32)}


def network_tree(head, gain=0.0):
    return {"encoder": {"gain": np.float32(gain)}, "heads_classifier": dense(head)}


def with_ones(rows):
    return np.column_stack([rows, np.ones(len(rows))])


def biased(delta, logits):
    unit = logits / np.linalg.norm(logits, axis=1, keepdims=True)
    hidden = np.maximum(with_ones(unit) @ delta[:16].reshape(4, 4), 0)
    return logits + with_ones(hidden) @ delta[16:].reshape(5, 3)


def head_gradient(delta):
    """Of FixMatch's loss of the biased logits, with Δ's output constant."""
    guess = softmax(biased(DELTA, with_ones(WEAK) @ HEAD))
    accepted = guess.max(axis=1, keepdims=True) >= THRESHOLD
    assert 0 < accepted.sum() < 6
    terms = [(LABELED, LABELS, 1 / 6), *((view, guess.argmax(axis=1), accepted / 12) for view in STRONG)]
    return sum(
        with_ones(x).T @ (weight * (softmax(biased(delta, with_ones(x) @ HEAD)) - EYE[y]))
        for x, y, weight in terms
    )


def balanced_loss(delta, optimizer):
    g = head_gradient(delta)
    if optimizer == "adam":  # Its eleventh step.
        first, second = 0.9 * FIRST + 0.1 * g, 0.999 * SECOND + 0.001 * g**2
        direction = first / (1 - 0.9**11) / (np.sqrt(second / (1 - 0.999**11)) + 1e-8)
    else:  # With Nesterov's momentum.
        direction = g + 0.9 * (g + 0.9 * FIRST)
    head = HEAD - RATE * (direction + DECAY * HEAD)
    return -np.log(softmax(with_ones(BALANCED) @ head))[range(6), BALANCED_LABELS].mean()


@functools.cache
def gradients_at(name):
    method = make_method(FixMatch(threshold=THRESHOLD), L2AC(hidden=4), counts=(2, 7, 1))
    optimizer = make_optimizer(OptimizerSpec(name=name, learning_rate=RATE, weight_decay=DECAY), 1000)
    predictor = Predictor(Network(Gain(), method.heads()), method, method.task.normalize)
    learner = Learner(predictor=predictor, views=None, optimizer=optimizer, ema_decay=0.0)
    weights = Weights(network_tree(HEAD, gain=1.0), {}, {"l2ac": layers(DELTA)})
    first, second = network_tree(FIRST), network_tree(SECOND)
    moments = {"mu": first, "nu": second} if name == "adam" else {"trace": first}
    batches = {
        "labeled": Batch({"weak": (LABELED,)}, LABELS, None),
        "unlabeled": Batch({"weak": (WEAK,), "strong": STRONG}, None, None),
        "l2ac": Batch({"weak": (BALANCED,)}, BALANCED_LABELS, None),
    }

    @jax.jit
    def at(step):
        remembered = optax.tree.set(optimizer.init(weights.network), count=step, **moments)
        state = TrainState(step, 0, weights, None, {"network": remembered}, {}, {})
        gradients, (result, _) = loss_and_gradients(learner, method.timeline.stages[0], state, batches)
        return gradients, result.losses

    return at


def assert_close(actual, expected, atol):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=atol), actual, expected)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_the_attractors_gradient_passes_through_the_imagined_step(optimizer):
    gradients, losses = gradients_at(optimizer)(10)
    loss = functools.partial(balanced_loss, optimizer=optimizer)
    slopes = np.array([(loss(DELTA + nudge) - loss(DELTA - nudge)) / 2e-6 for nudge in 1e-6 * np.eye(31)])
    assert losses["loss_l2ac"] == pytest.approx(10 * loss(DELTA), rel=1e-5)
    assert_close(gradients["l2ac"], layers(10 * slopes), atol=1e-3 * np.abs(10 * slopes).max())


@pytest.mark.parametrize("step", [10, 11])
def test_the_network_learns_from_the_biased_logits_and_not_from_the_balanced_batch(step):
    gradient = head_gradient(DELTA)
    expected = network_tree(gradient, gain=np.sum(gradient[:-1] * HEAD[:-1]))
    assert_close(gradients_at("adam")(step)[0]["network"], expected, atol=1e-5)


def test_the_attractor_gets_nothing_from_the_bases_loss():
    gradients, losses = gradients_at("adam")(11)
    assert losses["loss_l2ac"] == 0
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(gradients["l2ac"]))


def test_the_attractor_moves_only_every_tenth_step_and_its_moments_rest_between():
    optimizer = L2AC().optimizer()
    gradients = np.float32(np.arange(21) % 10 == 0)

    def update(state, gradient):
        return optimizer.update(gradient, state)[::-1]

    _, updates = jax.jit(lambda: jax.lax.scan(update, optimizer.init(gradients[0]), gradients))()
    np.testing.assert_allclose(updates, -1e-4 * gradients, rtol=1e-4)


@pytest.mark.parametrize("is_biased", [True, False])
def test_pseudo_labels_are_biased_on_request_and_prediction_never(is_biased, monkeypatch):
    monkeypatch.setattr(L2AC, "_balanced_loss", lambda *_: np.float32(0))
    method = make_method(FixMatch(), L2AC(hidden=4, biased_pseudo_labels=is_biased), counts=(2, 7, 1))
    network, params = ScriptedNetwork({"classifier": lambda z: z}), {"l2ac": layers(DELTA)}
    logits = WEAK[:, :3].astype(np.float32)
    guess = jax.jit(lambda z: run_loss(method, network, z, LABELS, z, (z,), params=params).pseudo_labels)
    expected = softmax(biased(DELTA, logits) if is_biased else logits)
    np.testing.assert_allclose(guess(logits).probabilities, expected, atol=1e-5)
    np.testing.assert_array_equal(method.predict(network, params, {}, logits), logits)


def test_the_extra_batch_is_balanced():
    stream = make_method(FixMatch(), L2AC(), counts=(2, 7, 1), labeled_batch=12).streams()["l2ac"]
    assert stream == ("balanced", 12, {"weak": 1})
