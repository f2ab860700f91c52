import numpy as np
import pytest

from jaxdip.integrands.orientation import find_identical_legs
from jaxdip.models.standard_model import StandardModel
from jaxdip.phasespace.chains import list_map_stages
from jaxdip.phasespace.multichannel import multichannel
from jaxdip.processes.subprocesses import parse_subprocess
from tests.phasespace.test_rambo import quick_jit


def compute_mass(momentum):
    return np.sqrt(momentum[..., 0] ** 2 - np.sum(momentum[..., 1:] ** 2, -1))


def test_nested_chain_is_invertible_and_integrates_its_propagators():
    maps, model = multichannel("e+ e- > t t~, (t > b w+, w+ > mu+ vm)", 250.0), StandardModel()
    u = np.random.default_rng(0).random((20_000, maps.dim))

    @quick_jit
    def evaluate_maps(u):
        momenta, jacobians = maps.map(u)
        return momenta, jacobians, maps.inverse(momenta[:50])

    momenta, jacobians, recovered = map(np.asarray, evaluate_maps(u))
    np.testing.assert_allclose(recovered, u[:50], atol=1e-7)
    np.testing.assert_allclose(momenta[:, :2].sum(1), momenta[:, 2:].sum(1), atol=1e-9)
    grids, peaks = [], []
    for pdg, legs in ((6, slice(2, 5)), (24, slice(3, 5))):
        pole, half_width = model.mass(pdg), 15 * model.width(pdg)
        masses, grid = (
            compute_mass(momenta[:, legs].sum(1)),
            pole + half_width * np.linspace(-1, 1, 801)[1::2],
        )
        assert 0.98 < np.abs(masses - pole).max() / half_width < 1 + 1e-9
        grids.append(grid)
        peaks.append([1 / ((m**2 - pole**2) ** 2 + (pole * model.width(pdg)) ** 2) for m in (masses, grid)])
    top, boson = grids[0][:, None], grids[1][None]
    spectator = model.mass(6)
    production = np.sqrt((500**2 - (top + spectator) ** 2) * (500**2 - (top - spectator) ** 2)) / 500**2
    density = production * (1 - boson**2 / top**2) / (8 * np.pi) ** 3 * top * boson / np.pi**2
    expected = peaks[0][1] @ density @ peaks[1][1] * np.prod([grid[1] - grid[0] for grid in grids])
    weights = jacobians * peaks[0][0] * peaks[1][0]
    assert abs(weights.mean() - expected) < 4 * weights.std() / np.sqrt(len(u)) < 0.02 * expected


@pytest.mark.parametrize(
    ("process", "expected"),
    [
        ("u u~ > z z, z > e+ e-", [0, 1, 2, 3, 4, 5]),
        ("u u~ > z{0} z{T} a a", [0, 1, 2, 3, 4, 4]),
        ("u u~ > z g g, z > u u~", [0, 1, 2, 3, 4, 4]),
    ],
)
def test_only_legs_of_one_stage_and_polarisation_are_permuted(process, expected):
    assert find_identical_legs(parse_subprocess(process)).tolist() == expected


def test_decaying_legs_are_not_identical_in_the_maps():
    production, *_ = list_map_stages(parse_subprocess("u u~ > z z g g, z > e+ e-"), StandardModel())
    assert production.identical_leg_ids == (0, 1, 2, 3, 4, 4)


def test_fusion_maps_are_invertible_and_follow_both_propagators():
    maps = multichannel("e+ e- > ve ve~ h", 5000.0)
    u = np.random.default_rng(0).random((500, 1, maps.dim))

    @quick_jit
    def evaluate_maps(u):
        momenta, _ = maps.map(u, np.arange(maps.channels))
        return momenta, maps.inverse(momenta, np.arange(maps.channels))

    momenta, recovered = map(np.asarray, evaluate_maps(u))
    np.testing.assert_allclose(recovered, np.broadcast_to(u, recovered.shape), atol=1e-4)
    products = momenta[..., [0, 1], :] * momenta[..., [3, 2], :]
    virtualities = 2 * (products[..., 0] - products[..., 1:].sum(-1))
    assert np.median(virtualities, 0).max(-1).min() < (3 * StandardModel().mass(24)) ** 2
