"""The methods by name. A name is a base followed by add-ons: `decab`, `remixmatch+darp+crt`."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from decab_jax.errors import InputError
from decab_jax.methods.abc import ABC
from decab_jax.methods.acr import ACR
from decab_jax.methods.adsh import Adsh
from decab_jax.methods.balance import Balance
from decab_jax.methods.ccssl import CCSSL
from decab_jax.methods.cdmad import CDMAD
from decab_jax.methods.context import Changes, Forward, Outcome, Pause, Step, Stream, Term
from decab_jax.methods.cossl import CoSSL
from decab_jax.methods.crest import CReST
from decab_jax.methods.crt import CRT
from decab_jax.methods.darp import DARP
from decab_jax.methods.daso import DASO
from decab_jax.methods.debiaspl import DebiasPL
from decab_jax.methods.decab import DeCAB
from decab_jax.methods.fixmatch import FixMatch
from decab_jax.methods.freematch import FreeMatch
from decab_jax.methods.hooks import AddOns
from decab_jax.methods.interface import PREDICTIONS, PSEUDO_LABELS, AddOn, Base, Part
from decab_jax.methods.l2ac import L2AC
from decab_jax.methods.la import LogitAdjustment
from decab_jax.methods.lla import LLA
from decab_jax.methods.mixmatch import MixMatch
from decab_jax.methods.openmatch import OpenMatch
from decab_jax.methods.pda import PDA
from decab_jax.methods.remixmatch import ReMixMatch
from decab_jax.methods.saw import SAW
from decab_jax.methods.simpro import SimPro
from decab_jax.methods.supervised import Supervised
from decab_jax.methods.task import Task
from decab_jax.methods.udal import UDAL

__all__ = ["PARTS", "PREDICTIONS", "PSEUDO_LABELS", "AddOn", "AddOns", "Base", "Changes", "Forward"]
__all__ += ["Outcome", "Pause", "Step", "Stream", "Task", "Term", "parse_method"]

PARTS: dict[str, type[Part]] = {
    part.name: part
    for part in (
        *(Supervised, FixMatch, DeCAB, MixMatch, ReMixMatch, FreeMatch, OpenMatch, CCSSL, SimPro, Balance),
        *(LLA, LogitAdjustment, CRT, DARP, CReST, PDA, DASO, ABC, CoSSL),
        *(SAW, UDAL, L2AC, Adsh, DebiasPL, ACR, CDMAD),
    )
}


def parse_method(name: str, known: Mapping[str, type[Part]] = PARTS) -> tuple[type[Base], list[type[AddOn]]]:
    """A name that starts with an add-on has FixMatch as its base."""
    bases = {key: part for key, part in known.items() if issubclass(part, Base)}
    add_ons = {key: part for key, part in known.items() if issubclass(part, AddOn)}
    names = name.split("+")
    base_name, *add_on_names = names if names[0] in bases else [FixMatch.name, *names]
    if not set(add_on_names) <= set(add_ons):
        hint = ". CReST+ is crest+pda" if ("crest", "") in itertools.pairwise(names) else ""
        raise InputError(
            f"method {name!r} is unknown: give a base ({', '.join(bases)}), "
            f"then any add-ons (+{', +'.join(add_ons)}){hint}"
        )
    if len(set(add_on_names)) < len(add_on_names):
        raise InputError(f"method {name!r} repeats an add-on")
    base, chosen = bases[base_name], [add_ons[add_on] for add_on in add_on_names]
    if reason := next(_objections(base, chosen), None):
        raise InputError(f"method {name!r} is refused: {reason}")
    return base, chosen


def _objections(base: type[Base], add_ons: Sequence[type[AddOn]]) -> Iterator[str]:
    for add_on in add_ons:
        for need in add_on.needs:
            if need not in base.makes:
                yield f"{add_on.name} needs {need}, and {base.name} makes none"
    parts: list[Any] = [base, *add_ons]
    for first, second in itertools.combinations(parts, 2):
        for shared in first.corrects:
            if shared in second.corrects:
                yield f"{first.name} and {second.name} would correct the {shared} for the imbalance twice"
