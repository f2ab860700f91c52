"""Fit the top mass to a pseudo-data histogram of m(tt), by gradient descent through the cross section."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxdip

PROCESS = "g g > t t~"
EDGES = np.array([300.0, 380, 410, 450, 500, 570, 700, 1000])  # GeV
LUMINOSITY = 10.0  # 1/pb
TRUE_MASS, INITIAL_MASS = 171.0, 178.0

type Prediction = Callable[[float], tuple[jax.Array, jax.Array]]


def compute_pair_mass(momenta: jax.Array | np.ndarray) -> jax.Array:
    total = momenta[:, 2] + momenta[:, 3]
    return jnp.sqrt(total[:, 0] ** 2 - jnp.sum(total[:, 1:] ** 2, -1))


def build_prediction(points: int) -> Prediction:
    """Return a function from the top mass to the expected counts and their derivative."""
    sigma = jaxdip.cross_section_function(PROCESS, points=points, smoothing=0.02, seed=1)

    def compute_expected_counts(mass: jax.Array) -> jax.Array:
        return LUMINOSITY * sigma(
            jaxdip.StandardModel(top_mass=mass), observable=compute_pair_mass, edges=EDGES
        )

    return jax.jit(lambda mass: jax.jvp(compute_expected_counts, (mass,), (1.0,)))


def generate_pseudo_data(truth: jaxdip.Generator, seed: int) -> np.ndarray:
    count = np.random.default_rng(seed).poisson(LUMINOSITY * truth.cross_section)
    events = jaxdip.generate(truth, int(count), seed=seed)
    return np.histogram(
        compute_pair_mass(events.momenta), EDGES, weights=events.weights / truth.cross_section
    )[0]


def fit_mass(predict: Prediction, counts: np.ndarray, mass: float = INITIAL_MASS) -> tuple[float, float]:
    """Maximise the Poisson likelihood by Fisher scoring, and return the mass and its error."""
    for _ in range(20):
        expected, slope = predict(mass)
        gradient, information = jnp.sum((1 - counts / expected) * slope), jnp.sum(slope**2 / expected)
        step, error = float(gradient / information), float(information**-0.5)
        mass -= step
        if abs(step) < 0.1 * error:
            break
    return mass, error


def main() -> tuple[float, float]:
    predict = build_prediction(100_000)
    counts = generate_pseudo_data(
        jaxdip.prepare(PROCESS, 5000, settings={"model.top_mass": TRUE_MASS}, seed=2), 3
    )
    mass, error = fit_mass(predict, counts)
    print(f"m_t = {mass:.2f} ± {error:.2f} GeV, from data generated at {TRUE_MASS} GeV")

    figure, axes = plt.subplots(layout="constrained")
    widths = np.diff(EDGES)
    axes.errorbar(
        EDGES[:-1] + widths / 2, counts / widths, counts**0.5 / widths, fmt="k.", label="pseudo-data"
    )
    for name, value in (("start", INITIAL_MASS), ("fit", mass)):
        axes.stairs(predict(value)[0] / widths, EDGES, label=f"{name}: {value:.1f} GeV")
    axes.set(xlabel="m(tt) / GeV", ylabel="events / GeV")
    axes.legend()
    figure.savefig("top_mass_fit.png")
    return mass, error


if __name__ == "__main__":
    main()
