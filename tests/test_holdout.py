"""The test set that is spared from the labelled images, and copies that would leak across it."""

import numpy as np
import pytest

from decab_jax.data.dataset import load_dataset
from decab_jax.data.inputs import to_image_set
from decab_jax.data.spec import DataSpec
from decab_jax.errors import InputError


def numbered(numbers):
    """Images that spell their numbers."""
    return np.asarray(numbers, "<u2").view(np.uint8).reshape(-1, 1, 2)


def numbers(images):
    return np.ascontiguousarray(images[..., 0]).view("<u2").ravel().tolist()


def load(labels, images=None, fields=None, **others):
    train = to_image_set(numbered(range(len(labels)) if images is None else images), labels, 0)
    given = {role: to_image_set(numbered(x), [0] * len(x), 0) for role, x in others.items()}
    return load_dataset(DataSpec(train="in memory", **(fields or {})), {"train": train, **given})


def test_each_class_spares_its_share_within_the_limits():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1, 2, 3, 4, -1], [700, 29, 10, 9, 1, 50]))
    dataset = load(labels)
    split = dataset.split
    assert dataset.class_counts(dataset.test_labels) == [100, 5, 2, 0, 0]
    assert sorted(np.concatenate([split.labeled, split.unlabeled, split.test])) == list(range(len(labels)))
    assert numbers(dataset.test_images) == split.test.tolist()
    assert dataset.test_labels.tolist() == labels[split.test].tolist()
    assert "107 labelled images held out" in dataset.summary()
    assert "Classes with no test image: 3, 4." in dataset.summary()


def test_the_seed_picks_it_whatever_else_is_cut():
    def held_out(**fields):
        return load(np.arange(200) % 2, fields={"test_share": 0.29} | fields).split.test.tolist()

    assert held_out(seed=1) == held_out(seed=1, labeled_head=5, validation_per_class=3) != held_out(seed=2)
    assert held_out(seed=None) == list(range(142, 200))


@pytest.mark.parametrize(("count", "share"), [(18, 0.2), (40, 0.0)])
def test_there_may_be_no_test_set(count, share):
    dataset = load(np.arange(count) % 2, fields={"test_share": share})
    assert (len(dataset.test_labels), dataset.test_images.shape, len(dataset.labels)) == (
        0,
        (0, 1, 2, 3),
        count,
    )
    assert "There is no test set" in dataset.summary()


def test_a_split_that_needs_the_held_out_images_says_so():
    with pytest.raises(InputError, match=r"besides the 4 held out by data\.test_share"):
        load(np.arange(40) % 2, fields={"labeled_head": 20})


@pytest.mark.parametrize("seed", range(5))
def test_no_copy_of_a_scored_image_is_trained_on(seed):
    images = np.array([*range(40), *range(20), *range(40)])
    labels = np.where(np.arange(100) < 60, images % 2, -1)
    fields = {"seed": seed, "validation_per_class": 2}
    dataset = load(labels, images, fields, unlabeled=range(45), ood=range(30, 50))
    test, validation = set(numbers(dataset.test_images)), set(numbers(dataset.validation_images))
    assert len(dataset.test_labels) >= 10
    assert len(validation - test) == 4
    assert set(numbers(dataset.images)) == set(range(50)) - test - validation
    dropped = 2 * len(test | validation) + len((test | validation) & set(range(30, 50)))
    assert len(dataset.pool_truth) == 40 + 45 + 20 - dropped
    assert f"identical to a test or validation image: {dropped} images." in dataset.summary()


def test_copies_that_only_the_user_can_settle_are_reported():
    dataset = load([0, 0, 1, 1], [1, 2, 2, 3], test=[1, 8, 9], unlabeled=[3, 9])
    assert (sorted(numbers(dataset.images)), len(dataset.split.test)) == ([1, 2, 2, 3, 3], 0)
    assert "holds copies of 1 image" in dataset.summary()
    assert "another class: 2 images." in dataset.summary()


def test_prepared_data_with_a_test_set_keeps_its_copies(tmp_path):
    np.savez(path := str(tmp_path / "all.npz"), image=numbered(range(20)), label=np.arange(20) % 2)
    assert len(load_dataset(DataSpec(train=path, test=path, unlabeled=path)).pool_truth) == 20
    assert len(load_dataset(DataSpec(train=path, unlabeled=path)).pool_truth) == 16
