"""Split the subprocesses whose flavour assignments the cuts or the beams treat differently."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from jaxdip.errors import CardError
from jaxdip.models.particles import BOTTOM
from jaxdip.physics.cuts import Cuts
from jaxdip.physics.ranges import ANTIPARTICLE
from jaxdip.processes.subprocess import Flavours, Subprocess


def _list_flavour_factors(subprocess: Subprocess) -> tuple[str, ...]:
    return subprocess.flavour_factors or ("1",) * len(subprocess.flavours)


def _select_rows(subprocess: Subprocess, rows: Sequence[int]) -> Subprocess:
    """Return `subprocess` with only the assignments at the indices `rows`."""
    flavours = tuple(subprocess.flavours[row] for row in rows)
    if not (subprocess.flavour_factors or subprocess.production):
        return replace(subprocess, flavours=flavours)
    all_factors = _list_flavour_factors(subprocess)
    factors = tuple(all_factors[row] for row in rows)
    if 0 not in rows:
        # The flavour factors and the stages of a chain refer to the representative, so it stays with the factor 0.
        flavours, factors = (subprocess.pdg, *flavours), ("0", *factors)
    return replace(subprocess, flavours=flavours, flavour_factors=factors if set(factors) != {"1"} else ())


def split_by_cuts(subprocess: Subprocess, cuts: Cuts, has_default_dilepton_cut: bool) -> list[Subprocess]:
    """Return the parts of `subprocess` within which `cuts` select the same legs in every flavour assignment.

    `has_default_dilepton_cut` says whether a default value may later fill an unset `cuts.dilepton_mass`.
    """
    classes = [[each.name for each in cut.classes] for cut in cuts.list_ranges()]
    numbers = {int(name) for names in classes for name in names if name.isdigit()}
    # The production's leptons form the same opposite-sign, same-flavour pairs in every assignment.
    conjugated = {
        cut.classes[0].name
        for cut, names in zip(cuts.list_ranges(), classes, strict=True)
        if ANTIPARTICLE in names and (cut.sees_decays or names[0] != "lepton")
    }
    if cuts.cut_decays and has_default_dilepton_cut:
        conjugated.add("lepton")
    final = range(subprocess.incoming, len(subprocess.pdg))
    roles, get_antiparticle = subprocess.roles, subprocess.model.get_antiparticle
    paired = [leg for leg in final if conjugated - {"lepton"} or roles[leg] in conjugated]

    def describe_row(row: Flavours) -> Hashable:
        flavours = [abs(row[leg]) for leg in final]
        return (
            tuple((cuts.max_jet_flavour < each <= BOTTOM, each * (each in numbers)) for each in flavours),
            tuple(row[a] == get_antiparticle(row[b]) for a, b in itertools.combinations(paired, 2)),
        )

    parts, factors = defaultdict(list), _list_flavour_factors(subprocess)
    for index, row in enumerate(subprocess.flavours):
        if factors[index] != "0":
            parts[describe_row(row)].append(index)
    return [_select_rows(subprocess, rows) for rows in parts.values()] if len(parts) > 1 else [subprocess]


def _unmirror(subprocess: Subprocess, swap_beams: bool) -> Subprocess:
    flavours = tuple((*row[1::-1], *row[2:]) if swap_beams else row for row in subprocess.flavours)
    production = subprocess.production and _unmirror(subprocess.production, swap_beams)
    return replace(subprocess, flavours=flavours, mirrored=False, production=production)


def split_mirror_images(subprocess: Subprocess) -> list[Subprocess]:
    """Return a subprocess for each order of the incoming legs, as beams that differ need."""
    return [_unmirror(subprocess, swap) for swap in (False, True)] if subprocess.mirrored else [subprocess]


def _polarise_beams(subprocess: Subprocess, helicities: Sequence[tuple[int, ...]]) -> Subprocess:
    production = subprocess.production and _polarise_beams(subprocess.production, helicities)
    beams = (new or old for new, old in zip(helicities, subprocess.helicities[:2], strict=True))
    return replace(subprocess, polarisations=(*beams, *subprocess.helicities[2:]), production=production)


def split_beam_helicities(subprocess: Subprocess, polarisation: Sequence[float]) -> Iterator[Subprocess]:
    """Yield a subprocess for each helicity of the polarised beams, with its probability as a flavour factor."""
    if any(degree and states for degree, states in zip(polarisation, subprocess.helicities[:2], strict=True)):
        raise CardError(f"beams.polarisation is set for a beam that {subprocess.name!r} already polarises.")
    choices: list[list[tuple[tuple[int, ...], float]]] = [
        [((sign,), (1 + sign * degree) / 2) for sign in (-1, 1)] if degree else [((), 1.0)]
        for degree in polarisation
    ]
    for choice in itertools.product(*choices):
        helicities, probabilities = zip(*choice, strict=True)
        if probability := math.prod(probabilities):
            factors = tuple(f"({each})*{probability!r}" for each in _list_flavour_factors(subprocess))
            yield replace(_polarise_beams(subprocess, helicities), flavour_factors=factors)
