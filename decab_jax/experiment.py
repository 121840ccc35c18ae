"""Turns a config into data and a model that are ready to train."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from decab_jax.augment.stored import StoredViews
from decab_jax.augment.views import Normalization, make_views
from decab_jax.config.settings import OWN_ENCODER, Settings, resolve
from decab_jax.data.dataset import Dataset, load_dataset
from decab_jax.data.images import ImageSet, channel_statistics
from decab_jax.data.spec import DataSpec
from decab_jax.errors import InputError, require
from decab_jax.evaluation.metrics import class_groups
from decab_jax.evaluation.predictor import Predictor
from decab_jax.methods.composition import Method
from decab_jax.methods.interface import PSEUDO_LABELS
from decab_jax.methods.task import Task
from decab_jax.models.encoders import Encoder, load_encoder
from decab_jax.models.frozen import Embedded, embed
from decab_jax.models.inspection import Findings, inspect_encoder
from decab_jax.models.network import Network
from decab_jax.training import cluster, platforms
from decab_jax.training.features import Featurizer
from decab_jax.training.feeds import Feed, Resident, Streamed
from decab_jax.training.optimizer import make_optimizer
from decab_jax.training.sharding import make_mesh
from decab_jax.training.state import Learner
from decab_jax.training.stepper import Stepper


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment:
    settings: Settings
    dataset: Dataset
    encoder: Encoder
    encoder_fingerprint: str
    learner: Learner
    groups: dict[str, np.ndarray]  # The head, medium and tail classes.
    mesh: Mesh
    dtype: str  # Of the encoder's activations.

    @property
    def streams(self) -> bool:
        """Whether the images reach the devices a few batches at a time."""
        fits = math.prod(self.dataset.images.shape) <= platforms.room_for_images(self.mesh)
        wanted = {"auto": not fits, "always": True, "never": False}[self.settings.run.stream]
        return wanted and not self.settings.model.frozen

    @functools.cached_property
    def inputs(self) -> Dataset:
        """What the network is given: the data set, or its features if the encoder is frozen."""
        settings, task = self.settings, self.learner.predictor.method.task
        if not isinstance(views := self.learner.views, StoredViews):
            return self.dataset
        # A user's own module may change while its weights do not.
        identity = self.encoder.blueprint and f"{self.encoder_fingerprint} {self.dtype}"
        featurizer = Featurizer(self.encoder, identity or None, task, settings.augment, self.mesh)
        return featurizer.dataset(self.dataset, views, PSEUDO_LABELS in settings.base.makes)

    def feed(self) -> Feed:
        if self.streams:
            return Streamed(self.inputs, self.mesh, self.learner.predictor.method)
        return Resident(self.inputs, self.mesh)

    def stepper(self) -> Stepper:
        # Inside a loop, the gradient of Flax's own convolution is tens of times slower on a CPU.
        is_foreign = self.encoder.blueprint is None and not self.settings.model.frozen
        return Stepper(
            self.learner, self.mesh, self.feed(), self.settings.run.steps_per_call or int(is_foreign)
        )


def prepare(
    config: ConfigDict, devices: Sequence[jax.Device] | None = None, given: Mapping[str, ImageSet] = {}
) -> Experiment:
    """Checks the config, loads the data and builds the model, all without compiling.

    `given` takes the place of some of the sources.
    """
    on_cpu = (devices or platforms.local_devices())[0].platform == "cpu"
    settings = resolve(config, on_cpu=on_cpu)
    mesh, precision = _mesh(settings, devices), settings.run.precision
    dtype = platforms.default_precision(mesh) if precision == "auto" else precision
    encoder = config.get(OWN_ENCODER) or load_encoder(settings.model, np.dtype(dtype))
    is_sound = encoder.variables is not None or not settings.model.frozen
    require(is_sound, "model.frozen", True, "false unless the encoder is pretrained")

    dataset = load_dataset(settings.data, given)
    data = _with_statistics(settings.data, encoder, dataset)
    findings = inspect_encoder(encoder, dataset.images.shape[1:])
    make_task = functools.partial(_task, dataset, encoder, findings, Normalization(data.mean, data.std))
    # The schedule may depend on the data, and methods' defaults on the schedule.
    task = make_task(resolve(config, make_task(settings), on_cpu))
    settings = dataclasses.replace(resolve(config, task, on_cpu), data=data)
    _check_pool(settings, task)
    return Experiment(
        settings=settings,
        dataset=dataset,
        encoder=encoder,
        encoder_fingerprint=findings.fingerprint,
        learner=_learner(settings, task, encoder),
        groups=class_groups(task.class_counts, settings.data.groups),
        mesh=_mesh(settings, devices),
        dtype=dtype,
    )


def _task(
    dataset: Dataset, encoder: Encoder, findings: Findings, normalize: Normalization, settings: Settings
) -> Task:
    frozen = functools.partial(jax.jit(functools.partial(embed, encoder.module)), encoder.variables)
    return Task(
        class_counts=tuple(dataset.class_counts(dataset.labels)),
        pool_size=len(dataset.pool_truth),
        steps=settings.run.steps,
        labeled_batch=settings.run.labeled_batch,
        unlabeled_batch=settings.run.unlabeled_batch,
        image_shape=dataset.images.shape[1:],
        feature_size=findings.feature_size,
        normalize=normalize,
        embed=frozen if settings.model.frozen else None,
    )


def _mesh(settings: Settings, devices: Sequence[jax.Device] | None) -> Mesh:
    run = settings.run
    batches = {"labeled_batch": run.labeled_batch}
    if PSEUDO_LABELS in settings.base.makes:
        batches["unlabeled_batch"] = run.unlabeled_batch
    mesh = make_mesh(devices or platforms.default_devices(batches.values()))
    cluster.check_mesh(mesh)
    scale = run.batch_scale * mesh.size // math.gcd(mesh.size, *batches.values())
    for name, size in batches.items():
        expected = f"a multiple of the number of devices ({mesh.size}), as it is with batch_scale={scale}"
        require(size % mesh.size == 0, name, size, expected)
    return mesh


def _check_pool(settings: Settings, task: Task) -> None:
    if task.pool_size or PSEUDO_LABELS not in settings.base.makes:
        return
    run, stream = settings.run, settings.base.streams(task).get("unlabeled")
    # With photos, a pile is optional: the labelled images stand in for it.
    if run.table != "photos" or settings.add_ons or not stream or stream.source != "all":
        sources = "data.unlabeled, data.unlabeled_head or data.labeled_share"
        raise InputError(f"{run.method} needs unlabelled images: set {sources}")


def _with_statistics(data: DataSpec, encoder: Encoder, dataset: Dataset) -> DataSpec:
    mean, std = data.mean or encoder.mean, data.std or encoder.std
    if not (mean and std):
        measured = channel_statistics(dataset.images)
        mean, std = mean or measured[0], std or measured[1]
    return dataclasses.replace(data, mean=mean, std=std)


def _learner(settings: Settings, task: Task, encoder: Encoder) -> Learner:
    method, model = Method(task, settings.base, settings.add_ons), settings.model
    learner = Learner(
        predictor=Predictor(Network(encoder.module, method.heads()), method, task.normalize),
        views=functools.partial(make_views, spec=settings.augment, normalize=task.normalize),
        optimizer=make_optimizer(settings.optimizer, method.timeline.joint_steps),
        ema_decay=settings.run.ema_decay,
        pretrained=encoder.variables,
    )
    if not model.frozen:
        return learner
    return dataclasses.replace(
        learner,
        predictor=Predictor(Network(Embedded(), method.heads()), method, None),
        views=StoredViews(model.weak_views, model.strong_views),
        pretrained=None,
    )
