"""Runs a method on given network outputs, so that a test can work out the answer without a network."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from decab_jax.augment.views import Normalization
from decab_jax.methods.composition import Method
from decab_jax.methods.context import Batch, Pause, Step
from decab_jax.methods.task import Task


@dataclass
class ScriptedNetwork:
    """Its "images" are already features, and its heads are the given functions."""

    heads: dict
    passes: list = field(default_factory=list)
    modes: list = field(default_factory=list)

    def encode(self, *batches, train=True):
        self.modes.append("train" if train else "evaluate")
        self.passes.append([len(batch) for batch in batches])
        return tuple(batch if batch.ndim == 2 else batch.reshape(len(batch), -1) for batch in batches)

    def head(self, name, features):
        return self.heads[name](features)

    def classify(self, features):
        return self.head("classifier", features)


def make_task(counts, **fields):
    sizes = {"pool_size": 100, "steps": 1000, "labeled_batch": 8, "unlabeled_batch": 8}
    images = {
        "image_shape": (1, 1, 3),
        "feature_size": 3,
        "normalize": Normalization((0.5,) * 3, (0.25,) * 3),
    }
    return Task(class_counts=tuple(counts), **sizes | images | fields)


def make_method(base, *add_ons, counts, **fields):
    return Method(make_task(counts, **fields), base, add_ons)


def copies_of(network, **others):
    """`live`, `scored` and `teacher` are `network` with passes of their own, unless others are given."""
    networks = dict.fromkeys(("live", "scored", "teacher"), ScriptedNetwork(network.heads)) | others
    return SimpleNamespace(**{name: lambda copy=copy: copy for name, copy in networks.items()})


def _moment(method, network, stage, params=None, memory=None, step=999, generation=0, seed=0, copies=None):
    return {
        "task": stage.task,
        "network": network,
        "params": method.init_params(jax.random.key(0)) if params is None else params,
        "memory": method.init_memory() if memory is None else memory,
        "number": jnp.int32(step),
        "generation": jnp.int32(generation),
        "key": jax.random.key(seed),
        "copies": copies or copies_of(network),
    }


def run_step(method, network, batches, stage=-1, **moment):
    """`stage` is a place in the timeline; `params` and `memory` are by part."""
    stage = method.timeline.stages[stage]
    return method.loss(stage, Step(batches=batches, **_moment(method, network, stage, **moment)))


def run_loss(method, network, labeled, labels, weak, strong, **moment):
    rows = method.task.labeled_size + jnp.arange(len(weak))
    batches = {
        "labeled": Batch({"weak": (labeled,)}, jnp.asarray(labels), jnp.arange(len(labels))),
        "unlabeled": Batch({"weak": (weak,), "strong": strong}, -jnp.ones(len(weak)), rows),
    }
    return run_step(method, network, batches, **moment)


def make_pause(method, part, network, images=None, tables=None, stage=-1, **moment):
    """For `part.end_epoch` or `part.end_generation`. A survey reads the rows of `images`."""
    stage = method.timeline.stages[stage]
    pause = Pause(
        solo=stage.solo is not None,
        tables=tables,
        survey=lambda rows, kind, function: function(jnp.asarray(images)[rows]),
        **_moment(method, network, stage, **moment),
    )
    return method.own_view(part, pause)


def softmax(logits):
    exponentials = np.exp(np.asarray(logits, np.float64) - np.max(logits, axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)
