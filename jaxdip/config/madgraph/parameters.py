"""The [model.parameters] table for a param card and for `set` commands."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from jaxdip.config.madgraph.syntax import Assignment, build_value_error, normalise_text, parse_number
from jaxdip.errors import CardError
from jaxdip.models.model import ALPHA_S, DEFAULT_ALPHA_S, Model
from jaxdip.models.slha import read_card

_AUTO = "auto"
_CARD_TOLERANCE = 1e-5  # MadGraph writes seven digits


def _find_by_name(model: Model, name: str) -> list[str]:
    """Return the model's spellings of a lower-case parameter name, which may have MadGraph's prefix."""
    names = {*model.externals, *model.definitions}
    return sorted(each for each in names if name in (each.lower(), f"mdl_{each.lower()}"))


def _normalise_block(name: str) -> str:
    return "DECAY" if name == "width" else name.upper()


def is_model_assignment(assignment: Assignment, model: Model) -> bool:
    """Whether the first word after `set` is "param_card", or a block or a parameter of `model`."""
    blocks = {"PARAM_CARD", "MASS", "DECAY", *(each.block for each in model.externals.values())}
    return _normalise_block(assignment.name) in blocks or bool(_find_by_name(model, assignment.name))


def _find_targets(model: Model, words: list[str]) -> list[str]:
    """Return the parameters that a name, or a block with indices, a particle, a name or "all", stands for."""
    if len(words) == 1:
        return _find_by_name(model, words[0])
    block = {
        name: each.code for name, each in model.externals.items() if each.block == _normalise_block(words[0])
    }
    if words[1:] == ["all"]:
        return [name for name in block if name in model.parameters]
    pdg_numbers = {each.name: str(abs(pdg)) for pdg, each in model.particles.items()}
    indices = [pdg_numbers.get(word, word) for word in words[1:]]
    by_index = [name for name, code in block.items() if list(map(str, code)) == indices]
    return by_index or [name for name in _find_by_name(model, words[1]) if name in block]


def _read_assignment(model: Model, assignment: Assignment) -> tuple[dict[str, float | None], list[str]]:
    """Return the values that a `set` command gives to external parameters. An automatic width is None."""
    typed = f"{assignment.name} {assignment.text}".lower().removeprefix("param_card ")
    *words, text = re.sub(r" ?([*/:,]) ?", r"\1", typed).split()
    if not words:
        raise CardError(f"{assignment.location}: `set {typed[:60]}` needs a parameter and a value.")
    label = " ".join(words)[:60]
    targets = [name for name in _find_targets(model, words) if name in model.externals]
    try:
        value = None if re.fullmatch(r"auto(@n?lo)?|default", normalise_text(text)) else parse_number(text)
    except ValueError as error:
        raise build_value_error(Assignment(label, text, assignment.location), error) from None
    if not targets:
        reason = f"the model {model.name} has no such input, or derives it from others"
        return {}, [f"`set {label} {text[:30]}` is skipped, as in MadGraph: {reason}."]
    if text == "default":
        return {name: model.externals[name].default for name in targets}, []
    if value is None and any(model.externals[name].block != "DECAY" for name in targets):
        raise CardError(f"{assignment.location}: only a width can be automatic, and {label} is not one.")
    return dict.fromkeys(targets, value), []


def _iter_fixed_parameter_notes(model: Model, values: Mapping[str, float | None]) -> Iterator[str]:
    """Yield a note for each value that the restriction overrides. A tied parameter may keep its default."""
    numbers = {name: value for name, value in values.items() if value is not None}
    evaluators = model.build_evaluator({}), model.build_evaluator(numbers)
    for name, value in numbers.items():
        if name in model.definitions and not any(
            math.isclose(value, evaluate(name).real, rel_tol=_CARD_TOLERANCE, abs_tol=1e-90)
            for evaluate in evaluators
        ):
            yield (
                f"{name} = {value:g} is skipped, as in MadGraph: the restriction of the model {model.name} fixes it "
                f"to {model.definitions[name]}. To change it, import another restriction, or the suffix -full."
            )


def convert_parameters(
    model: Model, param_card: Path | None, assignments: Iterable[Assignment], is_hadronic: bool
) -> tuple[dict[str, float | str], list[str]]:
    """Return the free parameters that differ from the model's defaults, and the notes."""
    values = {} if param_card is None else read_card(param_card, model)
    notes = []
    for assignment in assignments:
        assigned, assignment_notes = _read_assignment(model, assignment)
        values |= assigned
        notes += assignment_notes
    notes += _iter_fixed_parameter_notes(model, values)
    defaults = model.parameters
    # With hadron beams jaxdip multiplies the PDF's coupling by aS / DEFAULT_ALPHA_S, and MadGraph ignores aS.
    if is_hadronic and ALPHA_S in defaults:
        if (alpha_s := values.get(ALPHA_S, defaults[ALPHA_S])) != DEFAULT_ALPHA_S:
            notes.append(
                f"aS = {alpha_s} becomes {DEFAULT_ALPHA_S}, which selects the PDF's strong coupling, as in MadGraph."
            )
        values[ALPHA_S] = DEFAULT_ALPHA_S
    return {
        name: _AUTO if value is None else value
        for name, value in values.items()
        if name in defaults and (value != defaults[name] or name in model.auto_widths)
    }, notes
