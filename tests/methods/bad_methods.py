"""Samplers and surrogates that are poor on purpose, or wrong."""

import jax
import jax.numpy as jnp


class SkewedSampler:
    """A plain object without channels: the grid of one channel, which never draws u[0] in its upper 10%."""

    indices, fraction = 1, 0.9

    def __init__(self, integrand):
        self.dim, self.grid, self.channel = (
            integrand.dim,
            integrand.grid,
            int(integrand.grid.probabilities.argmax()),
        )

    def sample(self, key, n):
        r = jax.random.uniform(key, (self.dim, n)).at[0].multiply(self.fraction)
        u, density = self.grid.forward(r, jnp.full(n, self.channel))
        return u, None, density / self.fraction

    def density(self, u, index):
        r, density = self.grid.inverse(u, index + self.channel)
        return jnp.where(r[0] < self.fraction, density / self.fraction, 0)


def estimate_m2_badly(momenta):
    """It ignores the matrix element, has a wrong sign and normalisation, and is 0, NaN or infinite in three regions."""
    energy, px, py, pz = momenta[2]
    values = -1e80 * (1 + (pz / energy) ** 2)
    return jnp.select([px > 150, py > 150, pz > 600], [0.0, jnp.nan, jnp.inf], values)


class MappedSampler:
    """Uniform random numbers mapped by `transform`, which report the density `compute_density`."""

    def __init__(self, dim, transform=lambda r: r, compute_density=lambda u: jnp.ones(u.shape[1])):
        self.dim, self.indices, self.transform, self.compute_density = dim, 1, transform, compute_density

    def sample(self, key, n):
        u = self.transform(jax.random.uniform(key, (self.dim, n)))
        return u, jnp.zeros(n, int), self.compute_density(u)

    def density(self, u, index):
        return self.compute_density(u)
