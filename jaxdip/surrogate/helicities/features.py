"""The inputs of the helicity network, and the relabelling of helicities that the canonical leg order implies."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdip.surrogate.factorised import compute_ordered_inputs
from jaxdip.surrogate.feature_layout import FeatureLayout
from jaxdip.surrogate.invariants import compute_invariants
from jaxdip.surrogate.symmetry import find_canonical_order


class HelicityFeatures(NamedTuple):
    """The features of points in the canonical leg order, and the symmetry operations that give that order."""

    values: Float[Any, "features n"]
    source_legs: Int[Any, "legs n"]  # the leg of the original point at each canonical position
    operations: Bool[Any, "2 n"]  # whether `beam_exchange` and `conjugation` of the layout were applied


@jax.jit
def compute_features(layout: FeatureLayout, momenta: Float[Array, "legs 4 n"]) -> HelicityFeatures:
    """Return the default surrogate's features, with all pair invariants and the angles of a lepton pair.

    The sum over helicities depends on the lepton's direction in a known way, but the shares do not.
    """
    ordered, source_legs, flags = find_canonical_order(layout, momenta)
    inputs, pairs = compute_ordered_inputs(layout, ordered), compute_invariants(layout, ordered).pairs
    values = jnp.concatenate([inputs.features, jnp.log(pairs[1:]), *inputs.basis[2:]])
    return HelicityFeatures(values, source_legs[:, 0], flags[:2])
