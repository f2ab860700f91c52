"""Expand process lines into subprocesses."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from jaxdip.errors import ProcessError
from jaxdip.models.loader import load_model
from jaxdip.models.model import Model
from jaxdip.models.standard_model import OPTIONAL_YUKAWAS, build_default_model, is_default_model
from jaxdip.processes.chains import expand_chain
from jaxdip.processes.grouping import list_candidates
from jaxdip.processes.orders import UNLIMITED, WEIGHTED, OrderConstraint
from jaxdip.processes.parser import parse_process
from jaxdip.processes.particle_names import Definitions
from jaxdip.processes.spec import Filters, ProcessSpec
from jaxdip.processes.subprocess import Flavours as Flavours
from jaxdip.processes.subprocess import Subprocess as Subprocess

MAX_PROCESS_LINES = 200
_SUGGESTED_MODELS = ("heft", "sm-ckm_no_b_mass", "sm-lepton_masses", "sm-full")
_MAX_LEGS_FOR_SUGGESTION = 6


def _expand_line(spec: ProcessSpec, model: Model, merge_proportional: bool) -> list[Subprocess]:
    if len(spec.beams) == 1 and not (spec.constraints or spec.decays or is_default_model(model)):
        # As in MadGraph, a decay outside a chain has the diagrams of every order.
        spec = spec._replace(constraints=(OrderConstraint(WEIGHTED, "<=", UNLIMITED),))
    return expand_chain(spec, model, merge_proportional)


def _select_default_model(specs: Sequence[ProcessSpec]) -> Model:
    """Return the default model with the Yukawa coupling of each b or τ that `specs` name, if a diagram then uses it."""
    slots = (slot for spec in specs for slot in spec.list_slots())
    named = frozenset(abs(slot[0]) for slot in slots if len(set(map(abs, slot))) == 1) & set(OPTIONAL_YUKAWAS)
    groups = (
        each for spec in specs if named for each in _expand_line(spec, build_default_model(named), False)
    )
    couplings = frozenset[str]().union(*(each.diagrams.couplings for each in groups))
    return build_default_model(
        frozenset(pdg for pdg in named if couplings - set(build_default_model(named - {pdg}).couplings))
    )


def _explain_impossibility(spec: ProcessSpec, model: Model) -> str:
    for decay in spec.decays:
        if not expand_chain(decay, model, False):
            names = "/".join(model.get_particle(pdg).name for pdg in decay.beams[0])
            return f"in the decay of {names}, {_explain_impossibility(decay, model)}"
    if not list_candidates(spec, model):
        return "charge, lepton number or quark family is not conserved"
    orders, filters = (
        " of these orders" * bool(spec.constraints),
        " that passes the filters" * (spec.filters != Filters()),
    )
    return f"it has no tree diagram{orders}{filters}"


def _suggest_model(text: str, spec: ProcessSpec, definitions: Definitions) -> str:
    for name in _SUGGESTED_MODELS if len(spec.beams + spec.outgoing) <= _MAX_LEGS_FOR_SUGGESTION else ():
        try:
            if _expand_line(parse_process(text, model := load_model(name), definitions), model, False):
                return f" It needs the model {name!r} (model.name)."
        except ProcessError:  # it names a particle or an order that this model lacks
            continue
    return ""


@lru_cache(maxsize=64)
def expand_process(
    text: str,
    model: Model | None,
    merge_proportional: bool = True,
    definitions: Definitions = (),
) -> tuple[Subprocess, ...]:
    """Return what `subprocesses` does. Unless `merge_proportional`, no flavour factor depends on a parameter."""
    lines, model = (
        [line.strip() for line in text.strip().removesuffix(";").split(";")],
        model or build_default_model(),
    )
    if len(lines) > MAX_PROCESS_LINES:
        raise ProcessError(f"A process has at most {MAX_PROCESS_LINES} lines, not {len(lines)}.")
    specs = [parse_process(line, model, definitions) for line in lines]
    if len({len(spec.beams) for spec in specs}) > 1:
        raise ProcessError("The process lines mix collisions and decays.")
    if is_default_model(model):
        model, merge_proportional = _select_default_model(specs), False
    result = []
    for number, (line, spec) in enumerate(zip(lines, specs, strict=True), 1):
        if not (groups := _expand_line(spec, model, merge_proportional)):
            reason, suggestion = _explain_impossibility(spec, model), _suggest_model(line, spec, definitions)
            raise ProcessError(f"{line!r} is impossible: {reason}.{suggestion}")
        result += [
            replace(each, process_id=number if spec.process_id is None else spec.process_id)
            for each in groups
        ]
    return tuple(result)


def resolve_model(model: Model | str | os.PathLike[str] | None) -> Model | None:
    """Return `model`, loaded if it is a name or a path."""
    return model if isinstance(model, Model | None) else load_model(model)


def subprocesses(
    text: str | Sequence[str], model: Model | str | None = None, define: Mapping[str, str] | None = None
) -> tuple[Subprocess, ...]:
    """Expand a process into subprocesses.

    Args:
        text: a process in MadGraph's syntax, such as "p p > t t~ j", or several such lines, in a list or
            separated by ";". A line without coupling orders has the lowest WEIGHTED order.
        model: a model or its name. By default, the Standard Model with five massless flavours.
        define: multiparticles, such as {"ell+": "e+ mu+ ta+"}. Each may use those before it.

    Returns:
        One `Subprocess` for each distinct amplitude. Its `flavours` lists the assignments of PDG numbers that share
        the amplitude, and its `name` is the process string of the first.

    Raises:
        ProcessError: `text` is malformed, has no tree diagram, or exceeds the limits on the number of legs.
        ModelError: `model` cannot be loaded.

    Example:
        >>> [(each.name, len(each.flavours)) for each in jaxdip.subprocesses("p p > t t~")]
        [('g g > t t~', 1), ('u u~ > t t~', 5)]
    """
    lines = text if isinstance(text, str) else "; ".join(text)
    return expand_process(lines, resolve_model(model), True, tuple((define or {}).items()))


def parse_subprocess(text: str, model: Model | None = None) -> Subprocess:
    """Return the subprocess of a string without multiparticles, with the legs in the order written."""
    groups = expand_process(text, model)
    if len(groups) > 1 or any(len(slot) > 1 for slot in parse_process(text, groups[0].model).list_slots()):
        raise ProcessError(
            f"{text!r} is a sum over subprocesses. Name one of them, such as {groups[0].name!r}."
        )
    return groups[0]
