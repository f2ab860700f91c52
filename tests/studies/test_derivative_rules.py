"""The derivative rules and closure conversion, on toy functions that compile quickly."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdip import CardError
from jaxdip.studies.boundary_terms import compute_bin_indicators
from jaxdip.studies.closures import convert_closure
from jaxdip.studies.derivative_rules import DerivativeRules, InputEffect

EFFECTS = {
    "coupling": InputEffect(moves_geometry=False),
    "grid": InputEffect(moves_geometry=False),
    "mass": InputEffect(moves_geometry=True, relative_step=1e-2),
    "edge": InputEffect(moves_geometry=True, crosses_boundary=True),
}
POINTS = (np.arange(10_000) + 0.5) / 10_000
EDGES = np.array([0.2, 0.4, 0.8])
MODES = {"forward": jax.jacfwd, "reverse": jax.grad, "jitted": lambda f: jax.jit(jax.grad(jax.jit(f)))}
MODE_PAIRS = [(outer, inner) for outer in MODES for inner in MODES]


@jax.jit
def integrate_toy(coupling=2.0, mass=0.5, edge=1.0, grid=np.ones(40)):  # noqa: B008
    """Return coupling² edge mean(grid) mass²/2, as an integral whose integrand has a kink at u = mass."""

    def sum_points(inputs):
        factor = inputs["coupling"] ** 2 * inputs["edge"] * inputs["grid"].mean()
        return None, factor * jnp.mean(jnp.maximum(inputs["mass"] - POINTS, 0))

    inputs = {"coupling": coupling, "mass": mass, "edge": edge, "grid": grid}
    inputs = jax.tree.map(lambda x: jnp.asarray(x, float), inputs)
    return DerivativeRules(EFFECTS.__getitem__).wrap_estimator(sum_points)(inputs)[1]


@pytest.mark.parametrize(("outer", "inner"), MODE_PAIRS)
def test_second_derivative_includes_a_moving_kink_and_rejects_a_boundary(outer, inner):
    outer, inner = MODES[outer], MODES[inner]
    assert outer(inner(lambda x: integrate_toy(mass=x)))(0.5) == pytest.approx(4)
    assert outer(lambda y: inner(lambda x: integrate_toy(y, edge=x))(1.0))(2.0) == pytest.approx(0.5)
    with pytest.raises(CardError, match="edge moves points across"):
        outer(lambda y: inner(lambda x: integrate_toy(mass=x, edge=y))(0.5))(1.0)


def test_hessian_mixes_autodiff_and_differences_and_keeps_the_gradient():
    def integrate(x):
        return integrate_toy(x[0], x[1])

    gradient, hessian = jax.jacfwd(jax.value_and_grad(integrate))(jnp.array([2.0, 0.5]))
    np.testing.assert_allclose(gradient, [0.5, 2], rtol=1e-12)
    np.testing.assert_allclose(hessian, [[0.25, 2], [2, 4]], rtol=1e-9)
    with pytest.raises(CardError, match="no higher ones"):
        jax.jacfwd(jax.hessian(integrate))(jnp.array([2.0, 0.5]))


@pytest.mark.parametrize("mode", MODES)
def test_derivatives_by_a_large_array_are_guarded(mode):
    def compute_gradient(name, x):
        return jax.grad(lambda y, grid: integrate_toy(grid=grid, **{name: y}), (0, 1))(x, jnp.ones(40))[0]

    assert MODES[mode](lambda x: compute_gradient("coupling", x))(2.0) == pytest.approx(0.25)
    with pytest.raises(CardError, match="edge moves points across"):
        MODES[mode](lambda x: compute_gradient("edge", x))(1.0)
    with pytest.raises(CardError, match="at most 32"):
        MODES[mode](lambda x: compute_gradient("mass", x))(0.5)
    with pytest.raises(CardError, match="no higher ones"):
        jax.grad(MODES[mode](lambda x: compute_gradient("coupling", x)))(2.0)


@jax.jit
def fill_histogram(closure, edges):
    def sum_points(inputs):
        return None, compute_bin_indicators(inputs[0](jnp.asarray(POINTS)), inputs[1], 0.1).mean(1)

    return DerivativeRules(lambda _: EFFECTS["edge"]).wrap_estimator(sum_points)((closure, edges))[1]


def compute_histogram(observable, edges=EDGES):
    return fill_histogram(convert_closure("observable", observable, POINTS.shape), edges)


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_derivative_by_a_captured_pytree(jacobian):
    def transform_observable(parameters):
        return compute_histogram(lambda u: parameters["factor"] * u + parameters["offsets"][np.array(1)])

    def transform_edges(parameters):
        return compute_histogram(lambda u: u, (EDGES - parameters["offsets"][1]) / parameters["factor"])

    parameters = {"factor": jnp.array([1.0, 1.25]), "offsets": jnp.array([[0.0, 0.0], [0.0, 0.1]])}
    expected = jax.vmap(jacobian(transform_edges))(parameters)
    np.testing.assert_allclose(expected["factor"][0], -np.diff(EDGES), rtol=1e-3)
    for transform in (jax.vmap, lambda f: jax.jit(jax.vmap(f))):
        actual = transform(jacobian(transform_observable))(parameters)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), actual, expected)


def test_captured_tracer_does_not_leak():
    with jax.checking_leaks():
        slope = jax.jit(jax.grad(lambda a: compute_histogram(lambda u: u * a**2)[0]))(1.0)
        gc.collect()
    assert slope == pytest.approx(-0.4, rel=1e-3)


@pytest.mark.parametrize("convert", [float, np.float64, jnp.asarray, lambda x: np.full(POINTS.shape, x)])
def test_changed_captured_value_gives_no_stale_result(convert):
    state = {}

    def scale_points(u):
        return state["factor"] * u

    for factor in (1.0, 2.0):
        state["factor"] = convert(factor)
        for observable in (scale_points, jax.jit(lambda u, value=state["factor"]: value * u)):
            np.testing.assert_allclose(compute_histogram(observable), np.diff(EDGES) / factor)


def test_equal_lambdas_share_one_program():
    first, second = (convert_closure("observable", lambda u: 2 * u, (3,)) for _ in range(2))
    assert first.program == second.program
    assert first.program != convert_closure("observable", lambda u: (2 + 1e-15) * u, (3,)).program


def test_observable_of_the_wrong_shape_is_rejected():
    with pytest.raises(CardError, match=r"`observable` must map momenta \[10000\] to one array"):
        compute_histogram(jnp.sum)
