"""What a base method and an add-on provide.

Both are frozen dataclasses of hyper-parameters with pure functions; each field is a config field. What
they learn (`params`) and remember (`memory`) lives in the training state, so a method has no code for
checkpoints or devices.
"""

import abc
import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from decab_jax.data.sampling import Table
from decab_jax.losses import PseudoLabels
from decab_jax.methods.context import (
    Changes,
    Context,
    Encoded,
    Forward,
    Outcome,
    Pause,
    PyTree,
    Step,
    Stream,
    Term,
)
from decab_jax.methods.fields import check_fields
from decab_jax.methods.task import Task

if TYPE_CHECKING:
    from decab_jax.methods.hooks import AddOns

# What a base makes and an add-on needs, and what either may correct for the imbalance.
PSEUDO_LABELS = "pseudo-labels"
STRONG_VIEWS = "strong views"
THRESHOLD_TESTS = "tests of pseudo-labels against one fixed threshold"
PREDICTIONS = "predictions"


class Solo(NamedTuple):
    """A stage in which one add-on trains alone. It joins the other parts only afterwards."""

    share: float  # Of the run's steps.
    after: float  # The share of the other steps that comes before it.
    # A trial trains the network, which then starts afresh. Otherwise only the add-on's `params` train.
    trial: bool = False
    epochs: int = 1


@dataclass(frozen=True, kw_only=True)
class Part:
    """What bases and add-ons have in common. Every default does nothing."""

    name: ClassVar[str]
    corrects: ClassVar[tuple[str, ...]] = ()  # Two parts may not correct the same thing.

    def __init_subclass__(cls) -> None:
        # The config reads the fields' types, which `from __future__ import annotations` leaves as text.
        cls.__annotations__ = inspect.get_annotations(cls, eval_str=True)

    def __post_init__(self) -> None:
        check_fields(self.name, self)

    @classmethod
    def defaults(cls, task: Task) -> dict[str, Any]:
        """Values for config fields, this part's or any other, that no flag or config file has set."""
        return {}

    def streams(self, task: Task) -> dict[str, Stream]:
        return {}

    def tables(self, task: Task, labels: jax.Array) -> dict[str, Table]:
        """What streams draw from at first, where that is not simply their source."""
        return {}

    def heads(self, task: Task) -> dict[str, nn.Module]:
        """Heads beside the classifier, trained and averaged with the network."""
        return {}

    def loss_weights(self) -> dict[str, float]:
        return {}

    def init_params(self, task: Task, key: jax.Array) -> PyTree:
        """Parameters that `optimizer` trains on the gradient of the total loss."""
        return None

    def optimizer(self) -> optax.GradientTransformation:
        return optax.set_to_zero()

    def averages_params(self) -> bool:
        """Whether prediction uses a moving average of the parameters, when the network's does."""
        return True

    def teacher_decay(self) -> float:
        """Of the moving average behind `copies.teacher` in a run that would otherwise keep none."""
        return 0.0

    def init_memory(self, task: Task) -> PyTree:
        return None

    def epoch(self, task: Task) -> int:
        """The steps between calls of `end_epoch`; 0 for none."""
        return 0

    def end_epoch(self, pause: Pause) -> Changes:
        return Changes(pause.memory)

    def adjust_prediction(self, context: Context, features: jax.Array, logits: jax.Array) -> jax.Array:
        """The test-time rule. `context` holds the averaged weights, where there is an average."""
        return logits

    def portable(self) -> Any:
        """What an export records: the same test-time rule, with no field that names a file."""
        return self

    def report(self, params: PyTree, memory: PyTree) -> dict[str, jax.Array]:
        """Values to log."""
        return {}


@dataclass(frozen=True, kw_only=True)
class Base(Part, abc.ABC):
    """Runs the network on the batches "labeled" and "unlabeled", and turns pseudo-labels into a loss."""

    makes: ClassVar[tuple[str, ...]] = (PSEUDO_LABELS, STRONG_VIEWS)

    @abc.abstractmethod
    def loss(self, step: Step, add_ons: "AddOns") -> tuple[Outcome, Forward]: ...


@dataclass(frozen=True, kw_only=True)
class AddOn(Part):
    """Changes a base at the points where the base consults `AddOns`, which come in the order below."""

    needs: ClassVar[tuple[str, ...]] = ()

    def refine(self, step: Step, features: jax.Array, logits: jax.Array) -> jax.Array:
        """The logits from which pseudo-labels are taken."""
        return logits

    def pool_prior(self, step: Step, assumed: jax.Array) -> jax.Array:
        """The pool's class distribution, for a base that aligns its pseudo-labels to it."""
        return assumed

    def revise(self, step: Step, weak: Encoded, probabilities: jax.Array) -> tuple[jax.Array, PyTree]:
        """The soft pseudo-labels once the base has aligned and sharpened them, and the memory from now on."""
        return probabilities, step.memory

    def select(self, step: Step, weak: Encoded, pseudo_labels: PseudoLabels) -> PseudoLabels:
        """Which images are accepted, and as what."""
        return pseudo_labels

    def labeled_scale(self, step: Step, labels: jax.Array) -> jax.Array:
        """(N,) factors for the labelled features on their way to the classifier."""
        return jnp.ones(len(labels))

    def unlabeled_scale(self, step: Step, probabilities: jax.Array) -> jax.Array:
        """(N,) factors for the strong views' features on their way to the classifier."""
        return jnp.ones(len(probabilities))

    def labeled_term(self, step: Step, term: Term) -> Term:
        return term

    def unlabeled_term(self, step: Step, term: Term) -> Term:
        return term

    def loss(self, step: Step, forward: Forward) -> Outcome:
        return Outcome({}, step.memory)

    def solo(self) -> Solo | None:
        return None

    def solo_loss(self, step: Step) -> tuple[jax.Array, PyTree]:
        """The whole loss during `solo`, and the memory."""
        raise NotImplementedError

    def count_generations(self) -> int:
        """How many times the other parts train from scratch, each time on an equal share of the steps."""
        return 1

    def end_generation(self, pause: Pause) -> Changes:
        """The tables and this part's memory are all that the next generation inherits."""
        return Changes(pause.memory)
