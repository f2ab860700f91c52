"""The dipoles reproduce the exact amplitudes where a pair becomes collinear or a gluon soft."""

from pathlib import Path

import numpy as np
import pytest

from jaxdip.amplitudes.amplitude import matrix_element
from jaxdip.dipoles.dipoles import dipoles
from jaxdip.errors import ProcessError
from jaxdip.models.loader import load_model
from jaxdip.models.parameters import ModelPoint
from jaxdip.models.standard_model import StandardModel
from jaxdip.processes.subprocesses import Subprocess

ENERGY = 1000.0
BEAMS = ENERGY / 2 * np.array([[1.0, 0, 0, 1], [1, 0, 0, -1]])
# Four azimuths cancel the terms in cos φ and cos 2φ.
AZIMUTHS = 0.3 + np.arange(4) * np.pi / 2
CASIMIR = {1: 0, 3: 4 / 3, -3: 4 / 3, 8: 3}
MODEL, LIGHT_TOP = StandardModel(), StandardModel(top_mass=0.05)
TOY = str(Path(__file__).parents[1] / "data" / "ufo" / "toy")


def boost_momentum(p, frame, mass):
    energy = frame @ p / mass
    return np.array([energy, *(p[1:] + (p[0] + energy) / (frame[0] + mass) * frame[1:])])


def split_momentum(parent, mass, first, second, direction):
    magnitude = np.sqrt((mass**2 - (first + second) ** 2) * (mass**2 - (first - second) ** 2)) / (2 * mass)
    p = magnitude * direction / np.linalg.norm(direction)
    return [
        boost_momentum(np.array([np.hypot(magnitude, m), *q]), parent, mass)
        for m, q in ((first, p), (second, -p))
    ]


def build_final_state(total, masses):
    """Return a generic final state that depends smoothly on the total momentum and the masses."""
    rng, momenta = np.random.default_rng(1), []
    mass = np.sqrt(total[0] ** 2 - total[1:] @ total[1:])
    for leg in range(1, len(masses)):
        remainder_mass = sum(masses[leg:]) + 0.6 * (mass - sum(masses[leg - 1 :])) * (leg < len(masses) - 1)
        p, total = split_momentum(total, mass, masses[leg - 1], remainder_mass, rng.normal(size=3))
        momenta.append(p)
        mass = remainder_mass
    return [*momenta, total]


def build_emission_point(masses, leg, momentum):
    final = build_final_state(BEAMS.sum(axis=0) - momentum, np.delete(masses, leg)[2:])
    return np.insert([*BEAMS, *final], leg, momentum, axis=0)


def build_collinear_points(masses, i, j, relative_pt):
    """Return one point for each azimuth, where legs i and j have a relative pT of about `relative_pt`."""
    if i < 2:
        pz = 0.3 * BEAMS[i, 3]
        emitted = [
            [np.hypot(pz, relative_pt), relative_pt * np.cos(phi), relative_pt * np.sin(phi), pz]
            for phi in AZIMUTHS
        ]
        return np.array([build_emission_point(masses, j, np.array(p)) for p in emitted])
    born = np.delete(masses, j)
    born[i] = masses[i] + masses[j] + relative_pt
    momenta = np.array([*BEAMS, *build_final_state(BEAMS.sum(axis=0), born[2:])])
    axes = np.linalg.svd(momenta[i, None, 1:])[2]  # along the parent, then across it
    points = np.insert(np.tile(momenta, (4, 1, 1)), j, 0, axis=1)
    for point, phi in zip(points, AZIMUTHS, strict=True):
        direction = np.array([0.4, np.cos(phi), np.sin(phi)]) @ axes
        point[[i, j]] = split_momentum(momenta[i], born[i], masses[i], masses[j], direction)
    return points


def compute_colour_correlation(term, model):
    """Return -T_k·T_ij / T_ij², exactly for up to three partons, and otherwise its mean over the spectators."""
    casimirs = [CASIMIR[model.model.get_particle(pdg).colour] for pdg in term.born]
    partons = np.count_nonzero(casimirs)
    if partons > 3:
        return 1 / (partons - 1)
    merged, spectator = casimirs[term.emitter], casimirs[term.spectator - (term.spectator > term.emitted)]
    return (2 * (merged + spectator) - sum(casimirs)) / (2 * merged)


def compute_dipole_ratio(process, points, is_selected, model=MODEL):
    """Return Σ dipoles / |M|², both summed over the points and without identical-particle factors."""
    dipole_set = dipoles(process, model.model)
    values, total = dipole_set(points, model), 0.0
    for index, term in enumerate(dipole_set.terms):
        if is_selected(term):
            born = Subprocess((term.born,), model=dipole_set.subprocess.model)
            m2 = (
                matrix_element(born.name, model.model)(np.asarray(values.born)[:, index], model)
                * born.symmetry_factor
            )
            total += (
                compute_colour_correlation(term, model) * np.asarray(values.value)[:, index] @ np.asarray(m2)
            )
    return (
        total
        / np.sum(matrix_element(process, model.model)(points, model))
        / dipole_set.subprocess.symmetry_factor
    )


def get_masses(process, model=MODEL):
    return np.array([model.mass(pdg) for pdg in dipoles(process, model.model).subprocess.pdg])


def check_collinear(process, i, j):
    def compute_deviation(relative_pt):
        points = build_collinear_points(get_masses(process), i, j, relative_pt)
        return abs(compute_dipole_ratio(process, points, lambda term: term.legs[:2] == (i, j)) - 1)

    assert compute_deviation(0.05) < 1e-4 < compute_deviation(50.0)


def check_quasi_collinear(process, i, j, model=LIGHT_TOP):
    """The quark's mass falls with the transverse momentum, so the mass terms stay of order one."""
    points = build_collinear_points(get_masses(process, model), i, j, 0.05)
    assert compute_dipole_ratio(
        process, points, lambda term: term.legs[:2] == (i, j), model
    ) == pytest.approx(1, abs=1e-4)


def check_soft(process, model=MODEL):
    masses = get_masses(process, model)
    gluon, directions = len(masses) - 1, np.random.default_rng(2).normal(size=(4, 3))

    def compute_deviation(energy, direction):
        point = build_emission_point(
            masses, gluon, energy * np.array([1, *direction / np.linalg.norm(direction)])
        )
        return abs(
            compute_dipole_ratio(
                process, np.tile(point, (4, 1, 1)), lambda term: term.emitted == gluon, model
            )
            - 1
        )

    assert (
        max(compute_deviation(1e-4, direction) for direction in directions)
        < 1e-4
        < compute_deviation(50.0, directions[0])
    )


@pytest.mark.parametrize(
    "legs", [(3, 4), (0, 4), (1, 4), (1, 3)], ids=["q→qg", "in q→qg", "in g→gg", "in g→qq"]
)
def test_collinear_limit(legs):
    check_collinear("u g > z u g", *legs)


def test_quasi_collinear_limit():
    check_quasi_collinear("e+ e- > t t~ g", 2, 4)


@pytest.mark.parametrize("process", ["u g > z u g", "e+ e- > t t~ g"])
def test_soft_limit(process):
    check_soft(process)


def test_limits_of_a_triplet_scalar():
    process, model = "e+ e- > s3 s3~ g", load_model(TOY)
    check_soft(process, ModelPoint(model, {"MS3": 200.0}))
    check_quasi_collinear(process, 2, 4, ModelPoint(model, {"MS3": 0.05}))


def test_massive_incoming_parton_is_refused_in_either_beam():
    with pytest.raises(ProcessError, match="massive incoming parton"):
        dipoles("g b > z b g", "sm")
