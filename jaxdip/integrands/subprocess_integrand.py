"""The public view of one subprocess of a generator: its integrand, its trained methods and its training data."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdip.errors import CardError, SamplingError
from jaxdip.formats.training import TrainingData
from jaxdip.integrands.evaluator import (
    SubprocessEvaluator,
    concatenate_points,
    gather_points,
    get_trial_batch_size,
    slice_points,
)
from jaxdip.integrands.hypercube import compute_full_weight
from jaxdip.random_keys import derive_key, draw_seed
from jaxdip.sampling.sampler import Sampler
from jaxdip.sampling.vegas import Vegas
from jaxdip.surrogate.surrogate import NeuralSurrogate, Surrogate
from jaxdip.unweighting.trials import validate_count

MAX_TRAINING_POINTS = 10**8
_MAX_EMPTY_TRIALS = 2_000_000
_ORIENTATION_FREQUENCY = 65_521  # the fractional part of this multiple of a coordinate is close to uniform


def validate_point_count(name: str, value: int | float) -> int:
    """Return `value` as an int, or raise SamplingError unless it is an integer from 1 to `MAX_TRAINING_POINTS`."""
    if (count := validate_count(name, value)) > MAX_TRAINING_POINTS:
        raise SamplingError(f"`{name}` must be at most {MAX_TRAINING_POINTS:g}, but is {value:g}.")
    return count


class SubprocessIntegrand:
    """One subprocess as a sampler sees it, with the generator's own methods as baselines.

    `Generator.get_integrand` returns it, and a factory of samplers or surrogates receives it. The cross section is
    the integral over the unit hypercube, summed over the channels. The batch is the last axis, as for a `Sampler`.

    Attributes:
        name: the subprocess, in the leg order of all its momenta.
        pdg: the PDG id of each leg.
        dim: the dimension of the hypercube.
        indices: the number of channel indices, including padding.
        active: one boolean for each index. The integrand is zero for an inactive one.
        sampler: the generator's `Sampler`, without any resampling.
        grid: its trained `Vegas` grid.
        surrogate: its `Surrogate` of |M|², or None if it has none.

    Example:
        >>> integrand = jaxdip.prepare("u u~ > e- e+", 100, seed=1).get_integrand()
        >>> data = integrand.sample_training_data(1000, seed=2)
        >>> data.momenta.shape, data.hypercube_points.shape == (1000, integrand.dim)
        ((1000, 4, 4), True)
    """

    def __init__(self, evaluator: SubprocessEvaluator) -> None:
        subprocess, space, surrogate = (
            evaluator.amplitude.subprocess,
            evaluator.integrand.space,
            evaluator.surrogate,
        )
        self._evaluator, self.name, self.pdg = evaluator, subprocess.name, subprocess.pdg
        self.dim, self.indices, self.active = space.dim, space.channels, np.asarray(space.active)
        self.sampler: Sampler = evaluator.sampler
        self.grid: Vegas = getattr(evaluator.sampler, "base", evaluator.sampler)  # type: ignore[arg-type]
        learns_event_weight = isinstance(surrogate, NeuralSurrogate) and surrogate.spec.learns_event_weight
        self.surrogate: Surrogate | None = None if learns_event_weight else surrogate
        self._evaluate_points = jax.jit(self._compute_weights)

    def __repr__(self) -> str:
        return f"SubprocessIntegrand({self.name!r}, dim={self.dim}, indices={self.indices})"

    def __call__(self, u: ArrayLike, index: ArrayLike) -> tuple[Array, Array]:
        """Evaluate the integrand, also under `jax.jit`, and with the built-in amplitude under `jax.grad`.

        Args:
            u: points of the unit hypercube, shape [dim, n].
            index: the channel of each point, shape [n].

        Returns:
            The momenta [legs, 4, n] in GeV, and the integrand [n] in pb, which is zero outside the cuts.

        Raises:
            SamplingError: `u` or `index` has another shape.
        """
        u, index = jnp.asarray(u, float), jnp.asarray(index, jnp.int32)
        if index.ndim != 1 or u.shape != (self.dim, len(index)):
            raise SamplingError(
                f"`u` and `index` must have the shapes [{self.dim}, n] and [n], not {list(u.shape)} and "
                f"{list(index.shape)}."
            )
        return self._evaluate_points(u, index)

    def _compute_weights(self, u: Array, index: Array) -> tuple[Array, Array]:
        evaluator, channel = self._evaluator, jnp.clip(index, 0, self.indices - 1)
        # A user's cut and scale depend on the event's random orientation, which the low digits of u stand in for.
        orientation_uniform = jax.lax.stop_gradient(_ORIENTATION_FREQUENCY * u[0] % 1)
        trial = evaluator.integrand(u, channel, orientation_uniform, evaluator.parameters)
        weight = jnp.where((channel == index) & jnp.asarray(self.active)[channel], trial.weight, 0)
        if evaluator.external:
            shape = jax.ShapeDtypeStruct(weight.shape, weight.dtype)
            return trial.momenta, jax.pure_callback(
                self._apply_external_amplitude, shape, trial.momenta, weight
            )
        return trial.momenta, compute_full_weight(
            trial._replace(weight=weight), [evaluator.amplitude], 0, evaluator.parameters.model
        )

    def _apply_external_amplitude(self, momenta: Any, weight: Any) -> np.ndarray:
        weight, inside = np.array(weight), np.flatnonzero(np.asarray(weight))
        weight[inside] *= self._evaluator.evaluate_exact(gather_points(momenta, inside))
        return weight

    def sample_training_data(self, n: int | float, *, seed: int | None = None) -> TrainingData:
        """Draw trials from `sampler` until n pass the cuts, and compute their exact |M|² and weights.

        Args:
            n: the number of points, at most 1e8.
            seed: the random seed. By default one is drawn.

        Returns:
            The points with all arrays of `TrainingData`, in which the batch is the first axis.

        Raises:
            SamplingError: `n` is invalid, or no trial passes the cuts.
            CardError: the generator samples colours.
        """
        point_count, evaluator = (
            validate_point_count("n", n),
            replace(self._evaluator, use_float32=False, resampler=None),
        )
        if evaluator.assignments is not None:
            raise CardError(
                'A training set stores no colour assignments, so it needs amplitudes.colour = "summed".'
            )
        key = derive_key(draw_seed() if seed is None else validate_count("seed", seed, 0), "training data")
        batch_size, selections, passed_count = get_trial_batch_size(), [], 0
        for batch_index in itertools.count():
            draw = evaluator.draw_points(key, batch_index)
            trial = evaluator.build_trial(draw, key, batch_index)
            passed = np.flatnonzero(np.asarray(trial.abs_weight))
            columns = draw, trial.momenta, trial.alpha_s_ratio, trial.weight
            selections.append((*gather_points(columns, passed), batch_index * batch_size + passed))
            if (passed_count := passed_count + len(passed)) >= point_count:
                break
            if not passed_count and batch_index * batch_size > _MAX_EMPTY_TRIALS:
                raise SamplingError(f"None of {_MAX_EMPTY_TRIALS} trials of {self.name!r} passes the cuts.")
        draw, momenta, alpha_s_ratio, weights, positions = slice_points(
            concatenate_points(selections), point_count
        )
        m2 = running_m2 = evaluator.evaluate_exact(momenta)
        if evaluator.tape_amplitude.mixes_alpha_s_powers:
            running_m2 = evaluator.evaluate_exact(momenta, alpha_s_ratio)
        return TrainingData(
            momenta=momenta.transpose(2, 0, 1),
            m2=m2,
            weights=weights * running_m2,
            pdg=np.array(self.pdg),
            hypercube_points=np.asarray(draw.u).T,
            channel_indices=np.asarray(draw.index),
            densities=np.asarray(draw.density),
            trial_count=np.array(positions[-1] + 1),
        )
