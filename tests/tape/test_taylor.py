"""The Taylor expansion and the degrees of a tape, against polynomial arithmetic."""

import numpy as np

from jaxdip.tape.ir import SymbolicArray, Tape, Terms
from jaxdip.tape.taylor import compute_degrees, expand_tape, list_monomials

# With the inputs a, b and c in rows 2 to 4: row 5 = a b + 2 c, row 6 = 3 (row 5) a, and the outputs are -(row 6) and c.
TAPE = Tape(
    5,
    Terms(np.array([5, 5, 6]), np.array([2, 4, 5]), np.array([3, 1, 2]), np.array([1.0, 2.0, 3.0])),
    np.array([0, 0, 0, 0, 0, 1, 2]),
    SymbolicArray(np.array([[6], [4]]), np.array([[-1.0], [1.0]])),
)


def interpret_tape(tape, inputs):
    work = np.pad(inputs, (0, tape.depth.size - len(inputs)))
    for target, left, right, factor in zip(*tape.terms, strict=True):
        work[target] += factor * work[left] * work[right]
    return work[tape.outputs.row] * tape.outputs.scale


def test_expansion_has_the_taylor_coefficients():
    """For a = 2 + x, b = y + 5 x y and c = 7, the first output is -84 - 42 x - 12 y - 72 x y + O(3)."""
    assert list_monomials(2).T.tolist() == [[0, 0], [0, 1], [0, 2], [1, 1], [1, 2], [2, 2]]
    coefficients = np.zeros((5, 6))
    coefficients[1, 0], coefficients[2, :2], coefficients[3, [2, 4]], coefficients[4, 0] = (
        1,
        (2, 1),
        (1, 5),
        7,
    )
    tape, entries = expand_tape(TAPE, coefficients != 0, 2)
    inputs = np.append(coefficients[:, 0], coefficients[:, 1:][coefficients[:, 1:] != 0])
    results = dict(zip(map(tuple, entries.T.tolist()), interpret_tape(tape, inputs)[:, 0], strict=True))
    assert results == {(0, 0): -84, (0, 1): -42, (0, 2): -12, (0, 4): -72, (1, 0): 7}


def test_degrees_ignore_products_with_zero():
    assert compute_degrees(TAPE, np.array([0, 0, 1, 2, 0.0])).ravel().tolist() == [4, 0]
    assert compute_degrees(TAPE, np.array([0, 0, -np.inf, np.inf, 1])).ravel().tolist() == [-np.inf, 1]
