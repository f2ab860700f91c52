"""Conversion between `Events` and the particle lines of a Les Houches record, which include resonances."""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxdip.formats.blocks.arrays import Array, get_namespace
from jaxdip.formats.events import UNKNOWN_HELICITY, Events
from jaxdip.formats.metadata import Trailer

INCOMING, OUTGOING, RESONANCE = -1, 1, 2


class ParticleLines(NamedTuple):
    """One line for each incoming leg, resonance slot and outgoing leg, in that order.

    A resonance precedes its descendants. Unused slots have PDG id 0, follow the used ones, and are omitted from files.
    So are the legs that pad an event of lower multiplicity.
    `mothers` holds 1-based indices of incoming legs or used slots, so that omission does not change them.
    """

    pdg: Int[Array, "n lines"]
    status: Int[Array, "n lines"]
    mothers: Int[Array, "n lines 2"]
    colours: Int[Array, "n lines 2"]
    kinematics: Float[Array, "n lines 5"]  # px, py, pz, E and mass
    helicities: Int[Array, "n lines"]


def find_open_colours(
    colours: Int[Array, "n legs 2"], masks: Int[Array, "#n subsets"]
) -> Int[Array, "n subsets legs 2"]:
    """Return the tags of each subset of outgoing legs that connect to a leg outside it, and 0 for all others.

    The arguments may be NumPy or JAX arrays.
    """
    legs = np.arange(colours.shape[1], dtype=np.int32)
    partner_masks: Array = sum((colours == colours[:, leg, None, ::-1]) * (1 << leg) for leg in legs.tolist())
    subsets = masks[..., None, None]
    is_member = subsets >> legs[None, None, :, None] & 1 != 0
    return colours[:, None] * (is_member & (subsets & partner_masks[:, None] == 0))


def _sort_slots(resonance_ids: Array, daughter_masks: Array) -> tuple[Array, Array]:
    """Sort the slots stably: most descendants first, unused ones last. XLA's own sort is slow for short rows."""
    xp, slot_count = get_namespace(resonance_ids), resonance_ids.shape[1]
    if slot_count < 2:
        return resonance_ids, daughter_masks
    slots = np.arange(slot_count, dtype=np.int32)[None]
    sizes = xp.bitwise_count(daughter_masks).astype(np.int32) + (resonance_ids != 0)
    keys = slots - slot_count * sizes
    ranks: Array = sum(keys[:, slot, None] < keys for slot in range(slot_count))
    order: Array = sum(slot * (ranks[:, slot, None] == slots) for slot in range(slot_count))
    return xp.take_along_axis(resonance_ids, order, 1), xp.take_along_axis(daughter_masks, order, 1)


def to_particle_lines(events: Events, *, resonances: bool = True) -> ParticleLines:
    """Return the lines of `events`, whose arrays may be NumPy or JAX arrays.

    A resonance has the summed momentum and the open colour tags of its daughters.
    """
    xp = get_namespace(events.pdg)
    (event_count, leg_count), incoming_count = events.pdg.shape, events.info.incoming
    slot_count = events.resonances.shape[1] if resonances else 0
    resonance_ids = events.resonances[:, :slot_count]
    daughter_masks = xp.where(resonance_ids != 0, events.daughters[:, :slot_count], 0)
    resonance_ids, daughter_masks = _sort_slots(resonance_ids, daughter_masks)

    def insert_slots(leg_values: Array, slot_values: Array) -> Array:
        return xp.concatenate(
            [leg_values[:, :incoming_count], slot_values, leg_values[:, incoming_count:]], axis=1
        )

    def build_kinematics(momenta: Array, masses: Array) -> Array:
        return xp.concatenate([momenta[..., 1:], momenta[..., :1], masses[..., None]], -1, dtype=float)

    momenta: Array = sum(
        (daughter_masks[..., None] >> leg & 1) * events.momenta[:, leg, None] for leg in range(leg_count)
    )
    mass_squared = momenta[..., 0] ** 2 - momenta[..., 1] ** 2 - momenta[..., 2] ** 2 - momenta[..., 3] ** 2
    leg_bits = xp.broadcast_to(1 << np.arange(leg_count, dtype=np.int32), events.pdg.shape)
    descendant_masks = insert_slots(leg_bits, daughter_masks)
    counts = [incoming_count, slot_count, leg_count - incoming_count]
    status = np.repeat(np.array([INCOMING, RESONANCE, OUTGOING], np.int32), counts)[None]
    mothers = (status != INCOMING)[..., None] * np.array([[[1, incoming_count]]], np.int32)
    for slot in range(slot_count):
        is_later = np.arange(status.size)[None] > incoming_count + slot
        is_descendant = is_later & (descendant_masks & daughter_masks[:, slot, None] != 0)
        mothers = xp.where(is_descendant[..., None], incoming_count + slot + 1, mothers)
    open_colours = find_open_colours(events.colours, daughter_masks)
    slot_colours = reduce(xp.maximum, (open_colours[:, :, leg] for leg in range(leg_count)))
    return ParticleLines(
        pdg=insert_slots(events.pdg, resonance_ids),
        status=xp.broadcast_to(status, descendant_masks.shape),
        mothers=xp.broadcast_to(mothers, (event_count, status.size, 2)),
        colours=insert_slots(events.colours, slot_colours),
        kinematics=insert_slots(
            build_kinematics(events.momenta, xp.broadcast_to(events.masses, events.pdg.shape)),
            build_kinematics(momenta, xp.sqrt(xp.maximum(mass_squared, 0))),
        ),
        helicities=insert_slots(events.helicities, xp.full(resonance_ids.shape, UNKNOWN_HELICITY, np.int32)),
    )


def locate_line_rows(
    line_counts: Int[np.ndarray, " n"],
    resonance_counts: Int[np.ndarray, " n"],
    incoming_count: int,
    trailer: Trailer,
) -> Int[np.ndarray, "n lines"]:
    """Return the row in a file's event of each line of `ParticleLines`, or -1 for an unused slot or leg."""
    leg_count, slot_count = len(trailer.masses), trailer.resonance_slots
    if np.any((resonance_counts > slot_count) | (line_counts - resonance_counts > leg_count)):
        raise ValueError("an event is corrupt")
    line, resonance_counts = np.arange(leg_count + slot_count), resonance_counts[:, None]
    rows = np.where(line < incoming_count + slot_count, line, line - (slot_count - resonance_counts))
    is_unused_slot = (line >= incoming_count + resonance_counts) & (line < incoming_count + slot_count)
    return np.where(is_unused_slot | (rows >= line_counts[:, None]), -1, rows)


def from_particle_lines(
    pdg: Int[np.ndarray, "n lines"],
    mother: Int[np.ndarray, "n lines"],
    colours: Int[np.ndarray, "n lines 2"],
    momenta: Float[np.ndarray, "n lines 4"],
    masses: Float[np.ndarray, "n lines"],
    helicities: Int[np.ndarray, "n lines"],
    incoming_count: int,
    trailer: Trailer,
) -> dict[str, Any]:
    """Return the fields of `Events` that particle lines determine. `mother` is each line's first mother."""
    slot_count = trailer.resonance_slots
    slot_lines = np.s_[incoming_count : incoming_count + slot_count]
    leg_lines = np.delete(np.arange(pdg.shape[1]), slot_lines)
    descendant_masks = np.zeros(pdg.shape, int)
    descendant_masks[:, leg_lines] = 1 << np.arange(len(leg_lines))
    for line in reversed(range(incoming_count, incoming_count + slot_count)):
        is_daughter = (mother == line + 1) & (pdg[:, line, None] != 0)
        descendant_masks[:, line] = np.sum(descendant_masks * is_daughter, axis=1)
    return {
        "pdg": pdg[:, leg_lines],
        "colours": colours[:, leg_lines],
        "momenta": momenta[:, leg_lines],
        "masses": trailer.select_masses(masses[:, leg_lines]),
        "helicities": helicities[:, leg_lines],
        "resonances": pdg[:, slot_lines],
        "daughters": descendant_masks[:, slot_lines],
    }
