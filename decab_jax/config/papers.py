"""The cells of the papers' tables, with the balanced accuracies that those papers give for them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple


class Cell(NamedTuple):
    config: str
    method: str
    fields: tuple[str, ...] = ()  # FIELD=VALUE
    published: float | None = None


class Table(NamedTuple):
    source: str
    seeds: tuple[int, ...]  # As many as the paper has runs.
    cells: tuple[Cell, ...]


Column = tuple[str, ...]  # A config, and then its fields.


def _grid(
    columns: Sequence[Column], rows: Sequence[str], published: Mapping[str, Sequence]
) -> Iterator[Cell]:
    for place, (config, *fields) in enumerate(columns):
        for method in rows:
            yield Cell(
                config, method, tuple(fields), published[method][place] if method in published else None
            )


def _decab(dataset: str, published: Mapping[str, Sequence]) -> Table:
    columns = [(f"{dataset}_tin",), (f"{dataset}_lsun",)]
    return Table("DeCAB, Tables 1 and 2", (7,), tuple(_grid(columns, [*published, "supervised"], published)))


def _ablation(published: Mapping[str, float]) -> Table:
    cells = [
        Cell(
            "cifar10_tin",
            "decab",
            tuple(f"decab.{x}=false" for x in ("cat", "ssr", "ppr") if x not in kept),
            figure,
        )
        for kept, figure in published.items()
    ]
    return Table("DeCAB, Table 3", (7,), (Cell("cifar10_tin", "fixmatch", (), 71.32), *cells))


_ON_BOTH = (
    "lla cdmad darp darp+la darp+crt crest crest+la crest+pda crest+pda+la abc cossl saw saw+la saw+crt"
)
_LLA_ROWS = (
    *(f"{base}+{x}" for x in (*_ON_BOTH.split(), "daso", "daso+la") for base in ("fixmatch", "remixmatch")),
    *(f"fixmatch+{x}" for x in ("adsh", "debiaspl", "udal", "l2ac", "acr")),
    *(f"freematch+{x}" for x in ("lla", "cossl", "saw+crt")),
    *("fixmatch", "remixmatch", "freematch", "supervised", "supervised+crt"),
)


def _lla(config: str, field: str, values: Sequence[int], published: Mapping[str, Sequence]) -> Table:
    columns = [(config, f"data.{field}={value}") for value in values]
    return Table("LLA's supplement", (0, 1, 2), tuple(_grid(columns, _LLA_ROWS, published)))


# fmt: off
TABLES = {
    "decab-cifar10": _decab("cifar10", {
        "decab": (75.41, 73.19), "fixmatch": (71.32, 71.14), "fixmatch+daso": (73.51, 71.94),
        "fixmatch+crest": (70.07, 68.48), "mixmatch": (65.23, 63.24), "openmatch": (65.17, 63.59),
    }),
    "decab-cifar100": _decab("cifar100", {
        "decab": (36.66, 37.22), "fixmatch": (35.21, 35.81), "fixmatch+daso": (36.87, 36.82),
        "fixmatch+crest": (30.53, 31.94), "mixmatch": (31.63, 30.86), "openmatch": (32.62, 32.55),
    }),
    "decab-ablation": _ablation({
        "cat ssr ppr": 75.41, "": 72.02, "cat": 73.90, "ssr": 70.85, "ppr": 72.17, "cat ssr": 71.48,
        "cat ppr": 72.37,
    }),
    "lla-cifar10": _lla("cifar10_lla", "labeled_imbalance", (50, 100, 150), {
        "fixmatch+lla": (88.1, 84.8, 82.2), "remixmatch+lla": (89.0, 85.8, 83.2),
        "freematch+lla": (None, 85.1, None), "fixmatch+debiaspl": (None, 80.6, None),
        "fixmatch+udal": (None, 81.4, None), "fixmatch+l2ac": (None, 82.1, None),
        "fixmatch+acr": (None, 81.8, None),
    }),
    "lla-mismatch": _lla("cifar10_lla", "unlabeled_imbalance", (1, 50, 150), {
        "fixmatch+lla": (88.6, 86.0, 83.2), "remixmatch+lla": (90.4, 87.2, 83.8),
        "freematch+lla": (89.5, None, None), "fixmatch": (70.2, None, None),
        "remixmatch": (65.4, None, None), "fixmatch+saw": (81.2, None, None),
        "fixmatch+saw+crt": (84.6, None, None), "remixmatch+saw+crt": (88.8, None, None),
        "fixmatch+l2ac": (88.1, None, None), "fixmatch+acr": (85.6, None, None),
    }),
    "lla-cifar100": _lla("cifar100_lla", "labeled_imbalance", (20, 50, 100), {
        "fixmatch+lla": (54.7, 49.2, 44.5), "remixmatch+lla": (57.0, 50.9, 45.7),
        "fixmatch+debiaspl": (52.5, 46.2, 41.0), "fixmatch+udal": (53.6, 48.0, 43.7),
        "fixmatch+l2ac": (52.6, 45.9, 40.7), "fixmatch+acr": (52.2, 46.0, 41.1),
    }),
    "lla-stl10": _lla("stl10_lla", "labeled_imbalance", (10, 20), {
        "fixmatch+lla": (82.6, 79.5), "remixmatch+lla": (84.0, 82.1),
    }),
    "lla-imagenet127": _lla("imagenet127_lla", "image_size", (32, 64), {}),
}
# fmt: on
