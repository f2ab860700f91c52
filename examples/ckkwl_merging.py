"""Z + 0, 1 and 2 jets, merged with Pythia's CKKW-L. It needs `pip install pythia8mc matplotlib`."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pythia8mc

import jaxdip

MERGING_SCALE, RADIUS, MAX_JETS = 20.0, 0.4, 2
# The generation cut is Pythia's merging scale, and no other cut applies to the jets.
SETTINGS = {"cuts.jet_kt": MERGING_SCALE, "cuts.jet_kt_radius": RADIUS, "cuts.jet_dr": 0, "scales.mu": 91.188}
PYTHIA = f"""
Print:quiet = on
Beams:frameType = 4
PartonLevel:MPI = off
HadronLevel:all = off
Merging:doKTMerging = on
Merging:ktType = 1
Merging:Dparameter = {RADIUS}
Merging:TMS = {MERGING_SCALE}
Merging:Process = pp>e+e-
Merging:nJetMax = {MAX_JETS}
Merging:includeWeightInXsection = off
"""


def iter_merged_events(path: Path) -> Iterator[tuple[float, float, int]]:
    """Yield each showered event's weight, the pT of its Z boson, and its number of jets above 30 GeV."""
    pythia, jet_finder = pythia8mc.Pythia("", False), pythia8mc.SlowJet(-1, RADIUS, 30.0, 4.5, 1)
    for line in [*PYTHIA.strip().splitlines(), f"Beams:LHEF = {path}"]:
        pythia.readString(line)
    if not pythia.init():
        raise RuntimeError(f"Pythia cannot read {path}.")
    while (showered := pythia.next()) or not pythia.infoPython().atEndOfFile():
        info, event = pythia.infoPython(), pythia.event
        if showered and info.mergingWeight():
            boson = [particle for particle in event if particle.id() == 23][-1]
            boson_pt = boson.pT()
            for index in boson.daughterListRecursive():
                event[index].statusNeg()  # keeps the leptons out of the jets
            jet_finder.analyze(event)
            yield info.weight() * info.mergingWeight(), boson_pt, jet_finder.sizeJet()


def main(event_count: int = 10_000) -> list[float]:
    samples = []
    for jets in range(MAX_JETS + 1):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "events.lhe")
            jaxdip.generate_file("p p > e- e+" + " j" * jets, event_count, path, settings=SETTINGS, seed=jets)
            weights, *observed = np.array(list(iter_merged_events(path))).T
        samples.append((weights / event_count, *observed))
        print(f"Z + {jets} jets: {weights.sum() / event_count:.1f} pb after merging")

    weights, boson_pts, jet_counts = zip(*samples, strict=True)
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
    histogram_options = {
        "weights": weights,
        "stacked": True,
        "log": True,
        "label": [f"Z + {n}" for n in range(len(samples))],
    }
    left.hist(boson_pts, np.linspace(0, 200, 21), **histogram_options)
    left.set(xlabel="pT of the Z / GeV", ylabel="σ / pb")
    right.hist(jet_counts, np.arange(6) - 0.5, **histogram_options)
    right.set(xlabel="jets above 30 GeV")
    right.legend(title="from the sample")
    figure.savefig("ckkwl_merging.png")
    return [each.sum() for each in weights]


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
