"""The dipole functions of a subprocess, as a pure function of its momenta."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxdip.dipoles.enumeration import Dipole, enumerate_dipoles, is_quark
from jaxdip.dipoles.kernels import C_A, C_F, DipoleInvariants, compute_parent_mass2, evaluate_kernel
from jaxdip.dipoles.mappings import compute_dot_product, map_to_born
from jaxdip.errors import ProcessError
from jaxdip.models.model import Model
from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.particles import GLUON
from jaxdip.models.standard_model import ParameterValues, build_point
from jaxdip.processes.subprocesses import Subprocess, parse_subprocess, resolve_model


class DipoleValues(NamedTuple):
    """The dipoles at some phase-space points, with one entry for each of `Dipoles.terms`.

    Attributes:
        value: The dipole function in GeV⁻², including 8π α_s but not the colour correlation.
        mapping: The mapping variable: y for FF, and x otherwise.
        fraction: The emitter's z for FF and FI, u for IF, and v for II.
        born: The mapped momenta of the Born process.

    Example:
        >>> momenta, _ = jaxdip.rambo(jnp.full(5, 0.3), 100.0, [0.0, 0.0, 0.0], beams=True)
        >>> jaxdip.dipoles("e+ e- > u u~ g")(momenta).born.shape
        (2, 4, 4)
    """

    value: Float[Array, "*batch dipoles"]
    mapping: Float[Array, "*batch dipoles"]
    fraction: Float[Array, "*batch dipoles"]
    born: Float[Array, "*batch dipoles born_legs 4"]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Dipoles:
    """The spin-averaged dipoles of one subprocess, as a function of its momenta.

    Attributes:
        subprocess: The real-emission subprocess.
        terms: The dipoles, in the order of the results.

    Example:
        >>> len(jaxdip.dipoles("e+ e- > u u~ g").terms)
        2
    """

    subprocess: Subprocess

    @property
    def terms(self) -> tuple[Dipole, ...]:
        return enumerate_dipoles(self.subprocess)

    def __call__(self, momenta: Float[ArrayLike, "..."], model: ParameterValues = None) -> DipoleValues:
        """Evaluate all dipoles. This works under `jit`, `vmap` and autodiff.

        Args:
            momenta: [..., legs, 4], as (E, px, py, pz) in GeV, with the incoming legs first.
            model: The parameters that give α_s and the masses, as for the function that `matrix_element` returns.

        Returns:
            The dipole functions, their variables and the mapped Born momenta.

        Raises:
            ProcessError: If the shape of `momenta` does not match the subprocess.

        Example:
            >>> momenta, _ = jaxdip.rambo(jnp.full(5, 0.3), 100.0, [0.0, 0.0, 0.0], beams=True)
            >>> jaxdip.dipoles("e+ e- > u u~ g")(momenta).value.shape
            (2,)
        """
        momenta, leg_count = jnp.asarray(momenta, float), len(self.subprocess.pdg)
        if momenta.shape[-2:] != (leg_count, 4):
            raise ProcessError(
                f"{self.subprocess.name!r} needs momenta of shape [..., {leg_count}, 4], not {list(momenta.shape)}."
            )
        return _evaluate_dipoles(self, momenta, build_point(self.subprocess.model, model))


def _check_partons(subprocess: Subprocess) -> None:
    """Raise ProcessError unless there are dipole functions for every coloured leg."""
    name = subprocess.name
    if subprocess.production or subprocess.polarisations:
        raise ProcessError(f"{name!r} has a decay chain or a polarised leg, which the dipoles do not cover.")
    for leg, particle in enumerate(subprocess.particles):
        if particle.colour == 1 or particle.pdg == GLUON:
            continue
        if leg < subprocess.incoming and particle.massive:
            raise ProcessError(
                f"{name!r} has a massive incoming parton, which the dipole formalism does not cover."
            )
        if not (
            is_quark(particle) or (particle.massive and particle.spin <= 2 and abs(particle.colour) in (3, 8))
        ):
            raise ProcessError(
                f"{name!r} has the coloured particle {particle.name!r}, for which there are no dipoles. They cover "
                "gluons, quarks, and massive scalars and fermions that are colour triplets or octets."
            )


def dipoles(process: str | Subprocess, model: Model | str | None = None) -> Dipoles:
    """Build the Catani-Seymour dipoles of a subprocess, massive ones included (hep-ph/9605323, hep-ph/0201036).

    Where a pair becomes collinear or a gluon soft, |M|² tends to the sum over dipoles of
    `value` × ⟨Born| -T_spectator·T_merged / T_merged² |Born⟩, after averaging over the azimuth of the
    splitting, and with the identical-particle factors removed from both matrix elements.

    Args:
        process: A subprocess, or a string that names each particle, such as "g g > t t~ g".
        model: The model of a process string, or its name. By default, the Standard Model with five massless flavours.

    Returns:
        The dipoles, as a function of the momenta.

    Raises:
        ProcessError: If `process` is invalid, has no dipoles, or has a massive incoming parton, a coloured
            vector boson other than the gluon, a decay chain or a polarised leg.
        ModelError: If `model` cannot be loaded.

    Example:
        >>> [term.kind for term in jaxdip.dipoles("u u~ > z g").terms]
        ['II', 'II']
    """
    model = resolve_model(model)
    dipole_set = Dipoles(parse_subprocess(process, model) if isinstance(process, str) else process)
    name = dipole_set.subprocess.name
    _check_partons(dipole_set.subprocess)
    if not dipole_set.terms:
        raise ProcessError(
            f"{name!r} has no dipoles: no pair of its partons merges into those of a Born process."
        )
    return dipole_set


@jax.jit
def _evaluate_dipoles(dipole_set: Dipoles, momenta: Array, model: ParameterPoint) -> DipoleValues:
    pdg, particles = dipole_set.subprocess.pdg, dipole_set.subprocess.particles
    squared_masses = jnp.stack([jnp.asarray(model.mass(leg), float) ** 2 for leg in pdg])
    evaluate_point = partial(
        evaluate_dipoles_at_point,
        dipole_set.terms,
        dipole_set.subprocess.incoming,
        np.array(pdg) != GLUON,
        squared_masses,
        model.alpha_s,
        is_scalar=np.array([each.spin == 1 for each in particles]),
    )
    flat_values = jax.vmap(evaluate_point)(momenta.reshape(-1, *momenta.shape[-2:]))
    # A massive octet radiates as a triplet of the same spin does, with C_A in place of C_F.
    is_octet = [each.colour == 8 and each.massive for each in particles]
    casimir_ratios = [
        C_A / C_F if is_octet[term.emitter] or is_octet[term.emitted] else 1.0 for term in dipole_set.terms
    ]
    flat_values = flat_values._replace(value=flat_values.value * np.array([casimir_ratios]))
    return jax.tree.map(lambda each: each.reshape(momenta.shape[:-2] + each.shape[1:]), flat_values)


def evaluate_dipoles_at_point(
    terms: tuple[Dipole, ...],
    incoming: int,
    is_non_gluon: Array | np.ndarray,
    squared_masses: Array,
    alpha_s: float | Array,
    momenta: Float[Array, "legs 4"],
    is_scalar: np.ndarray | None = None,
) -> DipoleValues:
    """Evaluate `terms` at one point. `is_non_gluon`, `squared_masses` and `is_scalar` have one entry for each leg."""
    products = 2 * compute_dot_product(momenta[:, None], momenta[None])
    values_by_kind = []
    for kind, members in itertools.groupby(terms, lambda term: term.kind):
        group = tuple(members)
        i, j, k = np.array([term.legs for term in group]).T
        triple = DipoleInvariants(
            *(products[i, j], products[i, k], products[j, k]),
            *(is_non_gluon[i], is_non_gluon[j], kind[0] == "I", kind[1] == "I"),
            (squared_masses[i], squared_masses[j], squared_masses[k]),
            None if is_scalar is None else is_scalar[i] | is_scalar[j],
        )
        value, mapping, fraction = evaluate_kernel(triple)
        parent_mass2 = compute_parent_mass2(triple)
        born = map_to_born(group, incoming, momenta, mapping, parent_mass2, squared_masses[k])
        values_by_kind.append(DipoleValues(8 * jnp.pi * alpha_s * value, mapping, fraction, born))
    return DipoleValues(*map(jnp.concatenate, zip(*values_by_kind, strict=True)))
