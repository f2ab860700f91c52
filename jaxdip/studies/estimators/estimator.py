"""The sum over all batches and its derivatives, each with its Monte Carlo error."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdip.integrands.born import list_families
from jaxdip.random_keys import derive_key
from jaxdip.studies.derivative_rules import (
    MAX_FORWARD_SIZE,
    DerivativeRules,
    InputEffect,
    get_leaf_names,
    select_leaves,
)
from jaxdip.studies.estimators.batches import FamilyBatches
from jaxdip.studies.estimators.inputs import BATCH_SIZE, CardValues, Inputs
from jaxdip.studies.estimators.model_effects import check_fixed_momenta, measure_model_effects
from jaxdip.studies.estimators.moments import Moments, accumulate_batches, select_bandwidth
from jaxdip.training.generator import Generator

_ADAPTIVE_ARGUMENTS = (
    "cuts",
    "cut",
)  # derivatives by these fields of `Inputs` choose their kernel's bandwidth

# (error, value), which are the auxiliary and the main output in the sense of `DerivativeRules`.
type ErrorAndValue = tuple[Any, Any]


def _count_batches(generator: Generator, points: int) -> np.ndarray:
    """Divide `points` among the subprocesses in proportion to the standard deviations of their weights."""
    deviations = np.array([each.error * math.sqrt(each.trials) for each in generator.calibrations])
    # A subprocess that is zero at the card's parameters may be the largest one at others.
    deviations = np.where(deviations > 0, deviations, deviations.mean() or 1)
    # The error of a subprocess comes from the variance between its batches, so each needs at least two.
    return np.maximum(np.ceil(points / BATCH_SIZE * deviations / deviations.sum()), 2).astype(int)


def _get_result_shape(inputs: Inputs) -> tuple[int, ...]:
    return () if inputs.observable is None else inputs.observable.shape


def _get_argument(leaf_name: str) -> str:
    return leaf_name.partition(".")[0]


def _list_model_names(leaf_names: Sequence[str]) -> tuple[str, ...]:
    return tuple(name.removeprefix("model.") for name in leaf_names if _get_argument(name) == "model")


def _divide_rows(rows: Array) -> Array:
    """Return N / D and its derivatives, from the rows of N and its derivatives followed by those of D."""
    numerators, denominators = jnp.split(rows, 2)
    ratio = numerators[:1] / denominators[:1]
    return jnp.concatenate([ratio, (numerators[1:] - ratio * denominators[1:]) / denominators[:1]])


def _unravel_columns(tree: Any, matrix: Array, axis: int = -1) -> Any:
    """Split the `axis` of `matrix` into a pytree like `tree`. Each leaf's own axes replace that axis."""
    (leaves, structure), axis = jax.tree.flatten(tree), axis % matrix.ndim
    parts = jnp.split(matrix, np.cumsum([leaf.size for leaf in leaves])[:-1], axis)
    shapes = [matrix.shape[:axis] + leaf.shape + matrix.shape[axis + 1 :] for leaf in leaves]
    return jax.tree.unflatten(structure, map(jnp.reshape, parts, shapes))


class Estimator:
    """Sums the batches of all families of subprocesses, on random numbers that `seed` fixes."""

    def __init__(
        self, generator: Generator, card: CardValues, points: int, smoothing: float, seed: int
    ) -> None:
        self._card, batch_counts = card, _count_batches(generator, points)
        key = derive_key(seed, "gradients")
        self._families = [
            FamilyBatches(
                card,
                [generator.evaluators[index] for index in indices],
                batch_counts[indices],
                derive_key(seed, "gradients", family_index) if family_index else key,
                smoothing,
            )
            for family_index, indices in enumerate(list_families(card.subprocesses))
        ]
        self._get_model_effects = cache(partial(measure_model_effects, card, self._families))

    def compute_estimate(self, inputs: Inputs, by: tuple[str, ...]) -> ErrorAndValue:
        """Return the sum, or its derivative by the one or two fields of `inputs` that `by` names."""
        rules = self._build_rules(inputs)
        if not by:
            return rules.wrap_estimator(self._compute_sum, self._compute_jvp_matrix)(inputs)
        names = get_leaf_names(inputs)
        indices = tuple(index for index, name in enumerate(names) if _get_argument(name) == by[0])
        for _ in by:
            rules = rules.add_order(tuple(names[index] for index in indices))
        tree = getattr(inputs, by[0])
        if len(by) == 1:
            matrices = rules.wrap_estimator(lambda x: self._compute_jacobian(indices, x)[1])(inputs)
            return jax.tree.map(partial(_unravel_columns, tree), matrices)
        check_fixed_momenta(self._card, _list_model_names(names), f"by={by}")
        matrices = rules.wrap_estimator(partial(self._compute_hessian, indices))(inputs)
        rows = jax.tree.map(partial(_unravel_columns, tree, axis=-2), matrices)
        return jax.tree.map(partial(_unravel_columns, tree), rows)

    def _accumulate_moments(
        self, evaluate_batch: Callable[[FamilyBatches, Array], Array], normalise: bool
    ) -> Moments:
        """Sum arrays [rows, entries, ...] whose row 0 is a value, and whose other rows are derivatives of it."""

        def evaluate_rows(family: FamilyBatches, batch_index: Array) -> Array:
            rows = evaluate_batch(family, batch_index)
            return jnp.concatenate(jnp.broadcast_arrays(rows[:, :-1], rows[:, -1:])) if normalise else rows

        parts = [
            accumulate_batches(partial(evaluate_rows, each), each.batch_counts) for each in self._families
        ]
        moments = jax.tree.map(lambda *arrays: sum(arrays), *parts)
        return moments.transform_rows(_divide_rows) if normalise else moments

    def _compute_sum(self, inputs: Inputs) -> ErrorAndValue:
        moments = self._accumulate_moments(
            lambda family, index: family.evaluate_batch(inputs, index), inputs.normalise
        )
        value, error = (each.reshape(_get_result_shape(inputs)) for each in moments.get_row(0))
        return error, value

    def _compute_jacobian(
        self, indices: tuple[int, ...], inputs: Inputs
    ) -> tuple[ErrorAndValue, ErrorAndValue]:
        """Return the sum, and its Jacobian by the leaves at `indices` as a last axis."""
        (vector, rebuild), shape = select_leaves(inputs, indices), _get_result_shape(inputs)
        names, leaves = get_leaf_names(inputs), jax.tree.leaves(inputs)
        is_adaptive = np.concatenate(
            [np.full(leaves[k].size, _get_argument(names[k]) in _ADAPTIVE_ARGUMENTS) for k in indices]
        )
        scan_bandwidths = bool(is_adaptive.any())
        is_forward = scan_bandwidths or vector.size <= max(MAX_FORWARD_SIZE, math.prod(shape))

        def differentiate_batch(family: FamilyBatches, batch_index: Array) -> Array:
            def evaluate_rows(x: Array) -> tuple[Array, Array]:
                rows = family.evaluate_batch(rebuild(x), batch_index, scan_bandwidths=scan_bandwidths)
                return rows, rows[:1, :, None]

            matrix, value = (jax.jacfwd if is_forward else jax.jacrev)(evaluate_rows, has_aux=True)(vector)
            return jnp.concatenate([jnp.broadcast_to(value, matrix[:1].shape), matrix])

        moments = self._accumulate_moments(differentiate_batch, inputs.normalise)
        estimate = moments.get_row(1)
        if scan_bandwidths:
            is_selected = np.broadcast_to(is_adaptive, estimate[0].shape)
            estimate = jax.tree.map(
                partial(jnp.where, is_selected), select_bandwidth(moments.drop_rows(2)), estimate
            )
        value, error = (each[:, 0].reshape(shape) for each in moments.get_row(0))
        jacobian, jacobian_error = (each.reshape(*shape, -1) for each in estimate)
        return (error, value), (jacobian_error, jacobian)

    def _compute_jvp_matrix(self, indices: tuple[int, ...], inputs: Inputs) -> tuple[ErrorAndValue, Any]:
        """Return the outputs of `_compute_sum` and their Jacobians. The error is a constant."""
        outputs, (_, jacobian) = self._compute_jacobian(indices, inputs)
        return outputs, (jnp.zeros_like(jacobian), jacobian)

    def _compute_hessian(self, indices: tuple[int, ...], inputs: Inputs) -> ErrorAndValue:
        """Return the Hessian at fixed momenta by the leaves at `indices`, as the last two axes."""
        vector, rebuild = select_leaves(inputs, indices)
        differentiate = jax.jacfwd if vector.size <= MAX_FORWARD_SIZE else jax.jacrev

        def differentiate_batch(family: FamilyBatches, batch_index: Array) -> Array:
            return differentiate(
                differentiate(lambda x: family.evaluate_batch(rebuild(x), batch_index, fixed_momenta=True))
            )(vector)

        shape = (*_get_result_shape(inputs), vector.size, vector.size)
        value, error = (
            each.reshape(shape) for each in self._accumulate_moments(differentiate_batch, False).get_row(0)
        )
        return error, value

    def _build_rules(self, inputs: Inputs) -> DerivativeRules:
        model_names = _list_model_names(get_leaf_names(inputs))
        has_veto = any(family.has_veto for family in self._families)
        has_unprobed_boundary = bool(inputs.observable or inputs.cut or has_veto) or not inputs.has_card_cuts
        rescaling_arguments = (
            "scales",
            "pdf",
            *(("observable", "parameters") if inputs.edges is None else ()),
        )

        def get_effect(leaf_name: str) -> InputEffect:
            """Classify a leaf of `Inputs`. Moving points are assumed to cross all boundaries but the card's cuts."""
            argument, _, field_name = leaf_name.partition(".")
            if argument in rescaling_arguments:
                return InputEffect(moves_geometry=False)
            if argument != "model":
                return InputEffect(moves_geometry=True, crosses_boundary=True)
            effect = self._get_model_effects(model_names)[field_name]
            return effect._replace(crosses_boundary=effect.crosses_boundary or has_unprobed_boundary)

        def validate_order(leaf_names: tuple[str, ...]) -> None:
            if has_veto:
                check_fixed_momenta(self._card, _list_model_names(leaf_names), "a process with a `$` filter")

        return DerivativeRules(get_effect, validate_order=validate_order)
