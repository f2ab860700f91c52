"""The kernels of the generation step: stage 1 on a batch of trials, and stage 2 on a batch of survivors.

The subprocesses of a run can differ in their numbers of legs and dimensions, so arrays are padded to the largest.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdip.amplitudes import bound
from jaxdip.amplitudes.bound import BoundAmplitude, HelicityDraws
from jaxdip.config.parameters import Parameters
from jaxdip.control_flow import apply_to_entry
from jaxdip.generation.event_builder import AcceptedEvents
from jaxdip.generation.packing import Packed, pack_leaves, unpack_leaves
from jaxdip.generation.work_units import WorkUnit
from jaxdip.integrands import evaluator as evaluation
from jaxdip.integrands.born import Trial
from jaxdip.integrands.evaluator import STAGE1_COUNTER, SubprocessEvaluator, gather_points, slice_points
from jaxdip.surrogate.helicities import sampler as helicities
from jaxdip.unweighting.kernels import append_selected, slice_buffer
from jaxdip.unweighting.random_numbers import sample_uniform
from jaxdip.unweighting.trials import draw_batch
from jaxdip.unweighting.two_stage import accept_stage1, accept_stage2

# The random streams of a batch of survivors. They continue those of `integrands.evaluator`.
_SURVIVOR_COUNTER, _STAGE2_COUNTER = 5 << 29, 6 << 29
_EVENT_UNIFORM_COUNT = 3  # for an event's time and flavours


@jax.tree_util.register_static
class LegCount(int):
    """The number of legs of a subprocess, as static data of a pytree."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class Sizes:
    """The static sizes of a run."""

    trial_batch: int
    survivor_batch: int
    dim: int  # the largest of all subprocesses, as is the next
    leg_count: int
    has_sampled_colours: bool
    has_sampled_helicities: bool


class StageTables(NamedTuple):
    """For each stage, what `apply_to_entry` selects a subprocess's part from."""

    samplers: Any  # a sampler or resampler
    integrands: Any  # (integrand, colour assignments or None)
    surrogates: Any  # (surrogate, leg count), or None
    helicity_samplers: Any  # (sampler, leg count), or None
    amplitudes: Any  # a `BoundAmplitude`, or the evaluator if its amplitude runs on the host


def list_stage_entries(evaluators: Sequence[SubprocessEvaluator]) -> StageTables:
    """Return each table as a list, with the amplitudes on the current default device."""

    def list_entries(each: SubprocessEvaluator) -> tuple[Any, ...]:
        leg_count = LegCount(len(each.amplitude.subprocess.pdg))
        return (
            each.resampler or each.sampler,
            (each.integrand, each.assignments),
            None if each.surrogate is None else (each.surrogate, leg_count),
            each.helicity_sampler and (each.helicity_sampler, leg_count),
            each.bind_amplitude() if each.is_traceable else each,
        )

    return StageTables(*map(list, zip(*map(list_entries, evaluators), strict=True)))


class QueuedSurvivors(NamedTuple):
    """Trials that stage 1 accepted, as they wait for stage 2."""

    trial: Trial
    estimate: Float[Any, " n"]  # of |M|²
    factor: Float[Any, " n"]
    is_first_trial: Bool[Any, " n"]  # of its work unit


def allocate_queues(sizes: Sizes) -> tuple[Packed, Packed]:
    """Return the queues of survivors and of accepted events. Each holds one batch of its input and of its output."""

    def allocate_buffer(example: Any, count: int) -> Packed:
        packed = pack_leaves(example)
        return replace(packed, matrix=jnp.ones((len(packed.matrix), count)))

    number, shapes = np.ones(1), ((sizes.leg_count, 4), (2,), (), (), (), (11, 2), (), (), ())
    colours = np.ones((sizes.leg_count, 2, 1), int) if sizes.has_sampled_colours else None
    trial, pair = (
        Trial(*(np.ones((*shape, 1)) for shape in shapes))._replace(colours=colours),
        np.ones((2, 1)),
    )
    return (
        allocate_buffer(
            QueuedSurvivors(trial, number, number, number > 0), sizes.survivor_batch + sizes.trial_batch
        ),
        allocate_buffer(
            AcceptedEvents(number, trial, pair, np.ones((3, 1), np.int32), pair), 2 * sizes.survivor_batch
        ),
    )


def _append_points(buffer: Packed, count: Any, points: Any, mask: Array) -> tuple[Packed, Array]:
    matrix, new_count = append_selected(buffer.matrix, count, pack_leaves(points).matrix, mask)
    return replace(buffer, matrix=matrix), new_count


def _resize_rows(values: Any, row_count: int) -> Any:
    """Truncate the first axis, or pad it with zeros. None stays None."""
    if values is None or len(values) == row_count:
        return values
    padding = [(0, max(row_count - len(values), 0)), *[(0, 0)] * (values.ndim - 1)]
    return jnp.pad(values[:row_count], padding)


def _resize_legs(trial: Trial, leg_count: int) -> Trial:
    return trial._replace(
        momenta=_resize_rows(trial.momenta, leg_count), colours=_resize_rows(trial.colours, leg_count)
    )


@jax.jit
def _compute_constant_estimate(abs_weight: Array, weight_max: Any) -> tuple[Array, Array]:
    """Stand in for a surrogate: every trial inside the cuts survives, and stage 2 does the unweighting."""
    return weight_max / abs_weight, jnp.where(abs_weight != 0, weight_max, 0.0)


@partial(jax.jit, donate_argnames="queue")
def _append_survivors(
    queue: Packed,
    queued_count: Any,
    trial: Trial,
    estimates: tuple[Array, Array],
    factors: Array,
    is_first_batch: Any,
) -> tuple[Packed, Array]:
    (estimate, weights), size = estimates, len(factors)
    survivors = QueuedSurvivors(
        trial._replace(assignment=None), estimate, factors, (jnp.arange(size) == 0) & is_first_batch
    )
    queue, new_count = _append_points(queue, queued_count, survivors, factors)
    return queue, jnp.stack(
        [jnp.sum(trial.abs_weight != 0), new_count - queued_count, jnp.sum(~jnp.isfinite(weights))]
    )


def run_stage1(
    tables: StageTables,
    parameters: Parameters,
    sizes: Sizes,
    unit: WorkUnit,
    key: Array,
    batch_index: Any,
    queued: tuple[Packed, Any],
) -> tuple[Packed, Array]:
    """Append the survivors of one trial batch to `queued` = (queue, count).

    Return the queue, and the numbers of trials inside the cuts, survivors and non-finite weights.
    """

    def draw_points(sampler: Any) -> Any:
        draw = draw_batch(sampler, key, batch_index, sizes.trial_batch)
        return draw._replace(u=_resize_rows(draw.u, sizes.dim))

    def build_trial(entry: Any) -> Trial:
        integrand, assignments = entry
        own_draw = draw._replace(u=_resize_rows(draw.u, integrand.space.dim))
        return _resize_legs(
            evaluation.build_trial(integrand, assignments, parameters, own_draw, key, batch_index),
            sizes.leg_count,
        )

    def estimate_weights(entry: Any) -> tuple[Array, Array]:
        if entry is None:
            return _compute_constant_estimate(trial.abs_weight, unit.weight_max)
        return evaluation.evaluate_surrogate(entry[0], _resize_legs(trial, entry[1]))

    draw = apply_to_entry(draw_points, tables.samplers, unit.subprocess_index)
    trial = apply_to_entry(build_trial, tables.integrands, unit.subprocess_index)
    estimates = apply_to_entry(estimate_weights, tables.surrogates, unit.subprocess_index)
    factors = accept_stage1(key, (batch_index, STAGE1_COUNTER), estimates[1], unit.weight_max)
    return _append_survivors(*queued, trial, estimates, factors, batch_index == 0)


@jax.jit
def create_single_draw(flip_masks: Int[Any, " n"]) -> HelicityDraws:
    """Return one draw of weight 1 for each point."""
    is_first = (jnp.arange(helicities.MAX_DRAW_COUNT) == 0)[:, None]
    return HelicityDraws(is_first * flip_masks[None], is_first * jnp.ones((1, len(flip_masks))), jnp.int32(1))


class AmplitudeInputs(NamedTuple):
    """What the exact amplitude reads of a batch of trials."""

    momenta: Float[Any, "legs 4 n"]
    colours: Int[Any, "legs 2 n"] | None
    alpha_s_ratio: Float[Any, " n"]


def evaluate_amplitude(
    amplitude: BoundAmplitude | SubprocessEvaluator,
    points: AmplitudeInputs,
    count: Any,
    uniforms: Any,
    draws: HelicityDraws | None,
) -> tuple[Any, Any]:
    """Return |M|² of the first `count` points, and their states, which are None for an amplitude on the host."""
    if isinstance(amplitude, BoundAmplitude):
        momenta = _resize_rows(points.momenta, amplitude.leg_count)
        return amplitude.evaluate_states(momenta, count, points.alpha_s_ratio, uniforms, draws)[:2]
    momenta, colours, alpha_s_ratio = slice_points(points, count)
    columns = momenta if colours is None else np.concatenate([momenta, colours], 1)
    m2 = amplitude.evaluate_exact(columns[: len(amplitude.amplitude.subprocess.pdg)], alpha_s_ratio)
    return np.pad(m2, (0, len(points.alpha_s_ratio) - count)), None


def _draw_host_states(
    evaluator: SubprocessEvaluator, points: AmplitudeInputs, uniforms: Array, factors: Array
) -> np.ndarray:
    """Return the states from the built-in tape, for the points whose factor is not zero."""
    accepted, states = np.flatnonzero(factors), np.zeros((3, len(factors)), np.int32)
    momenta, ratio, own_uniforms = gather_points((points.momenta, points.alpha_s_ratio, uniforms), accepted)
    states[:, accepted] = evaluator.evaluate_tape(
        momenta[: len(evaluator.amplitude.subprocess.pdg)], ratio, own_uniforms
    ).states
    return states


@jax.jit
def _take_survivors(sizes: Sizes, queue: Packed, start: Any) -> tuple[Packed, AmplitudeInputs, Array]:
    """Return one batch of `queue`, its inputs of the amplitude, and its estimates of |M|²."""
    batch = slice_buffer(queue, start, sizes.survivor_batch)
    trial, estimate, *_ = unpack_leaves(batch)
    return batch, AmplitudeInputs(trial.momenta, trial.colours, trial.alpha_s_ratio), estimate


@partial(jax.jit, static_argnames="size")
def _draw_uniforms(key: Array, round_index: Any, size: int) -> list[Array]:
    """Return the random numbers of a batch of survivors: for its events, states and sampled helicities."""
    ends = np.cumsum([_EVENT_UNIFORM_COUNT, bound.UNIFORM_COUNT, helicities.UNIFORM_COUNT])
    return jnp.split(
        sample_uniform(jax.random.fold_in(key, _SURVIVOR_COUNTER + round_index), (int(ends[-1]), size)),
        ends[:-1],
    )


@jax.jit
def _compute_stage2_factors(
    estimate: Array, count: Any, m2: Array, x_max: Any, key: Array, round_index: Any
) -> tuple[Array, Array]:
    """Return the factors of the first `count` survivors, and the numbers of non-finite and of accepted ones."""
    is_valid = jnp.arange(len(m2)) < count
    factors = jnp.where(
        is_valid, accept_stage2(key, (_STAGE2_COUNTER + round_index,), m2, estimate, x_max), 0.0
    )
    return factors, jnp.stack([jnp.sum(is_valid & ~jnp.isfinite(m2 / estimate)), jnp.sum(factors != 0)])


@partial(jax.jit, donate_argnames="buffer")
def _append_events(
    buffer: Packed,
    count: Any,
    batch: Packed,
    factors: Array,
    states: Array,
    uniforms: Array,
    unit_values: Any,
) -> Packed:
    survivors: QueuedSurvivors = unpack_leaves(batch)
    start_time, end_time, has_surrogate = unit_values
    # Given the first trial of this unit and of the next, the times of the others are uniform and independent.
    time = start_time + jnp.where(survivors.is_first_trial, 0.0, uniforms[0]) * (end_time - start_time)
    # Without a surrogate, all unweighting is in stage 2, and it is reported as stage 1.
    pairs = jnp.stack([survivors.factor, factors]), jnp.stack([jnp.abs(factors), jnp.sign(factors)])
    events = AcceptedEvents(time, survivors.trial, jnp.where(has_surrogate, *pairs), states, uniforms[1:])
    return _append_points(buffer, count, events, factors)[0]


def run_stage2(
    tables: StageTables,
    sizes: Sizes,
    unit: WorkUnit,
    key: Array,
    round_index: Any,
    queued: tuple[Packed, Any, Any],
    accepted: tuple[Packed, Any],
) -> tuple[Packed, Array]:
    """Unweight the survivors `queued` = (queue, start, count), and append the events to `accepted` = (buffer, count).

    Return the buffer, and the numbers of non-finite weights and of events.
    """
    (queue, start, count), index, draws = queued, unit.subprocess_index, None
    batch, points, estimate = _take_survivors(sizes, queue, start)
    event_uniforms, state_uniforms, helicity_uniforms = _draw_uniforms(key, round_index, sizes.survivor_batch)

    def draw_helicities(entry: Any) -> HelicityDraws:
        if entry is None:
            return create_single_draw(jnp.zeros(sizes.survivor_batch, jnp.int32))
        return entry[0].draw_helicities(_resize_rows(points.momenta, entry[1]), helicity_uniforms)

    if sizes.has_sampled_helicities:
        draws = apply_to_entry(draw_helicities, tables.helicity_samplers, index)
    m2, states = apply_to_entry(
        lambda amplitude: evaluate_amplitude(amplitude, points, count, state_uniforms, draws),
        tables.amplitudes,
        index,
    )
    factors, counts = _compute_stage2_factors(estimate, count, m2, unit.x_max, key, round_index)
    if states is None:
        states = _draw_host_states(tables.amplitudes[index], points, state_uniforms, factors)
    unit_values = unit.start_time, unit.end_time, unit.has_surrogate
    return _append_events(*accepted, batch, factors, states, event_uniforms, unit_values), counts
