"""Build event records from accepted trials, on the device: flavours, signs, orientation, resonances and weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxdip.config.run_config import RunConfig
from jaxdip.formats.events import UNKNOWN_HELICITY
from jaxdip.generation.flavours import FlavourTable, build_flavour_table, gather_pdf_values, sample_flavours
from jaxdip.generation.resonances import ResonanceTable, build_resonance_table, find_resonances
from jaxdip.generation.variations import VariationTable, compute_weight_ratios
from jaxdip.integrands.born import Trial
from jaxdip.integrands.evaluator import SubprocessEvaluator
from jaxdip.integrands.orientation import orient_event


class AcceptedEvents(NamedTuple):
    """Events of one subprocess that both stages accepted, before flavours and orientation are chosen."""

    time: Float[Any, " n"]
    trial: Trial  # with its legs padded to the largest leg count of the process
    factors: Float[Any, "2 n"]  # the factor of stage 1, and that of stage 2 with the sign of the exact |M|²
    states: Int[Any, "3 n"]  # see `Evaluation`
    flavour_uniforms: Float[Any, "2 n"]


class Records(NamedTuple):
    """Finished events: `time` and `factors` of `AcceptedEvents`, then the arrays of `Events`.

    `build_records` has the events on the last axis, and the pool returns them on the first.
    """

    time: Any
    factors: Any
    momenta: Any
    weights: Any
    pdg: Any
    colours: Any
    masses: Any  # None if all events have the same
    mu_r: Any
    mu_f: Any
    alpha_s: Any
    resonances: Any
    daughters: Any
    variations: Any
    pdf_values: Any  # None without hadron beams
    helicities: Any
    process_ids: Any


class _SubprocessTable(NamedTuple):
    """One row for each subprocess. The leg axes are padded to the largest leg count."""

    masses: Float[Any, "*subprocesses legs"]
    identical_leg_ids: Int[Any, "*subprocesses legs"]
    is_mirrored: Bool[Any, "*subprocesses"]
    process_id: Int[Any, "*subprocesses"]
    alpha_s_power: Float[Any, "*subprocesses"]
    first_helicity_row: Int[Any, "*subprocesses"]  # in `EventBuilder.helicities`
    first_colour_row: Int[Any, "*subprocesses"]  # in `EventBuilder.colour_tags`


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class EventBuilder:
    """The tables of all subprocesses, so that one compiled program builds the records of each."""

    subprocesses: _SubprocessTable
    helicities: Int[Any, "configurations legs"]
    colour_tags: Int[Any, "flows legs 2"]
    flavours: FlavourTable
    resonances: ResonanceTable
    variations: VariationTable | None
    alpha_s: Float[Any, ""]
    unit_weight: Float[Any, ""]
    hadronic: bool = field(metadata={"static": True})
    has_equal_masses: bool = field(metadata={"static": True})  # in all events


def _tabulate_helicities(evaluator: SubprocessEvaluator) -> np.ndarray:
    amplitude = evaluator.tape_amplitude
    helicities = np.asarray(amplitude.recorded.helicity_table.helicities)
    # In these cases the tape's squared helicity amplitudes do not add up to the |M|² of the event.
    return (
        np.full_like(helicities, UNKNOWN_HELICITY)
        if evaluator.external or amplitude.is_indefinite
        else helicities
    )


def _concatenate_tables(tables: Sequence[np.ndarray], leg_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of all tables [rows, legs, …] with padded legs, and the index of each table's first row."""
    padded = [
        np.pad(each, [(0, 0), (0, leg_count - each.shape[1]), *[(0, 0)] * (each.ndim - 2)]) for each in tables
    ]
    return np.concatenate(padded).astype(np.int32), np.cumsum([0, *map(len, tables[:-1])])


def create_event_builder(
    config: RunConfig,
    evaluators: Sequence[SubprocessEvaluator],
    variations: VariationTable | None,
    unit_weight: float,
) -> EventBuilder:
    """Return the builder of a run, with its arrays on the host."""
    subprocesses, point = config.subprocesses, config.model
    leg_count, get_mass = (
        max(len(each.pdg) for each in subprocesses),
        cache(lambda pdg: float(point.mass(pdg))),
    )
    helicities, helicity_rows = _concatenate_tables(list(map(_tabulate_helicities, evaluators)), leg_count)
    tags, colour_rows = _concatenate_tables(
        [each.tape_amplitude.recorded.colour_tags for each in evaluators], leg_count
    )
    table = _SubprocessTable(
        np.array([[*map(get_mass, each.pdg), *[0.0] * (leg_count - len(each.pdg))] for each in subprocesses]),
        np.array([[*each.identical_leg_ids, *range(len(each.pdg), leg_count)] for each in subprocesses]),
        np.array([each.mirrored for each in subprocesses]),
        np.array([each.process_id for each in subprocesses]),
        np.array([each.tape_amplitude.alpha_s_power for each in evaluators], float),
        helicity_rows,
        colour_rows,
    )
    swaps_masses = table.is_mirrored.any() and table.masses[0, 0] != table.masses[0, 1]
    return EventBuilder(
        table,
        helicities,
        tags,
        build_flavour_table(subprocesses, point),
        build_resonance_table(subprocesses, point),
        variations,
        np.array(float(point.alpha_s)),
        np.array(unit_weight),
        config.hadronic,
        bool(np.all(table.masses == table.masses[:1]) and not swaps_masses),
    )


@jax.jit
def build_records(
    builder: EventBuilder, subprocess_index: Any, events: AcceptedEvents, coupling_ratios: Any
) -> Records:
    """Return the records of one subprocess's events. `coupling_ratios` is as in `compute_weight_ratios`."""
    subprocess = jax.tree.map(lambda column: column[subprocess_index], builder.subprocesses)
    trial, (helicity_index, flow_index, flip_masks) = events.trial, events.states
    assignments, parton_rows = jax.lax.optimization_barrier(
        sample_flavours(builder.flavours, subprocess_index, trial.pdf_values, events.flavour_uniforms)
    )
    pdf_values = gather_pdf_values(trial.pdf_values, parton_rows)
    # A negative PDF gives a negative weight.
    weights = (
        builder.unit_weight * events.factors[0] * events.factors[1] * jnp.sign(pdf_values[0] * pdf_values[1])
    )
    ratios = jnp.zeros((0, len(weights)))
    if builder.variations:
        ratios = compute_weight_ratios(
            builder.variations, trial, parton_rows, subprocess.alpha_s_power, coupling_ratios
        )

    identical_leg_ids, is_mirrored = subprocess.identical_leg_ids[:, None], subprocess.is_mirrored[None]
    momenta, legs = jax.lax.optimization_barrier(
        orient_event(trial.momenta, trial.orientation_uniform, identical_leg_ids, is_mirrored)
    )
    colours = builder.colour_tags[subprocess.first_colour_row + flow_index].transpose(1, 2, 0)
    resonances, daughters = find_resonances(
        builder.resonances, subprocess_index, assignments, trial.momenta, colours, legs
    )
    # The orientation is a rotation, under which helicities are invariant.
    helicities = builder.helicities[subprocess.first_helicity_row + helicity_index[None], legs]
    return Records(
        time=events.time,
        factors=events.factors,
        momenta=momenta,
        weights=weights,
        pdg=builder.flavours.pdg[assignments[None], legs].astype(int),
        colours=jnp.take_along_axis(colours, legs[:, None], 0).astype(int),
        masses=None if builder.has_equal_masses else subprocess.masses[legs],
        mu_r=trial.mu_r,
        mu_f=trial.mu_f,
        alpha_s=builder.alpha_s * trial.alpha_s_ratio,
        resonances=resonances.astype(int),
        daughters=daughters.astype(int),
        variations=weights[None] * ratios,
        pdf_values=jnp.take_along_axis(trial.x * pdf_values, legs[:2], 0) if builder.hadronic else None,
        helicities=jnp.where(flip_masks[None] >> legs & 1, -helicities, helicities).astype(int),
        process_ids=jnp.full(len(weights), subprocess.process_id, int),
    )
