"""A vertex as a list of rules, each with one Lorentz term, one sum of colour terms and one coupling."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxdip.amplitudes.colour import DeltaProduct
from jaxdip.amplitudes.structures.colour_tensors import ColourSum, compile_colour
from jaxdip.amplitudes.structures.lorentz import Contraction, LorentzSum, compile_lorentz, merge_momenta
from jaxdip.errors import ModelError
from jaxdip.models.model import Model, Particle, Vertex
from jaxdip.models.parameters import ParameterPoint
from jaxdip.processes.orders import compute_strong_power

type ColourTerms = tuple[tuple[DeltaProduct, float], ...]


class Constant(NamedTuple):
    """A complex expression in the parameters, of mass dimension `dimension`, that multiplies g_s**`strong_power`."""

    expression: str
    dimension: int = 0
    strong_power: int = 0


class Rule(NamedTuple):
    """One term of the source that a vertex makes, without the vertex's factor i."""

    contractions: tuple[Contraction, ...]
    colour: ColourTerms
    coefficient: complex
    constant: Constant


def check_particle(particle: Particle) -> None:
    """Raise ModelError if the particle's spin or colour is not supported."""
    if particle.spin not in (1, 2, 3):
        spin = f"{particle.spin - 1}/2" if particle.spin % 2 == 0 else particle.spin // 2
        raise ModelError(
            f"The process needs the particle {particle.name!r}, whose spin {spin} is not supported."
        )
    if particle.colour not in (1, 3, -3, 8):
        raise ModelError(
            f"The process needs the particle {particle.name!r}, whose colour representation {particle.colour} "
            "(a sextet or higher) is not supported."
        )


def _split_by_phase(colour: ColourSum) -> Iterator[tuple[ColourTerms, complex]]:
    """Yield real combinations of the colour terms, each with a complex factor."""
    for phase in (1, 1j):
        terms = [
            (key, (value / phase).real) for key, value in colour.items() if abs((value / phase).real) > 1e-12
        ]
        terms.sort(key=lambda term: (term[0].links, sorted(term[0].abelian_slots)))
        if terms:
            yield tuple((key, round(value / terms[0][1], 15)) for key, value in terms), phase * terms[0][1]


@lru_cache(maxsize=4096)
def compile_vertex(model: Model, vertex: Vertex, output_slot: int) -> tuple[Rule, ...]:
    """Return the rules for the source in `output_slot`, or raise ModelError with the name of what is not supported."""
    particles = list(map(model.get_particle, vertex.particles))
    for particle in particles:
        check_particle(particle)
    spins, colours = tuple(each.spin for each in particles), tuple(each.colour for each in particles)
    split_chiralities = any(each.spin != 2 and each.colour == 1 for each in particles)
    sums: dict[tuple[str, str], LorentzSum] = defaultdict(lambda: defaultdict(complex))
    for colour, lorentz, coupling in vertex.terms:
        try:
            compile_colour(structure := colour, colours)
            for term, value in compile_lorentz(
                structure := lorentz, spins, output_slot, split_chiralities
            ).items():
                for scalar in term.scalars:
                    model.sample_expression(scalar)
                sums[coupling, colour][term] += value
        except ModelError as error:
            raise ModelError(
                f"The process needs the vertex {' '.join(each.name for each in particles)}, whose structure "
                f"{structure[:80]!r} is not supported: {str(error).rstrip('.')}."
            ) from None
    colour_sums: dict[tuple[tuple[Contraction, ...], Constant], ColourSum] = defaultdict(
        lambda: defaultdict(complex)
    )
    field_dimension = len(spins) + spins.count(2) // 2
    for (coupling, colour), terms in sums.items():
        power = compute_strong_power(model, coupling)
        expression = f"({model.couplings[coupling].expression})" + f"/(4*cmath.pi*aS)**{power / 2}" * bool(
            power
        )
        for term, value in merge_momenta(terms).items():
            factors = "*".join([expression, *(f"({scalar})" for scalar in term.scalars)])
            constant = Constant(factors, 4 - field_dimension - term.momentum_count, power)
            for product, factor in compile_colour(colour, colours).items():
                if (output_slot, output_slot) not in product.links:  # an octet has no trace
                    colour_sums[term.contractions, constant][product] += -1j * value * factor
    return tuple(
        Rule(contractions, colour_terms, coefficient, constant)
        for (contractions, constant), colour_sum in colour_sums.items()
        for colour_terms, coefficient in _split_by_phase(colour_sum)
    )


def compute_chiral_couplings(point: ParameterPoint, fermion: int, boson: int) -> NDArray[np.float64]:
    """Return the coefficients of γᵘP_L and γᵘP_R in the flavour-diagonal vertex of `fermion` with a neutral vector."""
    model, result = point.model, np.zeros(2)
    for particles, terms in model.vertices:
        if particles == (-fermion, fermion, boson):
            for index, projector in enumerate(("ProjM", "ProjP")):
                ((key, unit),) = compile_lorentz(
                    f"Gamma(3,2,-1)*{projector}(-1,1)", (2, 2, 3), 2, True
                ).items()
                for _, lorentz, coupling in terms:
                    value = point.evaluate_expression(model.couplings[coupling].expression)
                    result[index] += (
                        compile_lorentz(lorentz, (2, 2, 3), 2, True).get(key, 0) / unit * value
                    ).imag
    return result
