"""Tree-level total widths from the model's own amplitudes, and the parameter points that hold them.

A width is the sum of all two-body decays. If that sum is suppressed, it also has the three-body decays through a
contact vertex or through a mediator that is too heavy to be on shell. Those omit the diagrams that are cascades of
two-body decays, and the final states with a photon or a gluon, which are radiative corrections.

The tapes of decays are short and numerous, so they are interpreted level by level and not scheduled: in NumPy for
concrete parameters, and in JAX for traced ones.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdip.amplitudes.amplitude_tape import AmplitudeTape
from jaxdip.amplitudes.inputs import InputValues, compute_externals, compute_input_rows
from jaxdip.amplitudes.recursion import record_amplitude
from jaxdip.control_flow import is_traced
from jaxdip.errors import ModelError, ProcessError
from jaxdip.models.model import Model
from jaxdip.models.parameters import ModelPoint, ParameterPoint
from jaxdip.models.standard_model import ParameterValues, build_point
from jaxdip.processes.orders import UNLIMITED, WEIGHTED, Constraints, OrderConstraint
from jaxdip.processes.spec import Filters
from jaxdip.processes.subprocess import Flavours, Subprocess

AUTO = "auto"  # the value of a width parameter that is computed
# Three-body decays have Γ/M of at most about 1e-4, so they count where two-body decays have less than this.
_SUPPRESSED_WIDTH_OVER_MASS = 5e-3
_NODE_COUNT = 24  # Gauss-Legendre nodes along each axis of the Dalitz plot
ALL_ORDERS = (OrderConstraint(WEIGHTED, "<=", UNLIMITED),)
_compute_input_rows = jax.jit(compute_input_rows)


class Channel(NamedTuple):
    """A decay, with the (mediator, spectator) pairs of its diagrams that were too heavy to be on shell."""

    subprocess: Subprocess
    closed_decays: tuple[tuple[int, int], ...] = ()


@lru_cache(maxsize=4096)
def _record_tape(subprocess: Subprocess) -> AmplitudeTape | None:
    """Return the tape, or None if the amplitude vanishes for all parameters."""
    try:
        return record_amplitude(subprocess) if subprocess.diagrams.orders else None
    except ProcessError:
        return None


def interpret_m2(subprocess: Subprocess, recorded: AmplitudeTape, momenta: Any, values: InputValues) -> Any:
    """Return |M|² for momenta [legs, 4, n], summed over all colours and helicities, without compiling the tape."""
    external = compute_externals(subprocess, momenta, values)
    rows, tape = _compute_input_rows(external, values), recorded.tape
    xp = jnp if is_traced(rows) else np
    work = xp.pad(xp.asarray(rows), ((0, tape.depth.size - len(rows)), (0, 0)))
    depths = tape.depth[tape.terms.target]
    for depth in np.unique(depths):
        target, left, right, factor = tape.terms.take(depths == depth)
        products = factor[:, None] * work[left] * work[right]
        if xp is np:
            np.add.at(work, target, products)
        else:
            work = work.at[target].add(products)
    amplitudes = (work[tape.outputs.row] * tape.outputs.scale[..., None]).reshape(len(tape.outputs.row), -1)
    matrix = np.kron(recorded.order_matrix, recorded.colour_matrix_sqrt.T @ recorded.colour_matrix_sqrt)
    total = xp.sum((xp.matmul(matrix, amplitudes) * amplitudes).reshape(-1, rows.shape[1]), 0)
    coupling = (4 * np.pi * values.alpha_s) ** recorded.alpha_s_power
    return total * coupling * xp.asarray(external.unit) ** (8 - 2 * len(momenta))


@lru_cache(maxsize=16)
def _tabulate_products(model: Model) -> dict[int, list[Flavours]]:
    """Return, for each particle, the final states that one vertex of three or four legs turns it into."""
    table: dict[int, set[Flavours]] = defaultdict(set)
    for particles, _ in model.vertices:
        for index, pdg in enumerate(particles if len(particles) <= 4 else ()):
            table[model.get_antiparticle(pdg)].add(tuple(sorted(particles[:index] + particles[index + 1 :])))
    return {pdg: sorted(table[pdg]) for pdg in model.particles}


def _list_products(model: Model, pdg: int, count: int) -> list[Flavours]:
    return [each for each in _tabulate_products(model)[pdg] if len(each) == count]


def list_two_body_channels(model: Model, pdg: int, constraints: Constraints = ALL_ORDERS) -> list[Channel]:
    """Return the two-body decays of a particle, including those that are closed for the default masses."""
    mass = model.get_particle(pdg).mass
    return [
        # With the massive products first, fewer layouts of wavefunctions are compiled.
        Channel(Subprocess(((pdg, *ordered),), 1, model=model, constraints=constraints))
        for products in _list_products(model, pdg, 2)
        if all(model.get_particle(each).mass != mass for each in products)
        for ordered in [sorted(products, key=lambda each: not model.get_particle(each).massive)]
    ]


def _iter_mediated_decays(model: Model, pdg: int) -> Iterator[tuple[int, int, Flavours]]:
    """Yield (mediator, spectator, the mediator's products) for each diagram with two vertices."""
    for products in _list_products(model, pdg, 2):
        for mediator, spectator in itertools.permutations(products):
            yield from ((mediator, spectator, pair) for pair in _list_products(model, mediator, 2))


def list_three_body_channels(
    point: ParameterPoint, pdg: int, constraints: Constraints = ALL_ORDERS
) -> list[Channel]:
    """Return the three-body decays that are open at a concrete `point`, without the cascades of two-body decays."""
    model = point.model
    masses = {each: float(point.mass(each)) for each in model.particles}
    orders = {products: products for products in _list_products(model, pdg, 3)}
    cascades, closed = defaultdict(set), defaultdict(set)
    for mediator, spectator, pair in _iter_mediated_decays(model, pdg):
        state = tuple(sorted((spectator, *pair)))
        if masses[mediator] + masses[spectator] >= masses[pdg]:
            closed[state].add((mediator, spectator))
            orders.setdefault(state, (spectator, *pair))
        elif sum(map(masses.__getitem__, pair)) <= masses[mediator]:
            cascades[state].add(mediator)
    return [
        Channel(
            Subprocess(
                ((pdg, *products),),
                1,
                model=model,
                constraints=constraints,
                filters=Filters(excluded_s_channels=tuple(sorted(cascades[state]))),
            ),
            tuple(sorted(closed[state])),
        )
        for state, products in orders.items()
        if sum(map(masses.__getitem__, state)) < masses[pdg]
        and not any(each.spin == 3 and not each.massive for each in map(model.get_particle, state))
    ]


def _split_mass(xp: Any, mass: Any, first: Any, second: Any) -> tuple[Any, Any, Any]:
    """Return the two energies and the momentum in a two-body decay at rest."""
    kallen = (mass**2 - (first + second) ** 2) * (mass**2 - (first - second) ** 2)
    energy = (mass**2 + first**2 - second**2) / (2 * mass)
    return energy, mass - energy, xp.sqrt(kallen) / (2 * mass)


def _build_quadrature(xp: Any, mass: Any, products: Sequence[Any]) -> tuple[Any, Any]:
    """Return momenta [legs, 4, n] and their weights in the invariant phase space of two or three `products`."""
    if len(products) == 2:
        recoil_mass, weights = products[1], np.ones(1)
    else:
        nodes, node_weights = np.polynomial.legendre.leggauss(_NODE_COUNT)
        angle, cosine = np.repeat(np.pi / 2 * (nodes + 1), _NODE_COUNT), np.tile(nodes, _NODE_COUNT)
        # The substitution by `angle` removes the square roots at both ends of the range of the pair's squared mass.
        low, high = (products[1] + products[2]) ** 2, (mass - products[0]) ** 2
        recoil_mass = xp.sqrt(low + (high - low) * np.sin(angle / 2) ** 2)
        weights = np.outer(node_weights, node_weights).ravel() * (high - low) * np.sin(angle) / 16
    energy, recoil_energy, momentum = _split_mass(xp, mass, products[0], recoil_mass)
    zero = np.zeros(len(weights))
    legs, weights = [(mass, 0, 0, 0), (energy, 0, 0, -momentum)], weights * momentum / (4 * np.pi * mass)
    if len(products) == 2:
        legs.append((recoil_energy, 0, 0, momentum))
    else:
        *energies, size = _split_mass(xp, recoil_mass, *products[1:])
        weights = weights * size / (4 * np.pi * recoil_mass)
        for own, signed in zip(energies, (size, -size), strict=True):
            along = signed * cosine
            boosted = recoil_energy * own + momentum * along, momentum * own + recoil_energy * along
            transverse = signed * np.sqrt(1 - cosine**2)
            legs.append((boosted[0] / recoil_mass, transverse, 0, boosted[1] / recoil_mass))
    return xp.array([[part + zero for part in leg] for leg in legs]), weights


def compute_partial_width(channel: Channel, point: ParameterPoint) -> Any:
    """Return the channel's width in GeV. It is zero if it is closed, or if one of its `closed_decays` is open."""
    subprocess, xp = channel.subprocess, jnp if is_traced(point) else np
    mass, *products = map(point.mass, subprocess.pdg)
    is_open = mass > sum(products)
    for mediator, spectator in channel.closed_decays:
        is_open &= mass <= point.mass(mediator) + point.mass(spectator)
    if (not is_traced(is_open) and not is_open) or not (recorded := _record_tape(subprocess)):
        return 0.0
    # A closed channel is evaluated at an open mass, which keeps its discarded value and derivative finite.
    mass = xp.where(is_open, mass, 2 * sum(products) + 1)
    values = recorded.input_table.evaluate_expressions(subprocess, point)
    signed_masses = xp.asarray(values.masses)
    values = values._replace(masses=xp.append(xp.where(signed_masses[0] < 0, -mass, mass), signed_masses[1:]))
    momenta, weights = _build_quadrature(xp, mass, products)
    parent = subprocess.particles[0]
    denominator = 2 * mass * abs(parent.colour) * parent.helicity_count * subprocess.symmetry_factor
    m2 = interpret_m2(subprocess, recorded, momenta, values)
    return xp.where(is_open, xp.sum(weights * m2) / denominator, 0.0)


def sum_partial_widths(channels: Sequence[Channel], point: ParameterPoint) -> float:
    """Return the sum of the widths of `channels` at a concrete `point`, also while a caller is being traced."""
    with jax.ensure_compile_time_eval():
        return float(sum(compute_partial_width(each, point) for each in channels))


def is_suppressed(point: ParameterPoint, pdg: int, two_body_width: float) -> bool:
    """Whether the particle's two-body width is so small that its three-body decays count."""
    return bool(two_body_width < _SUPPRESSED_WIDTH_OVER_MASS * point.mass(pdg))


def find_width_owner(model: Model, name: str) -> int:
    """Return the PDG number of the particle whose width is the parameter `name`, or raise ModelError."""
    owners = [abs(pdg) for pdg, particle in model.particles.items() if particle.width == name]
    if not owners:
        raise ModelError(
            f'The parameter {name!r} cannot be "{AUTO}": it is not the width of a massive particle of {model.name!r}.'
        )
    return min(owners)


@lru_cache(maxsize=256)
def _compute_concrete_widths(
    model: Model, names: tuple[str, ...], items: tuple[tuple[str, float], ...]
) -> tuple[dict[str, float], dict[str, list[Channel]]]:
    """Return each width in `names`, and the three-body channels in it. Mediators have their two-body widths."""
    point, owners = ModelPoint(model, dict(items)), {name: find_width_owner(model, name) for name in names}
    widths = {
        name: sum_partial_widths(list_two_body_channels(model, pdg), point) for name, pdg in owners.items()
    }
    point = ModelPoint(model, dict(items) | widths)
    channels = {
        name: list_three_body_channels(point, pdg) if is_suppressed(point, pdg, widths[name]) else []
        for name, pdg in owners.items()
    }
    return {name: widths[name] + sum_partial_widths(channels[name], point) for name in names}, channels


@partial(jax.jit, static_argnames="names")
def _compute_traced_widths(point: ModelPoint, names: tuple[str, ...]) -> dict[str, Any]:
    """Return each width in `names`, with the three-body channels that it has at the model's defaults."""
    model = point.model
    channels = _compute_concrete_widths(model, names, ())[1]

    def sum_channels(selected: Sequence[Channel], at: ModelPoint) -> Any:
        return sum((compute_partial_width(each, at) for each in selected), 0.0)

    widths = {
        name: sum_channels(list_two_body_channels(model, find_width_owner(model, name)), point)
        for name in names
    }
    point = ModelPoint(model, {**point.values, **widths})
    return {name: widths[name] + sum_channels(channels[name], point) for name in names}


def compute_widths(model: Model, names: Sequence[str], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the tree-level value in GeV of each width parameter in `names`. It is differentiable by `values`."""
    if not names:
        return {}
    if is_traced(values):
        return _compute_traced_widths(ModelPoint(model, dict(values)), tuple(names))
    items = tuple(sorted((name, float(value)) for name, value in values.items()))
    return dict(_compute_concrete_widths(model, tuple(names), items)[0])


def list_auto_widths(model: Model) -> list[str]:
    """Return the model's automatic widths, without those of massless particles."""
    widths = {particle.width for particle in model.particles.values()}
    return [name for name in model.auto_widths if name in widths]


def fill_auto_widths(model: Model, names: Sequence[str] = ()) -> Model:
    """Return the model in which `names` are automatic too, and each automatic width has its value as its default."""
    model.check_parameter_names(names)
    if not (automatic := tuple(dict.fromkeys((*list_auto_widths(model), *names)))):
        return model
    # Rounding keeps the model's digest independent of the machine's arithmetic.
    widths = {name: float(f"{value:.11e}") for name, value in compute_widths(model, automatic, {}).items()}
    return replace(model.replace_defaults(widths), auto_widths=automatic)


def is_auto(value: Any) -> bool:
    """Whether a parameter's value asks for a computed width."""
    return isinstance(value, str) and value.lower() == AUTO


def resolve_point(
    model: Model, parameters: ParameterValues, nominal: ParameterPoint | None = None
) -> ParameterPoint:
    """Return the point of `model` with these parameters, and with the automatic widths that they do not set.

    Args:
        model: the model.
        parameters: a point, or a dictionary in which a width may be "auto".
        nominal: the values of the parameters that a dictionary omits. By default, the model's defaults.

    Raises:
        ModelError: a name is not a free parameter of `model`, or its value is not one real number.
    """
    point = build_point(model, parameters)
    if nominal is not None and not isinstance(parameters, ParameterPoint):
        # Of two names for one parameter of the default model, the later one counts.
        point = build_point(model, {**nominal.values, **(parameters or {})})
    values = {name: value for name, value in point.values.items() if not is_auto(value)}
    for name, value in values.items():
        if isinstance(value, str) or value is None or np.ndim(value) or np.iscomplexobj(value):
            raise ModelError(f"The parameter {name!r} must be one real number, not {value!r}.")
        if not is_traced(value) and not math.isfinite(value):
            raise ModelError(f"The parameter {name!r} must be finite, not {value}.")
    names = [name for name in dict.fromkeys((*list_auto_widths(model), *point.values)) if name not in values]
    return build_point(model, values | compute_widths(point.model, names, values)) if names else point
