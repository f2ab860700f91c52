"""VEGAS (Lepage, J. Comput. Phys. 27, 192), with one grid for each value of a discrete index."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from numpy.typing import ArrayLike

from jaxdip.errors import SamplingError
from jaxdip.sampling import refine
from jaxdip.sampling.sampler import Draw, choose_index, clip_to_interior, multiply_rows
from jaxdip.unweighting import trials
from jaxdip.unweighting.random_numbers import sample_uniform


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Vegas:
    """A sampler that maps uniform random numbers r to points u, piecewise linearly on each axis.

    Unlike in Lepage's algorithm, the bins are not equally likely: their probability decreases towards both ends of an
    axis. Otherwise a wide end bin, across which the integrand falls steeply, would determine the maximum weight.

    Start from `Vegas.uniform` and train with `adapt`, or let `integrate` do both.

    Attributes:
        edges: The bin edges in u, shape [indices, dim, bins + 1].
        probabilities: The probability of each index, shape [indices].
        target: The running estimate of each bin's optimal probability, shape [indices, dim, bins].
        evidence: The effective number of points behind `target`, shape [indices].

    Example:
        >>> vegas = jaxdip.Vegas.uniform(2, indices=3)
        >>> vegas.dim, vegas.indices, vegas.bins
        (2, 3, 64)
    """

    edges: Float[Any, "indices dim edges"]
    probabilities: Float[Any, " indices"]
    target: Float[Any, "indices dim bins"]
    evidence: Float[Any, " indices"]

    @classmethod
    def uniform(cls, dim: int, indices: int = 1, bins: int = 64, active: ArrayLike | None = None) -> Vegas:
        """Create an untrained sampler, whose density is constant.

        Args:
            dim: The number of continuous coordinates.
            indices: The number of values of the discrete index.
            bins: The number of bins on each axis, which must be even.
            active: One boolean for each index. An inactive index is padding, and is never drawn.

        Returns:
            The sampler, in which all active indices are equally likely.

        Raises:
            SamplingError: If a size is invalid, or no index is active.

        Example:
            >>> jaxdip.Vegas.uniform(2, indices=3, active=[True, False, True]).probabilities.tolist()
            [0.5, 0.0, 0.5]
        """
        if dim < 1 or indices < 1 or bins < 2 or bins % 2:
            raise SamplingError(
                f"VEGAS needs dim ≥ 1, indices ≥ 1 and an even number of bins, not {dim}, {indices}, {bins}."
            )
        is_active = np.ones(indices, bool) if active is None else np.asarray(active, bool)
        if is_active.shape != (indices,) or not is_active.any():
            raise SamplingError(f"`active` must hold {indices} booleans, at least one of them true.")
        edges = np.tile(refine.compute_quantiles(bins), (indices, dim, 1))
        return jax.device_put(cls(edges, is_active / is_active.sum(), np.diff(edges), np.zeros(indices)))

    @property
    def indices(self) -> int:
        """The number of values of the discrete index, including padding."""
        return self.edges.shape[0]

    @property
    def dim(self) -> int:
        """The number of continuous coordinates."""
        return self.edges.shape[1]

    @property
    def bins(self) -> int:
        """The number of bins on each axis."""
        return self.edges.shape[2] - 1

    def sample(self, key: PRNGKeyArray, n: int) -> Draw:
        """Draw independent points.

        Args:
            key: A JAX random key.
            n: The number of points.

        Returns:
            A named tuple of the points `u` [dim, n], their `index` [n] and their joint `density` [n].

        Example:
            >>> jaxdip.Vegas.uniform(2).sample(jax.random.key(0), 5).u.shape
            (2, 5)
        """
        r = sample_uniform(key, (self.dim + 1, n))
        index = choose_index(self.probabilities, r[-1])
        u, density = self.forward(r[:-1], index)
        return Draw(u, index, density * self.probabilities[index])

    def density(self, u: Float[Any, "dim n"], index: Int[Any, " n"]) -> Float[Array, " n"]:
        """Evaluate the joint density of points and their index.

        Args:
            u: The points, shape [dim, n].
            index: The index of each point, shape [n].

        Returns:
            The density, which includes the probability of the index, shape [n].

        Example:
            >>> vegas = jaxdip.Vegas.uniform(1, indices=4)
            >>> round(vegas.density(jnp.array([[0.3]]), jnp.array([0])).item(), 6)
            0.25
        """
        return self.inverse(u, index)[1] * self.probabilities[index]

    def forward(
        self, r: Float[Any, "dim n"], index: Int[Any, " n"]
    ) -> tuple[Float[Array, "dim n"], Float[Array, " n"]]:
        """Map uniform random numbers to points.

        Args:
            r: Numbers in (0, 1), shape [dim, n].
            index: The index of each point, which selects its grid, shape [n].

        Returns:
            The points u [dim, n], and their density conditional on the index [n].

        Example:
            >>> u, density = jaxdip.Vegas.uniform(1).forward(jnp.array([[0.3]]), jnp.array([0]))
            >>> round(u.item(), 6), round(density.item(), 6)
            (0.3, 1.0)
        """
        half = self.bins // 2
        # The inverse of `refine.compute_quantile` gives the bin without a search.
        bins_from_end = jnp.minimum((jnp.sqrt(2 * jnp.minimum(r, 1 - r)) * half).astype(jnp.int32), half - 1)
        bin_index = jax.lax.optimization_barrier(
            jnp.where(r < 0.5, bins_from_end, self.bins - 1 - bins_from_end)
        )
        edge, slope = jax.lax.optimization_barrier(self._get_edge_and_slope(bin_index, index))
        u = clip_to_interior(edge + slope * (r - refine.compute_quantile(bin_index, self.bins, jnp)))
        return u, 1 / multiply_rows(slope)

    def inverse(
        self, u: Float[Any, "dim n"], index: Int[Any, " n"]
    ) -> tuple[Float[Array, "dim n"], Float[Array, " n"]]:
        """Map points back to the uniform random numbers that produce them.

        Args:
            u: The points, shape [dim, n].
            index: The index of each point, which selects its grid, shape [n].

        Returns:
            The numbers r [dim, n], and the density at `u` conditional on the index [n].

        Example:
            >>> r, density = jaxdip.Vegas.uniform(1).inverse(jnp.array([[0.3]]), jnp.array([0]))
            >>> round(r.item(), 6), round(density.item(), 6)
            (0.3, 1.0)
        """
        step_count = (self.bins - 1).bit_length()

        def search_step(step: Array, bin_index: Array) -> Array:
            candidate = jnp.minimum(bin_index + (1 << (step_count - 1 - step)), self.bins - 1)
            return jnp.where(self._get_edge_and_slope(candidate, index)[0] <= u, candidate, bin_index)

        bin_index = jax.lax.fori_loop(
            jnp.int32(0), jnp.int32(step_count), search_step, jnp.zeros(u.shape, jnp.int32)
        )
        edge, slope = self._get_edge_and_slope(bin_index, index)
        r = clip_to_interior(refine.compute_quantile(bin_index, self.bins, jnp) + (u - edge) / slope)
        return r, 1 / multiply_rows(slope)

    def _get_edge_and_slope(
        self, bin_index: Int[Array, "dim n"], index: Int[Any, " n"]
    ) -> tuple[Array, Array]:
        """Return the lower edge and du/dr of each coordinate's bin."""
        axis_index = index[None] * self.dim + jnp.arange(self.dim, dtype=jnp.int32)[:, None]
        flat_index = axis_index * (self.bins + 1) + bin_index
        lower, upper = (
            self.edges.ravel().at[edge_index].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for edge_index in (flat_index, flat_index + 1)
        )
        upper_quantile = refine.compute_quantile(bin_index + 1, self.bins, jnp)
        bin_probability = upper_quantile - refine.compute_quantile(bin_index, self.bins, jnp)
        return lower, (upper - lower) / bin_probability

    def adapt(self, draw: Draw, weights: ArrayLike, *, power: float | int = 2.0) -> Vegas:
        """Take one training step towards the minimum of ⟨|w|^power⟩. It runs in NumPy, so call it outside `jit`.

        Args:
            draw: Points from this sampler's `sample`.
            weights: f / density at those points. Signs are ignored, and NaN and infinity count as zero.
            power: 2 minimises the variance, 3 or 4 favours the unweighting efficiency, and 1 matches the marginal
                distributions of |f|. It is lowered for an index with too few effective points.

        Returns:
            The adapted sampler, or this one if all weights are zero.

        Raises:
            SamplingError: If `weights` does not have one entry for each point, or `power` is below 1.

        Example:
            >>> vegas = jaxdip.Vegas.uniform(1)
            >>> draw = vegas.sample(jax.random.key(0), 4096)
            >>> adapted = vegas.adapt(draw, draw.u[0] ** 4 / draw.density)
            >>> bool(adapted.edges[0, 0, 32] > 0.6)  # the median has moved up from 0.5
            True
        """
        u, index = np.asarray(draw.u), np.asarray(draw.index)
        abs_weights = trials.compute_finite_magnitudes(weights)
        if abs_weights.shape != index.shape:
            raise SamplingError(
                f"There are {index.size} points, but the weights have shape {abs_weights.shape}."
            )
        if not power >= 1:
            raise SamplingError(f"`power` must be at least 1, but is {power}.")
        if not abs_weights.any():
            return self
        edges, target, evidence = np.array(self.edges), np.array(self.target), np.array(self.evidence)
        for i in np.unique(index[abs_weights > 0]):
            selected = np.flatnonzero(index == i)
            edges[i], target[i], evidence[i] = refine.refine_grid(
                edges[i], target[i], evidence[i], u.take(selected, axis=1), abs_weights[selected], power
            )
        probabilities = refine.refine_probabilities(
            np.asarray(self.probabilities), index, abs_weights, power, refine.UNIFORM_FRACTION
        )
        return jax.device_put(Vegas(edges, probabilities, target, evidence))
