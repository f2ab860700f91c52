"""Second derivatives of cross sections, and derivatives by the parameters of a user's function.

tests/validation/test_gradients.py checks the values of the second derivatives, which are slow to compile.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdip
from examples.top_mass_fit import compute_pair_mass

EDGES = np.array([70.0, 88, 91, 94, 110])
MODEL = jaxdip.StandardModel()


@pytest.fixture(scope="module")
def generator():
    return jaxdip.prepare("u u~ > e- e+", 100, seed=1)


@pytest.fixture(scope="module")
def sigma(generator):
    return jaxdip.cross_section_function(generator, points=20_000, seed=1)


def test_second_derivative_of_a_boundary_term_is_rejected(sigma):
    def compute_histogram(z_mass):
        return sigma(replace(MODEL, z_mass=z_mass), observable=compute_pair_mass, edges=EDGES)

    def estimate_edge_derivative(edges):
        return sigma.estimate(by="edges", observable=compute_pair_mass, edges=edges).value

    with pytest.raises(jaxdip.CardError, match=r"model\.z_mass moves points across a cut or a bin edge"):
        jax.jacfwd(jax.jacfwd(compute_histogram))(MODEL.z_mass)
    with pytest.raises(jaxdip.CardError, match="edges moves points across"):
        jax.jacfwd(estimate_edge_derivative)(EDGES)


def test_derivative_by_a_parameter_of_the_observable(sigma):
    """Scaling the observable by a is the same as scaling the edges by 1/a."""

    def compute_histogram(factors):
        return sigma(observable=lambda p: factors[0] * compute_pair_mass(p), edges=EDGES / factors[1])

    by_observable, by_edges = jax.jacrev(compute_histogram)(jnp.ones(2)).T
    # The two differ by the kernel's first moment, which vanishes only on average.
    np.testing.assert_allclose(by_observable, by_edges, rtol=1e-3)
    assert by_observable[1] < 0 < by_observable[2]  # the peak moves from the second bin to the third


@pytest.mark.parametrize("name", ["cut", "scale"])
def test_set_up_rejects_a_function_that_closes_over_a_tracer(name):
    def compute_cross_section(offset):
        return jaxdip.cross_section_function("u u~ > e- e+", **{name: lambda p: p[:, 2, 0] + offset})()

    with pytest.raises(jaxdip.CardError, match="cannot close over a traced value"):
        jax.grad(compute_cross_section)(1.0)


def compute_mass_and_positron_pz(momenta, pdg):
    return jnp.stack([compute_pair_mass(momenta), jnp.sum((pdg == -11) * momenta[..., 3], 1)], 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"edges": EDGES}, "need an `observable`"),
        ({"normalise": True}, "need an `observable`"),
        ({"by": "parameters", "observable": compute_pair_mass}, "needs the argument `parameters`"),
        ({"observable": compute_pair_mass, "parameters": 1.0}, r"must take \(parameters, momenta\)"),
        ({"observable": lambda a, b, c: a}, r"must take \(momenta\) or \(momenta, pdg\)"),
        ({"observable": lambda p: p.sum()}, r"shape \[1024\], but its output shape is \[\]"),
        ({"observable": lambda p: (p, p)}, "one array, not tuple"),
        ({"observable": compute_pair_mass, "edges": (EDGES, EDGES)}, r"shape \[1024, 2\]"),
        ({"observable": compute_pair_mass, "edges": (EDGES,) * 3}, "not 3 arrays"),
        ({"observable": compute_pair_mass, "edges": EDGES[::-1]}, "ascending"),
        ({"observable": compute_pair_mass, "edges": [1.0]}, "at least 2"),
        ({"observable": lambda _, p: p, "parameters": {"a": "text"}}, "numbers or arrays, not str"),
        ({"observable": lambda _, p: p, "parameters": np.arange(2), "by": "parameters"}, "floating-point"),
        ({"observable": compute_pair_mass, "normalise": True, "by": ("model", "model")}, "`normalise`"),
    ],
)
def test_invalid_arguments_are_rejected(sigma, arguments, message):
    with pytest.raises(jaxdip.CardError, match=message):
        sigma.estimate(**arguments)
