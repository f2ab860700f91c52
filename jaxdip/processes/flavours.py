"""Which flavour assignments have proportional amplitudes, as derived from the model's couplings.

Each current gets a signature: an id of its structure, and a complex factor. Two currents have the same id if they are
the same sum of Lorentz and colour structures and propagators, up to that factor. The couplings are evaluated at a
random parameter point, so a relation between two amplitudes holds for all parameter values.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from functools import cache, lru_cache, reduce
from typing import NamedTuple

import numpy as np

from jaxdip.models.model import Model
from jaxdip.models.particles import PHOTON
from jaxdip.processes.fusion import Fusion, FusionSearch, State

_DIGITS = 1e10


class Signature(NamedTuple):
    structure: int
    factor: complex
    couplings: int = 0  # a bit mask over the model's couplings, of those that the diagrams use


def _round_complex(value: complex) -> tuple[int, int, int]:
    """Round to ten digits. The irrational scale keeps simple ratios, such as 1/2, away from a rounding boundary."""
    value *= math.pi
    exponent = math.frexp(abs(value))[1]
    scaled = value * math.ldexp(_DIGITS, -exponent)
    # Python hashes -1 and -2 alike, so the exponent is shifted to be positive.
    return exponent + 2048, round(scaled.real), round(scaled.imag)


@lru_cache(maxsize=1 << 14)
def _sample_value(model: Model, expression: str) -> complex:
    return complex(np.nan_to_num(model.sample_expression(expression)[0]))


@lru_cache(maxsize=16)
def compute_conserved_charges(model: Model) -> dict[int, float]:
    """Return a random combination of all additive quantum numbers that the model's vertices conserve."""
    particles = list(model.particles)
    neutral_sets = [vertex.particles for vertex in model.vertices]
    neutral_sets += [(pdg, model.get_antiparticle(pdg)) for pdg in particles]
    counts = np.array([[each.count(pdg) for pdg in particles] for each in neutral_sets], float)
    eigenvalues, eigenvectors = np.linalg.eigh(counts.T @ counts)
    kernel = eigenvectors[:, eigenvalues < 1e-8]
    charges = kernel @ kernel.T @ np.random.default_rng(0).standard_normal(len(particles))
    return dict(zip(particles, charges.tolist(), strict=True))


class SignatureTable:
    """The signatures of the amplitudes of one search. Currents with the same sequence of legs are shared.

    Each of `distinct_particles` is different from any other particle, whatever its couplings.
    """

    def __init__(self, search: FusionSearch, distinct_particles: Collection[int]) -> None:
        self._distinct_particles = distinct_particles
        self._search, self._model = search, search.model
        self._ids: dict[Hashable, int] = {}
        self._signatures: dict[tuple[tuple[int, ...], int], dict[State, Signature]] = defaultdict(dict)
        self._coupling_bits = {name: 1 << index for index, name in enumerate(search.model.couplings)}
        self._list_terms = cache(self._evaluate_terms)
        self.get_particle_id = cache(self._identify_particle)

    def _get_id(self, key: Hashable) -> int:
        return self._ids.setdefault(key, len(self._ids))

    def _identify_particle(self, pdg: int) -> int:
        """Return an id that is equal for particles with the same wavefunctions, propagator and width rule."""
        particle = self._model.get_particle(pdg)
        mass, width = (_sample_value(self._model, name) for name in (particle.mass, particle.width))
        is_distinct = pdg == PHOTON or pdg in self._distinct_particles
        is_radiating = bool(width and particle.charge)
        return self._get_id(
            (
                particle.spin,
                particle.colour,
                mass,
                width,
                particle.propagator,
                is_radiating,
                pdg * is_distinct,
            )
        )

    def _evaluate_terms(self, fusion: Fusion) -> list[Signature]:
        return [
            Signature(
                self._get_id((colour, lorentz, fusion.output_slot)),
                _sample_value(self._model, self._model.couplings[coupling].expression),
                self._coupling_bits[coupling],
            )
            for colour, lorentz, coupling in fusion.vertex.terms
        ]

    def _normalise_sum[Key: tuple | int](
        self, label: Hashable, terms: Mapping[Key, complex], couplings: int
    ) -> Signature:
        keys = sorted(key for key, value in terms.items() if value)
        leading = terms[keys[0]] if keys else 0
        ratios = tuple((key, _round_complex(terms[key] / leading)) for key in keys)
        return Signature(self._get_id((label, hash(ratios))), leading, couplings)

    def _compute_current(self, legs: tuple[int, ...], beam_count: int, state: State) -> Signature:
        known = self._signatures[legs, beam_count]
        if state in known:
            return known[state]
        if len(legs) == 1:
            return known.setdefault(state, Signature(self.get_particle_id(legs[0]), 1))
        subsets: list[tuple[int, ...]] = [()]
        for pdg in legs:
            subsets += [(*each, pdg) for each in subsets]
        terms: dict[tuple[int, ...], complex] = defaultdict(complex)
        used = 0
        states = self._search.tabulate_states(legs, beam_count, include_all_legs=False)
        for output, fusion, parts in self._search.list_splittings(states, len(states), beam_count):
            if output != state:
                continue
            key, factor = list[int](), 1 + 0j
            for mask, pdg, orders in fusion.sort_parts(parts):
                signature = self._compute_current(subsets[mask], mask & beam_count, (pdg, orders))
                key += mask, signature.structure
                factor *= signature.factor
                used |= signature.couplings
            for structure, coupling, bit in self._list_terms(fusion):
                terms[structure, *key] += coupling * factor
                used |= bit
        return known.setdefault(
            state, self._normalise_sum((self.get_particle_id(state[0]), state[1]), terms, used)
        )

    def compute_amplitude(self, legs: tuple[int, ...], incoming: int) -> Signature:
        """Return the signature of the amplitude with these legs, all crossed to incoming ones."""
        beam_count = (incoming - 1) * self._search.tracks_beams
        root = self._model.get_antiparticle(legs[0])
        currents = [
            self._compute_current(legs[1:], beam_count, (root, each))
            for each in self._search.list_diagram_orders(legs)
        ]
        used = reduce(operator.or_, (each.couplings for each in currents))
        return self._normalise_sum("amplitude", {each.structure: each.factor for each in currents}, used)

    def list_couplings(self, legs: tuple[int, ...], incoming: int) -> frozenset[str]:
        """Return the names of the couplings in the amplitude with these legs."""
        used = self.compute_amplitude(legs, incoming).couplings
        return frozenset(name for name, bit in self._coupling_bits.items() if used & bit)


def find_coupling_ratio(
    model: Model, couplings: frozenset[str], reference_couplings: frozenset[str], ratio: float
) -> str | None:
    """Return an expression for the ratio of two proportional |M|², if it is the squared ratio of two couplings."""
    for name in sorted(couplings - reference_couplings):
        for reference in sorted(reference_couplings - couplings):
            numerator, denominator = (model.couplings[each].expression for each in (name, reference))
            expected = abs(_sample_value(model, denominator)) ** 2 * ratio
            if math.isclose(abs(_sample_value(model, numerator)) ** 2, expected, rel_tol=1e-9):
                return " / ".join(
                    f"re(({each})*complexconjugate({each}))" for each in (numerator, denominator)
                )
    return None
