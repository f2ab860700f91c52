"""Resolve the [model] table of a card into a model and a parameter point."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxdip.amplitudes.decay_widths import fill_auto_widths, is_auto, resolve_point
from jaxdip.config.card import ModelSection
from jaxdip.errors import CardError
from jaxdip.models.loader import load_model
from jaxdip.models.model import Model
from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.standard_model import PARAMETER_NAMES, build_default_model, build_point


def match_parameter_names[Value](known: Iterable[str], values: Mapping[str, Value]) -> dict[str, Value]:
    """Return `values` with the spelling that its keys have in `known`. As in MadGraph, case does not matter."""
    names = list(known)
    spellings = {name.lower(): name for name in names}
    matched = {
        name if name in names else spellings.get(name.lower(), name): value for name, value in values.items()
    }
    if len(matched) < len(values):
        raise CardError(
            f"Two of the parameters {', '.join(values)} differ only in case, and name the same parameter."
        )
    return matched


def load_card_model(section: ModelSection) -> Model:
    """Return the card's model. A named one has the card's parameters as its defaults, with computed widths."""
    if section.name is None:
        if section.param_card is not None:
            raise CardError('model.param_card needs model.name, such as "sm".')
        return build_default_model()
    for key in sorted(section.model_fields_set & PARAMETER_NAMES.keys()):
        raise CardError(
            f"model.{key} belongs to the default model. With model.name, set a parameter by the model's own name, "
            f"as in model.parameters.{PARAMETER_NAMES[key]}."
        )
    model = load_model(section.name, section.param_card)
    values = match_parameter_names([*model.externals, *model.definitions], section.parameters)
    numbers = {name: float(value) for name, value in values.items() if not is_auto(value)}
    model = model.replace_defaults(numbers)
    # A mass of zero is fixed, so that `p`, `j`, the maps and the pole checks treat its particle as massless.
    defaults = model.parameters
    if zero_masses := {each.mass: "0" for each in model.particles.values() if defaults.get(each.mass) == 0}:
        model = model.fix_parameters(zero_masses)
    return fill_auto_widths(model, [name for name in values if name not in numbers])


def build_card_point(section: ModelSection, model: Model) -> ParameterPoint:
    """Return the card's parameter point in `model`, which `load_card_model` gave for it."""
    values: dict[str, Any] = match_parameter_names([*model.externals, *model.definitions], section.parameters)
    if section.name is None:
        return resolve_point(model, {key: getattr(section, key) for key in PARAMETER_NAMES} | values)
    given = values.keys() - set(model.auto_widths)
    return build_point(model, {name: value for name, value in model.parameters.items() if name in given})
