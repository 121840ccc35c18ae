""".npz sources, and how sources become a data set."""

import subprocess
import sys

import numpy as np
import pytest

from decab_jax.data.dataset import OOD, UNKNOWN, load_dataset
from decab_jax.data.images import channel_statistics
from decab_jax.data.spec import DataSpec
from decab_jax.errors import InputError

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 4, 4, 3), np.uint8)
LABELS = np.array([0, 1, 2, 1, 0, 1])
CLEAN = {"image": IMAGES, "label": LABELS}


@pytest.fixture
def load(tmp_path):
    def load_sources(fields=None, **sources):
        paths = {}
        for role, arrays in ({"train": CLEAN, "test": CLEAN} | sources).items():
            paths[role] = str(tmp_path / f"{role}.npz")
            np.savez_compressed(paths[role], **arrays)
        return load_dataset(DataSpec(**paths, **(fields or {}), seed=None))

    return load_sources


def test_the_pool_follows_the_labelled_images_and_truth_stays_with_each_image(load):
    dataset = load(
        train={"image": IMAGES, "label": np.array([5, -1, 9, 5, 9, 9])},
        test={"image": IMAGES[:2], "label": np.array([9, 9])},
        unlabeled={"image": IMAGES[:2] // 2, "label": np.array([9, 7])},
        ood={"image": IMAGES[:1] // 4},
        fields={"labeled_head": 1, "unlabeled_head": 1},
    )
    assert dataset.class_names == ("5", "9")
    np.testing.assert_array_equal(
        dataset.images, [*IMAGES[[0, 2, 3, 4, 1]], *IMAGES[:2] // 2, IMAGES[0] // 4]
    )
    assert dataset.labels.tolist() == [0, 1]
    assert dataset.pool_truth.tolist() == [0, 1, UNKNOWN, 1, UNKNOWN, OOD]
    assert dataset.test_labels.tolist() == [1, 1]
    assert dataset.summary().splitlines()[3].split() == ["total", "2", "3", "0", "2"]


@pytest.mark.parametrize(
    "labels",
    [
        LABELS[:, None].astype(np.uint8),
        LABELS.astype(np.float32),
        LABELS + 1,
        np.array(["ant", "bee", "émeu"])[LABELS],
        np.array([b"ant", b"bee", b"cat"])[LABELS],
    ],
    ids=["column", "float", "from one", "text", "bytes"],
)
def test_labels_as_people_save_them_give_the_clean_data(load, labels):
    saved = {"image": np.asfortranarray(IMAGES), "label": labels}
    assert load(train=saved, test=saved).fingerprint() == load().fingerprint()


def test_minus_one_among_text_labels_means_unlabelled(load):
    labels = np.array(["ant", -1, "bee", "bee", -1, "ant"])
    dataset = load(train=CLEAN | {"label": labels}, test={"image": IMAGES[:1], "label": labels[:1]})
    assert (dataset.class_names, dataset.pool_truth.tolist()) == (("ant", "bee"), [UNKNOWN, UNKNOWN])


@pytest.mark.parametrize("grey", [IMAGES[..., 0], IMAGES[..., :1]])
def test_grey_images_become_rgb(load, grey):
    np.testing.assert_array_equal(load(test=CLEAN | {"image": grey}).test_images, IMAGES[..., [0, 0, 0]])


def test_image_size_crops_the_centre_and_resizes(load):
    wide = np.zeros((1, 8, 32, 3), np.uint8)
    wide[:, :, 8:24] = 200
    np.testing.assert_array_equal(load(ood={"image": wide}, fields={"image_size": 4}).images[-1], 200)


@pytest.mark.parametrize(
    ("role", "arrays", "message"),
    [
        ("train", {"x": IMAGES, "y": LABELS}, r"data.train .* no array named 'image', only \['x', 'y'\]"),
        ("test", {"image": IMAGES}, "data.test .* no 'label'"),
        ("train", CLEAN | {"image": IMAGES / 255}, "must be uint8"),
        ("train", CLEAN | {"image": IMAGES.transpose(0, 3, 1, 2)}, "must have shape"),
        ("train", CLEAN | {"label": LABELS[:5]}, "one entry for each of the 6"),
        ("train", CLEAN | {"label": np.eye(3)[LABELS]}, "one entry for each"),
        ("train", CLEAN | {"label": LABELS / 2}, "whole numbers"),
        ("train", CLEAN | {"label": LABELS.astype(object)}, "cannot be read"),
        ("train", CLEAN | {"label": LABELS * 0}, "at least two classes"),
        ("test", CLEAN | {"label": LABELS + 1}, r"labels that data.train lacks: \[3\]"),
        ("ood", {"image": IMAGES[:0]}, "no images"),
        ("ood", {"image": IMAGES[:, :2]}, "data.ood has 2×4 images .* data.image_size"),
    ],
)
def test_bad_arrays_are_refused_with_the_cause(load, role, arrays, message):
    with pytest.raises(InputError, match=message):
        load(**{role: arrays})


def test_a_truncated_file_is_refused(tmp_path):
    path = tmp_path / "cut.npz"
    np.savez(path, **CLEAN)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="cannot be read"):
        load_dataset(DataSpec(train=str(path), test=str(path)))


def test_channel_statistics_match_numpy():
    mean, std = channel_statistics(IMAGES)
    np.testing.assert_allclose(mean, IMAGES.mean((0, 1, 2)) / 255, atol=1e-4)
    np.testing.assert_allclose(std, IMAGES.std((0, 1, 2)) / 255, atol=1e-4)


def test_the_digits_keep_training_test_and_outlier_images_apart():
    dataset = load_dataset(DataSpec(train="sklearn_digits", test="sklearn_digits", ood="sklearn_digits"))
    assert dataset.class_names == tuple("0123456")
    assert len({image.tobytes() for image in (*dataset.images, *dataset.test_images)}) == 1797


def test_npz_sources_import_neither_tfds_nor_grain(sources):
    program = (
        "import sys, decab_jax.main\n"
        "from decab_jax.data.dataset import DataSpec, load_dataset\n"
        f"load_dataset(DataSpec(**{sources!r}))\n"
        "print([name for name in ('tensorflow_datasets', 'grain', 'tensorflow') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
