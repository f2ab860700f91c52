"""Combine the subprocesses of a production with those of its decays, with MadGraph's meaning."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxdip.errors import ProcessError
from jaxdip.models.model import ZERO, Model
from jaxdip.processes.grouping import group_flavours
from jaxdip.processes.spec import ProcessSpec
from jaxdip.processes.subprocess import Subprocess

MAX_CHAIN_LEGS = 20
MAX_ASSIGNMENTS = 1_000_000
type DecayChoice = (
    tuple[Subprocess, int] | None
)  # a decay subprocess, and the index of one of its assignments


def _list_decay_options(
    production: Subprocess, decays: Sequence[Sequence[Subprocess]]
) -> list[list[Subprocess]]:
    """Return the decays that each leg of `production` may have. `decays` has the subprocesses of each decay line.

    If a particle occurs as often as there are lines for it, the lines apply in order. Otherwise each applies to all.
    """
    options: list[list[Subprocess]] = [[] for _ in production.pdg]
    outgoing = range(production.incoming, len(production.pdg))
    for pdg in {production.pdg[leg] for leg in outgoing}:
        legs = [leg for leg in outgoing if production.pdg[leg] == pdg]
        lines = [found for line in decays if (found := [each for each in line if each.pdg[0] == pdg])]
        particle = production.model.get_particle(pdg)
        if lines and particle.width == ZERO:
            raise ProcessError(
                f"The particle {particle.name!r} has no width in this model, so it cannot decay in a chain."
            )
        for index, leg in enumerate(legs):
            options[leg] = lines[index] if len(lines) == len(legs) else list(itertools.chain(*lines))
    return options


def _identify_decay(decay: Subprocess, row: int) -> tuple[object, ...]:
    """Return a key that is equal for two decays to the same particles through the same resonances."""
    return tuple(sorted(decay.flavours[row][1:])), tuple(each.pdg for each in decay.resonances)


def _multiply_expressions(factors: Sequence[str]) -> str:
    return "*".join(f"({factor})" for factor in factors if factor not in ("1", "1.0")) or "1"


def _build_chain(
    production: Subprocess, choices: Sequence[tuple[int, tuple[DecayChoice, ...]]]
) -> Subprocess:
    """Return the chain with these choices of decays, each with its number of permutations of identical decays."""
    # The representative has the first assignment of each decay, to which their flavour factors refer.
    decays = tuple(
        each and replace(each[0], flavours=each[0].flavours[:1], flavour_factors=()) for each in choices[0][1]
    )
    stage = replace(production, flavours=production.flavours[:1], flavour_factors=())

    def flatten_legs[Value](
        values: Sequence[Value], products: Sequence[Sequence[Value] | None]
    ) -> tuple[Value, ...]:
        return tuple(
            each
            for value, found in zip(values, products, strict=True)
            for each in (found[1:] if found else [value])
        )

    helicities = flatten_legs(production.helicities, [each.helicities if each else None for each in decays])
    if len(helicities) > MAX_CHAIN_LEGS:
        raise ProcessError(f"A decay chain has at most {MAX_CHAIN_LEGS} legs, not {len(helicities)}.")
    representative = flatten_legs(stage.pdg, [each.pdg if each else None for each in decays])
    chain = replace(
        stage,
        flavours=(representative,),
        polarisations=helicities if any(helicities) else (),
        production=stage,
        decays=decays,
    )
    own_permutations = chain.symmetry_factor // math.prod(each.symmetry_factor for each in decays if each)
    factors = {representative: "0"}  # it stays zero if an equivalent assignment is in another subprocess
    for permutations, choice in choices:
        products = [each and each[0].flavours[each[1]] for each in choice]
        decay_factors = [
            each[0].flavour_factors[each[1]] for each in choice if each and each[0].flavour_factors
        ]
        common = _multiply_expressions([*decay_factors, str(own_permutations / permutations)])
        for row, factor in itertools.zip_longest(production.flavours, production.flavour_factors):
            factors[flatten_legs(row, products)] = (
                _multiply_expressions([factor, common]) if factor else common
            )
    expressions = tuple(factors.values()) if set(factors.values()) != {"1"} else ()
    return replace(chain, flavours=tuple(factors), flavour_factors=expressions)


def _iter_chains(production: Subprocess, options: Sequence[Sequence[Subprocess]]) -> Iterator[Subprocess]:
    counts = [sum(len(decay.flavours) for decay in each) or 1 for each in options]
    if math.prod(counts) * len(production.flavours) > MAX_ASSIGNMENTS:
        raise ProcessError(
            f"A decay chain has at most {MAX_ASSIGNMENTS:,} flavour assignments for one production."
        )
    legs = list(zip(production.pdg, production.helicities, strict=True))[production.incoming :]
    seen, groups = set(), defaultdict(list)
    alternatives: list[Sequence[Subprocess | None]] = [each or (None,) for each in options]
    for index, decays in enumerate(itertools.product(*alternatives)):
        rows = (
            [((each, row), _identify_decay(each, row)) for row in range(len(each.flavours))]
            if each
            else [(None, ())]
            for each in decays
        )
        for keyed_choice in itertools.product(*rows):
            choice, keys = zip(*keyed_choice, strict=True)
            # Exchanging the decays of two identical particles gives the same final state, which counts once.
            state = Counter(zip(legs, keys[production.incoming :], strict=True))
            if (key := frozenset(state.items())) not in seen:
                seen.add(key)
                groups[index].append((math.prod(map(math.factorial, state.values())), choice))
    return (_build_chain(production, choices) for choices in groups.values())


def expand_chain(spec: ProcessSpec, model: Model, merge_proportional: bool) -> list[Subprocess]:
    """Return the subprocesses of `spec` with its decays, or none if the production or a decay has no diagram."""
    decays = [expand_chain(decay, model, merge_proportional) for decay in spec.decays]
    result: list[Subprocess] = []
    for production in group_flavours(spec, model, merge_proportional) if all(decays) else ():
        options = _list_decay_options(production, decays)
        result += _iter_chains(production, options) if any(options) else [production]
    return result
