"""A sampler that composes a trainable neural map (the warp) with a VEGAS grid."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxdip.sampling.sampler import Draw, choose_index, clip_to_interior
from jaxdip.sampling.vegas import Vegas
from jaxdip.unweighting.random_numbers import sample_uniform
from jaxdip.unweighting.trials import BATCH_SIZE

# The learned index probabilities are mixed with this fraction of the grid's, so that none can fall to zero.
_BASE_INDEX_FRACTION = 0.1


@runtime_checkable
class Warp(Protocol):
    """A trainable map z → r of the unit hypercube onto itself, conditioned on the one-hot discrete index."""

    def map_forward(self, z: Float[Array, "dim n"], one_hot: Array) -> tuple[Array, Array]:
        """Return the images r of the uniform points `z`, and the density at r."""

    def compute_density(
        self, r: Float[Array, "dim n"], one_hot: Array, z_guess: Array | None = None
    ) -> Array:
        """Return the density at `r`. An iterative inverse starts from `z_guess`."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WarpedSampler:
    """The sampler uniform z → warp → r → VEGAS → u.

    The VEGAS grids flatten the peaks along each axis, and the warp learns the correlations between axes.
    """

    base: Vegas
    warp: Warp
    index_logits: Float[Any, " indices"]  # logarithms of learned factors on the index probabilities of `base`
    # Defensive importance sampling: one point in this many bypasses the warp, so that no weight exceeds that of `base`
    # by more than this factor. 0 turns it off.
    defensive_period: int = field(default=0, metadata={"static": True})

    @classmethod
    def from_base(cls, base: Vegas, warp: Warp, defensive: int = 0) -> WarpedSampler:
        """Return the sampler whose index probabilities equal those of `base`."""
        return cls(base, warp, jnp.zeros(base.indices, jnp.float32), defensive)

    @property
    def dim(self) -> int:
        return self.base.dim

    @property
    def indices(self) -> int:
        return self.base.indices

    @property
    def probabilities(self) -> Float[Array, " indices"]:
        """The probability of each index."""
        learned = self.base.probabilities * jnp.exp(self.index_logits.astype(jnp.float64))
        return (
            1 - _BASE_INDEX_FRACTION
        ) * learned / learned.sum() + _BASE_INDEX_FRACTION * self.base.probabilities

    def sample(self, key: PRNGKeyArray, n: int) -> Draw:
        """Draw n points."""
        return self.sample_with_latents(key, n)[0]

    def sample_with_latents(self, key: PRNGKeyArray, n: int) -> tuple[Draw, Array, Array, Array]:
        """Draw n points, and also return their z, their r, and the joint density of r and the index."""
        period = self.defensive_period or 1
        uniforms = sample_uniform(key, (self.dim + 2, -(-n // period) * period))
        z, index = uniforms[:-2], choose_index(self.probabilities, uniforms[-2])
        if self.defensive_period:
            z, r, index, density = (
                array[..., :n] for array in self._map_defensively(z, index, uniforms[-1, 0])
            )
        else:
            r, density = self.warp.map_forward(z, self.encode_index(index))
        density = self._compute_joint_density(density, index)
        u, base_density = self.base.forward(clip_to_interior(r), index)
        return Draw(u, index, density * base_density), z, r, density

    def _map_defensively(self, z: Array, index: Array, phase: Array) -> list[Array]:
        """Return z, r, the index and the warp's density, reordered so that every `defensive`-th point has r = z.

        A fixed number of bypassing points keeps the shapes static. The uniform `phase` shifts their positions, so that
        each position in the batch has the mixture's distribution and any prefix is an unbiased sample.
        """
        bypass_count = len(index) // self.defensive_period
        mapped, mapped_density = self.warp.map_forward(
            z[:, bypass_count:], self.encode_index(index[bypass_count:])
        )
        bypass_density = self.warp.compute_density(
            z[:, :bypass_count], self.encode_index(index[:bypass_count])
        )
        r = jnp.concatenate([z[:, :bypass_count], mapped], -1)
        density = jnp.concatenate([bypass_density, mapped_density])
        group, offset = jnp.divmod(jnp.arange(len(index), dtype=jnp.int32), self.defensive_period)
        order = (
            offset + (phase * self.defensive_period).astype(jnp.int32)
        ) % self.defensive_period * bypass_count + group
        return [jnp.take(array, order, axis=-1, mode="clip") for array in (z, r, index, density)]

    def _compute_joint_density(self, density: Array, index: Array) -> Array:
        """Add the defensive component to the warp's `density`, and multiply by the probability of the index."""
        if self.defensive_period:
            density = density + (1 - density) / self.defensive_period
        return density * self.probabilities[index]

    def density(self, u: Float[Any, "dim n"], index: Int[Any, " n"]) -> Float[Array, " n"]:
        """Return the joint density of the points `u` and their `index`."""
        r, base_density = self.base.inverse(u, index)
        return base_density * self.compute_latent_density(r, index)

    def compute_latent_density(
        self, r: Array, index: Array, z_guess: Array | None = None
    ) -> Float[Array, " n"]:
        """Return the joint density of `r` and `index`, which excludes the Jacobian of the VEGAS grid."""
        return self._compute_joint_density(
            self.warp.compute_density(r, self.encode_index(index), z_guess), index
        )

    def encode_index(self, index: Int[Array, " n"]) -> Float[Array, "indices n"]:
        """Return the one-hot encoding that conditions the networks."""
        return jax.nn.one_hot(index, self.indices, dtype=jnp.float32, axis=0)


@jax.jit
def draw_with_latents(
    sampler: WarpedSampler, key: PRNGKeyArray, counter: int | Array
) -> tuple[Draw, Array, Array, Array]:
    """Return `sampler.sample_with_latents` for batch `counter` of the stream `key`."""
    return sampler.sample_with_latents(jax.random.fold_in(key, counter), BATCH_SIZE)
