"""Draw the helicities of the gluons and photons with the probabilities that a network predicts.

Each point gets `draw_count` different helicities, by systematic sampling with inclusion probabilities π_h that are
proportional to the predicted shares, up to 1. Σ |M_h|² / π_h over the draws is an unbiased estimate of |M|² for any
network (Horvitz and Thompson, JASA 47, 663), since a uniform component keeps every π_h positive.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdip.amplitudes.bound import HelicityDraws
from jaxdip.sampling.network import apply_packed_mlp
from jaxdip.surrogate.feature_layout import FeatureLayout
from jaxdip.surrogate.helicities.features import HelicityFeatures, compute_features

MAX_DRAW_COUNT = 8
UNIFORM_COUNT = 2  # the random numbers of one point
_UNIFORM_FRACTION = 0.01
_MAX_FEATURE, _MAX_LOG_SHARE = 6.0, 20.0
_CAPPING_ITERATIONS = 3


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HelicityNetwork:
    """Predicts the logarithm of each state's share of |M|², over that of an average state."""

    layout: FeatureLayout
    is_conjugating: Bool[Any, " 2"]  # whether each operation of `HelicityFeatures` reverses the helicities
    feature_mean: Float[Any, "features 1"]
    feature_inverse_std: Float[Any, "features 1"]
    parameters: dict[str, Any]  # "mlp" for `apply_packed_mlp`, and the matrix "skip" of a linear term

    def __call__(self, features: Float[Array, "features n"]) -> Float[Array, "states n"]:
        inputs = jnp.clip(
            (features - self.feature_mean) * self.feature_inverse_std, -_MAX_FEATURE, _MAX_FEATURE
        )
        # The linear term alone gives the ratios of amplitudes that violate helicity maximally.
        outputs = jnp.matmul(self.parameters["skip"], inputs, precision="highest")
        outputs += apply_packed_mlp(self.parameters["mlp"], inputs, jax.nn.silu)
        return jnp.clip(outputs, -_MAX_LOG_SHARE, _MAX_LOG_SHARE)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HelicitySampler:
    """The distribution of the sampled legs' helicities. A state is a mask of the legs whose helicity is flipped.

    Attributes:
        state_masks: the states, in the canonical leg order.
        leg_mask: the mask of all sampled legs.
        is_parity_symmetric: whether `state_masks` omits the opposite of each state, because |M_h|² is equal for both.
            One of the two is then chosen at random, so the estimate is unbiased even if they differ.
        draw_count: the number of states to evaluate for each point, at most `MAX_DRAW_COUNT`.
        uniform_fraction: the weight of the uniform distribution in the probabilities.
        network: None gives equal probabilities.
    """

    state_masks: Int[Any, " states"]
    leg_mask: Int[Any, ""]
    is_parity_symmetric: Bool[Any, ""]
    draw_count: Int[Any, ""]
    uniform_fraction: Float[Any, ""]
    network: HelicityNetwork | None = None

    @classmethod
    def create_uniform(cls, legs: Sequence[int], is_parity_symmetric: bool = False) -> HelicitySampler:
        """Return the untrained sampler of `legs`. Opposite states are adjacent, so that one point rarely gets both."""
        leg_bits = 1 << np.array(legs, np.int32)
        masks = (np.arange(1 << len(legs) - 1)[:, None] >> np.arange(len(legs))[None] & 1) @ leg_bits
        if not is_parity_symmetric:
            masks = np.stack([masks, masks ^ leg_bits.sum()], 1).ravel()
        return cls(
            masks.astype(np.int32),
            np.array(leg_bits.sum(), np.int32),
            np.array(is_parity_symmetric),
            np.array(min(MAX_DRAW_COUNT, masks.size), np.int32),
            np.array(_UNIFORM_FRACTION),
        )

    def replace_draw_count(
        self, draw_count: int, uniform_fraction: float = _UNIFORM_FRACTION
    ) -> HelicitySampler:
        """Return the sampler with these settings, and with at most one draw for each state."""
        count = np.array(min(draw_count, len(self.state_masks)), np.int32)
        return replace(self, draw_count=count, uniform_fraction=np.array(uniform_fraction))

    def draw_helicities(self, momenta: Float[Any, "legs 4 n"], uniforms: Float[Any, "2 n"]) -> HelicityDraws:
        """Return the states that `uniforms` select for each point."""
        return _draw_helicities(
            self, self.network and compute_features(self.network.layout, momenta), uniforms
        )

    def restore_leg_order(self, masks: Int[Any, "rows #n"], features: HelicityFeatures) -> Int[Any, "rows n"]:
        """Convert `masks` from the canonical leg order of each point to its own."""
        assert self.network is not None
        is_flipped = features.operations & self.network.is_conjugating[:, None]
        masks = masks ^ ((is_flipped[:1] != is_flipped[1:]) * self.leg_mask)
        return sum((masks >> position & 1) << leg[None] for position, leg in enumerate(features.source_legs))


def compute_inclusion_probabilities(
    probabilities: Float[Array, "states n"], draw_count: Array
) -> Float[Array, "states n"]:
    """Return min(1, λ × probabilities), with λ raised until their sum is almost `draw_count`, and never above it."""
    inclusion = draw_count * probabilities
    for _ in range(_CAPPING_ITERATIONS):
        is_capped = inclusion >= 1
        remainder = jnp.sum(jnp.where(is_capped, 0.0, probabilities), 0, keepdims=True)
        scale = (draw_count - jnp.sum(is_capped, 0, keepdims=True)) / jnp.maximum(remainder, 1e-300)
        inclusion = jnp.where(is_capped, 1.0, scale * probabilities)
    return jnp.minimum(inclusion, 1.0)


@jax.jit
def _draw_helicities(
    sampler: HelicitySampler, features: HelicityFeatures | None, uniforms: Float[Array, "2 n"]
) -> HelicityDraws:
    state_count = len(sampler.state_masks)
    probabilities = jnp.full((state_count, uniforms.shape[1]), 1 / state_count)
    if sampler.network and features:
        shares = jnp.exp(jnp.nan_to_num(sampler.network(features.values))).astype(float)
        probabilities += (1 - sampler.uniform_fraction) * (
            shares / shares.sum(0, keepdims=True) - probabilities
        )
    inclusion = jax.lax.optimization_barrier(
        compute_inclusion_probabilities(probabilities, sampler.draw_count)
    )
    cumulative = jnp.matmul(jnp.tri(state_count), inclusion, precision="highest")
    draws = jnp.arange(MAX_DRAW_COUNT)[:, None]
    indices = sum((row[None] < draws + uniforms[:1]).astype(jnp.int32) for row in cumulative)
    is_drawn = (indices < state_count) & (draws < sampler.draw_count)
    indices = jax.lax.optimization_barrier(jnp.minimum(indices, state_count - 1))
    weights = jnp.where(
        is_drawn, (1 + sampler.is_parity_symmetric) / jnp.take_along_axis(inclusion, indices, 0), 0.0
    )
    masks = (
        sampler.state_masks[indices] ^ (sampler.is_parity_symmetric & (uniforms[1:] < 0.5)) * sampler.leg_mask
    )
    return HelicityDraws(
        sampler.restore_leg_order(masks, features) if features else masks, weights, sampler.draw_count
    )
