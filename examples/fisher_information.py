"""The Fisher information of Drell-Yan events on the Z mass and width, from the per-event scores."""

import matplotlib.pyplot as plt
import numpy as np

import jaxdip

EVENT_COUNT = 10_000  # in the hypothetical measurement


def main() -> np.ndarray:
    events, model = jaxdip.generate("u u~ > e- e+", 20_000, seed=1), jaxdip.StandardModel()
    # The joint score excludes the information in the total rate.
    scores = jaxdip.score(events, ["z_mass", "z_width"], joint=True)
    information = np.cov(scores.T, aweights=np.abs(events.weights))
    covariance = np.linalg.inv(EVENT_COUNT * information)
    print(
        "With {} events: δm_Z = {:.3f} GeV, δΓ_Z = {:.3f} GeV".format(
            EVENT_COUNT, *np.diag(covariance) ** 0.5
        )
    )

    angles = np.linspace(0, 2 * np.pi, 200)
    mass, width = np.linalg.cholesky(covariance) @ [np.cos(angles), np.sin(angles)]
    figure, axes = plt.subplots(layout="constrained")
    for deviations in (1, 2):
        axes.plot(
            model.z_mass + deviations * mass,
            model.z_width + deviations * width,
            label=f"Δχ² = {deviations**2}",
        )
    axes.set(xlabel="m_Z / GeV", ylabel="Γ_Z / GeV", title=f"Expected from {EVENT_COUNT:,} events")
    axes.legend()
    figure.savefig("fisher_information.png")
    return information


if __name__ == "__main__":
    main()
