"""Evaluate one subprocess on batches of points: trials, stage-1 weights and survivors, and the exact |M|²."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxdip.amplitudes.amplitude import Amplitude
from jaxdip.amplitudes.bound import UNIFORM_COUNT, BoundAmplitude, Evaluation, HelicityDraws
from jaxdip.amplitudes.colour_assignments import ColourAssignments
from jaxdip.amplitudes.external import ExternalAmplitude
from jaxdip.compiling import compile_with_wide_vectors
from jaxdip.config.parameters import Parameters
from jaxdip.integrands.born import Integrand, Trial
from jaxdip.sampling.cells import CellSampler
from jaxdip.sampling.resampling import Resampler
from jaxdip.sampling.sampler import Draw, Sampler, choose_index
from jaxdip.surrogate.helicities import sampler as helicities
from jaxdip.surrogate.surrogate import GuardedSurrogate, NeuralSurrogate
from jaxdip.tape import executor
from jaxdip.unweighting import trials as sampling
from jaxdip.unweighting.kernels import map_selected
from jaxdip.unweighting.random_numbers import create_numpy_rng, sample_uniform
from jaxdip.unweighting.two_stage import accept_stage1
from jaxdip.workers import is_cpu_backend

type BatchIndex = int | Array  # a tracer inside jitted functions

# The independent random streams of a batch.
_ORIENTATION_STREAM, _COLOUR_STREAM, _HELICITY_STREAM = 2, 3, 5
STAGE1_COUNTER = 4 << 29  # stream 4, as `_derive_batch_key` would fold it into the key


def get_trial_batch_size() -> int:
    """Return the number of trials in one batch on this kind of device."""
    return sampling.BATCH_SIZE if is_cpu_backend() else 1 << 17


def get_exact_batch_size() -> int:
    """Return the number of points in one call of an amplitude tape on this kind of device."""
    return executor.get_layout().batch_size


def gather_points[Tree](tree: Tree, index: Any) -> Tree:
    """Select points from a pytree of arrays whose last axis is the batch axis."""
    return jax.tree.map(lambda column: np.asarray(column).take(index, -1), tree)


def slice_points[Tree](tree: Tree, count: int) -> Tree:
    """Return the first `count` points of a pytree, as NumPy arrays."""
    return jax.tree.map(lambda column: np.asarray(column)[..., :count], tree)


def concatenate_points[Tree](trees: Iterable[Tree]) -> Tree:
    """Concatenate pytrees along the batch axis, as NumPy arrays."""
    return jax.tree.map(lambda *columns: np.concatenate(columns, -1), *trees)


def _pad_batch(column: np.ndarray | Array, start: int, size: int) -> np.ndarray:
    """Return `size` points from index `start`, padded with copies of the last one."""
    values, batch = column[..., start : start + size], np.zeros((*column.shape[:-1], size), column.dtype)
    batch[..., : values.shape[-1]] = values
    if values.size:
        batch[..., values.shape[-1] :] = values[..., -1:]
    return batch


def map_batches(function: Callable[[Any, int], Any], points: Any, size: int) -> Any:
    """Apply `function(batch, count)` to batches of exactly `size` points, so that it compiles once.

    The last batch is padded. `count` is the number of points that are not padding, and only their results are kept.
    """
    point_count = jax.tree.leaves(points)[0].shape[-1]
    results = []
    for start in range(0, max(point_count, 1), size):
        count = min(size, point_count - start)
        batch = jax.tree.map(partial(_pad_batch, start=start, size=size), points)
        results.append(slice_points(function(batch, count), count))
    return concatenate_points(results)


def _derive_batch_key(key: Array, batch_index: BatchIndex, stream: int) -> Array:
    """Return a key that is independent of the one that the sampler uses for this batch."""
    return jax.random.fold_in(jax.random.fold_in(key, batch_index), stream << 29)


@jax.jit
def _build_trial(
    integrand: Integrand, parameters: Parameters, draw: Draw, key: Array, batch_index: BatchIndex
) -> Trial:
    orientation_uniform = sample_uniform(
        _derive_batch_key(key, batch_index, _ORIENTATION_STREAM), draw.density.shape
    )
    trial = integrand(draw.u, draw.index, orientation_uniform, parameters)
    return trial._replace(weight=trial.weight / draw.density, abs_weight=trial.abs_weight / draw.density)


@jax.jit
def _sample_colours(
    assignments: ColourAssignments, trial: Trial, key: Array, batch_index: BatchIndex
) -> Trial:
    """Draw a colour assignment for each trial, and divide its weight by the probability of that assignment."""
    uniforms = sample_uniform(_derive_batch_key(key, batch_index, _COLOUR_STREAM), (2, *trial.weight.shape))
    index = choose_index(jnp.asarray(assignments.probabilities), uniforms[0])
    factor = jnp.asarray(assignments.sizes / assignments.probabilities)[index]
    colours = assignments.select_colours(index, uniforms[1])
    return trial._replace(
        weight=trial.weight * factor, abs_weight=trial.abs_weight * factor, assignment=index, colours=colours
    )


def build_trial(
    integrand: Integrand,
    assignments: ColourAssignments | None,
    parameters: Parameters,
    draw: Draw,
    key: Array,
    batch_index: BatchIndex,
) -> Trial:
    """Map the sampler's points to momenta and weights without |M|², and draw colours if they are sampled."""
    trial = _build_trial(integrand, parameters, draw, key, batch_index)
    return trial if assignments is None else _sample_colours(assignments, trial, key, batch_index)


@compile_with_wide_vectors
def evaluate_surrogate(surrogate: NeuralSurrogate | GuardedSurrogate, trial: Trial) -> tuple[Array, Array]:
    """Return the surrogate's |M|² and the stage-1 weight. Only trials that pass the cuts are evaluated."""
    passed = trial.abs_weight != 0
    values = map_selected(
        surrogate, trial.pack_points(jnp), passed, len(passed) // 16 if is_cpu_backend() else len(passed)
    )
    if isinstance(surrogate, GuardedSurrogate):
        values = surrogate.compute_weights(values, trial.abs_weight)
    elif not surrogate.spec.learns_event_weight:
        return values, values * trial.abs_weight
    return values / jnp.where(passed, trial.abs_weight, 1), values


class Batch(NamedTuple):
    """A batch of trials, whose weights are divided by the sampler's density."""

    draw: Draw
    trial: Trial
    estimate: Float[Any, " n"]  # the surrogate's |M|², or the exact one without a surrogate
    abs_weights: Float[Any, " n"]  # the absolute stage-1 weights

    def compute_stage1_factors(self, key: Array, batch_index: int, maximum: float) -> Array:
        """Return 0 for the trials that stage 1 rejects, and max(1, |weight| / `maximum`) for the others."""
        return accept_stage1(key, (batch_index, STAGE1_COUNTER), self.abs_weights, float(maximum))


class Survivors(NamedTuple):
    """The trials that stage 1 accepted, with their estimate of |M|² and their overweight factor."""

    trial: Trial
    estimate: Float[Any, " n"]
    factor: Float[Any, " n"]


@dataclass(frozen=True)
class SubprocessEvaluator:
    """A subprocess with its sampler and optional surrogate. Without a surrogate, stage 1 uses the exact weight.

    Attributes:
        integrand: the maps, cuts, PDFs and flux.
        parameters: the physics settings.
        amplitude: the sum over all colours and helicities.
        sampler: the distribution of the hypercube points and channels.
        surrogate: the approximation of |M|² in stage 1.
        use_float32: whether the tapes run in float32.
        external: the user's |M|².
        assignments: the distribution of the colours, if they are sampled.
        resampler: if set, it draws the trials in place of `sampler`, which is its grid.
        helicity_sampler: the distribution of the helicities, if they are sampled.
        helicity_amplitude: the tape of one helicity, if they are sampled.
    """

    integrand: Integrand
    parameters: Parameters
    amplitude: Amplitude
    sampler: Sampler
    surrogate: NeuralSurrogate | GuardedSurrogate | None = None
    use_float32: bool = False
    external: ExternalAmplitude | None = None
    assignments: ColourAssignments | None = None
    resampler: Resampler | CellSampler | None = None
    helicity_sampler: helicities.HelicitySampler | None = None
    helicity_amplitude: Amplitude | None = None

    @property
    def dtype(self) -> type:
        return np.float32 if self.use_float32 else np.float64

    @property
    def tape_amplitude(self) -> Amplitude:
        """The amplitude whose tape generation runs. With sampled helicities, the other one may never be recorded."""
        return self.helicity_amplitude or self.amplitude

    @property
    def is_traceable(self) -> bool:
        """Whether the exact stage is one JAX function: the colour-summed tape, which also draws the states."""
        return self.external is None and self.assignments is None

    @property
    def survivor_batch_size(self) -> int:
        """The batch size of stage 2. It is larger with sampled colours, whose points are split over many tapes."""
        return get_exact_batch_size() * (1 if self.assignments is None else 4)

    def bind_amplitude(self) -> BoundAmplitude:
        """Return the arrays of `tape_amplitude` on the current default device."""
        return self.tape_amplitude.bind_parameters(self.parameters.model, self.dtype)

    def evaluate_tape(
        self,
        momenta: Float[Any, "legs 4 n"],
        alpha_s_ratio: Float[Any, " n"] | None = None,
        uniforms: Float[Any, "4 n"] | None = None,
        draws: HelicityDraws | None = None,
    ) -> Evaluation:
        """Return `BoundAmplitude.evaluate_states` for any number of points. Without `uniforms` it draws no states."""
        amplitude, point_count = self.bind_amplitude(), momenta.shape[-1]

        def evaluate_batch(batch: Any, count: int) -> Evaluation:
            momenta, ratio, uniforms, columns = batch
            batch_draws = draws and HelicityDraws(*columns, draws.draw_count)  # type: ignore[call-arg]
            return amplitude.evaluate_states(momenta, count, ratio, uniforms, batch_draws)

        if uniforms is None:
            uniforms = np.broadcast_to(-1.0, (UNIFORM_COUNT, point_count))
        ratio = np.ones(point_count) if alpha_s_ratio is None else alpha_s_ratio
        return map_batches(
            evaluate_batch, (momenta, ratio, uniforms, draws and draws[:2]), get_exact_batch_size()
        )

    def evaluate_helicities(
        self,
        momenta: Float[Any, "legs 4 n"],
        alpha_s_ratio: Float[Any, " n"] | None,
        masks: Int[np.ndarray, " states"],
    ) -> Float[np.ndarray, "states n"]:
        """Return |M_h|² of `helicity_amplitude` for the same flip masks at every point."""
        shape, results = (helicities.MAX_DRAW_COUNT, momenta.shape[-1]), []
        for group in np.split(masks, range(shape[0], len(masks), shape[0])):
            rows = np.broadcast_to(np.resize(group, (shape[0], 1)), shape)
            draws = HelicityDraws(rows, np.zeros(shape), np.array(len(group), np.int32))
            results.append(self.evaluate_tape(momenta, alpha_s_ratio, None, draws).draw_m2[: len(group)])  # type: ignore[index]
        return np.concatenate(results)

    def evaluate_draws(
        self, momenta: Float[Any, "legs 4 n"], alpha_s_ratio: Float[Any, " n"], rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, Any]:
        """Sample helicities. Return the estimate of |M|², each draw's flip mask or else -1, and its |M_h|²."""
        sampler, uniforms = self.helicity_sampler, rng.random((helicities.UNIFORM_COUNT, momenta.shape[-1]))
        assert sampler is not None
        masks, weights = map_batches(
            lambda batch, _: sampler.draw_helicities(*batch)[:2], (momenta, uniforms), get_exact_batch_size()
        )
        result = self.evaluate_tape(
            momenta, alpha_s_ratio, None, HelicityDraws(masks, weights, sampler.draw_count)
        )
        return result.m2, np.where(weights > 0, masks, -1), result.draw_m2

    def evaluate_exact(
        self, points: Float[Any, "legs columns n"], alpha_s_ratio: Float[Any, " n"] | None = None
    ) -> np.ndarray:
        """Return the exact |M|² [n], summed over helicities, and over colours unless they are sampled."""
        if self.assignments is not None:
            ratio = None if alpha_s_ratio is None else np.asarray(alpha_s_ratio)
            return self.amplitude.sampled(np.asarray(points), self.parameters.model, self.dtype, ratio)
        if self.external:
            return self.external.evaluate_batch(np.asarray(points))
        if legs := self.tape_amplitude.sampled_legs:
            masks = helicities.HelicitySampler.create_uniform(legs).state_masks
            return self.evaluate_helicities(points, alpha_s_ratio, masks).sum(0)
        return self.evaluate_tape(points, alpha_s_ratio).m2

    def estimate_exact(
        self,
        points: Float[Any, "legs columns n"],
        alpha_s_ratio: Float[Any, " n"],
        key: Array,
        batch_index: int,
    ) -> np.ndarray:
        """Return |M|² as generation computes it: `evaluate_exact`, or its estimate from sampled helicities."""
        if self.helicity_sampler is None:
            return self.evaluate_exact(points, alpha_s_ratio)
        rng = create_numpy_rng(_derive_batch_key(key, batch_index, _HELICITY_STREAM))
        return self.evaluate_draws(points, alpha_s_ratio, rng)[0]

    def draw_points(self, key: Array, batch_index: int) -> Draw:
        """Return the hypercube points of batch `batch_index` of the random stream `key`."""
        return sampling.draw_batch(self.resampler or self.sampler, key, batch_index, get_trial_batch_size())

    def build_trial(self, draw: Draw, key: Array, batch_index: int) -> Trial:
        """Map the sampler's points to momenta and weights without |M|²."""
        return build_trial(self.integrand, self.assignments, self.parameters, draw, key, batch_index)

    def evaluate_surrogate(self, trial: Trial) -> tuple[Array, Array]:
        """Return the surrogate's |M|² and the stage-1 weight of each trial."""
        return evaluate_surrogate(self.surrogate, trial)

    def compute_weights(self, draw: Draw, key: Array, batch_index: int) -> Batch:
        """Return the trials at the sampler's points, with their stage-1 weights."""
        trial = self.build_trial(draw, key, batch_index)
        if self.surrogate is not None:
            return Batch(draw, trial, *self.evaluate_surrogate(trial))
        abs_weight = np.asarray(trial.abs_weight)
        passed, m2 = np.flatnonzero(abs_weight), np.zeros(abs_weight.size)
        points, alpha_s_ratio = gather_points((trial.pack_points(), trial.alpha_s_ratio), passed)
        m2[passed] = self.estimate_exact(points, alpha_s_ratio, key, batch_index)
        return Batch(draw, trial, m2, abs_weight * np.abs(m2))

    def sample_batch(self, key: Array, batch_index: int) -> Batch:
        """Draw and evaluate batch `batch_index` of the random stream `key`."""
        return self.compute_weights(self.draw_points(key, batch_index), key, batch_index)


def select_survivors(batch: Batch, key: Array, batch_index: int, maximum: float) -> Survivors:
    """Apply stage 1 with this maximum, and gather the accepted trials on the host, for set-up."""
    factor = np.asarray(batch.compute_stage1_factors(key, batch_index, maximum))
    return gather_points(Survivors(batch.trial, batch.estimate, factor), np.flatnonzero(factor))
