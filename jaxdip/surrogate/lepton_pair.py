"""The lepton pair of a subprocess, and the electroweak couplings that determine its line shape and asymmetry."""

import numpy as np

from jaxdip.amplitudes.structures.vertex import compute_chiral_couplings
from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.particles import LEPTONS, PHOTON, QUARKS, Z
from jaxdip.processes.subprocesses import Subprocess

_MIN_RESONANT_FRACTION = 1e-20  # of the photon's squared coupling; a smaller one could overflow in float32


def _list_pair_bosons(subprocess: Subprocess, lepton_pair: tuple[int, ...]) -> set[int]:
    """Return the unsigned PDG codes of the particles that decay to `lepton_pair`."""
    mask = sum(1 << leg for leg in lepton_pair)
    return {abs(line.pdg) for line in subprocess.diagrams.lines if line.mask == mask}


def find_lepton_pair(subprocess: Subprocess) -> tuple[int, ...]:
    """Return the leg indices of an outgoing lepton pair from one vector boson and at most a photon, or else ().

    With a scalar, a second resonance or a contact term, the pair's line shape and decay angles do not factorise.
    """
    pdg = subprocess.pdg
    leptons = tuple(leg for leg, code in enumerate(pdg) if abs(code) in LEPTONS)
    if len(leptons) != 2 or leptons[0] < subprocess.incoming or len(pdg) <= 3:
        return ()
    masks = [1 << leg for leg in leptons]
    has_other_vertex = any(
        line.mask != sum(masks) and part.mask in masks
        for line, splittings in subprocess.diagrams.rooted_splittings.items()
        for splitting in splittings
        for part in splitting.parts
    )
    bosons = _list_pair_bosons(subprocess, leptons) - {PHOTON}
    are_vectors = all(subprocess.model.get_particle(boson).spin == 3 for boson in bosons)
    return leptons if are_vectors and len(bosons) <= 1 and not has_other_vertex else ()


def compute_pair_couplings(
    subprocess: Subprocess, model: ParameterPoint, lepton_pair: tuple[int, ...]
) -> tuple[int, np.ndarray]:
    """Return the PDG code of the massive boson that decays to `lepton_pair`, or 0, and the pair's couplings [2, 3].

    The rows are the parity-even and parity-odd sums Σ ±|Q_q Q_l + g_q g_l χ|² over quarks and chiralities, where
    χ = s/(s - M² + iMΓ). The odd sum has the minus sign for opposite chiralities. The columns are the coefficients of
    1, Re χ and |χ|², normalised to the last of the even sum.
    """
    pdg, bosons = subprocess.pdg, _list_pair_bosons(subprocess, lepton_pair)
    resonance = min(bosons - {PHOTON}, default=Z if not bosons and Z in subprocess.model.particles else 0)
    single_pole = np.array([[0.0, 0.0, 1.0]] * 2)
    if PHOTON not in bosons or not resonance:
        return resonance, single_pole
    lepton, couplings = abs(pdg[lepton_pair[0]]), np.zeros((2, 3))
    parity_signs = np.array([[1, 1, 1, 1], [1, -1, -1, 1]])  # for the chiralities LL, LR, RL and RR
    for quark in (abs(code) for code in pdg if abs(code) in QUARKS):
        massive, photon = (
            np.outer(
                *(compute_chiral_couplings(model, fermion, boson) for fermion in (quark, lepton))
            ).ravel()
            for boson in (resonance, PHOTON)
        )
        couplings += parity_signs @ np.stack([photon**2, 2 * photon * massive, massive**2], axis=1)
    if couplings[0, 2] > _MIN_RESONANT_FRACTION * couplings[0, 0]:
        return resonance, couplings / couplings[0, 2]
    return 0 if couplings[0, 0] else resonance, single_pole
