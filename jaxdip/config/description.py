"""The physics settings that every summary reports, so that users see which defaults a run assumed."""

import itertools
import math
from dataclasses import fields
from typing import Any

import numpy as np

from jaxdip.config.model_settings import match_parameter_names
from jaxdip.config.model_validation import list_width_warnings
from jaxdip.config.run_config import RunConfig
from jaxdip.models.standard_model import OPTIONAL_YUKAWAS, PARAMETER_NAMES, StandardModel
from jaxdip.physics.bounds import CutBounds
from jaxdip.physics.cuts import Cuts
from jaxdip.physics.ranges import PAIR_OBSERVABLES, count_members
from jaxdip.physics.singularities import build_host_bounds
from jaxdip.processes.orders import UNLIMITED, WEIGHTED, OrderConstraint, compute_order_limits
from jaxdip.processes.subprocesses import Subprocess


def _list_applicable_cuts(cuts: Cuts, bounds: CutBounds) -> set[str]:
    """Return the names of the cuts that constrain a leg of the subprocess with these `bounds`."""
    legs, selector, names = bounds.legs, bounds.selector, {"ht"}
    pairs = list(itertools.combinations(legs.list_final(), 2))
    for cut in cuts.list_ranges():
        if cut.observable in PAIR_OBSERVABLES and not cut.is_ranked:
            applies = any(selector.select_pair(cut, *pair) for pair in pairs)
        else:
            applies = cut.absent_is_zero or selector.has_legs(cut)
        if applies:
            names.add(cut.key)
    jet_count = count_members(selector.select_class("jet", cuts.cut_decays))
    is_isolated = cuts.isolation_radius is not None and legs.list_final("photon")
    conditions = {
        "jet_pt": jet_count,
        "jet_kt_radius": jet_count > 1 and cuts.jet_kt is not None,
        "durham_y": jet_count > 1,
        "boson_pt": legs.colourless,
        **dict.fromkeys(("isolation_radius", "isolation_epsilon", "isolation_exponent"), is_isolated),
        "isolation_em": is_isolated,
        "max_jet_flavour": cuts.max_jet_flavour != Cuts.max_jet_flavour and legs.list_final("jet"),
        **dict.fromkeys(("bwcutoff", "cut_decays"), legs.resonances),
    }
    return names | {name for name, applies in conditions.items() if applies}


def _collect_active_cuts(config: RunConfig) -> dict[str, Any]:
    """Return the thresholds of the cuts that apply to this process. JSON has no infinity, so that becomes None."""
    cuts, point, energy = config.cuts, config.model, config.card.beams.cm_energy
    names = set[str]().union(
        *(
            _list_applicable_cuts(cuts, build_host_bounds(group, cuts, point, energy, config.hadronic))
            for group in config.subprocesses
        )
    )
    values: dict[str, Any] = {field.name: getattr(cuts, field.name) for field in fields(cuts)}
    values.update(cuts.ranges)
    return {
        name: np.where(np.equal(value, math.inf), np.array(None), value).tolist()
        for name, value in (values | {"bwcutoff": config.card.cuts.bwcutoff}).items()
        if name in names and value is not None
    }


def _list_coupling_orders(subprocess: Subprocess) -> list[OrderConstraint]:
    """Return the user's constraints or else the lowest WEIGHTED order, and the model's own limits."""
    stage = subprocess.production or subprocess
    constraints = list(stage.constraints) or [
        OrderConstraint(WEIGHTED, "<=", orders[WEIGHTED]) for orders in stage.diagrams.orders.values()
    ]
    limits = compute_order_limits(stage.model, stage.constraints)
    constraints += [
        OrderConstraint(name, "<=", limit)
        for name, limit in compute_order_limits(stage.model, ()).items()
        if limits[name] == limit
    ]
    return [each for each in constraints if (each.relation, each.value) != ("<=", UNLIMITED)]


def _describe_model(config: RunConfig) -> dict[str, Any]:
    section, model, point = config.card.model, config.subprocesses[0].model, config.model
    parameters, yukawa_masses = match_parameter_names(model.externals, section.parameters), {}
    if isinstance(point, StandardModel):
        # The resolved card has every parameter of the default model, so the user's are those that differ.
        parameters = {
            name: float(getattr(point, name))
            for name in PARAMETER_NAMES
            if getattr(point, name) != getattr(StandardModel, name)
        }
        yukawa_masses = {
            model.get_particle(pdg).name.removesuffix("-"): float(point.values[name])
            for pdg, name in OPTIONAL_YUKAWAS.items()
            if name in model.parameters and point.values[name]
        }
    orders = (str(each) for subprocess in config.subprocesses for each in _list_coupling_orders(subprocess))
    return {
        "model": model.name,
        "param_card": section.param_card,
        "model_parameters": parameters,
        "yukawa_masses_gev": yukawa_masses,
        "coupling_orders": list(dict.fromkeys(orders)),
        "width_warnings": list_width_warnings(config.subprocesses, point),
    }


def describe_config(config: RunConfig) -> dict[str, Any]:
    """Return the process, model, beams, PDF, scales and active cuts as JSON values. See docs/reference/commands.md."""
    card, cuts = config.card, _collect_active_cuts(config)
    beam_particles = config.subprocesses[0].particles[: config.incoming]
    return {
        "process": card.process,
        **_describe_model(config),
        "beams": (card.beams.particles or ["p", "p"])
        if config.hadronic
        else [particle.name for particle in beam_particles],
        **({"beam_polarisation": card.beams.polarisation} if card.beams.polarisation else {}),
        "beam_energy_gev": card.beams.energy if config.incoming == 2 else None,
        "pdf": config.pdf.name if config.hadronic else None,
        "pdf_member": config.pdf.member if config.hadronic else None,
        "scale": "user function" if config.scale else card.scales.mu,
        "mur_factor": card.scales.mur_factor,
        "muf_factor": card.scales.muf_factor,
        **card.scales.model_dump(include={"mur", "muf"}, exclude_none=True),
        "cuts": cuts,
        "default_cuts": [name for name in cuts if name in config.default_cuts],
    }
