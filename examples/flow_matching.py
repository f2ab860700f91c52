"""A flow-matching sampler in Flax NNX for e+ e- > u u~ g, trained by jaxdip and compared with its own sampler."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from flax import nnx
from jax.scipy.stats import norm

import jaxdip

SETTINGS = {"beams.energy": 45.594, "cuts.durham_y": 0.02}
WIDTH, STEP_COUNT, NEWTON_ITERATIONS = 32, 6, 3
# The flow stops before time 1. That smooths the edges of the cuts, and keeps every Euler step invertible.
END_TIME = 0.8
STEP_TIMES = END_TIME * (np.arange(STEP_COUNT) + 0.5) / STEP_COUNT


class FlowMatchingSampler(nnx.Module):
    """Gaussian noise → a learned velocity field → the normal CDF → jaxdip's VEGAS grid, for each channel.

    The density is the exact one of the Euler steps, so their discretisation error adds no bias.
    """

    training_steps, learning_rate = 3000, 1e-2  # with these, set-up trains a copy on `compute_loss`

    def __init__(self, integrand: jaxdip.SubprocessIntegrand) -> None:
        self.dim, self.indices, self.grid = integrand.dim, integrand.indices, nnx.data(integrand.grid)
        rngs = nnx.Rngs(0)
        self.network = nnx.Sequential(
            nnx.Linear(self.dim + self.indices + 1, WIDTH, rngs=rngs),
            nnx.silu,
            nnx.Linear(WIDTH, WIDTH, rngs=rngs),
            nnx.silu,
            nnx.Linear(WIDTH, self.dim, kernel_init=nnx.initializers.zeros, rngs=rngs),
        )

    def compute_velocity(self, x: jax.Array, time: jax.Array, index: jax.Array) -> jax.Array:
        """Return the velocity at one point x [dim]."""
        inputs = jnp.concatenate([x, jax.nn.one_hot(index, self.indices), 4 * time[None] - 2])
        return self.network(inputs.astype(jnp.float32))

    def take_step(self, x: jax.Array, time: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the Jacobian and the result of one Euler step."""

        def advance_point(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            result = x + self.compute_velocity(x, time, index) * END_TIME / STEP_COUNT
            return result, result

        return jax.jacfwd(advance_point, has_aux=True)(x)

    def map_forward(self, z: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the image of the noise z [dim], and its density relative to a Gaussian."""

        def advance_point(x: jax.Array, time: jax.Array) -> tuple[jax.Array, jax.Array]:
            jacobian, x = self.take_step(x, time, index)
            return x, jnp.linalg.det(jacobian)

        x, determinants = jax.lax.scan(advance_point, z, STEP_TIMES)
        return x, jnp.exp((x @ x - z @ z) / 2) / determinants.prod()

    def map_backward(self, x: jax.Array, index: jax.Array) -> jax.Array:
        """Return the noise behind x [dim], by solving each Euler step with Newton's method."""

        def invert_step(target: jax.Array, time: jax.Array) -> tuple[jax.Array, None]:
            def refine_point(_: int, x: jax.Array) -> jax.Array:
                jacobian, image = self.take_step(x, time, index)
                return x - jnp.linalg.solve(jacobian, image - target)

            return jax.lax.fori_loop(0, NEWTON_ITERATIONS, refine_point, target), None

        return jax.lax.scan(invert_step, x, STEP_TIMES, reverse=True)[0]

    def sample(self, key: jax.Array, n: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        noise_key, index_key = jax.random.split(key)
        index = jax.random.choice(index_key, self.indices, (n,), p=self.grid.probabilities)
        x, density = jax.vmap(self.map_forward)(jax.random.normal(noise_key, (n, self.dim)), index)
        u, grid_density = self.grid.forward(norm.cdf(x.T), index)
        return u, index, density * grid_density * self.grid.probabilities[index]

    def density(self, u: jax.Array, index: jax.Array) -> jax.Array:
        r, grid_density = self.grid.inverse(u, index)
        _, density = jax.vmap(self.map_forward)(jax.vmap(self.map_backward)(norm.ppf(r.T), index), index)
        return density * grid_density * self.grid.probabilities[index]

    def compute_loss(self, key: jax.Array, batch: jaxdip.TrainingData) -> jax.Array:
        """Return the flow-matching loss. The batch follows the cross section, so its points need no weights."""
        index, (noise_key, time_key) = batch.channel_indices, jax.random.split(key)
        x = norm.ppf(self.grid.inverse(batch.hypercube_points.T, index)[0].T)
        z, time = jax.random.normal(noise_key, x.shape), END_TIME * jax.random.uniform(time_key, index.shape)
        # On this path from z to x, the velocity field is zero where the grid is already perfect.
        cos, sin = jnp.cos(jnp.pi / 2 * time)[:, None], jnp.sin(jnp.pi / 2 * time)[:, None]
        velocity = jax.vmap(self.compute_velocity)(cos * z + sin * x, time, index)
        return jnp.mean((velocity - jnp.pi / 2 * (cos * x - sin * z)) ** 2)


def main(event_count: int = 20_000) -> tuple[jaxdip.MethodComparison, dict[str, jaxdip.TrainingData]]:
    methods = {"flow matching": {"sampler": FlowMatchingSampler}}
    comparison = jaxdip.compare_methods("e+ e- > u u~ g", methods, event_count, settings=SETTINGS, seed=1)
    print(comparison)
    figure, (weight_axes, energy_axes) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    samples = {}
    for seed, (name, generator) in enumerate(comparison.generators.items()):
        data = samples[name] = generator.get_integrand().sample_training_data(event_count, seed=seed)
        weights, bins = data.weights / data.trial_count, np.geomspace(0.03, 30, 46)
        weight_axes.hist(data.weights / data.weights.mean(), bins, histtype="step", label=name)
        energy_axes.hist(data.momenta[:, 4, 0], np.arange(0, 47, 2), weights=weights / 2, histtype="step")
    weight_axes.set(xlabel="trial weight / mean inside the cuts", ylabel="trials", xscale="log", yscale="log")
    energy_axes.set(xlabel="gluon energy / GeV", ylabel="dσ/dE / (pb/GeV)")
    figure.legend(loc="outside upper center", ncols=2)
    figure.savefig("flow_matching.png")
    return comparison, samples


if __name__ == "__main__":
    main()
