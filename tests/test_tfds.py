"""The real download-and-prepare code, against archives served on loopback."""

import hashlib
import importlib.util
import io
import struct
import sys

import numpy as np
import pytest
import stand_ins
import tensorflow_datasets as tfds
from PIL import Image
from tensorboardX.record_writer import masked_crc32c
from tensorflow_datasets.core.utils.lazy_imports_utils import tensorflow as tf

from decab_jax.data.archives import Archive
from decab_jax.data.dataset import load_dataset
from decab_jax.data.sources import read_source
from decab_jax.data.spec import DataSpec
from decab_jax.errors import InputError

RNG = np.random.default_rng(0)
OUTLIERS = RNG.integers(0, 256, (12, 32, 32, 3), np.uint8)


def labelled(classes, per_class):
    labels = RNG.permutation(np.arange(classes).repeat(per_class))
    return {"image": RNG.integers(0, 256, (len(labels), 32, 32, 3), np.uint8), "label": labels}


@pytest.fixture
def publish(tmp_path):
    (tmp_path / "served").mkdir()
    with stand_ins.serve(tmp_path / "served") as address:
        yield lambda name, files: Archive(
            f"{address}/{name}", stand_ins.write_tar(tmp_path / "served" / name, files)
        )


@pytest.fixture
def read(tmp_path):
    def read_one(source, role="ood", archive=None, **fields):
        # Only the given address is known, so that no test can reach an official one.
        archives = {source.partition("@")[0]: archive} if archive else {}
        sources = {"train": "unused", "test": "unused", role: source}
        return read_source(
            DataSpec(**sources, tfds_dir=str(tmp_path / "tfds"), archives=archives, **fields), role
        )

    return read_one


@pytest.mark.parametrize(
    ("classes", "layout"), [(10, stand_ins.cifar10_files), (100, stand_ins.cifar100_files)]
)
def test_cifar_through_tfds_equals_the_npz_source(publish, tmp_path, classes, layout):
    name, names = f"decab_cifar{classes}", [f"class_{k}" for k in range(classes)]
    arrays = {"train": labelled(classes, 8), "test": labelled(classes, 1), "ood": {"image": OUTLIERS}}
    archives = {
        name: publish("cifar.tar.gz", layout(arrays["train"], arrays["test"], names)),
        "decab_lsun_resize": publish("lsun.tar.gz", stand_ins.outlier_files("LSUN_resize", OUTLIERS, "png")),
    }
    for role, contents in arrays.items():
        np.savez(tmp_path / f"{role}.npz", **contents)
    split = {"labeled_head": 3, "unlabeled_head": 4, "labeled_imbalance": 2, "validation_per_class": 1}
    expected = load_dataset(DataSpec(**{role: str(tmp_path / f"{role}.npz") for role in arrays}, **split))
    spec = DataSpec(
        train=name, test=name, ood="decab_lsun_resize", tfds_dir=str(tmp_path), archives=archives, **split
    )

    for _ in ("downloaded", "already prepared"):
        dataset = load_dataset(spec)
        np.testing.assert_array_equal(dataset.images, expected.images)
        assert dataset.fingerprint() == expected.fingerprint()
        assert dataset.class_names == tuple(names)
        for archive in list(tmp_path.rglob("*.tar.gz")):
            archive.unlink()
    assert "tensorflow" not in sys.modules


def test_a_set_larger_than_tfds_would_hold_in_memory_needs_no_tensorflow(publish, read, monkeypatch):
    monkeypatch.setattr("tensorflow_datasets.core.shuffle.MAX_MEM_BUFFER_SIZE", 100)
    archive = publish("lsun.tar.gz", stand_ins.outlier_files("LSUN_resize", OUTLIERS, "png"))
    np.testing.assert_array_equal(read("decab_lsun_resize", archive=archive).images, OUTLIERS)


@pytest.mark.parametrize(
    ("name", "folder"), [("decab_lsun_resize", "LSUN_resize"), ("decab_imagenet_resize", "Imagenet_resize")]
)
def test_outliers_are_decoded_in_numeric_order_under_an_md5_sum(publish, read, tmp_path, name, folder):
    files = stand_ins.outlier_files(folder, OUTLIERS)
    url = publish("a.tar.gz", files | {f"{folder}/._0.jpg": b"macOS metadata"}).url
    archive = Archive(
        f"{url}?dl=1", f"md5:{hashlib.md5((tmp_path / 'served/a.tar.gz').read_bytes()).hexdigest()}"
    )
    expected = [np.asarray(Image.open(io.BytesIO(files[f"{folder}/{folder}/{n}.jpg"]))) for n in range(12)]
    np.testing.assert_array_equal(read(name, archive=archive).images, expected)
    np.testing.assert_array_equal(read(f"{name}@test[2:5]", archive=archive).images, expected[2:5])


def test_another_data_sets_labels_are_not_taken_for_ours(publish, tmp_path):
    archives = {}
    for classes, layout in ((10, stand_ins.cifar10_files), (100, stand_ins.cifar100_files)):
        files = layout(
            labelled(classes, 1), labelled(classes, 1), [f"{k}_of_{classes}" for k in range(classes)]
        )
        archives[f"decab_cifar{classes}"] = publish(f"{classes}.tar.gz", files)
    places = {"tfds_dir": str(tmp_path), "archives": archives}

    pooled = DataSpec(train="decab_cifar10", test="decab_cifar10", unlabeled="decab_cifar100", **places)
    assert load_dataset(pooled).counts()["unknown_count"] == 100
    with pytest.raises(InputError, match="name different classes"):
        load_dataset(DataSpec(train="decab_cifar100", test="decab_cifar10", **places))


def test_a_stand_in_is_never_mistaken_for_another_archive(publish, read):
    for images in (OUTLIERS[:3], OUTLIERS[3:]):
        archive = publish("same_name.tar.gz", stand_ins.outlier_files("LSUN_resize", images, "png"))
        np.testing.assert_array_equal(read("decab_lsun_resize", archive=archive).images, images)


@pytest.mark.parametrize("fault", ["missing", "wrong contents", "no server"])
def test_a_failed_download_says_where_to_put_the_file_and_that_works(publish, read, tmp_path, fault):
    archive = publish("a.tar.gz", stand_ins.outlier_files("LSUN_resize", OUTLIERS, "png"))
    good = (tmp_path / "served/a.tar.gz").rename(tmp_path / "good")
    if fault == "wrong contents":
        (tmp_path / "served/a.tar.gz").write_text("<html>Sign in</html>")
    if fault == "no server":
        with stand_ins.serve(tmp_path) as closed_afterwards:
            archive = Archive(f"{closed_afterwards}/a.tar.gz", archive.checksum)

    by_hand = tmp_path / "tfds/downloads/manual/LSUN_resize.tar.gz"
    with pytest.raises(InputError) as refusal:
        read("decab_lsun_resize", archive=archive)
    assert archive.url in str(refusal.value)
    assert str(by_hand) in str(refusal.value)

    by_hand.write_text("another file")
    with pytest.raises(InputError, match="has checksum sha256:"):
        read("decab_lsun_resize", archive=archive)
    good.replace(by_hand)
    np.testing.assert_array_equal(read("decab_lsun_resize", archive=archive).images, OUTLIERS)


def test_an_archive_in_another_layout_is_refused(publish, read):
    with pytest.raises(InputError, match="not laid out as the official archive"):
        read("decab_cifar10", "train", publish("python.tar.gz", {"cifar-10-batches-py/data_batch_1": b""}))


PICTURES = [np.full((size, size, 1), 10 * size, np.uint8) for size in (6, 6, 9)]


class OtherPictures(tfds.core.GeneratorBasedBuilder):
    """Like a stock data set: encoded grey images of several sizes, and no test split."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(None, None, 1)),
            "label": tfds.features.ClassLabel(names="abc"),
        }
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
        )

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for label, picture in enumerate(PICTURES):
            encoded = io.BytesIO()
            Image.fromarray(picture[..., 0]).save(encoded, "PNG")
            yield label, {"image": encoded.getvalue(), "label": label}


class NeedsTensorflow(OtherPictures):
    def _split_generators(self, dl_manager):
        return tf.io.gfile.listdir(".")


def rewrite_as_tfrecord(builder):
    """TFDS writes this format only with TensorFlow."""
    (shard,) = builder.data_path.glob("*.array_record-*")
    records = builder.as_data_source("train", deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES)
    with (shard.parent / shard.name.replace("array_record", "tfrecord")).open("wb") as file:
        for record in records:
            for piece in (struct.pack("<Q", len(record)), record):
                file.write(piece + struct.pack("<I", masked_crc32c(piece)))
    shard.unlink()
    info = builder.data_path / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))


@pytest.mark.parametrize("state", ["unprepared", "array_record", "tfrecord"])
def test_other_data_sets_are_readable(read, tmp_path, state):
    if state != "unprepared":
        builder = OtherPictures(data_dir=tmp_path / "tfds", file_format="array_record")
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    if state == "tfrecord":
        rewrite_as_tfrecord(builder)

    found = read("other_pictures", "train", image_size=4)
    np.testing.assert_array_equal(found.images, [np.full((4, 4, 3), value) for value in (60, 60, 90)])
    assert (found.labels.tolist(), found.label_names) == ([0, 1, 2], ("a", "b", "c"))
    assert read("other_pictures@train[1:2]", "test").labels.tolist() == [1]
    with pytest.raises(InputError, match=r"data\.image_size"):
        read("other_pictures", "train")
    with pytest.raises(InputError, match="no split 'test'"):
        read("other_pictures", "test")


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is not None, reason="TensorFlow is installed")
def test_a_builder_that_needs_tensorflow_names_the_extra(read):
    with pytest.raises(InputError, match="`tensorflow` extra"):
        read("needs_tensorflow")


@pytest.mark.parametrize("name", ["no_such_set", "../photos/"])
def test_unknown_names_are_refused(read, name):
    with pytest.raises(InputError, match=r"no such folder|neither a folder"):
        read(name)
