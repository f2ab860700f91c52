"""The parameter points that events at fixed momenta can be reweighted to."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxdip.amplitudes.decay_widths import interpret_m2, resolve_point
from jaxdip.config.model_settings import match_parameter_names
from jaxdip.config.model_validation import WIDTH_NAMES, is_width_consistent, validate_model
from jaxdip.control_flow import is_traced
from jaxdip.errors import CardError, ModelError, format_suggestion
from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.standard_model import PARAMETER_NAMES, ParameterValues, StandardModel, build_point
from jaxdip.processes.subprocesses import Subprocess
from jaxdip.reweighting.matching import get_amplitude
from jaxdip.reweighting.source import EventSource

_PROBE_SHIFT = 1e-3  # the relative change of a parameter that shows whether it moves a mass


def get_parameter(point: ParameterPoint, name: str) -> Any:
    """Return the value of a free parameter, or raise CardError."""
    if isinstance(point, StandardModel):
        known = {**point.values, **{field: getattr(point, field) for field in PARAMETER_NAMES}}
        if name not in known:
            raise CardError(f"The model has no parameter {name!r}.{format_suggestion(name, list(known))}")
        return known[name]
    try:
        point.model.check_parameter_names([name])
    except ModelError as error:
        raise CardError(str(error)) from None
    return point.values.get(name, point.model.externals[name].default)


def check_fixed_masses(
    groups: Sequence[Subprocess], nominal: ParameterPoint, changes: Mapping[str, Any]
) -> None:
    """Raise CardError if a change of a parameter of `nominal` moves the mass of an external particle."""
    model = nominal.model
    particles = dict.fromkeys(abs(pdg) for group in groups for row in group.flavours for pdg in row)
    masses = {particle.name: particle.mass for particle in map(model.get_particle, particles)}
    evaluate_nominal = model.build_evaluator(nominal.values)
    for name, value in changes.items():
        key = PARAMETER_NAMES.get(name, name) if isinstance(nominal, StandardModel) else name
        evaluate = model.build_evaluator({**nominal.values, key: value})
        for particle, mass in masses.items():
            if not np.isclose(evaluate(mass), evaluate_nominal(mass), rtol=1e-13, atol=0):
                raise CardError(
                    f"{name} moves the mass of the external {particle}, so events at fixed momenta have "
                    "no score or weight for it. Use cross_section_function."
                )


def check_support(groups: Sequence[Subprocess], nominal: ParameterPoint, point: ParameterPoint) -> None:
    """Raise CardError if a flavour assignment has events at `point`, but none at `nominal`."""
    for group in groups:
        # An amplitude whose couplings are zero vanishes for any momenta, so these need not be on shell.
        momenta = 100 * (np.random.default_rng(0).random((len(group.pdg), 4, 1)) + 9 * np.eye(4, 1))
        recorded = get_amplitude(group).recorded
        before, after = (
            group.compute_flavour_factors(each)
            * interpret_m2(group, recorded, momenta, recorded.input_table.evaluate_expressions(group, each))
            for each in (nominal, point)
        )
        for row in np.flatnonzero((before == 0) & (after != 0)):
            raise CardError(
                f"The sample has no events of {replace(group, flavours=(group.flavours[row],)).name!r}, because its "
                "|M|² is zero at the sample's parameters, so no weight can describe the new ones. Generate events "
                "with non-zero values of the parameters to vary."
            )


def build_varied_point(
    source: EventSource, parameters: ParameterValues | Mapping[str, Any]
) -> ParameterPoint:
    """Return the point for a new weight. A dictionary holds the changes to the nominal parameters.

    Raises:
        CardError: a name is unknown, the point is inconsistent, or events at fixed momenta cannot describe it.
    """
    groups, nominal, model = source.subprocesses, source.nominal, source.subprocesses[0].model
    if isinstance(parameters, Mapping):
        parameters = match_parameter_names([*model.externals, *model.definitions], parameters)
        for name in parameters:
            get_parameter(nominal, name)
    is_point = isinstance(parameters, ParameterPoint) and isinstance(nominal, StandardModel)
    point = build_point(model, parameters) if is_point else resolve_point(model, parameters, nominal)
    is_default = isinstance(nominal, StandardModel)
    if source.lacks_yukawas and isinstance(parameters, StandardModel):
        point = replace(parameters, bottom_yukawa_mass=0.0, tau_yukawa_mass=0.0)
    changes = {
        name: get_parameter(point, name)
        for name in (PARAMETER_NAMES if is_default else point.values)
        if get_parameter(point, name) != get_parameter(nominal, name)
    }
    if isinstance(point, StandardModel) and isinstance(nominal, StandardModel):
        # A width counts as set by the user if it is named or is not the default, or if the sample itself was
        # generated with that inconsistent width.
        named = parameters if isinstance(parameters, Mapping) else {}
        given_names = [
            name
            for pdg, name in WIDTH_NAMES.items()
            if named.keys() & {name, PARAMETER_NAMES[name]}
            or (not named and point.width(pdg) != StandardModel().width(pdg))
            or (point.width(pdg) == nominal.width(pdg) and not is_width_consistent(nominal, pdg))
        ]
        validate_model(point, (), given_names)  # masses are compared only if they are real
        check_fixed_masses(groups, nominal, changes)
        validate_model(point, groups, given_names)
    else:
        check_fixed_masses(groups, nominal, changes)
    if any(get_parameter(nominal, name) == 0 for name in changes):
        check_support(groups, nominal, point)
    return point


def shift_parameters(nominal: ParameterPoint, names: Sequence[str]) -> dict[str, float]:
    """Return a generic value near the nominal one for each parameter, to find out what depends on it."""
    values = np.array([get_parameter(nominal, name) for name in names], float)
    shifts = _PROBE_SHIFT * np.random.default_rng(0).uniform(0.5, 1, len(names))
    return dict(zip(names, (values + shifts * np.where(values == 0, 1, values)).tolist(), strict=True))


def build_traced_point(source: EventSource, parameters: ParameterValues) -> ParameterPoint:
    """Return what `build_varied_point` does, for values that may be traced. Those are validated by their names."""
    if not is_traced(parameters):
        with jax.ensure_compile_time_eval():
            return build_varied_point(source, parameters or {})
    nominal, model = source.nominal, source.subprocesses[0].model
    values = parameters.values if isinstance(parameters, ParameterPoint) else parameters or {}
    values = match_parameter_names([*model.externals, *model.definitions], values)
    traced_names = [name for name, value in values.items() if is_traced(value)]
    with jax.ensure_compile_time_eval():
        build_varied_point(source, values | shift_parameters(nominal, traced_names))
    return resolve_point(model, values, nominal)
