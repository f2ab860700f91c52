"""Consistency checks of the model parameters, and the tree-level decay widths that they need."""

import math
from collections.abc import Collection, Iterable
from dataclasses import fields
from functools import lru_cache

import numpy as np

from jaxdip.amplitudes.decay_widths import (
    ALL_ORDERS,
    is_suppressed,
    list_three_body_channels,
    list_two_body_channels,
    sum_partial_widths,
)
from jaxdip.errors import CardError, ModelError
from jaxdip.models.model import Model
from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.particles import HIGGS, TOP, W, Z
from jaxdip.models.standard_model import StandardModel, build_point
from jaxdip.processes.orders import WEIGHTED, Constraints, OrderConstraint
from jaxdip.processes.subprocesses import Subprocess
from jaxdip.processes.widths import assign_chain_widths

WIDTH_NAMES = {Z: "z_width", W: "w_width", HIGGS: "higgs_width", TOP: "top_width"}
_PARTICLE_NAMES = {Z: "Z", W: "W", HIGGS: "Higgs", TOP: "top"}
_MAX_WIDTH_RATIO = 2.0  # in the default model
# In a named model, a width may include higher orders and running masses. Where three-body decays dominate, it may
# also include two-body decays that the restriction removes, as the Higgs width does without a b mass.
_MAX_NAMED_WIDTH_RATIO, _MAX_THREE_BODY_WIDTH_RATIO = 3.0, 10.0
# An effective theory gives its expansion this hierarchy. Its widths may be those of the leading order.
_EXPANSION_HIERARCHY = 99
_WITHOUT_EXPANSION = (OrderConstraint(WEIGHTED, "<=", _EXPANSION_HIERARCHY - 1),)
_NEAR_DEFAULT_TOLERANCE = (
    0.02  # relative changes of the default model's parameters that no width can contradict
)
# (colour factor, running mass in GeV) of b, c and τ. They are massless in amplitudes, but the default
# Higgs width includes these decays.
_LIGHT_YUKAWAS = ((3, 3.0), (3, 0.7), (1, 1.777))
_QUADRATURE_POINTS = 400


def _integrate_boson_pair(higgs_mass: float, mass: float, width: float) -> float:
    """Return the kinematic factor of H → V*V*, integrated over the Breit-Wigner distributions of both bosons."""
    # The grid is uniform in arsinh((m² - M²) / MΓ), which resolves the peak and the tails.
    lower, upper = np.arcsinh((np.array([0.0, higgs_mass**2]) - mass**2) / (mass * width))
    step = (upper - lower) / _QUADRATURE_POINTS
    nodes = lower + step * (np.arange(_QUADRATURE_POINTS) + 0.5)
    weights = step / (np.pi * np.cosh(nodes))
    mass2_ratios = (mass**2 + mass * width * np.sinh(nodes)) / higgs_mass**2
    x, y = np.meshgrid(mass2_ratios, mass2_ratios)
    kallen = np.where(np.sqrt(x) + np.sqrt(y) < 1, (1 - x - y) ** 2 - 4 * x * y, 0.0)
    return float(weights @ (np.sqrt(np.abs(kallen)) * (kallen + 12 * x * y)) @ weights)


def _estimate_higgs_width(model: StandardModel) -> float:
    """Return the width with the decays that the default model lacks: to charm, and to two off-shell bosons."""
    mass = float(model.higgs_mass)
    fermions = sum(
        colours * fermion_mass**2 * max(1 - (2 * fermion_mass / mass) ** 2, 0.0) ** 1.5
        for colours, fermion_mass in (*_LIGHT_YUKAWAS, (3, float(model.mass(TOP))))
    )
    w_pair = _integrate_boson_pair(mass, float(model.w_mass), estimate_width(model, W))
    z_pair = _integrate_boson_pair(mass, float(model.z_mass), estimate_width(model, Z))
    prefactor = float(model.fermi_constant) * mass / (4 * math.sqrt(2) * math.pi)
    return prefactor * (fermions + mass**2 * (w_pair / 2 + z_pair / 4))


def estimate_width(model: StandardModel, pdg: int) -> float:
    """Return the tree-level total width of the W, Z, Higgs or top in the default model, in GeV."""
    return _estimate_higgs_width(model) if pdg == HIGGS else sum(_split_width(model, pdg))


def _split_width(
    point: ParameterPoint, pdg: int, upper_bound: float = math.inf, constraints: Constraints = ALL_ORDERS
) -> tuple[float, float]:
    """Return the two-body and three-body widths. The latter is omitted if the former exceeds `upper_bound`."""
    two_body = sum_partial_widths(list_two_body_channels(point.model, pdg, constraints), point)
    if two_body > upper_bound or not is_suppressed(point, pdg, two_body):
        return two_body, 0.0
    return two_body, sum_partial_widths(list_three_body_channels(point, pdg, constraints), point)


def _is_near_default(model: StandardModel) -> bool:
    return all(
        math.isclose(model.values[name], default, rel_tol=_NEAR_DEFAULT_TOLERANCE)
        for name, default in StandardModel().values.items()
    )


def is_width_consistent(model: StandardModel, pdg: int) -> bool:
    """Whether the default model's width of particle `pdg` is within a factor of 2 of the tree-level estimate."""
    if _is_near_default(model):
        return True
    width = float(model.width(pdg))
    return width / _MAX_WIDTH_RATIO <= estimate_width(model, pdg) <= width * _MAX_WIDTH_RATIO


def _list_unstable_particles(subprocesses: Iterable[Subprocess]) -> list[int]:
    """Return the PDG numbers of the particles that have a width in a propagator."""
    return sorted({abs(line.pdg) for each in subprocesses for line in assign_chain_widths(each).with_width})


@lru_cache(maxsize=256)
def _find_contradicting_width(model: Model, items: tuple[tuple[str, float], ...], pdg: int) -> float | None:
    """Return the particle's tree-level width if it contradicts the width parameter, and else None."""
    point = build_point(model, dict(items))
    if isinstance(point, StandardModel):
        return None if is_width_consistent(point, pdg) else estimate_width(point, pdg)
    if model.get_particle(pdg).width in model.auto_widths:
        return None
    width = float(point.width(pdg))
    has_expansion = any(order.hierarchy >= _EXPANSION_HIERARCHY for order in model.orders.values())
    for constraints in (_WITHOUT_EXPANSION, ALL_ORDERS) if has_expansion else (ALL_ORDERS,):
        try:
            two_body, three_body = _split_width(point, pdg, width / _MAX_NAMED_WIDTH_RATIO, constraints)
        except ModelError:
            return None  # a decay has a vertex that is not supported, and that the process does not need
        total = two_body + three_body
        max_ratio = _MAX_THREE_BODY_WIDTH_RATIO if three_body > two_body else _MAX_NAMED_WIDTH_RATIO
        if total / _MAX_NAMED_WIDTH_RATIO <= width <= total * max_ratio:
            return None
    return total


def list_width_warnings(subprocesses: Iterable[Subprocess], point: ParameterPoint) -> list[str]:
    """Return a sentence for each width in a propagator that contradicts its tree-level value by a large factor."""
    items, warnings = tuple((name, float(value)) for name, value in point.values.items()), []
    for pdg in _list_unstable_particles(subprocesses):
        if (expected := _find_contradicting_width(point.model, items, pdg)) is not None:
            particle = point.model.get_particle(pdg)
            name = WIDTH_NAMES[pdg] if isinstance(point, StandardModel) else particle.width
            warnings.append(
                f"The width {name} = {float(point.width(pdg)):g} GeV of {particle.name} does not fit its mass of "
                f"{float(point.mass(pdg)):g} GeV: the tree-level value is about {expected:.3g} GeV."
            )
    return warnings


def _validate_parameters(model: StandardModel) -> None:
    for field in fields(model):
        value = float(getattr(model, field.name))
        if not (0 < value < math.inf or (value == 0 and field.name.endswith(("_width", "_yukawa_mass")))):
            raise CardError(f"model.{field.name} must be positive and finite, but is {value}.")
    # The mixing angle solves sin²(2θ) = (min_z_mass / z_mass)².
    min_z_mass = math.sqrt(math.sqrt(8) * math.pi / float(model.alpha_inverse) / float(model.fermi_constant))
    inputs = (
        f"model.z_mass = {float(model.z_mass):g}, model.alpha_inverse = {float(model.alpha_inverse):g} and "
        f"model.fermi_constant = {float(model.fermi_constant):g}"
    )
    if model.z_mass <= min_z_mass:
        raise CardError(f"{inputs} give no real W mass. It needs a z_mass above {min_z_mass:.5g} GeV.")
    if not model.w_mass < model.z_mass:
        raise CardError(f"{inputs} give a weak mixing angle of zero.")


def validate_model(
    model: StandardModel, subprocesses: Iterable[Subprocess], given_names: Collection[str]
) -> None:
    """Check that the parameters of `model` are consistent for these subprocesses.

    Args:
        model: the parameters to check.
        subprocesses: only the widths that enter their propagators are checked.
        given_names: the parameters that the user set, such as "higgs_width". Such a width is always accepted.

    Raises:
        CardError: there is no real W mass or mixing angle, or a width that is not in `given_names` differs from
            its tree-level estimate by more than a factor of 2.
    """
    _validate_parameters(model)
    if _is_near_default(model):
        return
    problems = [
        f"The process has a {_PARTICLE_NAMES[pdg]} propagator, and the width {float(model.width(pdg)):g} GeV does not "
        f"fit its mass of {float(model.mass(pdg)):g} GeV. Set model.{WIDTH_NAMES[pdg]}, whose tree-level value is "
        f"about {estimate_width(model, pdg):.3g} GeV."
        for pdg in _list_unstable_particles(subprocesses)
        if WIDTH_NAMES[pdg] not in given_names and not is_width_consistent(model, pdg)
    ]
    if problems:
        raise CardError(" ".join(problems))
