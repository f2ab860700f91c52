"""Two-stage unweighting of e+ e- > u u~ g with a sampler and a surrogate of your own."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

import jaxdip

integrand = jaxdip.integrand("e+ e- > u u~ g", settings={"beams.energy": 45.594, "cuts.durham_y": 0.02})


def sample_points(key: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
    """Return n points of the unit hypercube, and their density (1 + u₀) / 1.5."""
    u = jax.random.uniform(key, (n, integrand.dim))
    u = u.at[:, 0].set(jnp.sqrt(1 + 3 * u[:, 0]) - 1)
    return u, (1 + u[:, 0]) / 1.5


def estimate_weight(u: jax.Array) -> jax.Array:
    """Approximate the weight. Any positive function is unbiased, and a closer one saves exact evaluations."""
    return 1 + u[:, 0]


def main() -> tuple[float, float]:
    events = jaxdip.unweight(
        sample_points, lambda u: integrand(u)[1], 5000, surrogate=estimate_weight, seed=1
    )
    print(f"σ = {events.value:.0f} ± {events.error:.0f} pb, with ε₂ = {events.efficiency_stage2:.0%}")
    momenta, _ = integrand(events.points)
    figure, axes = plt.subplots(layout="constrained")
    axes.hist(momenta[:, 4, 0], 30, weights=events.weights, histtype="step")
    axes.set(xlabel="gluon energy / GeV", ylabel="events")
    figure.savefig("own_sampler.png")
    return events.value, events.error


if __name__ == "__main__":
    main()
