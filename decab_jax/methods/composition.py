"""A base and its add-ons as the one object that the trainer uses."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from decab_jax.data.sampling import Table, source_table
from decab_jax.losses import PseudoLabels
from decab_jax.methods.context import Context, PyTree, Step, Stream
from decab_jax.methods.hooks import AddOns
from decab_jax.methods.interface import AddOn, Base, Part
from decab_jax.methods.task import Task
from decab_jax.methods.timeline import Stage, Timeline
from decab_jax.models.heads import linear_head
from decab_jax.models.network import Network


class StepResult(NamedTuple):
    losses: dict[str, jax.Array]  # "loss", the weighted total, and its unweighted terms "loss_*".
    memory: dict[str, PyTree]
    pseudo_labels: PseudoLabels | None


@dataclass(frozen=True)
class Method:
    """Here `params` and `memory` map a part's name to its own, for the parts that have any."""

    task: Task
    base: Base
    add_ons: tuple[AddOn, ...] = ()

    @property
    def parts(self) -> tuple[Part, ...]:
        return (self.base, *self.add_ons)

    @functools.cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.task, self.base, self.add_ons)

    def streams(self) -> dict[str, Stream]:
        """Of every stage. The compiler drops those that a stage does not read."""
        return {name: stream for part in self.parts for name, stream in part.streams(self.task).items()}

    def tables(self, labels: jax.Array) -> dict[str, Table]:
        tables = {
            name: source_table(stream.source, labels, self.task.class_counts, self.task.pool_size)
            for name, stream in self.streams().items()
        }
        for part in self.parts:
            tables |= part.tables(self.task, labels)
        return tables

    def heads(self) -> dict[str, nn.Module]:
        extra = {name: head for part in self.parts for name, head in part.heads(self.task).items()}
        return {"classifier": linear_head(self.task.num_classes), **extra}

    def loss_names(self, *stages: Stage) -> list[str]:
        """Of those stages, or else of all."""
        terms = [
            f"loss_{name}"
            for stage in stages or self.timeline.stages
            for part in stage.parts
            for name in ([part.name] if stage.solo else part.loss_weights())
        ]
        return list(dict.fromkeys(["loss", *terms]))

    def init_params(self, key: jax.Array) -> dict[str, PyTree]:
        keyed = zip(self.parts, jax.random.split(key, len(self.parts)), strict=True)
        return _present({part.name: part.init_params(self.task, own_key) for part, own_key in keyed})

    def init_memory(self) -> dict[str, PyTree]:
        return _present({part.name: part.init_memory(self.task) for part in self.parts})

    def own_view(self, part: Part, moment: Any) -> Any:
        """From a `Step` or `Pause` that holds every part's parameters and memory."""
        return dataclasses.replace(
            moment,
            params=moment.params.get(part.name),
            memory=moment.memory.get(part.name),
            key=jax.random.fold_in(moment.key, self.parts.index(part)),
        )

    def loss(self, stage: Stage, step: Step) -> StepResult:
        """`step` holds every part's parameters and memory."""
        members = [(part, self.own_view(part, step)) for part in stage.parts if isinstance(part, AddOn)]
        if stage.solo:
            ((add_on, own),) = members
            loss, memory = add_on.solo_loss(own)
            new_memory = _present({**step.memory, add_on.name: memory})
            return StepResult({"loss": loss, f"loss_{add_on.name}": loss}, new_memory, None)

        add_ons = AddOns(members)
        base_outcome, forward = self.base.loss(self.own_view(self.base, step), add_ons)
        outcomes = [base_outcome, *(add_on.loss(own, forward) for add_on, own in add_ons.members)]
        losses, new_memory = {"loss": jnp.zeros(())}, dict(step.memory)
        for part, outcome in zip(stage.parts, outcomes, strict=True):
            new_memory[part.name] = outcome.memory
            for name, weight in part.loss_weights().items():
                losses[f"loss_{name}"] = outcome.losses[name]
                losses["loss"] += weight * outcome.losses[name]
        return StepResult(losses, _present(new_memory), forward.guess and forward.guess.pseudo_labels)

    def predict(
        self,
        network: Network,
        params: Mapping[str, PyTree],
        memory: Mapping[str, PyTree],
        features: jax.Array,
    ) -> jax.Array:
        """(N, K) logits for the encoder's features, after every part's test-time rule."""
        logits = network.classify(features)
        for part in self.parts:
            context = Context(
                task=self.task, network=network, params=params.get(part.name), memory=memory.get(part.name)
            )
            logits = part.adjust_prediction(context, features, logits)
        return logits

    def report(self, params: Mapping[str, PyTree], memory: Mapping[str, PyTree]) -> dict[str, jax.Array]:
        return {
            f"{part.name}_{name}": value
            for part in self.parts
            for name, value in part.report(params.get(part.name), memory.get(part.name)).items()
        }


def _present(by_part: dict[str, PyTree]) -> dict[str, PyTree]:
    return {name: tree for name, tree in by_part.items() if tree is not None}
