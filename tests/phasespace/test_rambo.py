import math
from functools import partial

import jax
import numpy as np
import pytest

from jaxdip.errors import SamplingError
from jaxdip.models.standard_model import build_point
from jaxdip.phasespace.rambo import rambo, rambo_inverse

# These tests spend most of their time compiling, so XLA's optimisation is off.
quick_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
MASSES = np.array([30.0, 0.0, 10.0, 5.0])


def compute_jacobian(momenta, tangents, collider_energy=None):
    """Return dΦₙ/du from its definition, for `momenta` [n, 4] and their derivatives `tangents` [dim, n, 4] by u.

    It is ∏ d³p/2E on the surface of momentum conservation. With a `collider_energy` it includes dx₁ dx₂.
    """
    n, energies = len(momenta), momenta[:, 0]
    constraints = np.zeros((4, n, 3))
    constraints[0], constraints[1:] = momenta[:, 1:] / energies[:, None], np.eye(3)[:, None]
    constraints = constraints.reshape(4, -1)[slice(1, 3) if collider_energy else slice(4)]
    area, constraint_determinant = (
        np.abs(np.diag(np.linalg.qr(rows.T, "r"))).prod()
        for rows in (tangents[..., 1:].reshape(len(tangents), -1), constraints)
    )
    fractions = 2 / collider_energy**2 if collider_energy else 1
    return fractions * (2 * np.pi) ** (4 - 3 * n) * area / constraint_determinant / np.prod(2 * energies)


def sample_reference_points(subprocess, energy, hadronic, n):
    """Return RAMBO momenta [legs, 4, n] in the laboratory frame, and their weights dx₁ dx₂ dΦ/du."""
    rng, model = np.random.default_rng(0), build_point(subprocess.model)
    masses = [model.mass(pdg) for pdg in subprocess.pdg]
    x, jacobian = np.ones((2, n)), 1
    if hadronic:
        root = rng.random((2, n))
        x, jacobian = root**2, 4 * root[0] * root[1]
    final = masses[subprocess.incoming :]
    total = 2 * energy * np.sqrt(x[0] * x[1]) if subprocess.incoming == 2 else masses[0]
    momenta, weights = rambo(rng.random((n, 3 * len(final) - 4)), total, final, beams=True)
    e, px, py, pz = np.array(momenta).transpose(2, 1, 0)
    if subprocess.incoming == 2:
        e[0] = (total**2 + masses[0] ** 2 - masses[1] ** 2) / (2 * total)
        e[1], pz[0] = total - e[0], np.sqrt(np.maximum(e[0] ** 2 - masses[0] ** 2, 0))
        pz[1], weights = -pz[0], weights * (total > masses[0] + masses[1])
    y = np.log(x[0] / x[1]) / 2
    momenta = np.stack([e * np.cosh(y) + pz * np.sinh(y), px, py, pz * np.cosh(y) + e * np.sinh(y)], axis=1)
    if subprocess.incoming == 1:
        momenta = np.concatenate([momenta[:1] + momenta[1:2], momenta[2:]])
    return momenta, np.asarray(weights) * jacobian


@pytest.mark.parametrize("masses", [None, MASSES], ids=["massless", "massive"])
def test_momenta_are_on_shell_invertible_and_match_autodiff_jacobian(masses):
    u = np.random.default_rng(1).random((30, 8))

    def map_point(u):
        momenta, weight = rambo(u, 100.0, masses)
        return momenta, (momenta, weight)

    derivatives, (momenta, weights) = jax.tree.map(
        np.asarray, quick_jit(jax.vmap(jax.jacfwd(map_point, has_aux=True)))(u)
    )
    np.testing.assert_allclose(momenta.sum(1) - [100, 0, 0, 0], 0, atol=1e-11)
    squares = momenta[..., 0] ** 2 - (momenta[..., 1:] ** 2).sum(-1)
    np.testing.assert_allclose(squares - (0 if masses is None else masses**2), 0, atol=1e-9)
    np.testing.assert_allclose(rambo_inverse(momenta, masses), u, atol=1e-9, rtol=0)
    expected = [compute_jacobian(p, np.moveaxis(d, -1, 0)) for p, d in zip(momenta, derivatives, strict=True)]
    np.testing.assert_allclose(weights, expected, rtol=1e-9)


@pytest.mark.parametrize("n", [2, 6])
def test_massless_weight_equals_volume(n):
    u = np.random.default_rng(2).random((2, 3, 3 * n - 4))
    momenta, weights = rambo(u, 50.0, beams=True)
    volume = 50.0 ** (2 * n - 4) / (2 * (4 * np.pi) ** (2 * n - 3) * math.gamma(n) * math.gamma(n - 1))
    assert momenta.shape == (2, 3, n + 2, 4)
    np.testing.assert_allclose(weights, volume, rtol=1e-13)
    np.testing.assert_allclose(momenta[0, 0, :2], [[25, 0, 0, 25], [25, 0, 0, -25]])


def test_massive_volume_matches_dalitz_integral():
    u = np.random.default_rng(3).random((100_000, 5))
    weights, r = np.asarray(rambo(u, 100.0, [40.0, 0.0, 0.0])[1]), 0.4**2
    volume = 100.0**2 / (256 * np.pi**3) * (1 - r**2 + 2 * r * np.log(r))
    tolerance = 4 * weights.std() / np.sqrt(len(u))
    assert abs(weights.mean() - volume) < tolerance < 0.01 * volume
    momenta, closed_weights = rambo(u, 39.0, [40.0, 0.0, 0.0])
    assert np.isfinite(momenta).all() and not np.any(closed_weights)


def test_invalid_shapes_raise():
    with pytest.raises(SamplingError, match="3n - 4"):
        rambo(np.zeros((3, 4)), 10.0)
    with pytest.raises(SamplingError, match="one mass for each"):
        rambo(np.zeros((3, 5)), 10.0, [1.0])
    with pytest.raises(SamplingError, match="four-momenta"):
        rambo_inverse(np.zeros((3, 3)))
