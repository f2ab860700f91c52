"""The batches of points of one family of subprocesses, which share a compiled program."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxdip.config.parameters import Parameters
from jaxdip.integrands.born import Integrand, Trial
from jaxdip.integrands.hypercube import apply_flavour_factors, compute_full_weight, index_tree, stack_trees
from jaxdip.integrands.orientation import orient_event
from jaxdip.models.parameters import ParameterPoint
from jaxdip.physics.cuts import compute_margins
from jaxdip.processes.subprocesses import Subprocess
from jaxdip.sampling.sampler import Draw
from jaxdip.studies.boundary_terms import compute_cut_terms, list_bandwidths
from jaxdip.studies.estimators.flavours import sample_flavours
from jaxdip.studies.estimators.inputs import BATCH_SIZE, CardValues, Inputs, get_momentum_shape, resolve_model
from jaxdip.studies.estimators.observables import sum_observable
from jaxdip.unweighting.random_numbers import sample_uniform

# A mass window often ends near a peak, and the maps follow it, so its kernel is narrower by this factor.
_MASS_BANDWIDTH_DIVISOR = 10.0


class RandomBatch(NamedTuple):
    """The random numbers of a batch. All its points belong to one subprocess."""

    subprocess_index: Array  # within the family
    draw: Draw
    orientation_uniform: Float[Array, " n"]
    flavour_uniform: Float[Array, " n"]


def list_vetoed_particles(subprocess: Subprocess) -> list[int]:
    """Return the PDG numbers in the `$ X` filters of all stages of `subprocess`."""
    return [pdg for stage, _ in subprocess.list_stages() for pdg in stage.filters.vetoed_s_channels]


class FamilyBatches:
    """Fixed batches of points for subprocesses with the same kinds of legs.

    Attributes:
        batch_counts: the number of batches of each subprocess.
        integrands: the stacked integrands of the subprocesses.
        has_veto: whether |M|² has the steps of a `$ X` filter. They have no kernel, so autodiff must not move points.
    """

    def __init__(
        self,
        card: CardValues,
        evaluators: Sequence[Any],
        batch_counts: np.ndarray,
        key: Array,
        smoothing: float,
    ) -> None:
        self.batch_counts, self._card, self._key, self._smoothing = batch_counts, card, key, smoothing
        self.integrands = stack_trees([each.integrand for each in evaluators])
        self._amplitudes = [each.amplitude for each in evaluators]
        self._subprocesses = [each.subprocess for each in self._amplitudes]
        self.has_veto = any(map(list_vetoed_particles, self._subprocesses))
        self._samplers = stack_trees([getattr(each.sampler, "base", each.sampler) for each in evaluators])

    def sample_batch(self, batch_index: Array) -> RandomBatch:
        subprocess_index = jnp.searchsorted(self.batch_counts.cumsum(), batch_index, "right")
        sampler_key, key = jax.random.split(jax.random.fold_in(self._key, batch_index))
        return RandomBatch(
            subprocess_index,
            index_tree(self._samplers, subprocess_index).sample(sampler_key, BATCH_SIZE),
            sample_uniform(key, (BATCH_SIZE,)),
            sample_uniform(jax.random.fold_in(key, 1), (BATCH_SIZE,)),
        )

    def evaluate_batch(
        self,
        inputs: Inputs,
        batch_index: Array,
        *,
        scan_bandwidths: bool = False,
        fixed_momenta: bool = False,
    ) -> Float[Array, "rows entries"]:
        """Return one batch's contribution to the flattened result. With `inputs.normalise`, σ is one more entry.

        Row 0 is that contribution. `scan_bandwidths` adds a row without the cuts' boundary terms, and then a row with
        only those terms for each of `list_bandwidths`. With `fixed_momenta`, autodiff sees the model in |M|² only.
        """
        batch, point = self.sample_batch(batch_index), resolve_model(self._card.model, inputs.model)
        integrand = index_tree(
            apply_flavour_factors(self.integrands, self._subprocesses, point), batch.subprocess_index
        )
        parameters = replace(
            self._card.parameters,
            model=lax.stop_gradient(point) if fixed_momenta or self.has_veto else point,
            cuts=lax.stop_gradient(inputs.cuts) if self.has_veto else inputs.cuts,
            scales=inputs.scales,
            pdf=inputs.pdf.grid,
            cut=inputs.cut,
            scale=inputs.scale,
        )
        trial = integrand(batch.draw.u, batch.draw.index, batch.orientation_uniform, parameters)
        weights = compute_full_weight(trial, self._amplitudes, batch.subprocess_index, point)
        weights /= batch.draw.density * BATCH_SIZE * jnp.asarray(self.batch_counts)[batch.subprocess_index]
        compute_terms = partial(_compute_cut_terms, integrand, trial, replace(parameters, cuts=inputs.cuts))
        factors = 1 + compute_terms(np.array([self._smoothing]), _MASS_BANDWIDTH_DIVISOR)
        if scan_bandwidths:
            terms = compute_terms(list_bandwidths(self._smoothing / _MASS_BANDWIDTH_DIVISOR))
            factors = jnp.concatenate([factors, jnp.ones_like(factors), terms])
        weights = weights[None] * factors
        if inputs.observable is None:
            return weights.sum(1, keepdims=True)
        values, flavour_factors = self._evaluate_observable(inputs, batch, integrand, trial, point)
        weights *= flavour_factors[None]
        sums = sum_observable(values, weights, inputs.edges, self._smoothing)
        return jnp.concatenate([sums, weights.sum(1, keepdims=True)], 1) if inputs.normalise else sums

    def _evaluate_observable(
        self, inputs: Inputs, batch: RandomBatch, integrand: Integrand, trial: Trial, point: ParameterPoint
    ) -> tuple[Float[Array, "n components"], Float[Array, " n"]]:
        """Return the observable's values, and the factor on each weight for the flavours that it got."""
        assert inputs.observable is not None
        momenta, source_legs = orient_event(
            trial.momenta,
            trial.orientation_uniform,
            integrand.identical_leg_ids[:, None],
            integrand.mirrored[None],
        )
        pdg, factors = jnp.zeros(source_legs.shape, int), jnp.ones(BATCH_SIZE)
        if inputs.observable.uses_pdg:
            pdg, factors = sample_flavours(
                self._subprocesses, batch.subprocess_index, point, trial.pdf_values, batch.flavour_uniform
            )
            pdg = jnp.take_along_axis(pdg, source_legs, 0)
        # Outside the cuts the observable may not be finite, which would make the sum NaN even with zero weight.
        is_inside = trial.weight != 0
        source_points = jnp.where(is_inside, jnp.arange(BATCH_SIZE), jnp.argmax(is_inside))
        padding = (0, 0), (0, get_momentum_shape(self._card.subprocesses)[1] - len(momenta))
        values = inputs.observable.closure(
            inputs.parameters,
            jnp.pad(momenta.transpose(2, 0, 1)[source_points], (*padding, (0, 0))),
            jnp.pad(pdg.T[source_points], padding),
        )
        return jnp.where(is_inside[:, None], values.reshape(BATCH_SIZE, -1), 0.0), factors


def _compute_cut_terms(
    integrand: Integrand,
    trial: Trial,
    parameters: Parameters,
    bandwidths: np.ndarray,
    mass_factor: float = 1.0,
) -> Float[Array, "bandwidths n"]:
    """Return the boundary terms of the card's cuts and the user's. Cuts on masses have bandwidths / `mass_factor`."""
    margins = compute_margins(parameters.cuts, integrand.legs, trial.momenta, parameters.model, mass_factor)
    if parameters.cut is not None:
        oriented_momenta = integrand.orient_momenta(trial.momenta, trial.orientation_uniform)
        margins = jnp.concatenate([margins, parameters.cut(oriented_momenta)[None]])
    return compute_cut_terms(margins, bandwidths)
