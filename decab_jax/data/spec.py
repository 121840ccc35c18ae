"""The `data` section of a config."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from decab_jax.data.archives import OFFICIAL_ARCHIVES, Archive
from decab_jax.errors import InputError, require

_LONG_TAIL_FIELDS = (
    *("labeled_head", "labeled_imbalance", "class_order"),
    *("unlabeled_head", "unlabeled_imbalance", "unlabeled_reversed"),
)


@dataclass(frozen=True, kw_only=True)
class DataSpec:
    train: str = ""
    test: str = ""
    test_share: float = 0.2  # Of each class's labelled images, held out if `test` is empty.
    unlabeled: str = ""
    ood: str = ""
    ood_share: float = 1.0  # Of the images in `ood`.

    seed: int | None = 0  # None takes each class's images in the source's order.
    labeled_head: int = 0  # Labelled images in the largest class; 0 labels every image left over.
    labeled_imbalance: float = 1.0  # Largest class over smallest.
    unlabeled_head: int = 0
    unlabeled_imbalance: float | None = None  # None matches the labelled set; 1 is uniform.
    unlabeled_reversed: bool = False
    labeled_share: float = 0.0  # Of each class, with the rest as the pool; 0 goes by the two heads.
    validation_per_class: int = 0
    class_order: tuple[int, ...] = ()  # From head to tail; by default, by size in `train`.
    groups: tuple[int, ...] = ()  # How many head, medium and tail classes; by default, thirds.

    image_size: int = 0  # Crop and resize every image to this square; 0 leaves them as they are.
    mean: tuple[float, ...] = ()  # By default, measured on the training images.
    std: tuple[float, ...] = ()

    tfds_dir: str = ""  # By default, TFDS's own.
    archives: Mapping[str, Archive] = field(default_factory=OFFICIAL_ARCHIVES.copy)

    def __post_init__(self) -> None:
        if not self.train:
            raise InputError(
                "data.train must be set: give your labelled images with --config.data.train=FOLDER, "
                "which holds a folder for each class (or give a CSV, an .npz file or a TFDS name)"
            )
        require(0 <= self.test_share < 1, "data.test_share", self.test_share, "at least 0 and below 1")
        for name in ("labeled_head", "unlabeled_head", "validation_per_class", "image_size"):
            require(getattr(self, name) >= 0, f"data.{name}", getattr(self, name), "at least 0")
        for name in ("labeled_imbalance", "unlabeled_imbalance"):
            ratio = getattr(self, name)
            expected = "at least 1 (data.unlabeled_reversed turns the pool round)"
            require(ratio is None or ratio >= 1, f"data.{name}", ratio, expected)
        require(0 <= self.labeled_share <= 1, "data.labeled_share", self.labeled_share, "from 0 to 1")
        for name in _LONG_TAIL_FIELDS if self.labeled_share else ():
            value, default = getattr(self, name), getattr(DataSpec, name)
            require(value == default, f"data.{name}", value, f"{default} when data.labeled_share is set")
        has_a_head = self.labeled_head > 0 or self.labeled_imbalance == 1
        require(has_a_head, "data.labeled_imbalance", self.labeled_imbalance, "1 when data.labeled_head is 0")
        require(0 <= self.ood_share <= 1, "data.ood_share", self.ood_share, "from 0 to 1")
        require(self.seed is None or 0 <= self.seed < 2**32, "data.seed", self.seed, "from 0 to 2³² − 1")
        whole = all(isinstance(size, int) and size >= 0 for size in self.groups)
        require(whole and len(self.groups) in (0, 3), "data.groups", self.groups, "three numbers of classes")
        for name, lowest in (("mean", 0), ("std", 1e-3)):
            values = getattr(self, name)
            in_range = all(isinstance(value, int | float) and lowest <= value <= 1 for value in values)
            expected = f"three numbers from {lowest} to 1"
            require(in_range and len(values) in (0, 3), f"data.{name}", values, expected)
        for name, archive in self.archives.items():
            archive.check(name)
