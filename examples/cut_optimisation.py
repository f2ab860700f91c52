"""Choose a dilepton mass window by gradient ascent of S / √(S + B), over a flat background."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxdip

BACKGROUND = 30.0  # pb/GeV
INITIAL_WINDOW = (80.0, 100.0)  # GeV


def main() -> np.ndarray:
    settings = {"cuts.dilepton_mass": INITIAL_WINDOW}
    sigma = jaxdip.cross_section_function("u u~ > e- e+", points=30_000, settings=settings, seed=1)

    @jax.jit
    @jax.value_and_grad
    def compute_log_significance(window: jax.Array) -> jax.Array:
        signal = sigma(cuts=replace(sigma.cuts, dilepton_mass=window))
        return jnp.log(signal / jnp.sqrt(signal + BACKGROUND * (window[1] - window[0])))

    window, history = np.array(INITIAL_WINDOW), []
    for _ in range(16):
        value, gradient = compute_log_significance(window)
        history.append((*window, np.exp(value)))
        window = window + 50 * np.asarray(gradient)
    print("Best window: {:.1f} to {:.1f} GeV".format(*window))

    low, high, significance = np.array(history).T
    figure, (top, bottom) = plt.subplots(2, sharex=True, layout="constrained")
    top.fill_between(range(len(history)), low, high, alpha=0.5)
    top.set(ylabel="window / GeV")
    bottom.plot(significance)
    bottom.set(xlabel="step", ylabel="S / √(S + B) for 1/pb")
    figure.savefig("cut_optimisation.png")
    return window


if __name__ == "__main__":
    main()
