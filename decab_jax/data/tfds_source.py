"""Reads a TFDS image data set, preparing it first if need be."""

import itertools
from collections.abc import Iterator
from typing import Any

import filelock
import numpy as np
import tensorflow_datasets as tfds

from decab_jax.data.cache import collect
from decab_jax.data.images import Chunk, ImageSet, to_rgb
from decab_jax.data.spec import DataSpec
from decab_jax.data.tfds_builders import BUILDERS
from decab_jax.errors import InputError
from decab_jax.paths import is_remote, to_path

# In order of preference. A test set never falls back on the training images.
_DEFAULT_SPLITS = {
    "train": ("train",),
    "test": ("test",),
    "unlabeled": ("unlabelled", "train", "test"),
    "ood": ("test", "train"),
}
_RECORDS_PER_READ, _IMAGES_PER_CHUNK = 4096, 256


def read_tfds(source: str, role: str, spec: DataSpec) -> ImageSet:
    """`source` is NAME or NAME@SPLIT, in TFDS's notation for both: `decab_cifar10@test[:500]`."""
    name, _, split = source.partition("@")
    builder = _builder(name, spec)
    features = builder.info.features
    if not isinstance(features, tfds.features.FeaturesDict) or "image" not in features:
        raise InputError("it has no feature named 'image'")
    _prepare(builder)
    has_labels = "label" in features and isinstance(features["label"], tfds.features.ClassLabel)
    split = _checked_split(builder, split, role)

    prepared = (builder.data_path / "dataset_info.json").stat().mtime
    found = collect(
        f"{builder.data_dir} {split} {spec.image_size}",
        f"{prepared} {builder.info.dataset_size:d}",
        _chunks(_examples(builder, split), spec.image_size, has_labels),
    )
    return found._replace(label_names=tuple(features["label"].names) if has_labels else ())


def knows(name: str, tfds_dir: str) -> bool:
    """Whether TFDS has a builder of this name, or prepared data. It asks no server of its own."""
    if name in tfds.list_builders(with_community_datasets=False):
        return True
    folder = to_path(tfds_dir or tfds.core.constants.get_default_data_dir()) / name
    return folder.exists() and any(any(folder.glob(f"{x}/dataset_info.json")) for x in ("*", "*/*"))


def _chunks(examples: Iterator[dict[str, Any]], size: int, has_labels: bool) -> Iterator[Chunk]:
    decoded = ((to_rgb(example["image"][None], size)[0], example.get("label")) for example in examples)
    shapes: set[tuple[int, ...]] = set()
    while some := list(itertools.islice(decoded, _IMAGES_PER_CHUNK)):
        images, labels = zip(*some, strict=True)
        shapes.update(image.shape for image in images)
        if len(shapes) > 1:
            raise InputError("its images differ in size: set data.image_size")
        yield Chunk(np.stack(images), np.array(labels, np.int64) if has_labels else None)


def _builder(name: str, spec: DataSpec) -> tfds.core.DatasetBuilder:
    data_dir = str(to_path(spec.tfds_dir)) if spec.tfds_dir else None
    if name in BUILDERS:
        return BUILDERS[name](spec.archives[name], data_dir)
    try:
        return tfds.builder(name, data_dir=data_dir)
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        raise InputError(
            f"it is neither a folder, a file nor a TFDS data set (ours are {', '.join(BUILDERS)}): "
            + str(error).strip().partition("\n")[0]
        ) from error


def _prepare(builder: tfds.core.DatasetBuilder) -> None:
    if builder.data_path.exists() and builder.is_prepared():  # Alone, the second logs a warning.
        return
    root = to_path(builder.data_dir_root)
    if is_remote(root):
        raise InputError(f"it is not in {root}: prepare it in a local data.tfds_dir, and copy that there")
    try:
        root.mkdir(parents=True, exist_ok=True)
        # Processes that start together share a folder. TFDS looks again for what the first has prepared.
        with filelock.FileLock(root / ".lock"):
            builder.download_and_prepare(
                file_format="array_record",
                download_config=tfds.download.DownloadConfig(try_download_gcs=False),
            )
    except ImportError as error:
        raise InputError(
            f"preparing it needs {error.name or 'another package'}; "
            "most of TFDS's own data sets need decab_jax's `tensorflow` extra"
        ) from error


def _checked_split(builder: tfds.core.DatasetBuilder, split: str, role: str) -> str:
    splits = builder.info.splits
    split = split or next((name for name in _DEFAULT_SPLITS[role] if name in list(splits)), role)
    try:
        empty = splits[split].num_examples == 0
    except (KeyError, ValueError, AssertionError) as error:
        raise InputError(f"it has no split {split!r}: add @SPLIT, with one of {', '.join(splits)}") from error
    if empty:
        raise InputError(f"its split {split!r} has no images")
    return split


def _examples(builder: tfds.core.DatasetBuilder, split: str) -> Iterator[dict[str, Any]]:
    if builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
        yield from _tfrecord_examples(builder, split)
        return
    records = builder.as_data_source(split)
    for start in range(0, len(records), _RECORDS_PER_READ):
        yield from records.__getitems__(range(start, min(start + _RECORDS_PER_READ, len(records))))


def _tfrecord_examples(builder: tfds.core.DatasetBuilder, split: str) -> Iterator[dict[str, Any]]:
    """TFDS reads its default format only through TensorFlow; Grain does without."""
    import grain

    if is_remote(to_path(builder.data_dir)):
        raise InputError("Grain reads TFRecord files only from a disk: copy them to a local data.tfds_dir")
    for shard in builder.info.splits[split].file_instructions:
        records = grain.experimental.TFRecordIterDataset(shard.filename)
        for record in itertools.islice(records, shard.skip, shard.skip + shard.take):
            yield builder.info.features.deserialize_example_np(record)
