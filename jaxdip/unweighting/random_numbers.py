"""Float64 random numbers from JAX keys."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray


def sample_uniform(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Return uniform random numbers with 52 random bits, strictly inside (0, 1)."""
    return jax.lax.optimization_barrier(jax.random.uniform(key, shape, jnp.float64) + 2.0**-53)


def create_numpy_rng(key: PRNGKeyArray) -> np.random.Generator:
    """Return a NumPy generator seeded by `key`, for draws that would take longer to compile in JAX than to run."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))
