"""Each event's weight as a quadratic polynomial in some parameters, such as Wilson coefficients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdip.amplitudes.amplitude import Amplitude
from jaxdip.amplitudes.decay_widths import compute_widths, list_auto_widths, resolve_point
from jaxdip.config.model_settings import match_parameter_names
from jaxdip.config.run_config import expand_card_process
from jaxdip.errors import CardError
from jaxdip.formats.events import Events
from jaxdip.formats.weight_groups import POLYNOMIAL_PREFIX
from jaxdip.integrands.evaluator import get_exact_batch_size, map_batches
from jaxdip.models.model import ALPHA_S
from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.standard_model import PARAMETER_NAMES, StandardModel
from jaxdip.reweighting.degrees import DegreeFunction, build_degree_function, compute_m2_degree
from jaxdip.reweighting.expansion import Expansion, compute_taylor_coefficients
from jaxdip.reweighting.matching import (
    compute_weight_factors,
    evaluate_m2,
    get_amplitude,
    match_events,
    sum_subprocesses,
)
from jaxdip.reweighting.points import check_fixed_masses, check_support, get_parameter, shift_parameters
from jaxdip.reweighting.source import EventSource, read_event_source
from jaxdip.tape.taylor import list_monomials

MAX_VARIABLE_COUNT = 200


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class WeightPolynomial:
    """Event weights w(c) = constant[n] + linear[n, i] c_i + quadratic[n, i, j] c_i c_j, as a JAX pytree.

    Calling it with values c [..., names] gives the weights [..., n].

    Attributes:
        names: the parameters c.
        terms: [n, monomials], the coefficients of 1, of each c_i, and of each c_i c_j with i <= j.

    Example:
        >>> polynomial = jaxdip.WeightPolynomial(("a",), np.array([[1.0, 2.0, 3.0]]))
        >>> polynomial([10.0])
        array([321.])
    """

    names: tuple[str, ...] = field(metadata={"static": True})
    terms: Any

    @property
    def constant(self) -> Any:
        """[n], the weights where all of `names` are 0."""
        return self.terms[:, 0]

    @property
    def linear(self) -> Any:
        """[n, names], the derivatives of the weights at that point."""
        return self.terms[:, 1 : 1 + len(self.names)]

    @cached_property
    def quadratic(self) -> Any:
        """[n, names, names], half of the second derivatives. It is symmetric."""
        first, second = list_monomials(len(self.names))
        indices = np.zeros((1 + len(self.names),) * 2, int)
        indices[first, second] = indices[second, first] = np.arange(first.size)
        return self.terms[:, indices[1:, 1:]] * ((1 + np.eye(len(self.names))[None]) / 2)

    def __call__(self, values: Any) -> Any:
        xp = jnp if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(values)) else np
        values = xp.asarray(values, float)
        if values.shape[-1:] != (len(self.names),):
            raise CardError(
                f"The polynomial needs values of shape [..., {len(self.names)}], not {list(values.shape)}."
            )
        factors = xp.concatenate([xp.ones_like(values[..., :1]), values], -1)
        first, second = list_monomials(len(self.names))
        return (factors[..., first] * factors[..., second]) @ self.terms.T

    @staticmethod
    def from_variations(events: Events) -> WeightPolynomial:
        """Return the polynomial that `variations.polynomial` or `jaxdip reweight` stored with a sample.

        Args:
            events: the sample.

        Returns:
            The polynomial, without any evaluation of an amplitude.

        Raises:
            CardError: the sample's variations do not hold all terms of a polynomial.
        """
        columns = {variation.name: index for index, variation in enumerate(events.info.variations)}
        labels = [
            name.removeprefix(POLYNOMIAL_PREFIX) for name in columns if name.startswith(POLYNOMIAL_PREFIX)
        ]
        names = tuple(label for label in labels if label.isidentifier())
        if missing := [name for name in list_term_names(names) if name not in columns]:
            raise CardError(f"The events have no weight named {missing[0]!r}. Set variations.polynomial.")
        return WeightPolynomial(
            names, events.variations[:, [columns[name] for name in list_term_names(names)]]
        )


def list_term_names(names: Sequence[str]) -> list[str]:
    """Return the name of each term's weight in an event file, such as "polynomial:ctGRe*cG"."""
    return [
        POLYNOMIAL_PREFIX + ("*".join(names[index - 1] for index in pair if index) or "1")
        for pair in list_monomials(len(names)).T
    ]


class PolynomialEvaluator:
    """Computes the polynomials of a sample's events. Construction validates the request."""

    def __init__(self, source: EventSource, names: Sequence[str], truncate: bool) -> None:
        nominal, model = source.nominal, source.subprocesses[0].model
        if not 0 < len(names) <= MAX_VARIABLE_COUNT:
            raise CardError(
                f"A polynomial needs from 1 to {MAX_VARIABLE_COUNT} parameters, not {len(names)}."
            )
        self.names = tuple(
            match_parameter_names([*model.externals, *model.definitions], dict.fromkeys(names))
        )
        aliases = PARAMETER_NAMES if isinstance(nominal, StandardModel) else {}
        self._keys = tuple(aliases.get(name, name) for name in self.names)
        if len(set(self._keys)) < len(names):
            raise CardError(f"The polynomial's parameters {', '.join(names)} are not distinct.")
        shifted = shift_parameters(nominal, self.names)
        if ALPHA_S in self._keys:
            raise CardError(f"{ALPHA_S} runs with the scale, so it cannot be a variable of the polynomial.")
        check_fixed_masses(source.subprocesses, nominal, shifted)
        self._nominal_values = np.array([get_parameter(nominal, name) for name in self.names], float)
        self._origin = resolve_point(model, dict.fromkeys(self._keys, 0.0), nominal)
        self._moved_widths = self._find_moved_widths(source)
        self._get_degree = self._build_degree_function(self._keys)
        if any(self._get_degree(each) > 0 for group in source.subprocesses for each in group.flavour_factors):
            source = source._replace(subprocesses=expand_card_process(source.card, merge_proportional=False))
        self._source = source
        if not self._nominal_values.all():
            check_support(source.subprocesses, nominal, resolve_point(model, shifted, nominal))
        self._is_exact = self._compute_degree(self._keys) <= 2
        if not (self._is_exact or truncate):
            raise CardError(self._explain_degree())
        self._get_expansion = cache(self._build_expansion)

    def _find_moved_widths(self, source: EventSource) -> dict[str, list[str]]:
        """Return the automatic widths that depend on each variable."""
        model, given = source.subprocesses[0].model, {*source.nominal.values, *self._keys}
        names = [name for name in list_auto_widths(model) if name not in given]
        # All variables are non-zero, so that a width that depends only on their products moves too.
        values = {**source.nominal.values, **shift_parameters(source.nominal, self._keys)}
        widths = compute_widths(model, names, values)
        moved = {key: compute_widths(model, names, values | {key: values[key] + 1}) for key in self._keys}
        return {key: [name for name in names if moved[key][name] != widths[name]] for key in self._keys}

    def _list_widths(self, keys: Sequence[str]) -> list[str]:
        return sorted({name for key in keys for name in self._moved_widths[key]})

    def _build_degree_function(self, keys: Sequence[str]) -> DegreeFunction:
        return build_degree_function(self._origin, keys, self._list_widths(keys))

    def _compute_degree(self, keys: Sequence[str], with_widths: bool = True) -> float:
        """Return the weights' degree in `keys`, with the other variables at 0."""
        get_degree = (
            self._build_degree_function(keys) if with_widths else build_degree_function(self._origin, keys)
        )
        return max(
            compute_m2_degree(get_amplitude(each).recorded, get_degree) for each in self._source.subprocesses
        )

    def _explain_degree(self) -> str:
        """Return the message that names the variables in which the weights are not quadratic."""
        keys = [key for key in self._keys if self._compute_degree([key]) > 2]
        if not keys:  # only a product of variables exceeds the degree, so find a minimal set of them
            keys = list(self._keys)
            for key in self._keys:
                if self._compute_degree(others := [each for each in keys if each != key]) > 2:
                    keys = others
        degree = self._compute_degree(keys, with_widths=False)
        if degree <= 2:
            cause = f"the automatic width {', '.join(self._list_widths(keys))} is not constant"
        elif degree < np.inf:
            cause = f"they have terms of degree {degree:g}, from several vertices or decays"
        else:
            cause = "a propagator or a coupling is not a polynomial"
        names = ", ".join(self.names[self._keys.index(key)] for key in keys)
        return (
            f"The weights are not quadratic in {names}: {cause}. For their expansion to second order, pass "
            "truncate=True, or set variations.truncate."
        )

    @cached_property
    def _width_polynomial(self) -> WeightPolynomial:
        """The expansion of the automatic widths that depend on the variables."""
        names, origin = self._list_widths(self._keys), self._origin

        def compute_varied_widths(variables: Array) -> Array:
            values = {**origin.values, **dict(zip(self._keys, variables, strict=True))}
            widths = compute_widths(origin.model, names, values)
            return jnp.array([widths[name] for name in names])

        return WeightPolynomial(
            self._keys, compute_taylor_coefficients(compute_varied_widths, len(self._keys))
        )

    def _build_expansion(self, amplitude: Amplitude) -> Expansion:
        width_names = self._list_widths(self._keys)
        compute_varied_widths = self._width_polynomial if width_names else lambda _: ()

        def build_point(variables: Array) -> ParameterPoint:
            values = *variables, *compute_varied_widths(variables)
            changes = dict(zip((*self._keys, *width_names), values, strict=True))
            return resolve_point(amplitude.subprocess.model, changes, self._origin)

        return Expansion(amplitude, self._origin, build_point, len(self._keys), self._get_degree)

    def compute_polynomial(self, events: Events) -> WeightPolynomial:
        """Return the polynomial of each event."""
        parts = match_events(events, self._source)
        terms = np.zeros((len(events), list_monomials(len(self.names)).shape[1]))
        for amplitude, indices, points in parts:
            expansion = self._get_expansion(amplitude)
            own_terms = map_batches(expansion.evaluate_batch, points, get_exact_batch_size())
            terms[np.ix_(indices, expansion.terms)] += own_terms.T
        polynomial = WeightPolynomial(self.names, terms)
        if self._is_exact or not self._nominal_values.any():
            nominal_m2 = polynomial(self._nominal_values)
        else:
            evaluate = partial(evaluate_m2, model_points=[self._source.nominal])
            nominal_m2 = sum_subprocesses(parts, (len(events), 1), evaluate)[:, 0]
        terms *= compute_weight_factors(events, nominal_m2)[:, None]
        return polynomial


@lru_cache(maxsize=8)
def _get_evaluator(source: _SourceKey, names: tuple[str, ...], truncate: bool) -> PolynomialEvaluator:
    return PolynomialEvaluator(source.source, names, truncate)


@dataclass(frozen=True)
class _SourceKey:
    """Identifies an `EventSource`, which has no hash, by its card's text and its subprocesses."""

    card: str
    subprocesses: tuple[Any, ...]
    source: EventSource = field(compare=False)


def compute_weight_polynomial(
    events: Events, names: Sequence[str], *, truncate: bool = False
) -> WeightPolynomial:
    """Return each event's weight as a quadratic polynomial in some parameters, from the amplitude's derivatives.

    The variables are the parameters' values, not their differences from the sample's. All other parameters keep the
    sample's values.

    Args:
        events: a sample that was generated with the built-in amplitudes, or one from `assign_process`.
        names: the parameters, such as ["ctGRe", "cG"].
        truncate: if the weights are not quadratic, return their expansion to second order around 0, which includes
            that of the automatic widths.

    Returns:
        The polynomial, with the arrays `constant` [n], `linear` [n, names] and `quadratic` [n, names, names].

    Raises:
        CardError: the weights are not quadratic and `truncate` is false; a name is unknown, changes the mass of an
            external particle, or enables a subprocess that has no events; or the events come from an external
            amplitude.
        ModelError: the events' model cannot be loaded, or has changed since they were generated.

    Example:
        >>> events = jaxdip.generate("h > b b~", 10, seed=1, settings={"model.name": "sm"})
        >>> polynomial = jaxdip.compute_weight_polynomial(events, ["ymb"])
        >>> np.allclose(polynomial.quadratic[:, 0, 0] * 4.7**2, events.weights)
        True
    """
    source, names = read_event_source(events.info), (names,) if isinstance(names, str) else tuple(names)
    key = _SourceKey(events.info.card, source.subprocesses, source)
    return _get_evaluator(key, names, truncate).compute_polynomial(events)
