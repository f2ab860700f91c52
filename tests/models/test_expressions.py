import cmath

import jax
import numpy as np
import pytest

from jaxdip import ModelError
from jaxdip.models.expressions import (
    MAX_DEFINITION_DEPTH,
    MAX_EXPRESSION_LENGTH,
    Function,
    check_expression_cost,
    evaluate_expression,
)

FUNCTIONS = {
    "cond": Function(("condition", "a", "b"), "a if condition == 0.0 else b"),
    "phase": Function(("x",), "cmath.exp(complex(0,1)*x)"),
}


def evaluate_at(text, x=2.0):
    return evaluate_expression(text, lambda name: np.float64(x) if isinstance(x, float) else x, FUNCTIONS)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1/2 - -x**2", 4.5),
        ("cmath.sqrt(-x)", cmath.sqrt(-2)),
        ("complexconjugate(complex(1,x))*im(3j)", 3 - 6j),
        ("sec(x) + cmath.pi", 1 / cmath.cos(2) + cmath.pi),
        ("cond(x - 2, 3, 1/0) + cond(x, 5, 7)", 10),
        ("phase(x) + cmath.phase(-x)", cmath.exp(2j) + cmath.pi),
        pytest.param(" + ".join(["x"] * 900), 1800, id="long sum"),
    ],
)
def test_value(text, expected):
    assert evaluate_at(text) == pytest.approx(expected, rel=1e-14)


def test_derivative_is_finite_at_zero():
    assert jax.grad(lambda x: evaluate_at("re(3*x + x**2.0)", x))(0.0) == 3


@pytest.mark.parametrize(
    "text",
    [
        "open('file', 'w')",
        "x.__class__",
        "[x]",
        "x +",
        "unknown(x)",
        "cond(x)",
        "1" * (MAX_EXPRESSION_LENGTH + 1),
    ],
    ids=lambda text: text[:20],
)
def test_unsupported_expression_is_refused(text):
    with pytest.raises(ModelError):
        evaluate_at(text)


def test_definitions_at_the_depth_limit_evaluate():
    definitions = {f"x{n}": f"re(cmath.sqrt(1*x{n + 1}**2))" for n in range(MAX_DEFINITION_DEPTH)}
    check_expression_cost(definitions, {}, [])

    def look_up(name):
        return evaluate_expression(definitions[name], look_up, {}) if name in definitions else np.float64(3)

    assert look_up("x0") == 3


def test_function_argument_shadows_a_parameter_but_not_a_function():
    check_expression_cost({"x": "f(1)"}, {"f": Function(("x",), "x")}, [])
    with pytest.raises(ModelError, match="circular"):
        check_expression_cost({}, {"f": Function(("f",), "f(f) + f(f)")}, [])
