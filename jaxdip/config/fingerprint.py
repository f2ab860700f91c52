"""How a physics fingerprint describes the subprocesses.

Event files hold the fingerprint, so this description must never change. Its order of the legs is only a convention: any
order describes the same process, and the flavour groups of the amplitudes do not depend on it.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from jaxdip.config.card import Card
from jaxdip.models.particles import GLUON, HIGGS, LEPTONS, QUARKS, TOP
from jaxdip.models.standard_model import build_default_model
from jaxdip.processes.diagrams import cross_to_incoming
from jaxdip.processes.parser import parse_process
from jaxdip.processes.spec import Filters, Slot
from jaxdip.processes.subprocesses import Flavours, Subprocess


def _list_flavour_families(legs: Flavours) -> list[list[Flavours]]:
    """Return the lists of flavours, or of whole doublets, that are renamed into each other before sorting."""
    get_particle = build_default_model().get_particle
    leptons: list[Flavours] = [(11, 12), (13, 14), (15, 16)]
    count = Counter(legs)
    unpaired_quarks = [quark for quark in QUARKS if count[quark] != count[-quark]]
    boson_count = sum(0.5 if abs(pdg) in LEPTONS else get_particle(pdg).colour == 1 for pdg in legs)
    if HIGGS in legs and TOP not in map(abs, legs):
        boson_count += 2
    colourless_charge = round(
        3 * sum(get_particle(pdg).charge for pdg in legs if get_particle(pdg).colour == 1)
    )
    light: list[Flavours] = [(quark,) for quark in QUARKS if quark != TOP]
    if not unpaired_quarks and boson_count == 0:
        return [light]
    if not unpaired_quarks and boson_count == 1:
        return [leptons, light[0::2], light[1::2]]
    if colourless_charge and boson_count == 1 and unpaired_quarks in ([1, 2], [3, 4]):
        return [leptons, [(1, 2), (3, 4)], [(3,), (4,), (5,)]]
    return [leptons, [(1, 2), (3, 4)]]


def _canonicalise_flavours(pdg: Flavours, slots: Sequence[Slot], incoming: int) -> tuple[Flavours, Flavours]:
    """Return a sort key, and `pdg` permuted into the leg order of that key."""
    # Outgoing legs with the same slot may be reordered, so they share an index.
    slot_indices = [*range(incoming), *(slots.index(slot, incoming) for slot in slots[incoming:])]
    key, model = pdg, build_default_model()
    for family in _list_flavour_families(cross_to_incoming(model, pdg, incoming)):
        ranks = []
        for members in family:
            occurrences = sorted(
                (index, leg < 0, members.index(abs(leg)))
                for index, leg in zip(slot_indices, key, strict=True)
                if abs(leg) in members
            )
            particle_counts = [
                sum(leg == m for leg in cross_to_incoming(model, key, incoming)) for m in members
            ]
            antiparticle_counts = [
                sum(leg == -m for leg in cross_to_incoming(model, key, incoming)) for m in members
            ]
            ranks.append((particle_counts == antiparticle_counts, not occurrences, occurrences, members))
        renamed: dict[int, int] = {}
        for (*_, members), target in zip(sorted(ranks), family, strict=True):
            renamed |= dict(zip(members, target, strict=True))
        key = tuple(renamed.get(abs(leg), abs(leg)) * (1 if leg > 0 else -1) for leg in key)
    order = list(range(len(pdg)))
    for slot_index in set(slot_indices):
        slot_legs = [leg for leg, other in enumerate(slot_indices) if other == slot_index]
        for leg, source in zip(
            slot_legs, sorted(slot_legs, key=lambda k: (key[k] != GLUON, abs(key[k]), -key[k])), strict=True
        ):
            order[leg] = source
    return tuple(key[leg] for leg in order), tuple(pdg[leg] for leg in order)


def _list_canonical_flavours(card: Card, groups: Iterable[Subprocess]) -> list[tuple[Flavours, bool]]:
    """Return each assignment of `groups` in its canonical order, with whether it has a mirror image."""
    spec, result = parse_process(card.process, build_default_model(), tuple(card.define.items())), []
    for group in groups:
        for row in group.flavours:
            images = (row, (row[1], row[0], *row[2:])) if group.mirrored else (row,)
            choices = (
                _canonicalise_flavours(each, spec.beams + spec.outgoing, group.incoming) for each in images
            )
            _, chosen = min(([(leg < 0, abs(leg)) for leg in key], pdg) for key, pdg in choices)
            result.append((chosen, group.mirrored))
    return sorted(result)


def _describe_conditions(subprocess: Subprocess) -> tuple[Any, ...]:
    """Return the coupling orders, filters and polarisations of the production and of each decay."""
    return tuple(
        (masks, list(map(str, stage.constraints)), tuple(stage.filters), stage.polarisations)
        for stage, masks in subprocess.list_stages()
    )


def describe_flavours(card: Card, groups: Sequence[Subprocess]) -> tuple[list[Any], dict[str, Any]]:
    """Return the sorted flavour assignments, and the parts of the model that the card's values do not determine."""
    model = groups[0].model
    if card.model.name is not None:
        settings: dict[str, Any] = {"model": model.digest}
    else:
        yukawas = sorted(model.couplings.keys() - build_default_model().couplings.keys())
        settings = {"yukawa_couplings": yukawas} if yukawas else {}
        is_plain = all(
            not (each.constraints or each.polarisations or each.production)
            and each.filters == Filters()
            and each.process_id == 1
            for each in groups
        )
        if is_plain and ";" not in card.process:
            return _list_canonical_flavours(card, groups), settings
    described = (
        (each, repr((each.process_id, [r.pdg for r in each.resonances], _describe_conditions(each))))
        for each in groups
    )
    return sorted((row, each.mirrored, text) for each, text in described for row in each.flavours), settings
