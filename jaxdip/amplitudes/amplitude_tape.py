"""The recorded form of an amplitude, which is what a prepared generator stores."""

from typing import NamedTuple

import numpy as np

from jaxdip.amplitudes.helicities import HelicityTable
from jaxdip.amplitudes.inputs import InputTable
from jaxdip.tape.ir import Tape, select_inputs


class AmplitudeTape(NamedTuple):
    """A tape whose outputs are partial amplitudes [classes × flows, columns], with its colour data.

    Each column is the real or imaginary part for one helicity configuration. The diagrams form one class, unless a
    constraint on squared orders drops some of their products.

    Attributes:
        tape: the program.
        input_table: the definitions of its denominators and constants.
        colour_matrix_sqrt: the matrix R [rank, flows] for which RᵀR is the colour matrix.
        order_matrix: [classes, classes], 1 where the product of two classes is part of |M|², and else 0.
        is_leading_flow: [flows], true for the leading-colour flows, which an event may be given.
        colour_tags: the Les Houches colour tags, [flows, legs, 2].
        helicity_table: the helicity configurations, and their amplitudes in terms of the columns.
        alpha_s_power: the power of α_s that multiplies the colour sum.
        input_names: the name of each of the tape's input rows.
    """

    tape: Tape
    input_table: InputTable
    colour_matrix_sqrt: np.ndarray
    order_matrix: np.ndarray
    is_leading_flow: np.ndarray
    colour_tags: np.ndarray
    helicity_table: HelicityTable
    alpha_s_power: int
    input_names: tuple[str, ...]


def align_inputs(recorded: AmplitudeTape) -> AmplitudeTape:
    """Renumber the rows of a stored tape, so that its inputs are at the positions where `inputs` computes them."""
    names = recorded.input_table.input_names
    if names == recorded.input_names:
        return recorded
    old_rows = {name: row for row, name in enumerate(recorded.input_names)}
    tape = select_inputs(recorded.tape, [old_rows.get(name, -1) for name in names])
    return recorded._replace(tape=tape, input_names=names)
