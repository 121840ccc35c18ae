"""Training from a pretrained encoder, frozen or fine-tuned, and the model that results."""

import jax
import miniature
import numpy as np
import pytest
from photo_sets import SMALL, flags, write_photos
from sklearn.metrics import roc_auc_score
from tiny_pretrained import MEAN, STD, write_dinov2, write_resnet

from decab_jax.augment.stored import StoredViews
from decab_jax.config import load_config
from decab_jax.deploy.folder import export_model
from decab_jax.deploy.loading import load_model
from decab_jax.deploy.trained import Trained
from decab_jax.errors import InputError
from decab_jax.evaluation import outliers
from decab_jax.evaluation.batches import Batched
from decab_jax.experiment import prepare
from decab_jax.methods import PARTS
from decab_jax.models.pretrained import build_encoder, load_pretrained
from decab_jax.run import train_model
from decab_jax.training.loop import first_state

ONE = jax.devices("cpu")[:1]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    root = write_photos(tmp_path_factory.mktemp("frozen"))
    write_dinov2(root / "dinov2")
    write_resnet(root / "resnet")
    return root


def make_config(home, fields=None, encoder="dinov2"):
    places = {
        "data.train": "labeled",
        "data.unlabeled": "pile",
        "data.test": "new",
        "model.pretrained": encoder,
    }
    return load_config("photos", flags(SMALL | {x: home / y for x, y in places.items()} | (fields or {})))


def test_stored_features_are_the_encoders_own(home):
    made, found = prepare(make_config(home)), load_pretrained(str(home / "dinov2"))
    images = (made.dataset.images / 255 - MEAN) / STD
    expected = np.array(build_encoder(found.architecture, np.float32).apply(found.variables, images, False))
    expected *= 20 / np.linalg.norm(expected, axis=-1, keepdims=True)
    stored = made.inputs.images[:, :, 0, 0]
    np.testing.assert_allclose(stored[:, 0], expected, atol=1e-4)
    assert np.all(np.abs(stored[:, 1:] - stored[:, :1]).max(axis=-1) > 1e-3)


def test_features_are_computed_once_and_follow_the_pixels(home, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    counts, call = [], Batched.__call__

    def counting(self, function, *arrays, rows):
        counts.append(len(rows))
        return call(self, function, *arrays, rows=rows)

    def encoded(fields):
        counts.clear()
        return prepare(make_config(home, fields)).inputs, sum(counts)

    monkeypatch.setattr(Batched, "__call__", counting)
    first, count = encoded({})
    size, views = first.images.shape[:2]
    assert count == size * views + 9
    again, count = encoded({"seed": 5, "method": "decab", "data.ood": home / "junk"})
    assert count == 6 * views
    np.testing.assert_array_equal(again.images[:size], first.images)
    assert encoded({"augment.cutout": 0.1})[1] == size * (views - 1)
    assert encoded({"model.pretrained": home / "resnet"})[1] == size * views + 9


def test_stored_views_are_drawn_by_kind():
    stored, views = np.tile(np.arange(5), (200, 1)), StoredViews(weak=2, strong=3)

    def drawn(kind, count=1):
        return np.array(views(stored, kind, count, jax.random.key(0)))

    assert [set(drawn(x).flat) for x in ("plain", "weak", "strong")] == [{0}, {0, 1}, {2, 3, 4}]
    assert np.all(np.sort(drawn("strong", 3), axis=0).T == [2, 3, 4])


# Between them these use every part.
METHODS = (
    *("supervised+crt", "decab+lla", "mixmatch+saw", "remixmatch+cdmad", "freematch+abc", "openmatch+la"),
    *("ccssl+cossl", "simpro", "balance", "darp+udal", "crest+pda", "daso+l2ac", "adsh", "debiaspl", "acr"),
)


def test_the_methods_below_use_every_part():
    assert {name for method in METHODS for name in method.split("+")} | {"fixmatch"} == set(PARTS)


@pytest.mark.parametrize("method", METHODS)
def test_a_saved_model_gives_the_logits_that_its_run_scored(home, tmp_path, monkeypatch, method):
    made = prepare(make_config(home, {"method": method, "steps": 24}), ONE)
    inputs = made.inputs
    miniature.shrink(monkeypatch)
    state = made.stepper().advance(first_state(made.learner, made.dataset, 0, made.mesh), 24).state
    snapshot = jax.device_get(made.learner.snapshot(state))
    expected = jax.jit(made.learner.predictor)(snapshot, inputs.test_images)

    export_model(Trained(made, 24, snapshot).model(), tmp_path / "model")
    model = load_model(tmp_path / "model")
    found = jax.jit(model.function)(model.weights, made.dataset.test_images[np.arange(9)])
    np.testing.assert_allclose(found["logits"], expected, atol=2e-4, equal_nan=False)
    kept = {name.split("/")[1] for name in model.weights if name.startswith("memory/")}
    assert kept <= {"crt", "cossl", "cdmad"}


@pytest.mark.parametrize("encoder", ["dinov2", "resnet"])
def test_fine_tuning_starts_from_the_pretrained_weights(home, tmp_path, monkeypatch, encoder):
    miniature.shrink(monkeypatch)
    fields = {"model.frozen": False, "steps": 4, "ema_decay": 0.0, "optimizer.learning_rate": 0.1}
    # A second generation has to start from them as well.
    fields |= {"method": "crest", "crest.generations": 2, "optimizer.encoder_rate": 1e-3}
    _, model = train_model(make_config(home, fields, encoder), tmp_path / "run", ONE)
    moved = jax.tree.map_with_path(
        lambda path, start: (
            model.weights[f"params/encoder/{jax.tree_util.keystr(path, simple=True, separator='/')}"] - start
        ),
        load_pretrained(str(home / encoder)).variables["params"],
    )
    # Each of Adam's first steps moves a weight by about the rate.
    assert 5e-5 < max(np.abs(leaf).max() for leaf in jax.tree.leaves(moved)) < 3e-4


def test_an_untrained_encoder_cannot_be_frozen(home):
    with pytest.raises(InputError, match=r"model\.frozen"):
        prepare(make_config(home, {"model.pretrained": "", "model.frozen": True}))


def test_the_ood_score_is_the_cosine_distance_to_the_nearest_class():
    prototypes = outliers.class_prototypes(np.array([[9.0, 0], [0, 1], [-2, 0]]), np.array([0, 0, 1]))
    scores = outliers.ood_scores(np.array([[3.0, 3], [-1, 0], [0, -1], [1, 0]]), prototypes)
    np.testing.assert_allclose(scores, [0, 0, 1, 1 - 0.5**0.5], atol=1e-6)


def test_auroc_agrees_with_scikit_learn():
    scores = np.random.default_rng(0).integers(0, 9, 100) + np.repeat([0, 2], [70, 30])
    expected = 100 * roc_auc_score(np.repeat([0, 1], [70, 30]), scores)
    assert outliers.auroc(scores[:70], scores[70:]) == pytest.approx(expected)
