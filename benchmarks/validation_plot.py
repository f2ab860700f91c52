"""Draw docs/method/sherpa.png: Z + 2 jets against Sherpa's events. In a clone: python -m benchmarks.validation_plot"""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import jaxdip
from jaxdip.formats.events import Events
from tests import observables, references
from tests.comparisons import compute_chi2_p_value

LABELS = {
    "leading_jet_pt": "pT of the hardest jet / GeV",
    "second_jet_pt": "pT of the second jet / GeV",
    "jet_delta_r": "ΔR(j, j)",
    "dilepton_mass": "m(ℓℓ) / GeV",
    "cos_theta": "cos θ in the Collins-Soper frame",
    "initial_flavour": "heaviest incoming quark (0: none)",
}

events: Events = jaxdip.generate(references.get_card_path("pp_emepjj"), 200_000, seed=1)
histograms = observables.fill_histograms(events.momenta, events.pdg, events.weights)
sherpa = json.loads((references.DATA_DIRECTORY / "sherpa_pp_emepjj.json").read_text())["histograms"]
figure = plt.figure(figsize=(11, 7), layout="constrained")
for panel, (name, label) in zip(figure.subfigures(2, 3).flat, LABELS.items(), strict=True):
    main_axes, ratio_axes = panel.subplots(2, sharex=True, height_ratios=(3, 1.4))
    sums = [
        np.array(values[name][key])
        for values in (histograms, sherpa)
        for key in ("sum_weights", "sum_squared_weights")
    ]
    # The last bin can be open-ended, and is omitted.
    bin_count = len(sums[0]) - (histograms[name]["edges"][-1] > 10)
    edges = np.array(histograms[name]["edges"][: bin_count + 1])
    centres, widths = (edges[1:] + edges[:-1]) / 2, np.diff(edges)
    density, sherpa_density, sherpa_error = (
        values[:bin_count] / total.sum() / widths
        for values, total in ((sums[0], sums[0]), (sums[2], sums[2]), (sums[3] ** 0.5, sums[2]))
    )
    main_axes.stairs(density, edges, baseline=None, label="jaxdip")
    main_axes.errorbar(centres, sherpa_density, sherpa_error, fmt="k.", label="Sherpa")
    main_axes.set(yscale="log" if density.max() > 10 * density.min() else "linear")
    main_axes.legend(title=f"p = {compute_chi2_p_value(*sums, shape_only=True):.2f}")
    ratio_axes.axhline(1)
    ratio_axes.errorbar(centres, sherpa_density / density, sherpa_error / density, fmt="k.")
    ratio_axes.set(xlabel=label, ylabel="ratio", ylim=(0.75, 1.25))
figure.savefig(Path(__file__).parents[1] / "docs" / "method" / "sherpa.png", dpi=80)
