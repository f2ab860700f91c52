"""Reading and writing parameter cards in the SLHA format (hep-ph/0311123)."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from jaxdip.errors import ModelError
from jaxdip.models.builtin import build_standard_model
from jaxdip.models.model import Model
from jaxdip.models.source_files import read_text

MAX_LINE_COUNT = 200_000

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_NUMBER = re.compile(r"[+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[ED][+-]?[0-9]++)?")
_AUTO = re.compile(r"AUTO(?:@N?LO)?")


def _iter_entries(path: Path) -> Iterator[tuple[str, str, list[str]]]:
    """Yield the location, block and upper-case words of each data line. A decay table has the block ""."""
    text, block = read_text(path), None
    if text.count("\n") > MAX_LINE_COUNT:
        raise ModelError(f"The card {str(path)!r} has more than {MAX_LINE_COUNT} lines.")
    for number, line in enumerate(text.split("\n"), 1):
        location = f"{path}, line {number}"
        match words := line.partition("#")[0].upper().split(maxsplit=32):
            case []:
                pass
            case ["BLOCK", name, *_]:
                block = name
            case ["DECAY", *entry]:
                block = ""
                yield location, "DECAY", entry
            case ["XSECTION", *_]:
                block = ""
            case [first, *_] if block is not None and _NUMBER.fullmatch(first):
                yield location, block, words
            case _:
                raise ModelError(f"{location}: {line.strip()[:60]!r} is not an SLHA block, decay or entry.")


def read_card(path: Path, model: Model) -> dict[str, float | None]:
    """Return the values that a card gives to the model's external parameters. A width of `Auto` is None.

    Entries that are not external parameters of the model are ignored.

    Raises:
        ModelError: the card is malformed, contradicts itself, or has no entry of the model.
    """
    names: dict[tuple[str, tuple[int, ...]], list[str]] = {}
    for name, external in model.externals.items():
        names.setdefault((external.block, external.code), []).append(name)
    model_blocks, card_blocks = {block for block, _ in names}, set()
    values: dict[str, float | None] = {}
    for location, block, words in _iter_entries(path):
        card_blocks.add(block)
        if block == "ALPHA" and block not in model_blocks:  # FeynRules cannot write a block without indices
            block, words = "FRALPHA", ["1", words[-1]]
        if block not in model_blocks:
            continue
        is_indexed = len(words) > 1 and all(map(_INTEGER.fullmatch, words[:-1]))
        if not is_indexed and (len(words) != 1 or (block, ()) not in names):
            raise ModelError(f"{location}: an entry of {block} needs integer indices and one value.")
        for name in names.get((block, tuple(map(int, words[:-1]))), ()):
            value = float(words[-1].replace("D", "E")) if _NUMBER.fullmatch(words[-1]) else math.nan
            is_auto = block == "DECAY" and _AUTO.fullmatch(words[-1])
            if not (is_auto or math.isfinite(value)):
                raise ModelError(
                    f"{location}: the value {words[-1][:40]!r} of {name!r} is not a finite number."
                )
            if values.setdefault(name, None if is_auto else value) != (None if is_auto else value):
                raise ModelError(f"{location}: the parameter {name!r} already has another value.")
    if "STOPMIX" in card_blocks - model_blocks and "USQMIX" in model_blocks - card_blocks:
        raise ModelError(
            f"The card {str(path)!r} is in the SLHA1 format, and the model needs SLHA2 (USQMIX)."
        )
    if not values:
        raise ModelError(f"The card {str(path)!r} sets no parameter of the model {model.name!r}.")
    return values


def _sanitise_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_+~-]", "_", name)[:60]


def _format_entry(code: tuple[int, ...], value: float, comment: str) -> str:
    number = np.format_float_scientific(value, min_digits=6)
    return f"{' '.join(f'{index:>4}' for index in code)} {number} # {_sanitise_name(comment)}"


def _iter_quantum_numbers(model: Model) -> Iterator[str]:
    for pdg, particle in model.particles.items():
        antiparticle = model.get_particle(model.get_antiparticle(pdg))
        if pdg >= antiparticle.pdg and pdg not in build_standard_model().particles:
            names = dict.fromkeys(_sanitise_name(each.name) for each in (particle, antiparticle))
            yield f"BLOCK QNUMBERS {pdg} # {' '.join(names)}"
            yield f"   1 {round(3 * particle.charge, 6):g} # 3 times the electric charge"
            yield f"   2 {particle.spin} # 2s + 1"
            yield f"   3 {particle.colour} # colour representation"
            yield f"   4 {int(antiparticle.pdg != pdg)} # 1 if the antiparticle is distinct"


def format_param_card(model: Model, values: Mapping[str, float]) -> str:
    """Return the model's SLHA card, in which `values` replace the defaults of free parameters.

    The card has every external parameter, the mass and width of every particle, and the quantum numbers of the
    particles outside the Standard Model. It needs no escaping in XML, and its numbers are not rounded.
    """
    model.check_parameter_names(values)
    evaluate = model.build_evaluator(values)
    blocks: dict[str, dict[tuple[int, ...], str]] = {}

    def add_entry(block: str, code: tuple[int, ...], parameter: str, comment: str) -> None:
        line = _format_entry(code, float(evaluate(parameter).real), comment)
        blocks.setdefault(block, {}).setdefault(code, line)

    for name, external in model.externals.items():
        add_entry(external.block, external.code, name, name)
    for pdg, particle in model.particles.items():
        if pdg >= model.get_antiparticle(pdg):
            add_entry("MASS", (pdg,), particle.mass, particle.name)
            add_entry("DECAY", (pdg,), particle.width, particle.name)
    widths, lines = blocks.pop("DECAY", {}), []
    for block, entries in blocks.items():
        lines += [f"BLOCK {block}", *(f" {entries[code]}" for code in sorted(entries))]
    lines += [*_iter_quantum_numbers(model), *(f"DECAY {widths[code]}" for code in sorted(widths))]
    return "\n".join(lines) + "\n"
