"""The spin-correlation term of a massless dipole (hep-ph/9605323, section 5).

If the merged parton is a gluon, the dipole depends on the azimuth of the splitting. It is V B + A (2 |M_μ v^μ|² - B),
where V is the spin-averaged dipole function, B the squared Born amplitude, and v a spacelike unit vector.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdip.dipoles.kernels import C_A, C_F, T_R
from jaxdip.dipoles.mappings import compute_dot_product


def compute_spin_correlation(
    kind: str,
    momenta: Float[Array, "3 *batch 4"],
    is_quark: tuple[Array, Array],
    mapping: Array,
    fraction: Array,
) -> tuple[Float[Array, "*batch"], Float[Array, "*batch 4"]]:
    """Return A / (8π α_s) and v. `momenta` holds the emitter, the emitted parton and the spectator."""
    p_i, p_j, p_k = momenta
    z, x = fraction[..., None], jnp.ones_like(mapping) if kind == "FF" else mapping
    if kind[0] == "F":
        kinematic_factor, quark_colour_factor, vector = (
            fraction * (1 - fraction),
            -T_R,
            z * p_i - (1 - z) * p_j,
        )
    elif kind == "IF":
        kinematic_factor, quark_colour_factor, vector = (1 - x) / x, C_F, p_j / z - p_k / (1 - z)
    else:
        kinematic_factor, quark_colour_factor, vector = (1 - x) / x, C_F, p_j - z * p_k
    colour_factor = jnp.where(
        is_quark[0] == is_quark[1], jnp.where(is_quark[0], quark_colour_factor, C_A), 0.0
    )
    return colour_factor * kinematic_factor / (x * compute_dot_product(p_i, p_j)), vector / jnp.sqrt(
        -compute_dot_product(vector, vector)
    )[..., None]
