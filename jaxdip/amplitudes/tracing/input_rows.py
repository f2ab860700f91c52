"""Allocate the input rows of a tape while it is recorded: constants of the model, and propagator denominators."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from jaxdip.amplitudes.inputs import LEG_ROWS, InputTable, get_leg_row
from jaxdip.amplitudes.structures.vertex import Constant
from jaxdip.errors import ModelError
from jaxdip.models.model import Model
from jaxdip.tape.ir import ONE, ZERO, Recorder, SymbolicArray, Tape, select_inputs
from jaxdip.tape.scheduler import round_up_to_power_of_two

_CAPACITY = 1 << 14  # of constants, and of denominators, while a tape is recorded
_MAX_EXPONENT = 15
_NO_VETO = ("0", "0")
type ConstantSum = tuple[tuple[Constant, complex], ...]


def read_rows(rows: Sequence[int]) -> SymbolicArray:
    """Return input rows as a symbolic array."""
    row = np.array(rows, np.int32)
    return SymbolicArray(row, (row != ZERO).astype(float))


class InputRows:
    """The recorder of one tape, and the rows that it reads besides those of the legs."""

    def __init__(self, model: Model, leg_count: int, wavefunction_count: int) -> None:
        self._model, self._leg_count, self._wavefunction_count = model, leg_count, wavefunction_count
        self._first_denominator = get_leg_row(0, LEG_ROWS, wavefunction_count)
        self._first_constant = self._first_denominator + _CAPACITY
        self.recorder = Recorder(self._first_constant + _CAPACITY)
        self._denominators: dict[tuple[int, str, bool, tuple[str, str]], int] = {}
        self._constants: list[tuple[Constant, np.ndarray]] = []
        self._sample_values = cache(self._sample_expression)
        self.read_constant = cache(self._allocate_constant)

    def _sample_expression(self, expression: str) -> np.ndarray:
        values = np.concatenate([self._model.sample_expression(expression, g) for g in (1.0, 2.0)])
        if not np.isfinite(values[0]):
            raise ModelError(f"In the model {self._model.name!r}, {expression[:80]} is not finite.")
        return np.where(np.isfinite(values), values, np.nan)

    def _allocate_real_constant(self, constant: Constant, samples: np.ndarray) -> tuple[int, float]:
        """Return a row and its scale. Numbers need no row, and proportional constants share one."""
        if max(abs(constant.dimension), abs(constant.strong_power)) > _MAX_EXPONENT:
            raise ModelError(
                f"The dimension or the power of g_s of {constant.expression[:80]} exceeds {_MAX_EXPONENT}."
            )
        index = np.nanargmax(samples != 0)
        candidates = [(ONE, Constant("1"), np.ones_like(samples))]
        candidates += [(row, *each) for row, each in enumerate(self._constants, self._first_constant)]
        for row, other, values in candidates:
            if other[1:] == constant[1:] and values[index]:
                scale = samples[index] / values[index]
                if (
                    np.isfinite(scale)
                    and not (np.abs(samples - scale * values) > 1e-13 * np.abs(samples)).any()
                ):
                    return row, scale
        self._constants.append((constant, samples))
        return self._first_constant + len(self._constants) - 1, 1.0

    def _allocate_constant(self, terms: ConstantSum) -> SymbolicArray:
        """Return the complex sum of `terms`, which have equal dimensions and equal powers of g_s."""
        expression = " + ".join(f"({complex(factor)})*({each.expression})" for each, factor in terms)
        samples = [factor * self._sample_values(each.expression) for each, factor in terms]
        total, rounding_error = np.sum(samples, 0), 1e-14 * np.sum(np.abs(samples), 0)
        parts = [
            self._allocate_real_constant(terms[0][0]._replace(expression=f"{name}({expression})"), values)
            if (np.abs(values) > rounding_error).any()
            else (ZERO, 0.0)
            for name, values in (("re", total.real), ("im", total.imag))
        ]
        rows, scales = zip(*parts, strict=True)
        return SymbolicArray(np.array(rows, np.int32), np.array(scales))

    def read_denominator(self, mask: int, pole: str, veto: tuple[str, str] | None = None) -> SymbolicArray:
        """Return 1/(p² - pole) for the momentum of the legs in `mask`, or 0 inside the mass range `veto`."""
        parts = (False, True) if (np.abs(self._sample_values(pole).imag) > 0).any() else (False,)
        indices = (
            self._denominators.setdefault((mask, pole, part, veto or _NO_VETO), len(self._denominators))
            for part in parts
        )
        return read_rows([*(self._first_denominator + index for index in indices), ZERO][:2])

    def build_tape(self, outputs: SymbolicArray) -> tuple[Tape, InputTable]:
        """Return the tape of `outputs`, and its input table. Padding lets similar tapes share compiled programs."""
        denominators, constants = list(self._denominators), [constant for constant, _ in self._constants]
        denominator_padding, constant_padding = (
            max(round_up_to_power_of_two(len(each)), 8) - len(each) for each in (denominators, constants)
        )
        old_rows = [
            *range(self._first_denominator + len(denominators)),
            *[-1] * denominator_padding,
            *range(self._first_constant, self._first_constant + len(constants)),
            *[-1] * constant_padding,
        ]
        masks, poles, imaginary, vetoes = zip(
            *denominators, *[(0, "1e4", False, _NO_VETO)] * denominator_padding, strict=True
        )
        expressions, dimensions, powers = zip(*constants, *[Constant("0")] * constant_padding, strict=True)
        legs = (np.array(masks)[:, None] >> np.arange(self._leg_count) & 1).astype(float)
        table = InputTable(
            legs,
            np.array(imaginary),
            poles,
            expressions,
            np.array(dimensions),
            np.array(powers),
            vetoes if set(vetoes) != {_NO_VETO} else (),
            self._wavefunction_count,
        )
        return select_inputs(self.recorder.build_tape(outputs), old_rows), table
