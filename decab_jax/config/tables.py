"""What differs from row to row and column to column of a table, beyond each method's own defaults."""

import math
from collections.abc import Collection
from typing import Any

from decab_jax.data.spec import DataSpec
from decab_jax.methods.cdmad import is_large
from decab_jax.methods.task import SHORT_RUN, Task

_STEPS = 250_000
_RECIPE_STEPS = 2800  # At which the rate and decay of our recipe were tuned.
# Stages that the papers run on top of the base's steps, by the field that holds their share.
_FURTHER_STEPS = {"crt.share": 10_000, "cossl.warmup": 5000, "darp.estimate_share": 40_000}


def lla_cell(parts: Collection[str], data: DataSpec, task: Task | None) -> dict[str, Any]:
    """Values for fields that nothing has set. The papers tell some methods whether the pool matches."""
    matches, debiased = _pool_matches(data), "lla" in parts or "cdmad" in parts
    staged = {*parts} - ({"darp"} if matches else set())
    further = {field: steps for field, steps in _FURTHER_STEPS.items() if field.partition(".")[0] in staged}
    total = _STEPS + sum(further.values())
    values: dict[str, Any] = {
        "steps": total,
        **{field: steps / total for field, steps in further.items()},
        "unlabeled_batch": 128 if "adsh" in parts else 64,
        "fixmatch.labeled_in_pool": "abc" not in parts,
        "crt.balance": "weighting",
        "darp.estimate": not matches,
        "l2ac.biased_pseudo_labels": matches,
    }
    if not matches:
        values["daso.blend_temperature"] = 0.3
    if "cdmad" in parts and "fixmatch" in parts:
        values |= {"labeled_batch": 32, "optimizer.learning_rate": 1.5e-3}
    if debiased and "remixmatch" in parts:
        values |= {
            "steps": 150_000,
            "unlabeled_batch": 128,
            "remixmatch.align": matches,
            "cdmad.warmup": 1 / 3,
        }
        if not matches:
            values["remixmatch.weak_labeled_weight"] = 1.0
        if task and is_large(task):
            values["optimizer.weight_decay"] = 0.02
    return values


def laptop_cell(parts: Collection[str]) -> dict[str, Any]:
    """For minutes on a CPU. Our recipe brings its own optimiser."""
    if "balance" in parts:
        return {"steps": _RECIPE_STEPS, "unlabeled_batch": 16}
    rates = {"optimizer.learning_rate": 0.01, "optimizer.weight_decay": 0.05}
    return {"steps": 4000, "unlabeled_batch": 32, **rates}


def recipe_cell(steps: int, optimizer: str | None) -> dict[str, Any]:
    """For `balance` from scratch, before any `batch_scale`. Muon's rates suit no other optimiser."""
    values = {"augment.shift": 0.0625 if steps < SHORT_RUN else 0.125}
    if optimizer not in (None, "muon"):
        return values
    # The weights then forget over the same share of any run.
    slowing = math.sqrt(min(1, _RECIPE_STEPS / steps))
    return values | {
        "optimizer.name": "muon",
        "optimizer.learning_rate": round(0.02 * slowing, 5),
        "optimizer.weight_decay": round(0.25 * slowing, 4),
    }


def _pool_matches(data: DataSpec) -> bool:
    same_ratio = data.unlabeled_imbalance in (None, data.labeled_imbalance)
    return same_ratio and not data.unlabeled_reversed and not data.unlabeled
