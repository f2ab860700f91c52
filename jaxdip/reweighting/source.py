"""The process and the parameters that a sample was generated with."""

import itertools
import re
import tempfile
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdip.config.card import Card, CardSource, build_card, read_card
from jaxdip.config.model_settings import build_card_point, load_card_model
from jaxdip.config.run_config import RunConfig, expand_card_process
from jaxdip.errors import CardError, ModelError
from jaxdip.formats.events import FUNCTION_COMMENT_PREFIX, Events, RunInfo
from jaxdip.models import slha
from jaxdip.models.model import Model
from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.standard_model import PARAMETER_NAMES
from jaxdip.physics.pdf.member import load_pdf
from jaxdip.processes.subprocesses import Subprocess

_NO_YUKAWAS = {"bottom_yukawa_mass": 0.0, "tau_yukawa_mass": 0.0}
_STANDARD_BLOCKS = ("MASS", "DECAY", "SMINPUTS", "YUKAWA")
_ASSIGNED_COMMENT = "# This card was assigned to the events after their generation."


class EventSource(NamedTuple):
    """What a sample was generated from.

    Attributes:
        card: the run card.
        subprocesses: the subprocesses.
        nominal: the parameters.
        lacks_yukawas: whether the sample is from a release without the Yukawa couplings of b and τ.
        is_assigned: whether the card is from `assign_process`. The events then have any leg order, process numbers
            and rounding errors.
    """

    card: Card
    subprocesses: tuple[Subprocess, ...]
    nominal: ParameterPoint
    lacks_yukawas: bool = False
    is_assigned: bool = False


@jax.ensure_compile_time_eval()
def read_event_source(info: RunInfo) -> EventSource:
    """Parse the card that the events record: events read from a file have no other description of their origin."""
    if not info.card:
        raise CardError(
            "These events do not record their process and model. Give them to jaxdip.assign_process, or as the "
            "SOURCE of `jaxdip reweight`."
        )
    lines = info.card.splitlines()
    functions = [
        line.removeprefix(FUNCTION_COMMENT_PREFIX)
        for line in lines
        if line.startswith(FUNCTION_COMMENT_PREFIX)
    ]
    if any(name.startswith("amplitude") for name in functions):
        raise CardError(
            "These events come from an external amplitude, whose dependence on the model is unknown."
        )
    table, is_assigned = tomllib.loads(info.card), lines[-1] == _ASSIGNED_COMMENT
    lacks_yukawas = not table["model"].keys() & {"name", *_NO_YUKAWAS}
    if lacks_yukawas:
        table["model"] |= _NO_YUKAWAS
    card = read_card(table)
    groups = expand_card_process(card)
    if card.model.name is not None and not is_assigned:
        config = RunConfig(card, groups, load_pdf(card.beams.pdf, card.beams.pdf_member))
        if config.compute_fingerprint(*functions) != info.physics:
            raise ModelError(
                f"The model {card.model.name!r}, its parameter card or the PDF {card.beams.pdf!r} has changed since "
                "these events were generated. Restore the original files."
            )
    return EventSource(
        card, groups, build_card_point(card.model, groups[0].model), lacks_yukawas, is_assigned
    )


def _list_removable_parameters(model: Model) -> list[str]:
    """Return the parameters outside the Standard Model's blocks that can be 0 without making a coupling infinite."""
    names = [name for name in model.parameters if model.externals[name].block not in _STANDARD_BLOCKS]
    # Element k of each array is the point at which parameter k is 0.
    points = np.array([model.externals[name].default for name in names])[:, None] * (1 - np.eye(len(names)))
    evaluate, is_finite = (
        model.build_evaluator(dict(zip(names, points, strict=True))),
        np.ones(len(names), bool),
    )
    for coupling in model.couplings.values():
        with suppress(ModelError):  # the error is raised again if the process needs the coupling
            is_finite &= np.isfinite(evaluate(coupling.expression))
    return list(itertools.compress(names, is_finite))


def _read_header_parameters(text: str, card: Card) -> dict[str, float]:
    """Return the values that the SLHA card `text` gives to the free parameters that `card` does not set.

    Two models can use one SLHA entry for different parameters. So apart from masses and widths, an entry counts only
    if a comment in `text` has the parameter's name, or if `text` has no comments. A coupling without an entry is 0:
    the sample's model or its restriction did not have it.
    """
    model = load_card_model(card.model)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "header.slha")
        path.write_text(text, "utf-8")
        try:
            entries = slha.read_card(path, model)
        except ModelError as error:
            cause = str(error).replace(str(path), "<slha>")
            raise ModelError(
                f"{cause} Set model.param_card to replace the card in the file's header."
            ) from None
    words = set(re.findall(r"\w+", " ".join(re.findall("#.*", text.lower()))))
    values = dict.fromkeys(_list_removable_parameters(model), 0.0) | {
        name: value
        for name in model.parameters
        if (value := entries.get(name)) is not None
        if model.externals[name].block in ("MASS", "DECAY") or name.lower() in words or not words
    }
    given = (*card.model.model_fields_set, *card.model.parameters)
    given_names = {PARAMETER_NAMES.get(key, key).lower() for key in given}
    return {name: value for name, value in values.items() if name.lower() not in given_names}


def assign_card(info: RunInfo, card: Card) -> RunInfo:
    """Return `info` with `card` as its description. Without `model.param_card`, `info.slha` has the parameters."""
    if info.slha and card.model.param_card is None:
        values = _read_header_parameters(info.slha, card)
        card = build_card(card.to_settings() | {f"model.parameters.{name}": values[name] for name in values})
    return replace(info, card=f"{card.to_toml()}{_ASSIGNED_COMMENT}\n")


def assign_process(events: Events, source: CardSource, settings: Mapping[str, Any] | None = None) -> Events:
    """State the process and model of a leading-order sample from another program, so that it can be reweighted.

    The parameters must be those of the sample's generation. If the file's header has a parameter card, they are
    taken from it, unless `model.param_card` or `model.parameters` sets them. Couplings that it lacks are 0.

    Args:
        events: the sample, from `read_events`.
        source: a process string, the path of a run card, or a run card as a dictionary.
        settings: overrides card values, such as {"model.name": "sm"}.

    Returns:
        A copy of `events` for `reweight`, `score`, `compute_weight_polynomial` and `build_weight_function`.

    Raises:
        CardError: the card is invalid.
        ModelError: the model cannot be loaded, or the header's parameter card is malformed.

    Example:
        >>> events = jaxdip.generate("u u~ > e- e+", 100, seed=1)
        >>> assigned = jaxdip.assign_process(events, "p p > e- e+", {"model.name": "sm"})
        >>> jaxdip.score(assigned, ["WZ"]).shape
        (100, 1)
    """
    return replace(events, info=assign_card(events.info, read_card(source, settings)))
