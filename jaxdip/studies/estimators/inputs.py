"""The arguments of a cross section as one validated pytree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdip.amplitudes.decay_widths import is_auto, resolve_point
from jaxdip.config.parameters import Parameters
from jaxdip.config.run_config import RunConfig
from jaxdip.errors import CardError
from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.standard_model import ParameterValues, StandardModel, build_point
from jaxdip.physics.cuts import Cuts
from jaxdip.physics.pdf.member import Pdf
from jaxdip.physics.scales import Scales
from jaxdip.processes.subprocesses import Subprocess
from jaxdip.studies.closures import Closure, convert_closure
from jaxdip.studies.estimators.observables import Edges, Observable, convert_observable, validate_edges

BATCH_SIZE = 1024


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Inputs:
    """Everything that a cross section can be differentiated by, and the static options of the sum."""

    model: StandardModel | dict[str, Array]
    cuts: Cuts
    scales: Scales
    pdf: Pdf
    edges: Edges | None
    observable: Observable | None
    parameters: Any  # of the observable
    cut: Closure | None
    scale: Closure | None
    normalise: bool = field(metadata={"static": True})
    has_card_cuts: bool = field(metadata={"static": True})


class CardValues(NamedTuple):
    """The settings of a `RunConfig`, which builds them again on each access, and so also while JAX traces."""

    subprocesses: Sequence[Subprocess]
    model: ParameterPoint
    cuts: Cuts
    pdf: Pdf
    parameters: Parameters

    @staticmethod
    def from_config(config: RunConfig) -> CardValues:
        return CardValues(config.subprocesses, config.model, config.cuts, config.pdf, config.parameters)


def get_momentum_shape(subprocesses: Sequence[Subprocess]) -> tuple[int, int, int]:
    """Return the shape of the momenta that user functions get, with the largest leg count of all process lines."""
    return BATCH_SIZE, max(len(each.pdg) for each in subprocesses), 4


def resolve_model(nominal: ParameterPoint, model: StandardModel | dict[str, Any]) -> ParameterPoint:
    """Return the parameter point of `Inputs.model`, with the automatic widths that follow from it."""
    if isinstance(model, dict) and not model:
        return nominal
    return resolve_point(nominal.model, model, nominal)


def _validate_model(nominal: ParameterPoint, model: ParameterValues) -> Any:
    """Return the `model` argument as a `StandardModel` or as a dictionary of numbers."""
    if model is None:
        return nominal if isinstance(nominal, StandardModel) else {}
    build_point(nominal.model, model)
    if isinstance(model, StandardModel):
        return model
    values = dict(model.values if isinstance(model, ParameterPoint) else model)
    for name, value in values.items():
        if isinstance(value, str) and not (is_auto(value) and name in nominal.model.auto_widths):
            raise CardError(
                f"The parameter {name!r} must be a number, not {value!r}. Make a width automatic in the card."
            )
    return {name: value for name, value in values.items() if not is_auto(value)}


def _convert_parameter(leaf: Any) -> Array:
    if not isinstance(leaf, Array | np.ndarray | np.generic | int | float):
        raise CardError(f"The leaves of `parameters` must be numbers or arrays, not {type(leaf).__name__}.")
    return jnp.asarray(leaf, float if isinstance(leaf, int | float) else None)


def build_inputs(
    card: CardValues,
    model: ParameterValues,
    *,
    cuts: Cuts | None,
    scales: Scales | None,
    pdf: Pdf | None,
    observable: Callable[..., Any] | None,
    edges: Any,
    parameters: Any,
    normalise: bool,
) -> Inputs:
    """Validate the arguments of `CrossSectionFunction`, and take those that are None from `card`."""
    if observable is None and (edges is not None or parameters is not None or normalise):
        raise CardError("`edges`, `parameters` and `normalise` need an `observable`.")
    if cuts is not None and jax.tree.map(np.shape, cuts) != jax.tree.map(np.shape, card.cuts):
        raise CardError(
            "`cuts` may move the card's thresholds, but not add or remove one. Start from `.cuts`."
        )
    values = {
        "model": _validate_model(card.model, model),
        "cuts": cuts or card.cuts,
        "scales": scales or card.parameters.scales,
    }
    edges, shape = None if edges is None else validate_edges(edges), get_momentum_shape(card.subprocesses)
    parameters = jax.tree.map(_convert_parameter, parameters)
    return Inputs(
        **jax.tree.map(lambda x: jnp.asarray(x, float), values),
        pdf=card.pdf if pdf is None else pdf,
        edges=edges,
        observable=None if observable is None else convert_observable(observable, parameters, edges, shape),
        parameters=parameters,
        cut=None if card.parameters.cut is None else convert_closure("cut", card.parameters.cut, shape),
        scale=None
        if card.parameters.scale is None
        else convert_closure("scale", card.parameters.scale, shape),
        normalise=bool(normalise),
        has_card_cuts=cuts is None or cuts is card.cuts,
    )
