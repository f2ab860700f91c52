"""A stack of coupling layers on the unit hypercube (i-flow, arXiv:2001.05486)."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdip.sampling.network import Network
from jaxdip.sampling.sampler import multiply_rows
from jaxdip.sampling.transforms import apply_transform, count_parameters

# Keeps the logit of the network inputs finite at 0 and 1.
_LOGIT_OFFSET = 2e-3


def build_binary_masks(dim: int, layer_count: int | None = None) -> np.ndarray:
    """Return booleans [layers, dim] for the coordinates that each layer transforms. The default is 2⌈log₂ dim⌉ layers.

    Each coordinate has a distinct binary code, and each bit gives a mask and its complement. Every coordinate is
    therefore transformed conditionally on every other in some layer. The codes come in complementary pairs, so that
    every mask splits the coordinates in half and all layers share one compiled body.
    """
    half = (dim + 1) // 2
    bit_count = (half - 1).bit_length() + 1
    layer = np.arange(2 * bit_count if layer_count is None else layer_count)[:, None]
    first_half = ((2 * np.arange(half) >> (layer // 2 % bit_count)) + layer) % 2 == 1
    return np.concatenate([first_half, ~first_half], axis=1)[:, :dim]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CouplingStack:
    """A bijection z → r. Each layer transforms half the coordinates, conditionally on the others and on the index."""

    networks: Network  # stacked over layers
    transform: str = field(metadata={"static": True})

    @classmethod
    def create_identity(
        cls,
        rng: np.random.Generator,
        dim: int,
        index_count: int,
        *,
        transform: str,
        bin_count: int,
        hidden_widths: tuple[int, ...],
        layer_count: int | None,
    ) -> CouplingStack:
        """Return an untrained stack, which is the identity map."""
        half = (dim + 1) // 2
        widths = (half, *hidden_widths, half * count_parameters(transform, bin_count))
        layer_count = layer_count or max(4, len(build_binary_masks(dim)))
        return cls(Network.create_with_zero_output(rng, widths, index_count, (layer_count,)), transform)

    def map_forward(self, z: Float[Array, "dim n"], one_hot: Array) -> tuple[Array, Array]:
        """Return the images r of the uniform points `z`, and the density at r."""
        return self._apply_layers(z, one_hot, sampling=True)

    def compute_density(
        self, r: Float[Array, "dim n"], one_hot: Array, z_guess: Array | None = None
    ) -> Array:
        """Return the density at `r`. The inverse has a closed form, so `z_guess` is unused."""
        return self._apply_layers(r, one_hot, sampling=False)[1]

    def _apply_layers(self, x: Array, one_hot: Array, *, sampling: bool) -> tuple[Array, Array]:
        """Map z → r if `sampling`, and r → z otherwise. In both cases also return the density at r."""
        dim, n = x.shape
        half = (dim + 1) // 2
        # An odd dimension is padded with a constant coordinate, which no layer changes.
        first, second = jnp.split(jnp.pad(x, ((0, dim % 2), (0, 0)), constant_values=0.5), 2)
        masks = build_binary_masks(dim, len(self.networks.weights[0]))[:, :half, None]
        is_padding = (np.arange(half, 2 * half) >= dim)[:, None]

        def apply_layer(state: tuple[Array, Array, Array], layer: tuple[Network, Any]) -> tuple[tuple, None]:
            (first, second, slopes), (network, mask) = state, layer
            conditioning, inputs = jnp.where(mask, second, first), jnp.where(mask, first, second)
            # Large weights concentrate near the faces of the hypercube. A logit lets the network resolve that region.
            odds = (conditioning + _LOGIT_OFFSET).astype(jnp.float32)
            odds = odds / (1 + _LOGIT_OFFSET - conditioning).astype(jnp.float32)
            raw_parameters = network(0.6 * jnp.log(odds), one_hot, jax.nn.hard_swish)
            outputs, slope = apply_transform(
                self.transform, raw_parameters.reshape(-1, half, n), inputs, inverse=sampling
            )
            if dim % 2:
                outputs = jnp.where(is_padding & ~mask, 0.5, outputs)
                slope = jnp.where(is_padding & ~mask, 1, slope)
            outputs, slope = jax.lax.optimization_barrier((outputs, slope))
            return (jnp.where(mask, outputs, first), jnp.where(mask, second, outputs), slopes * slope), None

        initial = (first, second, jnp.ones_like(first))
        (first, second, slopes), _ = jax.lax.scan(
            apply_layer, initial, (self.networks, masks), reverse=not sampling
        )
        return jnp.concatenate([first, second])[:dim], multiply_rows(slopes)
