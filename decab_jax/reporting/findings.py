"""What went wrong in a run, in words."""

from collections.abc import Iterator, Sequence

import numpy as np

from decab_jax.data.notices import some
from decab_jax.evaluation.evidence import Evidence
from decab_jax.reporting.runs import Run

_EARLY = 0.1  # The share of a run in which few pseudo-labels are to be expected.


def findings(run: Run, evidence: Evidence | None) -> list[str]:
    names = run.record["class_names"]
    return [*_of_pseudo_labels(run, names), *_of_predictions(run, evidence, names)]


def _of_pseudo_labels(run: Run, names: Sequence[str]) -> Iterator[str]:
    # Each of CReST's generations starts from scratch.
    generations = run.fields.get("crest.generations", 1)
    length = run.fields["steps"] // generations
    start = min(max(run.step - 1, 0) // length, generations - 1) * length
    lines = [line for line in run.lines("train") if "acceptance" in line and line["step"] > start]
    if not lines or run.step - start < _EARLY * length:
        return
    recent = lines[-max(1, len(lines) // 10) :]
    rate, peak = np.mean([line["acceptance"] for line in recent]), max(line["acceptance"] for line in lines)
    accepted = np.sum([line["accepted_per_class"] for line in recent], axis=0)
    if peak < 1:
        yield "Pseudo-labelling has not started: under 1% of the pool has ever been accepted."
        return
    if rate < max(1, peak / 10):
        yield f"Pseudo-labelling has collapsed: {rate:.1f}% of the pool is accepted, and {peak:.1f}% was."
        return
    top, share = int(accepted.argmax()), accepted.max() / accepted.sum()
    labeled = run.counts["labeled_counts"] if run.counts else [1] * len(names)
    # A class may well be most of the pool, if it is most of the labels.
    if 1 - share < min(0.1, (1 - labeled[top] / sum(labeled)) / 3):
        yield f"Pseudo-labelling has collapsed onto one class: {names[top]} gets {share:.0%} of them."
    elif starved := [names[k] for k in np.flatnonzero(accepted == 0).tolist()]:
        yield f"No pseudo-label was accepted lately for: {some(starved)}."
    precision, outliers = (recent[-1][key] for key in ("precision", "ood_accepted"))
    # With outliers alone to check, the precision is zero whatever the pseudo-labels are.
    if precision is not None and precision < 50 and run.counts and any(run.counts["unlabeled_counts"]):
        yield f"Most accepted pseudo-labels are wrong: {precision:.0f}% are right."
    if outliers is not None and outliers > 25:
        yield f"{outliers:.0f}% of the known outliers are accepted as some class."


def _of_predictions(run: Run, evidence: Evidence | None, names: Sequence[str]) -> Iterator[str]:
    never: list[int] = []
    if evidence:
        held_out, pool = evidence.held_out, evidence.pool
        # A class that the held-out images lack can only show in the pool.
        where = [held_out if k in held_out.truth else pool for k in range(len(names))]
        never = [k for k, judged in enumerate(where) if len(judged.rows) and k not in judged.predicted]
    if never:
        yield f"Never predicted: {some([names[k] for k in never])}. Label more, or correct for the long tail."
    recalls = run.scores.get("per_class", [])
    if missed := [names[k] for k, recall in enumerate(recalls) if recall == 0 and k not in never]:
        yield f"Never predicted correctly: {some(missed)}."
    if untested := [names[k] for k, recall in enumerate(recalls) if recall is None]:
        yield f"The scores say nothing of classes with no held-out image: {some(untested)}."
