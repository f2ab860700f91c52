"""Process strings in MadGraph's syntax."""

import itertools
import re

from jaxdip.errors import ProcessError, format_suggestion
from jaxdip.models.model import Model
from jaxdip.processes.orders import RELATIONS, WEIGHTED, Constraints, OrderConstraint
from jaxdip.processes.particle_names import Definitions, ParticleNames, build_particle_names, parse_particles
from jaxdip.processes.spec import Filters, Helicities, ProcessSpec, Slot

MAX_LEGS = 10  # of the production, and of each decay
MAX_DECAY_DEPTH = 6
_MAX_LENGTH = 1000
_CONSTRAINT = re.compile(r"(?<![\w+~-])([a-z]\w*) ?(\^ ?2)? ?([<>=!]+) ?(-?\d+)(?=[ /$]|$)")
_HELICITIES = {
    "t": (-1, 1),
    "l": (-1,),
    "r": (1,),
    "0": (0,),
    "+": (1,),
    "-": (-1,),
    "1": (1,),
    "+1": (1,),
    "-1": (-1,),
}


def _extract_constraints(text: str, model: Model) -> tuple[str, Constraints]:
    """Return `text` without its constraints on coupling orders, and those constraints."""
    names = {name.lower(): name for name in (*model.orders, WEIGHTED)}
    constraints: dict[tuple[str, bool], OrderConstraint] = {}

    def read_constraint(match: re.Match[str]) -> str:
        name, power, relation, value = match.groups()
        if relation == ">" and (name not in names or ">" not in text[: match.start()]) and not power:
            return match[0]  # the arrow of the process, followed by a PDG number
        if name not in names:
            raise ProcessError(
                f"The model has no coupling order {name.upper()!r}.{format_suggestion(name, names.values())}"
            )
        constraint = OrderConstraint(
            names[name], "<=" if relation == "=" else relation, int(value), bool(power)
        )
        if constraint.relation not in RELATIONS:
            raise ProcessError(f"A coupling order is compared by =, <=, == or >, not as in {match[0]!r}.")
        if constraint.value < 0:
            raise ProcessError(f"Negative coupling orders are not supported: {match[0]!r}.")
        if constraints.setdefault((name, constraint.squared), constraint) != constraint:
            raise ProcessError(f"{text!r} constrains the coupling order {names[name]} twice.")
        return ""

    remainder = _CONSTRAINT.sub(read_constraint, text)
    if re.search(r"[=<^]", remainder):
        raise ProcessError(f"A coupling order is written as QED=2, NP<=1 or NP^2==1, not as in {text!r}.")
    return remainder, tuple(sorted(constraints.values()))


def _parse_helicities(text: str, slot: Slot, model: Model) -> Helicities:
    codes = re.findall(r"[-+]?1|[^, ]", text)
    if not codes or not all(code in _HELICITIES for code in codes):
        raise ProcessError(f"A polarisation is {{0}}, {{T}}, {{L}} or {{R}}, not {{{text.upper()}}}.")
    helicities = tuple(sorted({helicity for code in codes for helicity in _HELICITIES[code]}))
    for particle in map(model.get_particle, slot):
        if not set(helicities) <= set({1: (0,), 2: (-1, 1)}.get(particle.helicity_count, (-1, 0, 1))):
            raise ProcessError(f"The particle {particle.name!r} has no polarisation {{{text.upper()}}}.")
    return helicities


def _parse_legs(text: str, model: Model, names: ParticleNames) -> list[tuple[Slot, Helicities]]:
    legs: list[tuple[Slot, Helicities]] = []
    for particles, polarisation in itertools.zip_longest(*[iter(re.split(r"\{([^{}]*)\}", text))] * 2):
        slots = parse_particles(particles, model, names)
        legs += [(slot, ()) for slot in slots]
        if polarisation is not None:
            if not slots:
                raise ProcessError(f"The polarisation {{{polarisation.upper()}}} does not follow a particle.")
            # In "2z{T}" the polarisation applies to both.
            count = int(word[0]) if (word := particles.split()[-1])[0].isdigit() and word[1:] in names else 1
            legs[-count:] = [(slots[-1], _parse_helicities(polarisation, slots[-1], model))] * count
    return legs


def _parse_filters(clauses: list[str], required_text: str, model: Model, names: ParticleNames) -> Filters:
    """`clauses` alternates between a marker, such as "$$", and the particles that follow it."""
    particles: dict[str, set[int]] = {"/": set(), "$$": set(), "$": set()}
    for marker, text in zip(clauses[::2], clauses[1::2], strict=True):
        if not text.strip() or ">" in text:
            raise ProcessError(
                f"{marker!r} comes after the outgoing particles, and is followed by particles."
            )
        particles[marker].update(*parse_particles(text, model, names))
    particles["/"] |= set(map(model.get_antiparticle, particles["/"]))
    required: list[Slot] = []
    for word in re.sub(r" ?\| ?", "|", required_text).split():
        slots = parse_particles(word.replace("|", " "), model, names)
        required += (
            [tuple(sorted(set().union(*slots)))] if "|" in word else [tuple(sorted(slot)) for slot in slots]
        )
    excluded, excluded_s_channels, vetoed = (tuple(sorted(each)) for each in particles.values())
    return Filters(excluded, excluded_s_channels, vetoed, tuple(sorted(set(required))))


def _parse_stage(text: str, model: Model, names: ParticleNames) -> ProcessSpec:
    """Parse the production or one decay."""
    remainder, constraints = _extract_constraints(text, model)
    particles, *clauses = re.split(r"(/|\$\$?)", remainder)
    sides = particles.split(">")
    if len(sides) not in (2, 3):
        raise ProcessError(f"A process needs '>' between its incoming and outgoing particles: {text!r}.")
    # In "e+ e->" the hyphen is the electron's charge, and in "g g->" it is part of the arrow.
    if sides[0].endswith(("ve-", "vl-")) or not sides[0].endswith(
        tuple(name for name in names if name[-1] == "-")
    ):
        sides[0] = sides[0].removesuffix("-")
    beams, outgoing = _parse_legs(sides[0], model, names), _parse_legs(sides[-1], model, names)
    if len(beams) not in (1, 2):
        raise ProcessError(f"A process has one or two incoming particles, but {text!r} has {len(beams)}.")
    if not 3 <= len(beams + outgoing) <= MAX_LEGS:
        raise ProcessError(f"A process has 3 to {MAX_LEGS} legs, but {text!r} has {len(beams + outgoing)}.")
    for (first, first_states), (second, second_states) in itertools.combinations(outgoing, 2):
        is_overlapping = not first_states or not second_states or set(first_states) & set(second_states)
        if set(first) & set(second) and first_states != second_states and is_overlapping:
            raise ProcessError(
                f"In {text!r}, identical particles have polarisations that overlap, but are not equal."
            )
    slots, polarisations = zip(*beams, *outgoing, strict=True)
    filters = _parse_filters(clauses, "".join(sides[1:-1]), model, names)
    return ProcessSpec(slots[: len(beams)], slots[len(beams) :], constraints, filters, polarisations)


def _split_at_commas(text: str) -> list[str]:
    """Split `text` at the commas outside parentheses and braces."""
    depths = list(itertools.accumulate((character in "({") - (character in ")}") for character in text))
    if min(depths, default=0) < 0 or any(depths[-1:]):
        raise ProcessError(f"The parentheses or braces in {text!r} are not balanced.")
    commas = [index for index, character in enumerate(text) if character == "," and not depths[index]]
    return [text[start + 1 : end].strip() for start, end in itertools.pairwise([-1, *commas, len(text)])]


def _parse_chain(text: str, model: Model, names: ParticleNames, depth: int) -> ProcessSpec:
    if depth > MAX_DECAY_DEPTH:
        raise ProcessError(f"Decay chains are nested at most {MAX_DECAY_DEPTH} deep.")
    first, *others = _split_at_commas(text)
    if re.search(r"[()]", first):
        raise ProcessError(f"Parentheses enclose a decay with its own decays, and follow a comma: {first!r}.")
    spec, decays = _parse_stage(first, model, names), []
    for typed in others:
        # Parentheses around a single decay have no effect, so filters may follow them: "(t > b e+ ve) / h".
        each = re.sub(r"^\(([^(),]*)\)", r"\1 ", typed).strip()
        decay = _parse_chain(
            each[1:-1] if each.startswith("(") and each.endswith(")") else each, model, names, depth + 1
        )
        if len(decay.beams) != 1:
            raise ProcessError(f"A decay has one incoming particle, but {each!r} has two.")
        if not any(set(decay.beams[0]) & set(slot) for slot in spec.outgoing):
            raise ProcessError(
                f"The decay {each!r} applies to no outgoing particle of {first!r}. A decay of a decay product needs "
                "parentheses, as in 'p p > t t~, (t > b w+, w+ > e+ ve)'."
            )
        if decay.polarisations[0] or any(constraint.squared for constraint in decay.constraints):
            raise ProcessError(
                f"Squared orders and the decaying particle's polarisation go in the production: {each!r}."
            )
        decays.append(decay)
    return spec._replace(decays=tuple(decays))


def parse_process(text: str, model: Model, definitions: Definitions = ()) -> ProcessSpec:
    """Parse a process line, or raise ProcessError. `definitions` are its multiparticles."""
    if len(text) > _MAX_LENGTH:
        raise ProcessError(f"A process string has at most {_MAX_LENGTH} characters, not {len(text)}.")
    # Some models have names that differ only in case, such as "T" for a partner of the top quark.
    names = {
        alias: model.get_particle(pdg).name for alias, pdg in model.aliases.items() if alias != alias.lower()
    }
    text = re.sub(r"[\w+~-]+", lambda word: names.get(word[0], word[0]), text)
    text = " ".join(text.lower().replace("→", ">").split())
    if re.search(r"[\[\]]", text):
        raise ProcessError(f"Loop and NLO processes, such as [QCD], are not supported: {text!r}.")
    tag = re.search(r"@ ?([0-9]{1,9}) ?(?=,|$)", text)
    chain = text[: tag.start()] + text[tag.end() :] if tag else text
    if "@" in chain:
        raise ProcessError(
            f"A process has one tag, such as @1, at its end. Coupling orders precede it: {text!r}."
        )
    spec = _parse_chain(chain, model, build_particle_names(model, definitions), 0)
    return spec._replace(process_id=int(tag[1]) if tag else None)
