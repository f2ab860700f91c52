"""Cross sections, expectation values and histograms as differentiable functions of the parameters.

The random numbers are fixed, and the phase-space maps depend differentiably on the masses, widths and thresholds.
`boundary_terms` adds the contribution of points that cross a cut or a bin edge, and `derivative_rules` decides how
each order of derivative is computed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdip.api.sources import Options, Source, ensure_generator, open_source, resolve_seed
from jaxdip.errors import CardError
from jaxdip.models.standard_model import ParameterValues, StandardModel
from jaxdip.physics.cuts import Cuts
from jaxdip.physics.pdf.member import Pdf
from jaxdip.physics.scales import Scales
from jaxdip.studies.closures import convert_closure
from jaxdip.studies.estimators.estimator import Estimator
from jaxdip.studies.estimators.inputs import CardValues, build_inputs, get_momentum_shape
from jaxdip.training.generator import Generator
from jaxdip.unweighting.trials import validate_count

_DIFFERENTIABLE_ARGUMENTS = ("model", "cuts", "scales", "pdf", "edges", "parameters")
_MODEL_HESSIAN = ("model", "model")


class Estimate(NamedTuple):
    """A Monte Carlo estimate.

    Attributes:
        value: An array, or a pytree of arrays.
        error: The standard error of each entry of `value`, in the same structure. Autodiff treats it as a constant.

    Example:
        >>> sigma = jaxdip.cross_section_function("u u~ > e- e+", points=20_000, seed=1)
        >>> value, error = sigma.estimate()
        >>> bool(error < 0.02 * value)
        True
    """

    value: Any
    error: Any


class CrossSectionFunction:
    """The cross section in pb, or a histogram of it, on fixed random numbers. See `cross_section_function`.

    Attributes:
        model: The card's parameters, which are the default of the argument `model`. For a named model it is a
            dictionary of all free parameters, without the automatic widths.
        cuts: The card's cuts, the default of `cuts`.
        scales: The card's scales, the default of `scales`.
        pdf: The card's PDF, the default of `pdf`.
        seed: The seed of the random numbers.

    Example:
        >>> jaxdip.cross_section_function("u u~ > e- e+", points=20_000, seed=1).model.z_mass
        91.188
    """

    def __init__(self, generator: Generator, points: int, smoothing: float, seed: int) -> None:
        self._card = card = CardValues.from_config(generator.config)
        self.cuts, self.scales, self.pdf, self.seed = card.cuts, card.parameters.scales, card.pdf, seed
        self.model: Any = card.model
        if not isinstance(card.model, StandardModel):
            model = card.model.model
            self.model = {
                name: value for name, value in model.parameters.items() if name not in model.auto_widths
            }
        estimator = Estimator(generator, card, points, smoothing, seed)
        self._compute_estimate = jax.jit(estimator.compute_estimate, static_argnames="by")

    def __call__(
        self,
        model: ParameterValues = None,
        *,
        cuts: Cuts | None = None,
        scales: Scales | None = None,
        pdf: Pdf | None = None,
        observable: Callable[..., Array] | None = None,
        edges: ArrayLike | Sequence[Any] | None = None,
        parameters: Any = None,
        normalise: bool = False,
    ) -> Array:
        """Evaluate the cross section. An argument that is left out keeps the card's value.

        Args:
            model: A dictionary of changes to the card's parameters, such as {"ctGRe": 1.0}, or a `StandardModel`.
            cuts: The thresholds. They may differ from `self.cuts` in value, but none may be added or removed.
            scales: The scale factors, and the value of a fixed scale.
            pdf: The PDF member.
            observable: A JAX function of momenta [n, legs, 4] → [n, ...]. If it has a second required argument, that
                gets the PDG ids [n, legs]. It may close over differentiated values.
            edges: The bin edges for an `observable` of shape [n], or a pair of them for one of shape [n, 2].
            parameters: A pytree of arrays, which `observable` then gets as its first argument, before the momenta.
            normalise: Whether to divide the result by the total cross section, which gives a mean or bin fractions.

        Returns:
            The cross section in pb. With `observable` it is ∫ observable dσ, or with `edges` σ in each bin.

        Raises:
            CardError: If `cuts` adds or removes a threshold, if `observable` is missing or does not match `edges`, or
                if autodiff requests a third derivative, or a second derivative of a boundary term.

        Example:
            >>> sigma = jaxdip.cross_section_function("u u~ > e- e+", points=20_000, seed=1)
            >>> bool(sigma(jaxdip.StandardModel(z_width=2.6)) < sigma())
            True
        """
        return self.estimate(
            model,
            cuts=cuts,
            scales=scales,
            pdf=pdf,
            observable=observable,
            edges=edges,
            parameters=parameters,
            normalise=normalise,
        ).value

    def estimate(
        self,
        model: ParameterValues = None,
        *,
        by: str | tuple[str, ...] | None = None,
        cuts: Cuts | None = None,
        scales: Scales | None = None,
        pdf: Pdf | None = None,
        observable: Callable[..., Array] | None = None,
        edges: ArrayLike | Sequence[Any] | None = None,
        parameters: Any = None,
        normalise: bool = False,
    ) -> Estimate:
        """Evaluate the result of a call of this object, or a derivative of it, with its Monte Carlo error.

        Args:
            model: A dictionary of changes to the card's parameters, such as {"ctGRe": 1.0}, or a `StandardModel`.
            by: The argument to differentiate by: "model", "cuts", "scales", "pdf", "edges" or "parameters". The pair
                ("model", "model") gives the Hessian at fixed momenta, which is unbiased for any cuts and bins.
            cuts: The thresholds, with the same structure as `self.cuts`.
            scales: The scale factors, and the value of a fixed scale.
            pdf: The PDF member.
            observable: A JAX function `observable([parameters,] momenta[, pdg])`.
            edges: The bin edges for `observable`, or a pair of them.
            parameters: A pytree of arrays for `observable`.
            normalise: Whether to divide by the total cross section. The error includes the correlation with it.

        Returns:
            The value and its standard error. A derivative has the pytree structure of the argument named in `by`,
            and in each leaf the axes of the result come first.

        Raises:
            CardError: As in a call of this object, if `by` is invalid or names an argument that is not all floats, or
                for the Hessian with `normalise` or by a parameter that moves an external mass or a mass window.

        Example:
            >>> sigma = jaxdip.cross_section_function("u u~ > e- e+", points=20_000, seed=1)
            >>> value, error = sigma.estimate()
            >>> bool(error < 0.02 * value)
            True
        """
        if by not in (None, *_DIFFERENTIABLE_ARGUMENTS, _MODEL_HESSIAN):
            raise CardError(
                f"`by` is one of {', '.join(_DIFFERENTIABLE_ARGUMENTS)} or {_MODEL_HESSIAN}, not {by!r}."
            )
        orders = (by,) if isinstance(by, str) else by or ()
        if model is None and "model" in orders:
            model = self.model
        if by == _MODEL_HESSIAN and normalise:
            raise CardError(f"by={_MODEL_HESSIAN} does not support `normalise`.")
        inputs = build_inputs(
            self._card,
            model,
            cuts=cuts,
            scales=scales,
            pdf=pdf,
            observable=observable,
            edges=edges,
            parameters=parameters,
            normalise=normalise,
        )
        if orders:
            argument = getattr(inputs, orders[0])
            if argument is None:
                raise CardError(f"by={by!r} needs the argument `{by}`.")
            if not (leaves := jax.tree.leaves(argument)):
                return Estimate(argument, argument)
            if not all(jnp.issubdtype(jnp.result_type(leaf), jnp.floating) for leaf in leaves):
                raise CardError(f"by={by!r} needs floating-point numbers in every leaf of `{orders[0]}`.")
        error, value = self._compute_estimate(inputs, by=orders)
        return Estimate(value, error)


def _open_validated_source(source: Source, options: Options) -> Source:
    """Check the user's `cut` and `scale` before any training, and open a stored generator."""
    tracer_message = (
        "`cut` and `scale` cannot close over a traced value during set-up. Call cross_section_function outside "
        "jit, vmap and grad, and differentiate by `cuts`, `scales` or a parameter of `observable`."
    )
    try:
        opened = open_source(source, options)
    except jax.errors.TracerArrayConversionError as error:
        raise CardError(tracer_message) from error
    config = opened.config if isinstance(opened, Generator) else opened
    shape = get_momentum_shape(config.subprocesses)
    for name, function in (("cut", config.cut), ("scale", config.scale)):
        captured = convert_closure(name, function, shape).captured if function else ()
        if any(isinstance(array, jax.core.Tracer) for array in captured):
            raise CardError(tracer_message)
    if config.cut and jax.eval_shape(config.cut, jax.ShapeDtypeStruct(shape, float)).dtype == bool:
        raise CardError(
            "For gradients, `cut` must return a margin that is positive inside, such as log(pT / 30)."
        )
    return opened if isinstance(opened, Generator) else source


def cross_section_function(
    source: Source, *, points: int | float = 200_000, smoothing: float = 0.01, **options: Unpack[Options]
) -> CrossSectionFunction:
    """Train a sampler, and return the cross section on fixed random numbers as a differentiable function.

    Args:
        source: A process string, a run card, or a prepared generator.
        points: The number of phase-space points that each evaluation sums.
        smoothing: The bandwidth of the kernel at a cut, in the logarithm of the quantity that is cut on. A derivative
            by a threshold widens it where the distribution is smooth. It also scales the bandwidth at bin edges.
        **options: `seed`, `settings`, `cut`, `scale`, `threads` and `progress`, as in `generate`. Here `cut` must
            return a margin that is positive inside the cut.

    Returns:
        A function of the model, cuts, scales and PDF that works under `jit`, `vmap` and autodiff.

    Raises:
        ProcessError: If the process is malformed or not supported.
        CardError: If `smoothing` is not in (0, 0.1], the amplitudes are external, `cut` returns booleans, or `cut`
            or `scale` closes over a traced value.

    Example:
        >>> sigma = jaxdip.cross_section_function("u u~ > e- e+", points=20_000, seed=1)
        >>> bool(sigma(jaxdip.StandardModel(z_width=2.6)) < sigma())
        True
    """
    if not 0 < smoothing <= 0.1:
        raise CardError(f"`smoothing` must be above 0 and at most 0.1, not {smoothing}.")
    options, point_count = resolve_seed(options), validate_count("points", points)
    source = _open_validated_source(source, options)
    generator = ensure_generator(source, options, 0, max(0.002, 2 / math.sqrt(point_count)))
    if any(evaluator.external for evaluator in generator.evaluators):
        raise CardError("Gradients need the built-in amplitudes, because an external one has no parameters.")
    return CrossSectionFunction(generator, point_count, smoothing, options["seed"] or 0)
