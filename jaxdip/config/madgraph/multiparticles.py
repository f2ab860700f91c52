"""Multiparticles as a proc card defines them over time, and as the one [define] table of a card."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxdip.errors import ProcessError
from jaxdip.models.model import Model
from jaxdip.models.particles import BOTTOM, PHOTON
from jaxdip.processes.parser import parse_process
from jaxdip.processes.particle_names import Definitions, build_particle_names
from jaxdip.processes.spec import ProcessSpec, Slot

MAX_MULTIPARTICLES = 200

type Multiparticles = Mapping[str, Slot]
_DEFAULT_NAMES = ("p", "j", "l+", "l-", "vl", "vl~")
# The first two alternatives consume a polarisation and a coupling order, which contain no particle name.
_NAME = re.compile(r"\{[^{}]*\}|\w++ ?[\^=<]|(?P<name>[^\W\d][\w+~-]*+)")


class ProcessLine(NamedTuple):
    """The text of a process, its meaning, and the multiparticles that were in effect for it."""

    text: str
    spec: ProcessSpec
    multiparticles: Multiparticles


def _format_definitions(multiparticles: Multiparticles, model: Model) -> Definitions:
    return tuple(
        (name, " ".join(model.get_particle(pdg).name for pdg in slot))
        for name, slot in multiparticles.items()
    )


def define_multiparticle(
    multiparticles: Multiparticles, model: Model, name: str, text: str
) -> Multiparticles:
    """Return `multiparticles` with `name` defined as `text`, which may use the earlier definition."""
    if len(multiparticles) >= MAX_MULTIPARTICLES:
        raise ProcessError(f"A proc card defines at most {MAX_MULTIPARTICLES} multiparticles.")
    names = build_particle_names(model, (*_format_definitions(multiparticles, model), (name, text)))
    return {**multiparticles, name.lower(): names[name.lower()]}


def adapt_multiparticles(multiparticles: Multiparticles, model: Model) -> Multiparticles:
    """Return the multiparticles after the import of `model`.

    Those that the model cannot represent are dropped, and missing default ones are added. Then p and j contain the
    b quark if and only if it is massless, and contain no photon.
    """
    defaults = build_particle_names(model)
    particle_names = {*model.aliases, *(each.name for each in model.particles.values())}
    kept = {name: slot for name, slot in multiparticles.items() if set(slot) <= model.particles.keys()}
    merged = {name: defaults[name] for name in _DEFAULT_NAMES if name in defaults} | kept
    result: Multiparticles = {name: slot for name, slot in merged.items() if name not in particle_names}
    for name in result.keys() & {"p", "j"} if BOTTOM in model.particles else ():
        bottoms = () if model.get_particle(BOTTOM).massive else (BOTTOM, -BOTTOM)
        members = (*(pdg for pdg in result[name] if abs(pdg) not in (BOTTOM, PHOTON)), *bottoms)
        result = define_multiparticle(result, model, name, " ".join(map(str, members)))
    return result


def parse_line(text: str, multiparticles: Multiparticles, model: Model) -> ProcessLine:
    spec = parse_process(text, model, _format_definitions(multiparticles, model))
    return ProcessLine(text, spec, multiparticles)


def build_define_table(lines: Sequence[ProcessLine], model: Model) -> tuple[list[str], dict[str, str]]:
    """Return the text of each line, and the members of the multiparticles that they use.

    A name that has other members in a later line gets a suffix there, as in "j_2".
    """
    reserved = set(build_particle_names(model)).union(*(line.multiparticles for line in lines))
    table: dict[str, Slot] = {}

    def rename_multiparticles(line: ProcessLine) -> str:
        def rename_match(match: re.Match[str]) -> str:
            name = (match["name"] or "").lower()
            if name not in line.multiparticles:
                return match[0]
            slot = line.multiparticles[name]
            suffixed = (f"{name}_{number}" for number in itertools.count(2))
            candidates = itertools.chain([name], (each for each in suffixed if each not in reserved))
            return next(each for each in candidates if set(table.setdefault(each, slot)) == set(slot))

        return _NAME.sub(rename_match, line.text)

    texts = [rename_multiparticles(line) for line in lines]
    definitions = _format_definitions(table, model)
    for line, text in zip(lines, texts, strict=True):
        try:
            is_equivalent = parse_process(text, model, definitions) == line.spec
        except ProcessError:
            is_equivalent = False
        if not is_equivalent:
            raise ProcessError(f"Separate the particle names of {line.text!r} by spaces.")
    return texts, dict(definitions)
