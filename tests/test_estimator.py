"""`Classifier`, as a user of scikit-learn would call it."""

import re
import shutil
from pathlib import Path

import flax.linen as nn
import jax
import miniature
import numpy as np
import pytest
from flax import nnx
from photo_sets import COLOURS, SMALL, junk, pictures, write_photos
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from tiny_pretrained import write_dinov2

import decab_jax
from decab_jax import Classifier
from decab_jax.errors import InputError

MANUAL = (Path(__file__).parents[1] / "docs/python.md").read_text()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    root = write_photos(tmp_path_factory.mktemp("estimator"))
    write_dinov2(root / "encoder")
    return root


def arrays(counts, seed):
    rng = np.random.default_rng(seed)
    images = [pictures(colour, count, rng) for colour, count in zip(COLOURS.values(), counts, strict=True)]
    return np.concatenate(images), np.repeat([30, 7, 100], counts)


def training_set():
    (labeled, labels), (pool, _) = arrays((12, 4, 2), 0), arrays((6, 6, 6), 1)
    return np.concatenate([labeled, pool]), np.concatenate([labels, np.full(len(pool), -1)])


NEW, TRUTH = arrays((3, 3, 3), 2)


@pytest.fixture(scope="module")
def fitted(home):
    return Classifier(encoder=home / "encoder", overrides=SMALL).fit(*training_set())


def test_it_learns_from_arrays_and_answers_in_their_labels(fitted):
    assert fitted.classes_.tolist() == [7, 30, 100]
    assert (fitted.results_["labeled_counts"], fitted.results_["unknown_count"]) == ([4, 12, 2], 18)
    np.testing.assert_array_equal(fitted.predict(NEW), TRUTH)
    np.testing.assert_allclose(fitted.predict_proba(NEW).sum(axis=-1), 1, rtol=1e-5)
    assert fitted.score(NEW, TRUTH) == 1
    assert fitted.ood_score(junk(4, np.random.default_rng(0))).min() > fitted.ood_score(NEW).max()


def test_a_loaded_model_answers_alike(fitted, tmp_path):
    fitted.save(tmp_path / "model")
    loaded = Classifier.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(NEW), TRUTH)
    np.testing.assert_allclose(loaded.predict_proba(NEW), fitted.predict_proba(NEW), atol=1e-6)


def test_scikit_learn_can_clone_and_cross_validate_it(fitted):
    fresh = clone(fitted).set_params(method="supervised+la")
    with pytest.raises(NotFittedError):
        fresh.predict(NEW)
    assert cross_val_score(fresh, *arrays((6, 4, 2), 3), cv=2, error_score="raise").tolist() == [1, 1]


def test_the_manuals_examples_run(home, monkeypatch):
    def small(**options):
        options.setdefault("encoder", home / "encoder")
        return Classifier(**options | {"overrides": options.get("overrides", {}) | SMALL})

    small.load = Classifier.load
    monkeypatch.setattr(decab_jax, "Classifier", small, raising=False)
    monkeypatch.chdir(home)
    names = dict(zip(("images", "labels"), training_set(), strict=True))
    first, *others = re.findall(r"```python\n(.*?)```", MANUAL, re.S)
    exec(first, names)
    assert [name.split("/")[0] for name in names["paths"]] == names["predicted"].tolist()
    miniature.shrink(monkeypatch)
    for example in others:
        exec(example, names)
    np.testing.assert_array_equal(names["classifier"].predict(NEW), TRUTH)


class Linen(nn.Module):
    rate: float = 0.2

    @nn.compact
    def __call__(self, images, deterministic):
        x = nn.BatchNorm(use_running_average=deterministic, momentum=0.8)(nn.Dense(16)(images))
        return nn.Dropout(self.rate, deterministic=deterministic)(nn.relu(x)).reshape(len(x), -1, 16)


class Nnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.Sequential(
            nnx.Linear(3, 16, rngs=rngs),
            nnx.BatchNorm(16, momentum=0.8, rngs=rngs),
            nnx.relu,
            nnx.Dropout(0.2, rngs=rngs),
        )

    def __call__(self, images):
        return self.layers(images)


@pytest.mark.parametrize("module", [Linen, Nnx])
def test_any_flax_module_trains_and_loads_without_its_code(module, tmp_path, monkeypatch):
    miniature.shrink(monkeypatch)
    overrides = SMALL | {"optimizer.learning_rate": 0.03}
    own = Classifier(encoder=module(), overrides=overrides, workdir=tmp_path / "run").fit(*training_set())
    np.testing.assert_array_equal(own.predict(NEW), TRUTH)
    (means,) = (x for name, x in own.model_.weights.items() if "batch_stats" in name and "mean" in name)
    assert np.abs(means).max() > 0.01

    expected = own.predict_proba(NEW)
    monkeypatch.delattr(module, "__call__")
    loaded = Classifier.load(tmp_path / "run")
    loaded.save(tmp_path / "again")
    for model in (loaded, Classifier.load(tmp_path / "again")):
        np.testing.assert_array_equal(model.predict(NEW), TRUTH)
        np.testing.assert_allclose(model.predict_proba(NEW), expected, atol=1e-5)


def test_another_module_cannot_continue_a_run(tmp_path, monkeypatch):
    miniature.shrink(monkeypatch)
    own = Classifier(encoder=Linen(), overrides=SMALL | {"steps": 2}, workdir=tmp_path).fit(*training_set())
    with pytest.raises(InputError, match="the encoder"):
        own.set_params(encoder=Linen(rate=0.5)).fit(*training_set())


def test_saving_needs_no_file_that_training_read(home, tmp_path):
    reference = shutil.copy(home / "junk/0.png", tmp_path / "reference.png")
    overrides = SMALL | {"steps": 2, "cdmad.reference": str(reference)}
    own = Classifier(method="cdmad", encoder=home / "encoder", overrides=overrides).fit(*training_set())
    reference.unlink()
    own.save(tmp_path / "model")
    loaded = Classifier.load(tmp_path / "model")
    np.testing.assert_allclose(loaded.predict_proba(NEW), own.predict_proba(NEW), atol=1e-6)


def test_a_module_with_variables_can_be_frozen():
    variables = Linen().init(jax.random.key(0), np.zeros((1, 16, 16, 3)), True)
    own = Classifier(encoder=Linen(), encoder_variables=variables, overrides=SMALL).fit(*training_set())
    np.testing.assert_array_equal(own.predict(NEW), TRUTH)
    kept = own.model_.weights["frozen/params/own/Dense_0/kernel"]
    np.testing.assert_array_equal(kept, variables["params"]["Dense_0"]["kernel"])


@pytest.mark.parametrize(
    ("options", "data", "cause"),
    [
        ({}, (NEW / 255, TRUTH), "uint8"),
        ({}, (NEW.transpose(0, 3, 1, 2), TRUTH), "shape"),
        ({}, (NEW, TRUTH[:-1]), "9"),
        ({}, (NEW,), "labels"),
        ({}, ("labeled", TRUTH), "leave y out"),
        ({"overrides": {"stepz": 1}}, (NEW, TRUTH), "stepz"),
        ({"encoder": len}, (NEW, TRUTH), "Flax"),
        ({"encoder": Linen(), "encoder_variables": {"params": {}}}, (NEW, TRUTH), "is missing"),
    ],
)
def test_bad_input_is_refused_by_name(home, options, data, cause):
    with pytest.raises(InputError, match=cause):
        Classifier(**{"encoder": home / "encoder", "overrides": SMALL} | options).fit(*data)


def test_an_unreadable_image_is_never_given_a_label(fitted, home, tmp_path):
    (tmp_path / "broken.jpg").write_text("not a photo")
    with pytest.raises(InputError, match=r"broken\.jpg"):
        fitted.predict([home / "new/leaf/0.png", tmp_path / "broken.jpg"])
