"""Wavefunctions, Lorentz contractions and propagators on symbolic arrays.

A vertex is its term of the Lagrangian, and a propagator includes the factors of i of itself and one vertex.
`structures.lorentz` has the conventions for spinors and vectors.
"""

from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from jaxdip.amplitudes import inputs
from jaxdip.amplitudes.structures.lorentz import PAIRINGS, SLASH, Contraction
from jaxdip.amplitudes.structures.propagators import compile_propagator
from jaxdip.amplitudes.structures.vertex import Constant
from jaxdip.amplitudes.tracing.algebra import (
    UNITY,
    Bilinear,
    Product,
    build_bilinear,
    make_constant,
    multiply_by_scalar,
    sum_products,
)
from jaxdip.amplitudes.tracing.input_rows import InputRows, read_rows
from jaxdip.processes.diagrams import Line
from jaxdip.processes.spec import Helicities
from jaxdip.processes.subprocess import Subprocess
from jaxdip.processes.widths import WidthScheme, list_vetoed_lines
from jaxdip.tape.ir import ZERO, SymbolicArray

_PAIRINGS = {spin: build_bilinear(matrix[None]) for spin, matrix in PAIRINGS.items()}
# A propagator's numerator is the sum over its states w of w times this product of w* with the source.
_ADJOINT_PRODUCTS = {2: build_bilinear(np.roll(np.eye(4), 2, 0)[None]), 3: build_bilinear(-PAIRINGS[3][None])}
_SLASH_ACTION = build_bilinear(SLASH)


def contract_line(spin: int, current: SymbolicArray, source: SymbolicArray, factor: float = 1.0) -> Product:
    """Contract the two ends of a propagator of the spin 2s + 1."""
    return Product(_PAIRINGS[spin], current, source, factor)


@lru_cache(maxsize=4096)
def _plan_contraction(contraction: Contraction, order: tuple[int, ...]) -> list[Bilinear]:
    """Return the maps that contract the first two operands in `order`, and then each further one."""
    tensor = contraction.tensor.transpose(0, *(axis + 1 for axis in (*order[:1:-1], *order[:2])))
    if len(order) < 2:
        return [build_bilinear(tensor[:, None])]
    steps = [build_bilinear(tensor.reshape(-1, 4, 4))]
    size = tensor.size // 16
    for _ in order[2:]:
        steps.append(build_bilinear(np.eye(size).reshape(size, -1, 4).transpose(1, 0, 2)))
        size //= 4
    return steps


class FeynmanRules:
    """The rules for the legs of one subprocess, written to a recorder.

    The leg `polarised` has a single state: the vector in the input rows of its first polarisation. So has each of
    `sampled_legs`: the circular polarisation (ε₁ + iε₂)/√2, whose handedness is set by the sign of the rows of ε₂.
    """

    def __init__(
        self, subprocess: Subprocess, widths: WidthScheme, polarised: int | None, sampled_legs: Sequence[int]
    ) -> None:
        self._subprocess, self._model, self._widths = subprocess, subprocess.model, widths
        self._polarised, self._sampled_legs = polarised, sampled_legs
        self._incoming, self._particles = subprocess.incoming, subprocess.particles
        resonances = inputs.list_polarised_resonances(subprocess)
        self._resonances = {
            each.mask: (leg, each) for leg, each in enumerate(resonances, len(self._particles))
        }
        self._wavefunction_count = len(self._particles) + len(resonances)
        self.rows = InputRows(self._model, len(self._particles), self._wavefunction_count)
        self._vetoed_lines = list_vetoed_lines(subprocess)
        self._sum_momenta = cache(self._record_momentum)

    def record_sum(self, *products: Product) -> SymbolicArray:
        return sum_products(self.rows.recorder, products)

    def _read_constant(self, expression: str, dimension: int) -> SymbolicArray:
        return self.rows.read_constant(((Constant(expression, dimension), 1),))

    def _is_beam(self, leg: int) -> bool:
        """Whether the leg is one of two massless beams, whose wavefunctions are constant in the tape's frame."""
        return leg < 2 == self._incoming and not any(particle.massive for particle in self._particles[:2])

    def _read_vector(self, leg: int, offset: int, along_beam: Sequence[float] = ()) -> SymbolicArray:
        if along_beam and self._is_beam(leg):
            return make_constant(along_beam)
        rows = [inputs.get_leg_row(leg, offset + k, self._wavefunction_count) for k in range(4)]
        return read_rows([part for row in rows for part in (row, ZERO)])

    def _build_spinors(self, leg: int) -> SymbolicArray:
        if self._is_beam(leg):
            components = make_constant([2**0.5 * (leg == 0), 2**0.5 * (leg == 1), 0])
        else:
            rows = [inputs.get_leg_row(leg, inputs.SPINOR + k, self._wavefunction_count) for k in range(5)]
            rows[1 if self._particles[leg].massive else 4] = ZERO
            components = read_rows([*rows, ZERO])
        # The two states are (μ, 0, λ₁, λ₂) and (-λ₂*, λ₁*, 0, μ), where μ = m/λ₁ for u, and -m/λ₁ for v.
        mu = 1 if leg < self._incoming else -1
        indices = np.array([[4, 5, 5, 5, 0, 1, 2, 3], [2, 3, 0, 1, 5, 5, 4, 5]])
        sign = np.array([[mu, 0, 0, 0, 1, 1, 1, 1], [-1, 1, 1, -1, 0, 0, mu, 0]])
        return SymbolicArray(components.row[indices], components.scale[indices] * sign)

    def _build_helicity_states(self, leg: int, spin: int, helicities: Helicities) -> SymbolicArray:
        """Return the states [helicities, components] of a polarised fermion or vector."""
        direction = 1 if leg < self._incoming else -1
        rows = np.array(
            [inputs.get_leg_row(leg, inputs.POLARISATIONS + k, self._wavefunction_count) for k in range(12)]
        )
        states = []
        for helicity in helicities:
            if spin == 2 and helicity == direction:
                states.append((rows[[4, 5, 6, 7, 0, 1, 2, 3]], np.repeat([direction, 1], 4)))
            elif spin == 2:
                states.append(
                    (
                        rows[[2, 3, 0, 1, 6, 7, 4, 5]],
                        np.repeat([1, direction], 4) * np.tile([-1, 1, 1, -1], 2),
                    )
                )
            elif helicity:
                states.append(
                    (rows[:8].reshape(2, 4).T.ravel(), np.tile([1, direction * helicity], 4) / 2**0.5)
                )
            else:
                states.append((np.stack([rows[8:], np.full(4, ZERO)], 1).ravel(), np.tile([1, 0], 4)))
        row, scale = zip(*states, strict=True)
        return SymbolicArray(np.array(row, np.int32), np.array(scale, float))

    def _build_circular_polarisation(self, leg: int) -> SymbolicArray:
        first = self._read_vector(leg, inputs.POLARISATIONS, [0, 0, 1, 0])
        second = self._read_vector(leg, inputs.POLARISATIONS + 4)
        is_used = np.array([0, 0, 0, 1]) if self._is_beam(leg) else 1
        first.row[1::2], first.scale[1::2] = second.row[::2] * is_used, second.scale[::2] * is_used
        return first._replace(scale=first.scale / 2**0.5)

    def _project_on_helicities(self, mask: int, source: SymbolicArray) -> SymbolicArray:
        """Return the numerator of a polarised resonance's propagator, applied to `source`."""
        leg, resonance = self._resonances[mask]
        spin = self._model.get_particle(resonance.pdg).spin
        states, products = self._build_helicity_states(leg, spin, resonance.helicities), []
        for state in map(states.take, range(len(resonance.helicities))):
            conjugate = state._replace(scale=state.scale * np.tile([1, -1], 4))
            overlap = self.record_sum(Product(_ADJOINT_PRODUCTS[spin], conjugate, source))
            products.append(multiply_by_scalar(overlap, state))
        return self.record_sum(*products)

    def build_wavefunction(self, leg: int) -> SymbolicArray:
        """Return the states of an external leg, as a current with one flow."""
        particle, helicities = self._particles[leg], self._subprocess.helicities[leg]
        has_one_state = leg == self._polarised or leg in self._sampled_legs
        state_count = 1 if has_one_state else len(helicities) or particle.helicity_count
        if particle.spin == 1:
            states = UNITY
        elif leg in self._sampled_legs:
            states = self._build_circular_polarisation(leg)
        elif helicities and leg != self._polarised:
            states = self._build_helicity_states(leg, particle.spin, helicities)
        elif particle.spin == 2:
            states = self._build_spinors(leg)
        elif leg == self._polarised:
            states = self._read_vector(leg, inputs.POLARISATIONS)
        else:
            vectors = [
                self._read_vector(leg, inputs.POLARISATIONS + 4 * k, [0, 0, k == 0, (k == 1) * (1 - 2 * leg)])
                for k in range(state_count)
            ]
            states = SymbolicArray(*map(np.stack, zip(*vectors, strict=True)))
        return states.reshape(
            1, *(state_count if axis == leg else 1 for axis in range(len(self._particles))), -1
        )

    def _record_momentum(self, weights: tuple[float, ...], masks: tuple[int, ...]) -> SymbolicArray:
        """Return the sum over `masks` of the weight times the incoming momentum of those legs."""
        return self.record_sum(
            *(
                multiply_by_scalar(
                    UNITY, self._read_vector(leg, inputs.MOMENTUM, [2 * (leg == 0), 2 * leg, 0, 0]), weight
                )
                for weight, mask in zip(weights, masks, strict=True)
                for leg in range(len(self._particles))
                if mask >> leg & 1
            )
        )

    def _contract_operands(
        self, contraction: Contraction, currents: Sequence[SymbolicArray], masks: tuple[int, ...]
    ) -> Product:
        operands = [self._sum_momenta(weights, masks) for weights in contraction.momenta]
        operands += [currents[index] for index in contraction.inputs]
        # The operands with the fewest flows and helicities are contracted first.
        order = tuple(sorted(range(len(operands)), key=lambda axis: operands[axis].row.size))
        first, *steps = _plan_contraction(contraction, order)
        product = Product(first, operands[order[0]] if len(order) > 1 else UNITY, operands[order[:2][-1]])
        for step, axis in zip(steps, order[2:], strict=True):
            product = Product(step, self.record_sum(product), operands[axis])
        return product

    def apply_contractions(
        self,
        contractions: Sequence[Contraction],
        currents: Sequence[SymbolicArray],
        masks: tuple[int, ...],
        known: dict[object, SymbolicArray],
    ) -> Product:
        """Return the product of `contractions` and of the scalar `currents`, whose legs are `masks`.

        `known` caches scalar contractions, for the calls that share the same array objects in `currents`.
        """
        scalars = [current for current in currents if current.row.shape[-1] == 2]
        products = [each for each in contractions if not each.has_output]
        output = next((each for each in contractions if each.has_output), None)
        if output is None and len(products) == 1 and not scalars:
            return self._contract_operands(products[0], currents, masks)
        for each in products:
            if (key := (each, *(id(currents[index]) for index in each.inputs))) not in known:
                known[key] = self.record_sum(self._contract_operands(each, currents, masks))
            scalars.append(known[key])
        scalars.sort(key=lambda scalar: scalar.row.size)
        result = (
            self._contract_operands(output, currents, masks)
            if output
            else multiply_by_scalar(UNITY, scalars.pop())
        )
        if not scalars:
            return result
        factor = scalars[0]
        for scalar in scalars[1:]:
            factor = self.record_sum(multiply_by_scalar(factor, scalar))
        return (
            result._replace(x=factor)
            if result.x is UNITY
            else multiply_by_scalar(factor, self.record_sum(result))
        )

    def _read_denominator(self, line: Line, pole: str) -> SymbolicArray:
        particle, cutoff = self._model.get_particle(line.pdg), self._subprocess.breit_wigner_cutoff
        low, high = (f"abs({particle.mass}) {sign} {cutoff}*abs({particle.width})" for sign in "-+")
        return self.rows.read_denominator(
            line.mask, pole, (low, high) if line in self._vetoed_lines else None
        )

    def _apply_custom_propagator(self, line: Line, source: SymbolicArray, width: str) -> SymbolicArray:
        rules, poles = compile_propagator(self._model.get_particle(line.pdg), width)
        for pole in poles:
            source = self.record_sum(multiply_by_scalar(self._read_denominator(line, pole), source))
        products = []
        for rule in rules:
            constant = self.rows.read_constant(((rule.constant, rule.coefficient),))
            scaled = self.record_sum(multiply_by_scalar(constant, source))
            products.append(self.apply_contractions(rule.contractions, [scaled], (line.mask,), {}))
        return self.record_sum(*products)

    def apply_propagator(self, line: Line, source: SymbolicArray) -> SymbolicArray:
        """Return the current of `line`. Massless vectors are in Feynman gauge, and massive ones in unitary gauge."""
        particle = self._model.get_particle(line.pdg)
        mass, width = (
            f"re({particle.mass})",
            f"abs({particle.width})" if line in self._widths.with_width else "0",
        )
        if particle.propagator:
            return self._apply_custom_propagator(line, source, width)
        pole = f"{mass}**2 - 1j*abs({mass})*{width}"
        denominator = self._read_denominator(line, pole)
        if particle.spin == 1:
            return self.record_sum(multiply_by_scalar(denominator, source, -1))
        if line.mask in self._resonances:
            return self.record_sum(
                multiply_by_scalar(denominator, self._project_on_helicities(line.mask, source))
            )
        if particle.spin == 3 and not particle.massive:
            return self.record_sum(multiply_by_scalar(denominator, source))
        momentum, is_complex = self._sum_momenta((1.0,), (line.mask,)), line in self._widths.complex_numerator
        scaled = self.record_sum(multiply_by_scalar(denominator, momentum))
        if particle.spin == 2:
            products = [Product(_SLASH_ACTION, scaled, source, -1)]
            if particle.massive:
                numerator = self._read_constant(
                    f"{mass}*cmath.sqrt(({pole})/{mass}**2)" if is_complex else mass, 1
                )
                products.append(
                    multiply_by_scalar(
                        self.record_sum(multiply_by_scalar(denominator, numerator)), source, -1
                    )
                )
            return self.record_sum(*products)
        inverse_mass = self._read_constant(f"1/({pole})" if is_complex else f"{mass}**-2", -2)
        longitudinal = self.record_sum(
            multiply_by_scalar(inverse_mass, self.record_sum(contract_line(3, momentum, source)))
        )
        return self.record_sum(
            multiply_by_scalar(denominator, source), multiply_by_scalar(longitudinal, scaled, -1)
        )
