"""The run card's cuts in NumPy, written from their definitions in the manual."""

import itertools
from functools import cached_property

import numpy as np

from tests.sweep.particles import KINDS, MASSES


def compute_mass_squared(momentum):
    return (momentum[0] - momentum[3]) * (momentum[0] + momentum[3]) - momentum[1] ** 2 - momentum[2] ** 2


def compute_pt(momentum):
    return np.sqrt(momentum[1] ** 2 + momentum[2] ** 2)


def find_dilepton_pairs(final_pdg):
    """Return the index pairs of the opposite-sign, same-flavour charged leptons."""
    pairs = itertools.combinations(range(len(final_pdg)), 2)
    return [(a, b) for a, b in pairs if KINDS[final_pdg[a]] == "lepton" and final_pdg[a] == -final_pdg[b]]


class FinalState:
    """The observables of final momenta [legs, 4, n] in the laboratory frame."""

    def __init__(self, final_pdg, momenta):
        self.pdg, self.momenta = final_pdg, momenta
        self.pt = compute_pt(momenta.swapaxes(0, 1))

    def find_legs(self, *kinds):
        return [leg for leg, pdg in enumerate(self.pdg) if KINDS[pdg] in kinds]

    @cached_property
    def eta(self):
        return np.arcsinh(self.momenta[:, 3] / self.pt)

    @cached_property
    def phi(self):
        return np.arctan2(self.momenta[:, 2], self.momenta[:, 1])

    @property
    def ht(self):
        leptons = self.find_legs("lepton", "neutrino")
        system = self.momenta[leptons].sum(0)
        others = [leg for leg in range(len(self.pdg)) if leg not in leptons]
        return np.sqrt(np.abs(system[0] ** 2 - system[3] ** 2)) + sum(
            np.sqrt(self.pt[leg] ** 2 + MASSES[KINDS[self.pdg[leg]]] ** 2) for leg in others
        )

    def compute_delta_r(self, a, b):
        delta_phi = np.pi - np.abs(np.pi - np.abs(self.phi[a] - self.phi[b]))
        return np.sqrt((self.eta[a] - self.eta[b]) ** 2 + delta_phi**2)

    def compute_durham_y(self, a, b):
        total = self.momenta.sum(0)
        # The collision frame moves along z, so these are √s times the energies in that frame.
        first, second = (self.momenta[leg, 0] * total[0] - self.momenta[leg, 3] * total[3] for leg in (a, b))
        pair_mass_squared = compute_mass_squared(self.momenta[a] + self.momenta[b])
        return pair_mass_squared / compute_mass_squared(total) * np.minimum(first / second, second / first)

    def compute_values(self, key):
        """Return the list of quantities that the cut `key` applies to."""
        jets = self.find_legs("jet")
        jet_pairs = list(itertools.combinations(jets, 2))
        match key.split("_"):
            case [("jet" | "lepton" | "photon") as kind, "pt"]:
                return [self.pt[leg] for leg in self.find_legs(kind)]
            case [("jet" | "lepton" | "photon") as kind, "y" | "eta"]:
                return [np.abs(self.eta[leg]) for leg in self.find_legs(kind)]
            case ["jet", "dr"]:
                return [self.compute_delta_r(a, b) for a, b in jet_pairs]
            case ["jet", "kt"]:
                pairs = [
                    np.minimum(self.pt[a], self.pt[b]) * self.compute_delta_r(a, b) for a, b in jet_pairs
                ]
                return [*self.pt[jets], *pairs]
            case ["durham", "y"]:
                return [self.compute_durham_y(a, b) for a, b in jet_pairs]
            case ["photon", "dr"]:
                pairs = itertools.product(self.find_legs("photon"), self.find_legs("jet", "lepton"))
                return [self.compute_delta_r(a, b) for a, b in pairs]
            case ["dilepton", "mass"]:
                sums = [self.momenta[a] + self.momenta[b] for a, b in find_dilepton_pairs(self.pdg)]
                return [np.sqrt(np.abs(compute_mass_squared(each))) for each in sums]
            case ["missing", "pt"]:
                legs = self.find_legs("neutrino")
            case ["boson", "pt"]:
                legs = self.find_legs("lepton", "neutrino", "photon", "z", "w", "higgs")
            case ["ht"]:
                return [self.ht]
            case _:
                raise KeyError(key)
        return [compute_pt(self.momenta[legs].sum(0))] if legs else []

    def apply_cuts(self, cuts):
        """Return the boolean mask of the points that pass `cuts`."""
        passed = np.ones(self.momenta.shape[-1], bool)
        for key, threshold in cuts.items():
            if isinstance(threshold, list):
                low, high = threshold
            else:
                low, high = (0, threshold) if is_rapidity_cut(key) else (threshold, np.inf)
            for value in self.compute_values(key):
                passed &= (low <= value) & (value <= high)
        return passed


def is_rapidity_cut(key):
    return key in ("jet_y", "lepton_eta", "photon_eta")


def scale_cuts(cuts, keys, factor):
    """Return `cuts` with each momentum or angle threshold in `keys` multiplied by `factor` < 1."""
    loosened = dict(cuts)
    for key in keys:
        if isinstance(cuts[key], list):
            loosened[key] = [cuts[key][0] * factor, cuts[key][1] / factor]
        elif is_rapidity_cut(key):
            loosened[key] = cuts[key] - float(np.log(factor))
        else:
            loosened[key] = cuts[key] * factor ** (2 if key == "durham_y" else 1)
    return loosened
