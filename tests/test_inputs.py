"""Images that are handed over directly."""

import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from decab_jax.data import parallel, stored
from decab_jax.data.dataset import UNKNOWN, load_dataset
from decab_jax.data.inputs import open_images, to_image_set
from decab_jax.data.npz import read_npz
from decab_jax.data.spec import DataSpec
from decab_jax.errors import InputError

IMAGES = np.random.default_rng(0).integers(0, 256, (5, 4, 8, 3), np.uint8)
PATHS, ROWS = [f"new/{row}.png" for row in range(5)], list("01234")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(stored, "CHUNK_BYTES", 100)  # Two images of 4×4.
    Path("new").mkdir()
    for path, image in zip(PATHS, IMAGES, strict=True):
        Image.fromarray(image).save(path)
    np.savez("new.npz", image=IMAGES)


def pixels(inputs):
    return np.concatenate([chunk.images for chunk in inputs])


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("new", [f"{row}.png" for row in range(5)]),
        (Path("new/0.png"), ["0.png"]),
        ("new.npz", ROWS),
        (PATHS, PATHS),
        (np.array(PATHS), PATHS),
        (IMAGES, ROWS),
        ([IMAGES[0], Image.fromarray(IMAGES[1]), IMAGES[2, :, 2:6]], ROWS[:3]),
    ],
)
def test_every_kind_of_source_gives_the_centres_quietly(source, names, capsys):
    inputs = open_images(source, 4, 4)
    assert list(inputs.names) == names
    for _ in range(2):
        np.testing.assert_array_equal(pixels(inputs), IMAGES[: len(names), :, 2:6])
    assert capsys.readouterr() == ("", "")
    assert not Path("cache").exists()


@pytest.mark.parametrize("size", [3, 6])
def test_resizing_is_the_same_on_every_route(size):
    expected = read_npz(Path("new.npz"), size).images
    for source in (PATHS, IMAGES, [Image.open(path) for path in PATHS]):
        np.testing.assert_array_equal(pixels(open_images(source, size, size)), expected)
        np.testing.assert_array_equal(stored.in_memory(to_image_set(source, None, size).images), expected)


def test_a_model_may_take_oblong_images_and_grey_ones_become_rgb():
    np.testing.assert_array_equal(pixels(open_images(IMAGES[..., :1], 4, 8)), IMAGES[..., [0, 0, 0]])
    np.testing.assert_array_equal(to_image_set(list(IMAGES[..., 0]), None, 0).images, IMAGES[..., [0, 0, 0]])


def test_an_unreadable_image_keeps_its_place():
    Path(PATHS[3]).write_bytes(b"")
    chunks = list(open_images("new", 4, 4))
    assert [chunk.errors for chunk in chunks] == [{}, {1: "the file is empty"}, {}]
    np.testing.assert_array_equal(chunks[1].images, [IMAGES[2, :, 2:6], np.zeros((4, 4, 3))])


def test_it_reads_only_a_little_ahead_and_leaves_no_threads(monkeypatch):
    decoded = []
    monkeypatch.setattr(parallel, "decode_file", lambda *_: decoded.append(1) or IMAGES[0, :, :4])
    chunks = iter(open_images(PATHS * 100, 4, 4))
    next(chunks)
    chunks.close()
    assert 2 <= len(decoded) < 50
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("decoding")]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (IMAGES / 255, "uint8, from 0 to 255"),
        (IMAGES.transpose(0, 3, 1, 2), "must have shape"),
        (IMAGES[0], "one colour image"),
        (IMAGES[:0], "no images"),
        ([], "no images"),
        ([IMAGES[0], IMAGES[1].astype(int)], "image 1: .*uint8"),
        ([None], "image 0: it must be a path"),
        (7, "not int"),
    ],
)
def test_bad_images_are_refused_at_once(source, message):
    with pytest.raises(InputError, match=message):
        open_images(source, 4, 4)
    with pytest.raises(InputError, match=message):
        to_image_set(source, None, 4)


def test_bad_paths_are_refused_at_once():
    Path("empty").mkdir()
    np.savez("floats.npz", image=IMAGES / 255)
    for source, message in {"empty": "no images", "nwe": "no such folder", "floats.npz": "uint8"}.items():
        with pytest.raises(InputError, match=f"^{source}: .*{message}"):
            open_images(source, 4, 4)


@pytest.mark.parametrize(
    "labels",
    [
        [10, 2, -1, 2, 10],
        np.array([[10.0], [2], [np.nan], [2], [10]], np.float32),
        ["10", "2", "-1", "2", "10"],
        np.array([np.int8(10), "2", None, b"2", 10.0], object),
    ],
)
def test_labels_of_any_type_name_the_same_classes(labels):
    given = {"train": to_image_set(IMAGES, labels, 0), "unlabeled": to_image_set(IMAGES[:1] // 2, None, 0)}
    dataset = load_dataset(DataSpec(train="5 images", seed=None), given)
    assert (dataset.class_names, dataset.labels.tolist()) == (("2", "10"), [0, 0, 1, 1])
    np.testing.assert_array_equal(dataset.images, [*IMAGES[[1, 3, 0, 4, 2]], IMAGES[0] // 2])
    assert dataset.pool_truth.tolist() == [UNKNOWN, UNKNOWN]


@pytest.mark.parametrize(
    ("labels", "message"),
    [([0, 1], "each of the 5 images"), (np.eye(5), "each of the 5"), ([0, 1, 2, 3, 0.5], "not 0.5")],
)
def test_bad_labels_are_refused(labels, message):
    with pytest.raises(InputError, match=message):
        to_image_set(IMAGES, labels, 0)


def test_an_unreadable_path_takes_its_label_with_it(capsys):
    found = to_image_set([PATHS[0], "gone.png", PATHS[2]], ["a", "a", "b"], 0)
    np.testing.assert_array_equal(stored.in_memory(found.images), IMAGES[[0, 2]])
    assert found.labels.tolist() == ["a", "b"]
    assert "gone.png: No such file" in capsys.readouterr().err


def test_mixed_sizes_need_a_size():
    with pytest.raises(InputError, match=r"image 1 is 4×4.*data\.image_size"):
        to_image_set([IMAGES[0], IMAGES[1, :, :4]], None, 0)
