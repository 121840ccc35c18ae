"""What every base and add-on promises, through the real trainer.

A method's checks are one test, so that they share its compiled programs however the tests are distributed.
"""

import dataclasses
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from miniature import Trainer, assert_trees_close, assert_trees_equal, on_host, quick_options, shrink

from decab_jax import experiment
from decab_jax.config import default_config
from decab_jax.config.settings import add_method
from decab_jax.data.dataset import load_dataset
from decab_jax.methods import PARTS, AddOn
from decab_jax.training import loop, pause, stepper
from decab_jax.training.checkpoints import Checkpoints
from decab_jax.training.state import restart

# As few as cover every part, since only one in a method may correct the pseudo-labels.
METHODS = [
    "supervised+la",
    "fixmatch+adsh+l2ac",
    "fixmatch+cdmad",
    "fixmatch+debiaspl+udal",
    "decab+lla",
    "mixmatch+crest+pda+la",
    "remixmatch+darp+crt",
    "freematch+cossl",
    "openmatch+daso+abc",
    "ccssl+acr",
    "simpro+saw",
    "balance",
]

STEPS = 26
COUNTS = (9, 12, 8, 11, 10)  # No other axis has 5 or 10 entries.
CLASSES, ABSENT = len(COUNTS), 2  # That class has no image in the pool.
SHUFFLE = np.array([3, 0, 4, 2, 1])  # Each class's new number.
FIELDS = {
    # Adam's first steps are the gradient's sign, which would magnify rounding where it is near zero.
    "optimizer.name": "sgd",
    "optimizer.learning_rate": 0.02,
    # Above chance, and within reach of an untrained network.
    **{f"{name}.threshold": 0.33 for name, part in PARTS.items() if hasattr(part, "threshold")},
    **{f"{name}.learning_rate": 0.002 for name, part in PARTS.items() if hasattr(part, "learning_rate")},
    **{f"{name}.every": 2 for name, part in PARTS.items() if hasattr(part, "every")},
    "cossl.start": 0.5,
    "mixmatch.ramp_steps": 2,
    "cossl.warmup": 0.2,
    "crest.generations": 3,
    "crt.share": 0.2,
    "darp.estimate": True,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gate(AddOn):
    """Refuses every pseudo-label while its memory is false, which takes no further compilation."""

    name = "gate"

    def init_memory(self, task):
        return jnp.bool(True)

    def select(self, step, weak, pseudo_labels):
        return pseudo_labels._replace(accepted=pseudo_labels.accepted & step.memory)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("five_classes"), np.random.default_rng(0)
    colours = rng.integers(50, 206, (CLASSES, 1, 1, 3))
    counts = {"train": COUNTS, "unlabeled": (7, 14, 0, 9, 8), "test": (3,) * CLASSES}
    for role, sizes in counts.items():
        labels = rng.permutation(np.repeat(np.arange(CLASSES), sizes))
        images = colours[labels] + rng.integers(-50, 50, (len(labels), 4, 4, 3))
        np.savez(folder / f"{role}.npz", image=images.astype(np.uint8), label=labels)
    return {role: str(folder / f"{role}.npz") for role in counts}


@pytest.fixture
def traces(monkeypatch):
    """Every program that a `Stepper` compiles."""
    recorded, jit = [], stepper._jit

    def recording_jit(function, mesh):
        def lower(*arguments):
            recorded.append(jit(function, mesh).trace(*arguments))
            return recorded[-1].lower()

        return types.SimpleNamespace(lower=lower)

    monkeypatch.setattr(stepper, "_jit", recording_jit)
    return recorded


def test_the_methods_cover_every_part():
    assert {name for method in METHODS for name in method.split("+")} == set(PARTS)


@pytest.mark.parametrize("method", METHODS)
def test_contract(method, files, traces, monkeypatch, tmp_path):
    shrink(monkeypatch)
    config = default_config()
    add_method(config, Gate)
    config.update(method=f"{method}+gate", steps=STEPS, labeled_batch=4, unlabeled_batch=8)
    config.data.update(files)
    config.update_from_flattened_dict(FIELDS)
    trainer = Trainer(config)

    states, totals = train(trainer, trainer.first_state())
    check_finite(states, totals)
    check_every_loss_counts(totals)
    check_each_program_is_compiled_once(trainer, traces)
    check_lowering_for_accelerators(traces)
    check_resuming(trainer, states, tmp_path)
    check_empty_mask(trainer, states[0])
    check_absent_class(trainer, states[0])
    check_devices(config, states, totals)
    check_class_order(config, trainer, states, totals, monkeypatch)


def train(trainer, state, edit=lambda state: state):
    """The state at every step from 0 to the last, and each step's totals."""
    states, totals = [state], []
    for _ in range(STEPS):
        after, total = trainer.advance(edit(states[-1]))
        assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, state)
        states.append(after)
        totals.append(total)
    return states, totals


def check_finite(states, totals):
    for step, outcome in enumerate(zip(states[1:], totals, strict=True)):
        leaves = jax.tree.leaves_with_path(outcome)
        broken = [jax.tree_util.keystr(path) for path, leaf in leaves if not np.isfinite(leaf).all()]
        assert not broken, f"step {step}"


def check_every_loss_counts(totals):
    idle = [name for name in totals[0].losses if max(abs(total.losses[name]) for total in totals) < 1e-5]
    assert not idle


def check_each_program_is_compiled_once(trainer, traces):
    timeline = trainer.method.timeline
    events = [event for step in range(STEPS) for event in timeline.events(step)]
    kinds = {(event.stage.start, event.part.name, event.ends_generation, event.restarts) for event in events}
    assert len(traces) == len(timeline.stages) + len(kinds)


def check_lowering_for_accelerators(traces):
    for traced in traces:
        program = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
        assert not re.search("callback|infeed|outfeed", program)


def check_resuming(trainer, states, folder):
    """From the first pause, and from the start and the inside of every stage of every generation."""
    made, timeline = trainer.experiment, trainer.method.timeline
    starts = {timeline.stage_end(step) for step in range(STEPS)}
    stops = {1, timeline.next_pause(0), *starts, *(start + 1 for start in starts)}
    checkpoints, blank = Checkpoints(folder), loop.blank_progress(trainer.learner, made.dataset, made.mesh)
    for stop in sorted(stop for stop in stops if stop < STEPS):
        checkpoints.save(blank._replace(state=states[stop]))
        checkpoints.wait()
        restored = loop.start(trainer.learner, made.dataset, 0, checkpoints.restore(blank), made.mesh).state
        assert_trees_equal(on_host(restored), states[stop])
        with jax.no_tracing():
            resumed = trainer.stepper.advance(restored, STEPS - stop).state
        assert_trees_equal(on_host(resumed), states[-1])
    assert_trees_equal(trainer.advance(states[0], STEPS)[0], states[-1])


def check_empty_mask(trainer, first):
    """The gate closes the base's mask, and heads of zeros close those that add-ons keep for themselves."""

    def undecided(state):
        state = edit_weights(state, lambda name, leaf: leaf * (CLASSES not in leaf.shape))
        return state._replace(memory=state.memory | {"gate": np.False_})

    states, totals = train(trainer, first, undecided)
    check_finite(states, totals)
    for state, total in zip(states[1:], totals, strict=True):
        _, accepted, *_ = total.counts
        assert state.memory["gate"] or not accepted.any()  # A restart opens the gate for a step.


def check_absent_class(trainer, first):
    """No batch has its label, every head gives it no probability, and its running means have died out."""
    is_absent = np.arange(CLASSES) == ABSENT

    def never_predicted(name, leaf):
        if name.endswith("['bias']") and leaf.shape == (CLASSES,):
            return np.where(is_absent, np.float32(-200), leaf)
        return leaf

    def forgotten(leaf):
        return np.where(is_absent, 0, leaf) if leaf.shape[-1:] == (CLASSES,) else leaf

    tables = {
        name: table._replace(labels=np.where(table.labels == ABSENT, 0, table.labels))
        for name, table in first.tables.items()
    }
    first = first._replace(tables=tables, memory=jax.tree.map(forgotten, first.memory))
    check_finite(*train(trainer, first, lambda state: edit_weights(state, never_predicted)))


def edit_weights(state, edit):
    weights, average = jax.tree.map_with_path(
        lambda path, leaf: edit(jax.tree_util.keystr(path), leaf), (state.weights, state.average)
    )
    return state._replace(weights=weights, average=average)


def check_devices(config, states, totals):
    four_states, four_totals = train(Trainer(config, devices=4), states[0])
    assert_trees_close((four_totals, four_states[-1]), (totals, states[-1]), rtol=1e-3, atol=1e-4)


def check_class_order(config, trainer, states, totals, monkeypatch):
    def load_shuffled(spec, given):
        dataset = load_dataset(spec)
        return dataclasses.replace(
            dataset, labels=SHUFFLE[dataset.labels], pool_truth=SHUFFLE[dataset.pool_truth]
        )

    def with_shuffled_weights(state):
        return edit_weights(state, lambda name, leaf: shuffled(leaf))

    monkeypatch.setattr(experiment, "load_dataset", load_shuffled)
    monkeypatch.setattr(pause, "restart", lambda *arguments: with_shuffled_weights(restart(*arguments)))
    other = Trainer(config)
    other_states, other_totals = train(other, with_shuffled_weights(other.first_state()))

    expected = jax.tree.map(shuffled, (totals, outcome(trainer, states[-1])))
    assert_trees_close((other_totals, outcome(other, other_states[-1])), expected, rtol=1e-3, atol=1e-4)


def outcome(trainer, state):
    """The weights, the predictions and the memory, but for its integers, which may be class numbers."""
    images = trainer.experiment.dataset.test_images
    predict = jax.jit(trainer.learner.predictor, compiler_options=quick_options())
    logits = predict(trainer.learner.snapshot(state), images)
    memory = jax.tree.map(lambda leaf: leaf if leaf.dtype == np.float32 else None, state.memory)
    return state.weights, state.average, np.array(logits), memory


def shuffled(array):
    """Renumbers the classes along every axis of K entries, or of two blocks of K."""
    order = np.argsort(SHUFFLE)
    orders = {CLASSES: order, 2 * CLASSES: np.concatenate([order, CLASSES + order])}
    for axis, size in enumerate(array.shape):
        if size in orders:
            array = array.take(orders[size], axis)
    return array
