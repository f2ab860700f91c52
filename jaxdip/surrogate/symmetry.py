"""A canonical order of the legs, which is the same for all points that are related by a symmetry of |M|²."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdip.surrogate.feature_layout import FeatureLayout
from jaxdip.surrogate.invariants import compute_dot_products, gather_rows


def canonicalise_momenta(
    layout: FeatureLayout, momenta: Float[Array, "legs 4 n"]
) -> Float[Array, "legs 4 n"]:
    """Sort identical particles, exchange the beams and conjugate the charges, where each is a symmetry.

    The order depends only on Lorentz invariants, and not on the decay direction of the lepton pair.
    """
    return find_canonical_order(layout, momenta)[0]


def find_canonical_order(
    layout: FeatureLayout, momenta: Float[Array, "legs 4 n"]
) -> tuple[Float[Array, "legs 4 n"], Int[Array, "legs 4 n"], Bool[Array, "flags n"]]:
    """Return `canonicalise_momenta`, the source leg of each component, and the flags of `_compute_permutation`."""
    beam, leg = np.indices((layout.incoming_count, layout.leg_count)).reshape(2, -1)
    beam_products = compute_dot_products(momenta, leg, beam).astype(jnp.float32)
    products_by_beam = jnp.split(jax.lax.optimization_barrier(beam_products), layout.incoming_count)
    a, b = products_by_beam[0], products_by_beam[-1]
    hardness = a * b  # ∝ m_T² in a collision
    outside_pair = np.isin(np.arange(layout.leg_count), layout.lepton_pair, invert=True).astype(np.float32)
    # The key decreases with the rapidity in the centre-of-mass frame or, in a decay, with the energy.
    sort_key = -a if layout.incoming_count == 1 else (a - b) / (a + b)
    i, j = np.array(layout.identical_pairs, int).reshape(-1, 2).T
    # Each row is negative where one operation is needed: beam exchange, charge conjugation, then each identical pair.
    criteria = [
        outside_pair[None] @ (hardness * (a - b)),
        layout.fermion_sign[None] @ hardness,
        gather_rows(sort_key, i) - gather_rows(sort_key, j),
    ]
    flags = jnp.concatenate(criteria) < 0
    permutation = _compute_permutation(layout, flags)
    ordered = jnp.take_along_axis(
        momenta, permutation, axis=0, mode="promise_in_bounds", wrap_negative_indices=False
    )
    return jax.lax.optimization_barrier(ordered), permutation, flags


@jax.jit  # the ONNX export replaces a jitted function of a few booleans by a lookup table
def _compute_permutation(layout: FeatureLayout, flags: Bool[Array, "flags n"]) -> Int[Array, "legs 4 n"]:
    """Return the index of the source leg for each canonical position, broadcast over the momentum components."""
    needs_exchange, needs_conjugation, is_inverted = jnp.split(flags, [1, 2])
    source = _sort_identical_legs(layout, is_inverted != needs_exchange)
    source = jnp.where(needs_conjugation, gather_rows(source, layout.conjugation), source)
    source = jnp.where(needs_exchange, gather_rows(source, layout.beam_exchange), source)
    source = jax.lax.optimization_barrier(source.astype(jnp.int32))
    return jnp.broadcast_to(source[:, None], (layout.leg_count, 4, source.shape[1]))


def _sort_identical_legs(
    layout: FeatureLayout, is_inverted: Bool[Array, "swaps n"]
) -> Float[Array, "legs n"]:
    """Return the index of the source leg for each sorted position. `is_inverted` flags the pairs out of order."""
    legs = np.arange(layout.leg_count, dtype=np.float32)
    if not layout.identical_pairs:
        return jnp.broadcast_to(legs[:, None], (layout.leg_count, is_inverted.shape[1]))
    # Among identical particles, an inverted pair adds 1 to the rank of its first leg and -1 to that of its second.
    i, j = np.array(layout.identical_pairs).T
    rank_shifts = ((legs[:, None] == i[None]) * 1.0 - (legs[:, None] == j[None])).astype(np.float32)
    initial_rank = jnp.sum(layout.identical * (legs[None] < legs[:, None]), axis=1, keepdims=True)
    rank = initial_rank + (rank_shifts * layout.identical[i, j][None]) @ is_inverted.astype(jnp.float32)
    candidates = (layout.identical * legs[None])[..., None]
    source = jnp.max((rank[None] == initial_rank[..., None]).astype(jnp.float32) * candidates, axis=1)
    return jax.lax.optimization_barrier(source)
