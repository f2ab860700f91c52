"""The feature layout: the legs, dipoles, propagators and symmetries from which a surrogate computes its inputs.

The static fields are the union over a family of subprocesses, and the arrays select what applies to one member. The
whole family therefore shares its compiled programs.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdip.amplitudes.colour_assignments import build_link_table, list_flows
from jaxdip.dipoles.enumeration import enumerate_dipoles
from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.particles import GLUON, QUARKS
from jaxdip.processes.diagrams import Line
from jaxdip.processes.spec import Filters
from jaxdip.processes.subprocesses import Subprocess
from jaxdip.surrogate.lepton_pair import compute_pair_couplings, find_lepton_pair

_MAX_QUARK_CURRENTS = 2  # a third does not raise ε2
_MIN_RELATIVE_WIDTH = 1e-7  # Γ/M of a lepton pair's boson, which keeps its propagator finite in float32


def create_static_field(**options: Any) -> Any:
    """Return a dataclass field that JAX treats as static metadata of the pytree."""
    return field(metadata={"static": True}, **options)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FeatureLayout:
    """The properties of a subprocess that a surrogate uses and does not learn."""

    mass_squared: Any  # [legs] squared masses in GeV²
    is_non_gluon: Any  # [legs] False for a gluon, else True
    identical: Any  # [legs, legs] 1 on the diagonal and for identical outgoing particles, else 0
    beam_exchange: (
        Any  # [legs] a permutation that swaps the beams and preserves |M|², or the identity if there is none
    )
    conjugation: Any  # [legs] the same for a permutation that swaps particles with their antiparticles
    fermion_sign: (
        Any  # [legs] the sign of an outgoing PDG code; 0 if self-conjugate, incoming or in the lepton pair
    )
    quark_currents: (
        Any  # [currents, legs outside the lepton pair] two quarks on one gluon, then the other legs
    )
    dipole_mask: Any  # [dipoles] whether this member of the family has the dipole
    propagator_poles: Any  # [2, propagators] M² and MΓ
    boson_pole: Any  # [2] M² and MΓ of the boson that decays to the lepton pair
    pair_couplings: Any  # [2, 3] from `compute_pair_couplings`

    incoming_count: int = create_static_field()  # the number of incoming legs
    roles: tuple[str, ...] = create_static_field()  # as `Subprocess.roles`, but a massive quark is "heavy"
    identical_pairs: tuple[tuple[int, int], ...] = (
        create_static_field()
    )  # the pairs of legs that are identical in any member
    lepton_pair: tuple[int, ...] = create_static_field()  # from `find_lepton_pair`
    dipoles: tuple[tuple[int, int, int], ...] = create_static_field()  # emitter, emitted parton and spectator
    propagator_masks: tuple[int, ...] = (
        create_static_field()
    )  # bit masks of the legs that sum to each propagator's momentum

    # Only for sampled colours. A link is a colour line from the right index of one leg to the left index of another.
    orderings: Any = (
        None  # [orderings, links] 1 for the links of each colour flow without an external U(1) gluon
    )
    links: tuple[int, ...] = create_static_field(default=())  # encoded as right leg × leg count + left leg

    @property
    def leg_count(self) -> int:
        return len(self.roles)

    @property
    def has_sampled_colours(self) -> bool:
        return self.orderings is not None

    @property
    def column_count(self) -> int:
        """The number of input values of one leg: its momentum and, with sampled colours, its two colour indices."""
        return 6 if self.has_sampled_colours else 4


class _FamilyStructure(NamedTuple):
    """The lepton pair that all members of a family have, and the union of their other structures."""

    lepton_pair: tuple[int, ...]
    current_count: int
    massive_partons: frozenset[int]
    identical_pairs: tuple[tuple[int, int], ...]
    dipoles: tuple[tuple[int, int, int], ...]
    propagators: tuple[Line, ...]


def add_colour_orderings(layout: FeatureLayout, subprocess: Subprocess) -> FeatureLayout:
    """Return `layout` extended for sampled colours."""
    table = build_link_table(list_flows(subprocess), layout.leg_count)
    links = np.flatnonzero(table.any(0))
    has_u1_gluon = table[:, :: layout.leg_count + 1].any(1)
    return replace(layout, orderings=table[~has_u1_gluon][:, links], links=tuple(links.tolist()))


def build_layout(
    subprocess: Subprocess, model: ParameterPoint, family: tuple[Subprocess, ...] = ()
) -> FeatureLayout:
    """Return the layout of `subprocess`, with the same pytree structure and shapes for every member of `family`."""
    pdg, incoming, leg_ids = subprocess.pdg, subprocess.incoming, subprocess.identical_leg_ids
    structure = _merge_family(frozenset((subprocess, *family)))
    own_dipoles = {dipole.legs for dipole in enumerate_dipoles(subprocess)}
    legs = list(range(len(pdg)))
    is_other_outgoing = [leg >= incoming and leg not in structure.lepton_pair for leg in legs]
    antiparticle_legs = _find_conjugation(subprocess) if _is_conjugation_symmetric(subprocess) else None
    exchange, conjugation = legs, legs
    if antiparticle_legs is not None and antiparticle_legs[0] == 0:
        conjugation = antiparticle_legs
    elif antiparticle_legs is not None:
        exchange = antiparticle_legs
    if incoming == 2 and pdg[0] == pdg[1] and subprocess.helicities[0] == subprocess.helicities[1]:
        exchange = [1, 0, *legs[incoming:]]
    boson, couplings = compute_pair_couplings(subprocess, model, structure.lepton_pair)
    mass_squared, mass_width = _compute_pole(model, boson)
    return FeatureLayout(
        mass_squared=np.array([float(model.mass(code)) ** 2 for code in pdg]),
        is_non_gluon=np.array(pdg) != GLUON,
        identical=np.array([[leg_ids[a] == leg_ids[b] for b in legs] for a in legs], np.float32),
        beam_exchange=np.array(exchange, np.int32),
        conjugation=np.array(conjugation, np.int32),
        fermion_sign=np.array(
            [np.sign(code) * (subprocess.model.get_antiparticle(code) != code) for code in pdg], np.float32
        )
        * is_other_outgoing,
        quark_currents=_build_current_table(subprocess, structure.current_count, structure.lepton_pair),
        dipole_mask=np.array([dipole in own_dipoles for dipole in structure.dipoles], bool),
        propagator_poles=np.array([_compute_pole(model, line.pdg) for line in structure.propagators])
        .reshape(-1, 2)
        .T,
        boson_pole=np.array([mass_squared, max(mass_width, _MIN_RELATIVE_WIDTH * mass_squared)]),
        pair_couplings=couplings,
        incoming_count=incoming,
        roles=tuple(
            "heavy" if leg in structure.massive_partons else role for leg, role in enumerate(subprocess.roles)
        ),
        identical_pairs=structure.identical_pairs,
        lepton_pair=structure.lepton_pair,
        dipoles=structure.dipoles,
        propagator_masks=tuple(line.mask for line in structure.propagators),
    )


@lru_cache(maxsize=64)
def _merge_family(family: frozenset[Subprocess]) -> _FamilyStructure:
    lepton_pairs = {find_lepton_pair(member) for member in family}
    identical_pairs = {
        (i, j)
        for member in family
        for i, j in itertools.combinations(range(member.incoming, len(member.pdg)), 2)
        if member.identical_leg_ids[i] == member.identical_leg_ids[j]
    }
    dipoles = {(dipole.kind, dipole.legs) for member in family for dipole in enumerate_dipoles(member)}
    lines = {
        Line(line.mask, abs(line.pdg) if member.model.get_particle(line.pdg).massive else GLUON)
        for member in family
        for line in member.diagrams.propagators
        if _has_own_pole(member, line.pdg) or 2 < line.mask.bit_count() < len(member.pdg) - 2
    }
    return _FamilyStructure(
        lepton_pair=lepton_pairs.pop() if len(lepton_pairs) == 1 else (),
        current_count=min(_MAX_QUARK_CURRENTS, max(len(_find_quark_currents(member)) for member in family)),
        massive_partons=frozenset(
            leg
            for member in family
            for leg, each in enumerate(member.particles)
            if each.colour != 1 and each.massive
        ),
        identical_pairs=tuple(sorted(identical_pairs)),
        dipoles=tuple(legs for _, legs in sorted(dipoles)),
        propagators=tuple(sorted(lines)),
    )


def _has_own_pole(subprocess: Subprocess, pdg: int) -> bool:
    """Whether a propagator of this particle is a feature even next to two external legs, whose dot product is one.

    That holds for any massive particle, except a parton that is also external, and therefore stable.
    """
    particle = subprocess.model.get_particle(pdg)
    is_stable = not subprocess.resonances and abs(pdg) in map(abs, subprocess.pdg)
    return particle.massive and not (particle.colour != 1 and is_stable)


def _find_quark_currents(subprocess: Subprocess) -> list[tuple[int, ...]]:
    """Return the pairs of quark legs that can couple to a single gluon, with light outgoing quarks first."""
    pdg, graph = subprocess.pdg, subprocess.diagrams
    currents = [
        (i, j)
        for i, j in itertools.combinations(range(len(pdg)), 2)
        if abs(pdg[i]) in QUARKS and Line(1 << i | 1 << j, GLUON) in graph.lines
    ]
    return sorted(
        currents, key=lambda legs: (legs[0] < subprocess.incoming, subprocess.particles[legs[0]].massive)
    )


def _build_current_table(subprocess: Subprocess, row_count: int, lepton_pair: tuple[int, ...]) -> np.ndarray:
    """Return `FeatureLayout.quark_currents`, padded to `row_count` rows with arbitrary other pairs of legs."""
    legs = [leg for leg in range(len(subprocess.pdg)) if leg not in lepton_pair]
    currents = [*dict.fromkeys([*_find_quark_currents(subprocess), *itertools.combinations(legs, 2)])][
        :row_count
    ]
    table = [[*current, *(leg for leg in legs if leg not in current)] for current in currents]
    return np.array(table, np.int32).reshape(row_count, len(legs))


def _is_conjugation_symmetric(subprocess: Subprocess) -> bool:
    """Whether |M|² is invariant under charge conjugation, up to parity-odd terms, which no feature resolves.

    By CPT symmetry, it is unless a propagator's width interferes with a CP-violating coupling. The test for those is
    conservative: a phase that is no multiple of 90°, γ₅, ε, or a coupling order other than QCD and QED.
    """
    if subprocess.production or subprocess.polarisations or subprocess.filters != Filters():
        return False
    model, graph = subprocess.model, subprocess.diagrams
    if not any(model.get_particle(line.pdg).massive for line in graph.propagators):
        return True
    vertices = {splitting.fusion.vertex for splittings in graph.lines.values() for splitting in splittings}
    for _, lorentz, name in {term for vertex in vertices for term in vertex.terms}:
        expression, orders = model.couplings[name]
        value = model.sample_expression(expression)[0]
        has_phase = min(abs(value.real), abs(value.imag)) > 1e-9 * abs(value)
        if has_phase or "Gamma5" in lorentz or "Epsilon" in lorentz or orders.keys() - {"QCD", "QED"}:
            return False
    return True


def _find_conjugation(subprocess: Subprocess) -> list[int] | None:
    """Return the permutation of legs that maps each particle to its antiparticle, or None if there is none."""
    pdg, incoming_count, permutation = subprocess.pdg, subprocess.incoming, []
    for side in (range(incoming_count), range(incoming_count, len(pdg))):
        unmatched = list(side)
        for leg in side:
            partner = next(
                (other for other in unmatched if pdg[other] == subprocess.model.get_antiparticle(pdg[leg])),
                None,
            )
            if partner is None:
                return None
            unmatched.remove(partner)
            permutation.append(partner)
    return permutation


def _compute_pole(model: ParameterPoint, pdg: int) -> tuple[float, float]:
    """Return M² and MΓ of the particle `pdg`."""
    return float(model.mass(pdg)) ** 2, float(model.mass(pdg) * model.width(pdg))
