"""The tape's input rows: wavefunctions, propagator denominators and couplings.

They are computed in float64, in the centre-of-mass frame with leg 0 along +z, and in units of half the
total energy. Vectors have the light-cone components (E + pz, E - pz, px, py).
"""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jaxdip.models.parameters import ParameterPoint
from jaxdip.processes.subprocess import Resonance, Subprocess

# The rows of each leg: its incoming momentum, a spinor (λ₁, λ₂, m/λ₁) and three polarisation vectors.
# A polarised fermion has √(E ± p) χ in place of those vectors. Polarised resonances follow as further legs.
MOMENTUM, SPINOR, POLARISATIONS, LEG_ROWS = 0, 4, 9, 21


def get_leg_row[Index: (int, Array)](leg: Index, offset: int, leg_count: int) -> Index:
    return 2 + offset * leg_count + leg


class Externals(NamedTuple):
    """The input rows that depend only on the momenta and the legs' masses."""

    rows: Float[Array, "rows n"]
    momenta: Float[Array, "legs 4 n"]  # all incoming, and Cartesian
    unit: Float[Array, " n"]  # in GeV


def to_centre_of_mass(momenta: Array, incoming: int) -> tuple[tuple[Array, ...], Array]:
    """Return (E, px, py, pz), each [legs, n], in the tape's frame and units, and that unit in GeV."""
    e, x, y, z = momenta.swapaxes(0, 1)
    te, tx, ty, tz = (part[:1] + part[1:2] if incoming == 2 else part[:1] for part in (e, x, y, z))
    mass = jnp.sqrt((te - tz) * (te + tz) - tx**2 - ty**2)
    energy = (te * e - tx * x - ty * y - tz * z) / mass
    shift, unit = (e + energy) / (te + mass), mass / 2
    e, x, y, z = (part / unit for part in (energy, x - shift * tx, y - shift * ty, z - shift * tz))
    if incoming == 2:
        flip = jnp.where(z[:1] < 0, -1.0, 1.0)  # a rotation by π first keeps 1 + nz away from zero
        y, z = flip * y, flip * z
        size = jnp.sqrt(x[:1] ** 2 + y[:1] ** 2 + z[:1] ** 2)
        nx, ny, nz = x[:1] / size, y[:1] / size, z[:1] / size
        along = nx * x + ny * y + nz * z
        rotation = (along + z) / (1 + nz)
        x, y, z = x - nx * rotation, y - ny * rotation, along
    return jax.lax.optimization_barrier(((e, x, y, z), unit[0]))


def _compute_spinor(e: Array, x: Array, y: Array, z: Array, mass: Array, massive: Array) -> list[Array]:
    """Return λ, with λλ† the massless part of the momentum. Its phase depends on the sign of pz, for stability."""
    is_forward = massive | (z >= 0)
    mass = mass + 1e-30 * (massive & (mass == 0))  # a free mass parameter may be zero
    # For a light particle along -z, E + pz is computed without cancellation.
    larger = e + jnp.where(z >= 0, z, -z)
    root = jnp.sqrt(jnp.where(massive & (z < 0), (mass**2 + x**2 + y**2) / larger, larger))
    re, im = x / root, y / root
    pairs = ((root, re), (0.0, -im), (re, root), (im, 0.0))
    return [*(jnp.where(is_forward, first, second) for first, second in pairs), mass / root]


def _compute_direction(e: Array, x: Array, y: Array, z: Array) -> tuple[Array, Array, Array, Array]:
    """Return |p| and the unit vector along p. For a particle at rest, that is the z axis."""
    is_moving = x**2 + y**2 + z**2 > 1e-18 * e**2
    x, y, z = jnp.where(is_moving, x, 0.0), jnp.where(is_moving, y, 0.0), jnp.where(is_moving, z, 1.0)
    norm = jnp.sqrt(x**2 + y**2 + z**2)
    return jnp.where(is_moving, norm, 0.0), x / norm, y / norm, z / norm


def _compute_polarisations(e: Array, x: Array, y: Array, z: Array, mass: Array) -> list[Array]:
    """Return two real transverse vectors, right-handed about the momentum, and the longitudinal vector."""
    momentum, x, y, z = _compute_direction(e, x, y, z)
    side = jnp.where(z >= 0, 1.0, -1.0)
    shear, inverse_mass = 1 / (1 + side * z), 1 / jnp.where(mass == 0, 1.0, mass)
    return [
        *(-side * x, side * x, 1 - shear * x * x, -shear * x * y),
        *(-y, y, -side * shear * x * y, side * (1 - shear * y * y)),
        *(inverse_mass * part for part in (momentum + e * z, momentum - e * z, e * x, e * y)),
    ]


def compute_helicity_spinors(
    e: Array, x: Array, y: Array, z: Array, mass: Array
) -> tuple[Array, Array, list[Array]]:
    """Return √(E + p), m / √(E + p), and the real components of the two-spinor χ of positive helicity."""
    momentum, *direction = _compute_direction(e, x, y, z)
    large, one = jnp.sqrt(e + momentum), jnp.ones_like(e)
    spinor = _compute_spinor(one, direction[0], direction[1], direction[2], one, jnp.zeros(e.shape, bool))
    return large, mass / large, [part / 2**0.5 for part in spinor[:4]]


class LegLayout(NamedTuple):
    """What the wavefunctions of a subprocess depend on, besides momenta and masses.

    Attributes:
        incoming: the number of incoming legs.
        is_massive: for each leg and then each polarised resonance.
        is_polarised_fermion: likewise.
        resonance_masks: the legs of each polarised resonance.
    """

    incoming: int
    is_massive: tuple[bool, ...]
    is_polarised_fermion: tuple[bool, ...]
    resonance_masks: tuple[int, ...]


def list_polarised_resonances(subprocess: Subprocess) -> list[Resonance]:
    """Return the resonances of a decay chain that have wavefunctions, in the order of their input rows."""
    return [each for each in subprocess.resonances if each.helicities]


@partial(jax.jit, static_argnames="layout")
def compute_wavefunctions(
    momenta: Float[Array, "legs 4 n"], masses: Float[Array, " states"], layout: LegLayout
) -> Externals:
    """Return the `Externals` of these legs. Subprocesses with the same massive legs share one compiled program."""
    leg_count = len(momenta)
    totals = [
        sum(momenta[leg] for leg in range(leg_count) if mask >> leg & 1) for mask in layout.resonance_masks
    ]
    (e, x, y, z), unit = to_centre_of_mass(
        jnp.concatenate([momenta, jnp.stack(totals)]) if totals else momenta, layout.incoming
    )
    massive, mass = (
        jnp.broadcast_to(np.array(layout.is_massive)[:, None], e.shape),
        masses[:, None] / unit[None],
    )
    if totals:  # a resonance's states are those of its invariant mass
        invariant = jnp.sqrt((e**2 - x**2 - y**2 - z**2)[leg_count:])
        mass = jnp.concatenate([mass[:leg_count], jnp.sign(mass[leg_count:]) * invariant])
    sign = np.where(np.arange(len(masses)) < layout.incoming, 1.0, -1.0)[:, None]
    polarisations = _compute_polarisations(e, x, y, z, jnp.abs(mass))
    for leg in np.flatnonzero(layout.is_polarised_fermion):
        large, small, spinor = compute_helicity_spinors(e[leg], x[leg], y[leg], z[leg], mass[leg])
        for offset, (factor, part) in enumerate(itertools.product((large, small), spinor)):
            polarisations[offset] = polarisations[offset].at[leg].set(factor * part)
    rows = [
        jnp.stack([jnp.zeros_like(unit), jnp.ones_like(unit)]),
        *(sign * part for part in (e + z, e - z, x, y)),
        *_compute_spinor(e, x, y, z, mass, massive),
        *polarisations,
    ]
    return Externals(
        jnp.concatenate(rows), jnp.stack([sign * part for part in (e, x, y, z)], 1)[:leg_count], unit
    )


class InputValues(NamedTuple):
    """An `InputTable` at one parameter point. Its expressions are replaced by their values."""

    denominator_legs: Float[ArrayLike, "denominators legs"]
    is_imaginary: Bool[ArrayLike, " denominators"]
    poles: Float[ArrayLike, "2 denominators"]  # the real and the imaginary parts
    constants: Float[ArrayLike, " constants"]
    dimensions: Int[ArrayLike, " constants"]
    strong_powers: Int[ArrayLike, " constants"] | None  # None if they are all zero
    vetoed_masses: Float[ArrayLike, "2 denominators"] | None
    masses: Float[
        ArrayLike, " states"
    ]  # of the legs and polarised resonances; negative for some Majorana fermions
    alpha_s: Float[ArrayLike, ""]


class InputTable(NamedTuple):
    """The definitions of the input rows that follow those of the legs: first denominators, then constants.

    A denominator is the real or the imaginary part of 1/(p² - pole).

    Attributes:
        denominator_legs: 1 for each leg whose momentum contributes to p, and else 0.
        is_imaginary: whether the row holds the imaginary part.
        poles: the expression of each pole in the model's parameters.
        constants: the real expression of each constant.
        dimensions: the mass dimension of each constant.
        strong_powers: the power of g_s(μR) that multiplies each constant.
        vetoed_masses: for each denominator, expressions for the mass range in which it is zero. It is empty if the
            subprocess has no veto `$ X`.
        wavefunction_count: the number of legs and polarised resonances.
    """

    denominator_legs: Float[np.ndarray, "denominators legs"]
    is_imaginary: Bool[np.ndarray, " denominators"]
    poles: tuple[str, ...]
    constants: tuple[str, ...]
    dimensions: Int[np.ndarray, " constants"]
    strong_powers: Int[np.ndarray, " constants"]
    vetoed_masses: tuple[tuple[str, str], ...]
    wavefunction_count: int

    @property
    def input_names(self) -> tuple[str, ...]:
        """The name of each input row. Stored tapes refer to these names, so a name never changes its meaning."""
        sizes = {
            "momentum": SPINOR - MOMENTUM,
            "spinor": POLARISATIONS - SPINOR,
            "polarisation": LEG_ROWS - POLARISATIONS,
        }
        legs = range(self.wavefunction_count)
        return (
            "zero",
            "one",
            *(
                f"leg_{leg}_{name}_{index}"
                for name, size in sizes.items()
                for index in range(size)
                for leg in legs
            ),
            *(f"denominator_{index}" for index in range(len(self.poles))),
            *(f"constant_{index}" for index in range(len(self.constants))),
        )

    def evaluate_expressions(self, subprocess: Subprocess, point: ParameterPoint) -> InputValues:
        """Return the table's values. They are NumPy arrays, unless they depend on a traced parameter."""
        evaluate = subprocess.model.build_evaluator(point.values)

        def evaluate_array(expressions: Sequence[str]) -> Any:
            distinct = list(dict.fromkeys(expressions))
            values = list(map(evaluate, distinct))
            xp = jnp if any(isinstance(value, jax.Array) for value in values) else np
            return xp.array(values, float)[np.array(list(map(distinct.index, expressions)))]

        poles = evaluate_array([f"{part}({pole})" for part in ("re", "im") for pole in self.poles])
        bounds = [bound for pair in self.vetoed_masses for bound in pair]
        codes = [*subprocess.pdg, *(each.pdg for each in list_polarised_resonances(subprocess))]
        return InputValues(
            self.denominator_legs,
            self.is_imaginary,
            poles.reshape(2, -1),
            evaluate_array(self.constants),
            self.dimensions,
            self.strong_powers if self.strong_powers.any() else None,
            evaluate_array(bounds).reshape(-1, 2).T if bounds else None,
            evaluate_array([f"re({subprocess.model.get_particle(pdg).mass})" for pdg in codes]),
            1.0 * point.alpha_s,
        )


def build_leg_layout(subprocess: Subprocess) -> LegLayout:
    resonances = list_polarised_resonances(subprocess)
    states = [*zip(subprocess.pdg, subprocess.helicities, strict=True), *(each[1:] for each in resonances)]
    particles = [(subprocess.model.get_particle(pdg), bool(helicities)) for pdg, helicities in states]
    return LegLayout(
        subprocess.incoming,
        tuple(particle.massive for particle, _ in particles),
        tuple(particle.spin == 2 and is_polarised for particle, is_polarised in particles),
        tuple(each.mask for each in resonances),
    )


def compute_externals(
    subprocess: Subprocess, momenta: Float[ArrayLike, "legs 4 n"], values: InputValues
) -> Externals:
    """Return the `Externals` of a subprocess."""
    return compute_wavefunctions(momenta, values.masses, build_leg_layout(subprocess))


def flip_helicities(external: Externals, leg_count: int, flip_masks: Int[Array, " n"]) -> Externals:
    """Negate the second polarisation vector of the legs in each point's mask. `leg_count` includes resonances."""
    offset, leg = np.divmod(np.arange(len(external.rows)) - get_leg_row(0, 0, leg_count), leg_count)
    row_bits = np.where((offset - POLARISATIONS) // 4 == 1, 1 << leg, 0).astype(np.int32)
    is_flipped = row_bits[:, None] & flip_masks[None] != 0
    return external._replace(rows=jnp.where(is_flipped, -external.rows, external.rows))


def _raise_to_powers(base: Float[Array, " n"], exponents: Int[Array, " rows"]) -> Float[Array, "rows n"]:
    """Return `base` to each integer power from -15 to 15, by repeated squaring."""
    square = jnp.where(exponents[:, None] < 0, 1 / base[None], base[None])
    result = jnp.ones_like(square)
    for bit in range(4):
        result, square = jnp.where(jnp.abs(exponents[:, None]) >> bit & 1, result * square, result), square**2
    return result


def compute_input_rows(
    external: Externals, values: InputValues, alpha_s_ratio: Array | None = None
) -> Float[Array, "rows n"]:
    """Return all input rows. `alpha_s_ratio` [n] is α_s(μR) over the model's α_s, and by default 1."""
    values = jax.tree.map(jnp.asarray, values)
    momenta = jnp.tensordot(values.denominator_legs, external.momenta, 1, precision="highest")
    e, x, y, z = momenta.swapaxes(0, 1)
    pole_real, pole_imaginary = jnp.expand_dims(values.poles, -1) * external.unit[None, None] ** -2
    real = (e - z) * (e + z) - x**2 - y**2 - pole_real
    denominators = jnp.where(jnp.expand_dims(values.is_imaginary, -1), pole_imaginary, real) / (
        real**2 + pole_imaginary**2
    )
    if values.vetoed_masses is not None:
        low, high = jnp.expand_dims(values.vetoed_masses, -1) / external.unit[None, None]
        mass = jnp.sqrt(jnp.abs(real + pole_real))
        denominators = jnp.where((low < mass) & (mass < high), 0.0, denominators)
    constants = jnp.expand_dims(values.constants, -1) * _raise_to_powers(
        external.unit, -jnp.asarray(values.dimensions)
    )
    if values.strong_powers is not None:
        ratio = jnp.ones_like(external.unit) if alpha_s_ratio is None else alpha_s_ratio
        constants *= _raise_to_powers(
            jnp.sqrt(4 * jnp.pi * ratio * values.alpha_s), jnp.asarray(values.strong_powers)
        )
    return jnp.concatenate([external.rows, denominators, constants])
