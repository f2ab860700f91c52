"""Observables of p p > e- e+ j j, for comparisons with Sherpa's events.

Each is a function of momenta [n, legs, 4] and PDG ids [n, legs], with the two incoming legs first.
None depends on the order of the final legs, nor on that of the incoming ones.
"""

import numpy as np


def _get_jets(momenta, pdg):
    """Return the final partons [n, jets, 4], hardest first."""
    is_parton = (np.abs(pdg[:, 2:]) <= 5) | (pdg[:, 2:] == 21)
    jets = momenta[:, 2:][is_parton].reshape(len(pdg), -1, 4)
    return np.take_along_axis(jets, np.argsort(-_compute_pt(jets), axis=1)[..., None], axis=1)


def _get_leptons(momenta, pdg):
    return (momenta[:, 2:][pdg[:, 2:] == lepton] for lepton in (11, -11))


def _compute_pt(p):
    return np.hypot(p[..., 1], p[..., 2])


def _compute_mass(p):
    return np.sqrt(p[..., 0] ** 2 - np.sum(p[..., 1:] ** 2, axis=-1))


def compute_leading_jet_pt(momenta, pdg):
    return _compute_pt(_get_jets(momenta, pdg)[:, 0])


def compute_second_jet_pt(momenta, pdg):
    return _compute_pt(_get_jets(momenta, pdg)[:, 1])


def compute_jet_delta_r(momenta, pdg):
    """Return the distance between the two hardest jets in rapidity and azimuth."""
    jets = _get_jets(momenta, pdg)
    y, phi = np.arctanh(jets[..., 3] / jets[..., 0]), np.arctan2(jets[..., 2], jets[..., 1])
    return np.hypot(y[:, 0] - y[:, 1], np.pi - np.abs(np.pi - np.abs(phi[:, 0] - phi[:, 1])))


def compute_dilepton_mass(momenta, pdg):
    electron, positron = _get_leptons(momenta, pdg)
    return _compute_mass(electron + positron)


def compute_cos_theta(momenta, pdg):
    """Return the cosine of the electron's angle in the Collins-Soper frame, whose axis points along the pair's pz."""
    electron, positron = _get_leptons(momenta, pdg)
    pair = electron + positron
    mass = _compute_mass(pair)
    longitudinal = 2 * (electron[:, 3] * positron[:, 0] - electron[:, 0] * positron[:, 3])
    return np.sign(pair[:, 3]) * longitudinal / (mass * np.hypot(mass, _compute_pt(pair)))


def _classify_pair(partons):
    """Return 0: g g; 1: q g; 2: q~ g; 3: q q~ of one flavour; 4: q q~ of two; 5: q q; 6: q~ q~."""
    gluons, antiquarks = np.sum(partons == 21, axis=1), np.sum(partons < 0, axis=1)
    conditions = [gluons == 2, gluons == 1, partons.sum(axis=1) == 0, antiquarks == 1, antiquarks == 0]
    return np.select(conditions, [0, 1 + antiquarks, 3, 4, 5], 6)


def _get_final_partons(pdg):
    return pdg[:, 2:][np.abs(pdg[:, 2:]) != 11].reshape(len(pdg), 2)


def classify_initial_state(momenta, pdg):
    return _classify_pair(pdg[:, :2])


def classify_final_state(momenta, pdg):
    return _classify_pair(_get_final_partons(pdg))


def _get_heaviest_flavour(partons):
    """Return the largest quark PDG id of a pair, from 1 (d) to 5 (b), or 0 for two gluons."""
    return np.max(np.where(partons == 21, 0, np.abs(partons)), axis=1)


def get_initial_flavour(momenta, pdg):
    return _get_heaviest_flavour(pdg[:, :2])


def get_final_flavour(momenta, pdg):
    return _get_heaviest_flavour(_get_final_partons(pdg))


# Bin edges. The bins cover everything that passes the card's cuts.
OBSERVABLES = {
    "leading_jet_pt": (
        compute_leading_jet_pt,
        [20, 25, 30, 35, 40, 50, 60, 75, 100, 130, 170, 230, 320, 6500],
    ),
    "second_jet_pt": (compute_second_jet_pt, [20, 22, 25, 28, 32, 37, 44, 55, 70, 90, 120, 170, 6500]),
    "jet_delta_r": (compute_jet_delta_r, [0.4, 0.6, 0.9, 1.3, 1.7, 2.1, 2.5, 2.9, 3.2, 3.5, 4, 4.6, 5.4, 20]),
    "dilepton_mass": (
        compute_dilepton_mass,
        [66, 75, 82, 86, 88, 89.5, 90.5, 91.2, 92, 93, 94.5, 97, 102, 120, 13000],
    ),
    "cos_theta": (compute_cos_theta, np.linspace(-1, 1, 11).round(1).tolist()),
    "initial_class": (classify_initial_state, list(range(8))),
    "final_class": (classify_final_state, list(range(8))),
    "initial_flavour": (get_initial_flavour, list(range(7))),
    "final_flavour": (get_final_flavour, list(range(7))),
}


def fill_histograms(momenta, pdg, weights):
    """Return each observable's bin edges, and the sums of weights and of squared weights in its bins."""
    result = {}
    for name, (observable, edges) in OBSERVABLES.items():
        values = observable(np.asarray(momenta), np.asarray(pdg))
        sums, squares = (np.histogram(values, edges, weights=w)[0].tolist() for w in (weights, weights**2))
        result[name] = {"edges": edges, "sum_weights": sums, "sum_squared_weights": squares}
    return result
