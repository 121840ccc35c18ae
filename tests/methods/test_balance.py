import jax
import numpy as np
import pytest
from scripted import ScriptedNetwork, copies_of, make_method, make_task, run_loss, softmax

from decab_jax.config import load_config
from decab_jax.config.settings import resolve
from decab_jax.methods.balance import Balance

NETWORK = ScriptedNetwork({"classifier": lambda logits: logits})
AVERAGE = ScriptedNetwork({"classifier": lambda logits: 2 * logits})
PRIOR, COUNTS = np.array([0.1, 0.7, 0.2]), np.float32([0.3, 0.1, 0.0])
LABELED, STRONG = np.random.default_rng(0).normal(size=(2, 4, 3)).astype(np.float32)
# Only the moving average is sure of the first, and neither is of the second.
LABELS, WEAK = [1, 0, 2, 1], np.float32([[0, 1.5, 0], [0.5, 0, 0], [0, 0, 6], [0, 4, 0]])


def run(**fields):
    def total(weak):
        method, copies = make_method(Balance(**fields), counts=(1, 7, 2)), copies_of(NETWORK, scored=AVERAGE)
        result = run_loss(
            method, NETWORK, LABELED, LABELS, weak, (STRONG,), memory={"balance": COUNTS}, copies=copies
        )
        return result.losses["loss"], result

    return jax.jit(jax.grad(total, has_aux=True))(WEAK)


def test_each_loss_is_adjusted_for_the_classes_that_it_sees():
    result = run(momentum=0.9, pool_strength=0.5, unlabeled_weight=3.0)[1]
    counts = 0.9 * COUNTS + 0.1 * np.array([0, 2, 1]) / 4
    labeled = -np.log(softmax(LABELED + 1.2 * np.log(PRIOR)))
    strong = -np.log(softmax(STRONG + 0.5 * np.log(counts / counts.sum() + 0.01 / 3)))
    np.testing.assert_allclose(result.memory["balance"], counts, rtol=1e-5)
    assert result.losses["loss_labeled"] == pytest.approx(labeled[range(4), LABELS].mean(), rel=1e-5)
    assert result.losses["loss_unlabeled"] == pytest.approx(strong[[0, 2, 3], [1, 2, 1]].sum() / 4, rel=1e-5)
    total = result.losses["loss_labeled"] + 3 * result.losses["loss_unlabeled"]
    assert result.losses["loss"] == pytest.approx(float(total), rel=1e-5)


def test_pseudo_labels_come_from_the_moving_average_without_gradient():
    gradient, result = run()
    np.testing.assert_allclose(result.pseudo_labels.probabilities, softmax(2 * WEAK), rtol=1e-5)
    assert not np.any(gradient)
    assert (set(AVERAGE.modes), set(NETWORK.modes)) == ({"evaluate"}, {"train"})


def settings(config, *flags):
    loaded = load_config(config, [f"--config.{flag}" for flag in flags])
    return resolve(loaded, make_task((9, 1), steps=resolve(loaded).run.steps))


def test_the_weights_forget_over_the_same_share_of_a_long_run():
    long = [settings("fast", *flags) for flags in ((), ("steps=250000",), ("batch_scale=8",))]
    assert [found.augment.shift for found in (settings("cifar10_cpu"), *long)] == [
        0.0625,
        0.125,
        0.125,
        0.125,
    ]
    for found in (settings("cifar10_cpu"), *long):
        assert (found.run.method, found.optimizer.name) == ("balance", "muon")
        forgetting = found.run.steps * found.optimizer.learning_rate * found.optimizer.weight_decay
        assert forgetting == pytest.approx(14, rel=0.01)


@pytest.mark.parametrize(
    "flags",
    [
        ("cifar10_lla", "steps=2800"),
        ("demo",),
        ("fast", "optimizer.name=sgd"),
        ("fast", "model.pretrained=timm/resnet18.a1_in1k"),
    ],
)
def test_muons_rates_reach_neither_another_optimiser_nor_pretrained_weights(flags):
    assert settings(*flags, "method=balance").optimizer == settings(*flags, "method=supervised").optimizer


def test_frozen_features_have_a_lower_threshold():
    assert (
        resolve(load_config("photos", ["--config.data.train=x"]), make_task((9, 1), embed=abs)).base.threshold
        == 0.7
    )


def test_published_methods_keep_their_laptop_settings():
    found = settings("cifar10_cpu", "method=decab+lla")
    assert (found.run.steps, found.run.unlabeled_batch, found.augment.shift) == (4000, 32, 0.125)
    assert (found.optimizer.name, found.optimizer.learning_rate, found.optimizer.weight_decay) == (
        "adam",
        0.01,
        0.05,
    )
