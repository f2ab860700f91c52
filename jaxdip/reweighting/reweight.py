"""Event weights and scores at other model parameters, at fixed momenta."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxdip.amplitudes.amplitude import Amplitude
from jaxdip.amplitudes.decay_widths import resolve_point
from jaxdip.config.model_settings import match_parameter_names
from jaxdip.formats.events import Events, Variation
from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.standard_model import ParameterValues
from jaxdip.reweighting.matching import (
    Points,
    compute_m2,
    compute_weight_factors,
    evaluate_m2,
    match_events,
    sum_subprocesses,
)
from jaxdip.reweighting.points import (
    build_varied_point,
    check_fixed_masses,
    get_parameter,
    is_traced,
    shift_parameters,
)
from jaxdip.reweighting.source import EventSource, read_event_source
from jaxdip.reweighting.weight_function import WeightFunction


@partial(jax.jit, static_argnums=0)
def _compute_derivatives(
    amplitude: Amplitude, points: Points, _count: int, point: ParameterPoint, tangents: ParameterPoint
) -> Array:
    """Return |M|², followed by its derivative along each row of `tangents`."""
    m2, derivatives = jax.vmap(
        lambda tangent: jax.jvp(partial(compute_m2, amplitude, points), (point,), (tangent,)),
        out_axes=(None, 0),
    )(tangents)
    return jnp.concatenate([m2[None], derivatives])


def score(
    events: Events, parameters: Sequence[str], *, joint: bool = False, at: ParameterValues = None
) -> Float[np.ndarray, "n parameters"]:
    """Return the derivative ∂ log w/∂θ of each event's weight, at fixed momenta.

    Args:
        events: a sample that was generated with the built-in amplitudes.
        parameters: names of the model's parameters, such as "z_width" in the default model, or "ctGRe".
        joint: subtract ∂ log σ/∂θ, estimated by the weighted mean over these events. The result is the joint score
            of simulation-based inference.
        at: the model point, as in `reweight`. By default, the sample's own. The mean has the weights at this point.

    Returns:
        An array [events, parameters].

    Raises:
        CardError: a name is unknown or changes the mass of an external particle, or the events come from an external
            amplitude.
        ModelError: the events' model cannot be loaded, or has changed since they were generated.

    Example:
        >>> events = jaxdip.generate("u u~ > e- e+", 100, seed=1)
        >>> scores = jaxdip.score(events, ["z_width"])
        >>> scores.shape, bool((scores < 0.1).all())
        ((100, 1), True)
    """
    names = (parameters,) if isinstance(parameters, str) else tuple(parameters)
    source = read_event_source(events.info)
    model = source.subprocesses[0].model
    centre = source.nominal if at is None else build_varied_point(source, at)
    check_fixed_masses(source.subprocesses, centre, shift_parameters(centre, names))
    # One column for each distinct name. The point's tangents include those of the automatic widths.
    distinct = {name: get_parameter(centre, name) for name in names}
    base, changes = centre, {}
    if isinstance(at, Mapping):  # `centre` would fix the automatic widths
        base, changes = source.nominal, match_parameter_names([*model.externals, *model.definitions], at)

    def build_point_at(vector: Array) -> ParameterPoint:
        point = resolve_point(model, {**changes, **dict(zip(distinct, vector, strict=True))}, base)
        return jax.tree.map(partial(jnp.asarray, dtype=float), point)

    vector = jnp.array(list(distinct.values()), float)
    point, tangents = jax.vmap(lambda row: jax.jvp(build_point_at, (vector,), (row,)), out_axes=(None, 0))(
        jnp.eye(len(distinct))
    )
    parts = match_events(events, source)
    differentiate = partial(_compute_derivatives, point=point, tangents=tangents)
    results = sum_subprocesses(parts, (len(events), 1 + len(distinct)), differentiate)
    scores = results[:, [1 + list(distinct).index(name) for name in names]] / results[:, :1]
    if not joint:
        return scores
    weights = events.weights if at is None else compute_model_weights(events, source, [centre])[:, 0]
    return scores - np.average(scores, 0, weights)


def compute_model_weights(
    events: Events, source: EventSource, points: Sequence[ParameterPoint]
) -> Float[np.ndarray, "n points"]:
    """Return w |M(point)|² / |M(nominal)|² for each of the validated `points`."""
    evaluate = partial(evaluate_m2, model_points=(source.nominal, *points))
    m2 = sum_subprocesses(match_events(events, source), (len(events), 1 + len(points)), evaluate)
    return compute_weight_factors(events, m2[:, 0])[:, None] * m2[:, 1:]


def reweight(events: Events, models: Mapping[str, ParameterValues]) -> Events:
    """Add a named weight for each of several model points. `write_events` writes these weights to a file.

    Args:
        events: a sample that was generated with the built-in amplitudes.
        models: the parameters of each new weight, by its name. A dictionary such as {"ctGRe": 1.0} holds the changes
            to the sample's parameters. A `StandardModel` replaces all those of the default model. The values may be
            traced by `jax.grad`, `jax.jit` or `jax.vmap`.

    Returns:
        A copy of `events`, with one more column of `variations` for each model.

    Raises:
        CardError: a model has an unknown parameter, changes the mass of an external particle, has a subprocess that is
            zero in the sample, has no real W mass, or moves a mass of the default model far while its width keeps the
            default value. Also if the events come from an external amplitude.
        ModelError: the events' model cannot be loaded, or has changed since they were generated.

    Example:
        >>> events = jaxdip.generate("u u~ > e- e+", 100, seed=1)
        >>> varied = jaxdip.reweight(events, {"wide": {"z_width": 3.0}})
        >>> varied.info.variations[0].name, bool(varied.variations.mean() < events.weights.mean())
        ('wide', True)
    """
    source = read_event_source(events.info)
    columns: Any
    if is_traced(list(models.values())):
        function = WeightFunction(events, source)
        columns = jnp.column_stack([events.variations, *map(function, models.values())])
    else:
        with jax.ensure_compile_time_eval():
            points = [build_varied_point(source, parameters) for parameters in models.values()]
            columns = np.hstack([events.variations, compute_model_weights(events, source, points)])
    added = tuple(Variation(name, pdf_id=events.info.pdf_id) for name in models)
    return replace(
        events, variations=columns, info=replace(events.info, variations=events.info.variations + added)
    )
