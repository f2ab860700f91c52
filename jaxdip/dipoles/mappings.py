"""Mappings from real-emission momenta to Born momenta (hep-ph/9605323 and hep-ph/0201036, section 5)."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdip.dipoles.enumeration import Dipole
from jaxdip.physics import kinematics


def compute_dot_product(
    p: Float[Array, "*#batch 4"], q: Float[Array, "*#batch 4"]
) -> Float[Array, "*#batch"]:
    return kinematics.dot(jnp.moveaxis(p, -1, 0), jnp.moveaxis(q, -1, 0))


def map_to_born(
    terms: tuple[Dipole, ...],
    incoming: int,
    momenta: Float[Array, "legs 4"],
    x: Float[Array, " dipoles"],
    parent_mass2: Float[Array, " dipoles"],
    spectator_mass2: Float[Array, " dipoles"],
) -> Float[Array, "dipoles born_legs 4"]:
    """Return the Born momenta for `terms` of one kind, given their mapping variables `x` and squared masses.

    The emitted parton is dropped, and the merged parton takes the emitter's leg index.
    """
    i, j, k = np.array([dipole.legs for dipole in terms]).T
    p_i, p_j, p_k, x = momenta[i], momenta[j], momenta[k], x[:, None]
    mapped = jnp.broadcast_to(momenta, (len(terms), *momenta.shape))
    match terms[0].kind:
        case "FF":
            total = p_i + p_j + p_k
            q2 = compute_dot_product(total, total)
            virtuality = compute_dot_product(p_i + p_j, p_i + p_j)
            rescaling = jnp.sqrt(
                _compute_kallen(q2, parent_mass2, spectator_mass2)
                / _compute_kallen(q2, virtuality, spectator_mass2)
            )
            total_coefficient = (q2 + spectator_mass2 - parent_mass2) / (
                2 * q2
            ) - rescaling * compute_dot_product(total, p_k) / q2
            spectator = rescaling[:, None] * p_k + total_coefficient[:, None] * total
            emitter = total - spectator
        case "FI":
            emitter, spectator = p_i + p_j - (1 - x) * p_k, x * p_k
        case "IF":
            emitter, spectator = x * p_i, p_k + p_j - (1 - x) * p_i
        case _:
            emitter, spectator = x * p_i, p_k
            final = _transform_momenta(mapped[:, incoming:], p_i + p_k - p_j, emitter + spectator)
            mapped = mapped.at[:, incoming:].set(final)
    rows = np.arange(len(terms))
    mapped = mapped.at[rows, i].set(emitter).at[rows, k].set(spectator)
    born_leg_indices = np.array([np.delete(np.arange(len(momenta)), emitted) for emitted in j])
    return mapped[rows[:, None], born_leg_indices]


def _compute_kallen(a: Array, b: Array, c: Array) -> Array:
    return (a - b - c) ** 2 - 4 * b * c


def _transform_momenta(
    p: Float[Array, "dipoles legs 4"], source: Float[Array, "dipoles 4"], target: Float[Array, "dipoles 4"]
) -> Float[Array, "dipoles legs 4"]:
    """Apply to `p` the Lorentz transformation that maps `source` to `target`."""
    source, target = source[:, None], target[:, None]
    source_plus_target = source + target
    return (
        p
        - 2
        * (
            compute_dot_product(p, source_plus_target)
            / compute_dot_product(source_plus_target, source_plus_target)
        )[..., None]
        * source_plus_target
        + 2 * (compute_dot_product(p, source) / compute_dot_product(source, source))[..., None] * target
    )
