"""Choose the resonances of each event record among the candidates of its subprocess, on the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdip.generation.resonance_candidates import Layout, build_layout, count_slots, tabulate_pdg
from jaxdip.models.parameters import ParameterPoint
from jaxdip.processes.subprocesses import Subprocess

# The numbers of open colour and anticolour tags of each representation.
_TAG_COUNTS = {1: (0, 0), 3: (1, 0), -3: (0, 1), 8: (1, 1)}
_MIN_SCORE = 1e-6  # of a qualifying candidate


class _LayoutArrays(NamedTuple):
    """A `Layout`, padded with candidates that have no legs, and with empty trees and pairings."""

    masks: Int[Any, "*layouts candidates"]
    mass: Float[Any, "*layouts candidates"]
    width: Float[Any, "*layouts candidates"]
    tag_counts: Int[Any, "*layouts candidates 2"]
    is_forced: Bool[Any, "*layouts candidates"]
    is_leptonic: Bool[Any, "*layouts candidates"]
    trees: Bool[Any, "*layouts trees candidates"]
    pairings: Bool[Any, "*layouts pairings candidates"]
    cutoff: Float[Any, "*layouts"]


class ResonanceTable(NamedTuple):
    """The candidates of all subprocesses."""

    layouts: _LayoutArrays
    layout_indices: Int[Any, " subprocesses"]
    pdg: Int[Any, "assignments candidates"]  # for each row of `FlavourTable.pdg`
    slots: Int[Any, " slots"]  # 1, 2, …, up to the largest number of resonances in one event


def _pad_layout(layout: Layout, candidate_count: int, tree_count: int, pairing_count: int) -> _LayoutArrays:
    def tabulate_subsets(subsets: Sequence[Sequence[int]], count: int) -> np.ndarray:
        table = np.zeros((count, candidate_count), bool)
        for row, subset in zip(table, subsets, strict=False):
            row[list(subset)] = True
        return table

    padded = [
        *layout.candidates,
        *[(0, 1.0, 1.0, 0, False, False)] * (candidate_count - len(layout.candidates)),
    ]
    masks, mass, width, colours, is_forced, is_leptonic = zip(*padded, strict=True)
    return _LayoutArrays(
        np.array(masks, np.int32),
        np.array(mass),
        np.array(width),
        np.array([_TAG_COUNTS.get(colour, (-1, -1)) for colour in colours]),
        np.array(is_forced),
        np.array(is_leptonic),
        tabulate_subsets(layout.trees, tree_count),
        tabulate_subsets(layout.pairings, pairing_count),
        np.array(float(layout.cutoff)),
    )


def build_resonance_table(subprocesses: Sequence[Subprocess], point: ParameterPoint) -> ResonanceTable:
    """Return the table of `subprocesses`, with the masses and widths of `point`."""
    results = [build_layout(subprocess, point) for subprocess in subprocesses]
    indices = {layout: index for index, layout in enumerate(dict.fromkeys(layout for layout, _ in results))}
    sizes = np.max(
        [(max(len(each.candidates), 1), len(each.trees), len(each.pairings)) for each in indices], 0
    )
    pdg = [
        np.pad(tabulate_pdg(subprocess, layout, codes), ((0, 0), (0, sizes[0] - len(codes))))
        for subprocess, (layout, codes) in zip(subprocesses, results, strict=True)
    ]
    return ResonanceTable(
        jax.tree.map(lambda *rows: np.stack(rows), *(_pad_layout(layout, *sizes) for layout in indices)),
        np.array([indices[layout] for layout, _ in results]),
        np.concatenate(pdg).astype(np.int32),
        np.arange(1, max(map(count_slots, indices)) + 1),
    )


def _multiply_matrices(first: Array, second: Array) -> Array:
    return jnp.tensordot(first.astype(float), second.astype(float), 1)


def _count_open_tags(is_member: Bool[Array, "candidates legs"], colours: Int[Array, "legs 2 n"]) -> Array:
    """Return the numbers of colour and anticolour tags [candidates, 2, n] that leave each set of legs."""
    is_linked = (colours[:, None, 0] == colours[None, :, 1]) & (colours[:, None, 0] != 0)
    member_pairs = (is_member[:, :, None] & is_member[:, None]).reshape(len(is_member), -1)
    link_counts = _multiply_matrices(member_pairs, is_linked.reshape(-1, colours.shape[-1]))
    return _multiply_matrices(is_member, colours != 0) - link_counts[:, None]


def _select_candidates(
    layout: _LayoutArrays, momenta: Float[Array, "legs 4 n"], colours: Int[Array, "legs 2 n"]
) -> Bool[Array, "candidates n"]:
    """Return which candidates each event records."""
    masks, mass, width = layout.masks[:, None], layout.mass[:, None], layout.width[:, None]
    is_member = masks >> jnp.arange(len(momenta))[None] & 1 == 1
    e, x, y, z = _multiply_matrices(is_member, momenta).swapaxes(0, 1)
    mass_squared = e**2 - x**2 - y**2 - z**2
    log_denominators = jnp.log((mass_squared - mass**2) ** 2 + (mass * width) ** 2 + 1e-300)
    selected = jnp.zeros(mass_squared.shape, bool)

    if len(layout.trees):
        is_in_window = jnp.abs(jnp.sqrt(jnp.maximum(mass_squared, 0)) - mass) < layout.cutoff * width
        is_colour_allowed = jnp.all(_count_open_tags(is_member, colours) == layout.tag_counts[..., None], 1)
        qualifies = (is_in_window | layout.is_forced[:, None]) & is_colour_allowed
        scores = jnp.where(qualifies, jnp.maximum(4 * jnp.log(mass) - log_denominators, _MIN_SCORE), 0.0)
        selected = layout.trees.T[:, jnp.argmax(_multiply_matrices(layout.trees, scores), 0)] & qualifies

    if len(layout.pairings):
        kept, splits_pair = selected & ~layout.is_leptonic[:, None], jnp.bitwise_count(masks & masks.T) == 1
        conflicts = _multiply_matrices(_multiply_matrices(layout.pairings, splits_pair), kept)
        is_excluded = (conflicts > 0) | ~layout.pairings.any(1, keepdims=True)
        scores = jnp.where(is_excluded, -jnp.inf, -_multiply_matrices(layout.pairings, log_denominators))
        pairs = layout.pairings.T[:, jnp.argmax(scores, 0)] & (
            _multiply_matrices(masks == masks.T, kept) == 0
        )
        selected = jnp.where(is_excluded.all(0, keepdims=True), selected, kept | pairs)
    return selected


def _compact_rows(destinations: Int[Array, "rows n"], slots: Array, *columns: Array) -> list[Array]:
    """Return for each slot the entry of each column [rows, n] with that destination, or else 0."""
    is_placed = destinations[None] == slots[:, None, None]
    return [jnp.sum(is_placed * column[None], 1, dtype=jnp.int32) for column in columns]


def find_resonances(
    table: ResonanceTable,
    subprocess_index: Any,
    assignments: Int[Array, " n"],
    momenta: Float[Array, "legs 4 n"],
    colours: Int[Array, "legs 2 n"],
    source_legs: Int[Array, "legs n"],
) -> list[Int[Array, "slots n"]]:
    """Return the PDG numbers and the leg masks of the resonances, smallest first, then zeros for unused slots.

    `momenta` and `colours` have the leg order of the amplitude. The masks refer to the written event, whose legs are
    `source_legs`. `assignments` are rows of `table.pdg`.
    """
    if not len(table.slots):
        return [jnp.zeros((0, len(assignments)), jnp.int32)] * 2
    layout = jax.tree.map(lambda rows: rows[table.layout_indices[subprocess_index]], table.layouts)
    selected = jax.lax.optimization_barrier(_select_candidates(layout, momenta, colours))
    ranks = selected * _multiply_matrices(jnp.tri(len(selected)), selected).astype(int)
    pdg, masks = _compact_rows(ranks, table.slots, table.pdg[assignments].T, layout.masks[:, None])
    masks = jnp.asarray(sum((masks >> source[None] & 1) << leg for leg, source in enumerate(source_legs)))
    # The order is by leg count, then by first leg. The slot breaks ties, and unused slots come last.
    sizes = jnp.where(masks == 0, len(momenta), jnp.bitwise_count(masks)).astype(int)
    keys = jax.lax.optimization_barrier(
        sizes << 40 | (masks & -masks).astype(int) << 8 | table.slots[:, None]
    )
    return _compact_rows(1 + jnp.sum(keys[:, None] > keys[None], 1), table.slots, pdg, masks)
