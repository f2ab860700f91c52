"""Conversion of a UFO model's records (arXiv:1108.2040, 2304.09883) to a tree-level `Model` in unitary gauge."""

import cmath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from jaxdip.errors import ModelError
from jaxdip.models.builtin import build_standard_model
from jaxdip.models.expressions import Function, check_expression_cost
from jaxdip.models.model import (
    ALPHA_S,
    ZERO,
    Coupling,
    CouplingOrder,
    ExternalParameter,
    Model,
    Particle,
    Vertex,
    VertexTerm,
)
from jaxdip.models.particles import HIGGS, W, Z
from jaxdip.models.ufo_syntax import Record, Unknown, read_records

# The total length of the strings and lists that the model's objects refer to, counted once for each reference.
MAX_MODEL_SIZE = 200_000_000
_ITEM_SIZE = 64  # what one list item adds to the size

_NUMBER = (int, float)
_SEQUENCE = (list, tuple)
_GOLDSTONE_FLAGS = ("goldstone", "goldstoneboson", "ghostnumber", "ghost")
_GOLDSTONE_PARTNERS = {250: Z, 251: W}
# Every function_library.py has these, which the interpreter provides.
_STANDARD_FUNCTIONS = ("complexconjugate", "re", "im", "sec", "asec", "csc", "acsc", "cot")
_STANDARD_DENOMINATOR = "P('mu',id)*P('mu',id) - Mass(id)*Mass(id) + complex(0,1)*Mass(id)*Width(id)"
# By spin and by whether the particle is massive: the numerator of the standard propagator, without a factor i.
_STANDARD_NUMERATORS = {
    **{(1, massive): "1" for massive in (False, True)},
    **{(2, massive): "(Gamma('mu',1,2)*P('mu',id) + Mass(id)*Identity(1,2))" for massive in (False, True)},
    (3, False): "-Metric(1,2)",
    (3, True): "(-Metric(1,2) + Metric(1,'mu')*P('mu',id)*P(2,id)/Mass(id)**2)",
}
# MadGraph's names of the MSSM's particles. The antiparticle has the opposite sign, or else a tilde.
_SUPERSYMMETRIC_NAMES = {
    **{35: "h2", 36: "h3", 37: "h+", 1000021: "go", 1000024: "x1+", 1000037: "x2+"},
    **{1000022: "n1", 1000023: "n2", 1000025: "n3", 1000035: "n4"},
    **dict(zip(range(1000001, 1000007), ("dl", "ul", "sl", "cl", "b1", "t1"), strict=True)),
    **dict(zip(range(2000001, 2000007), ("dr", "ur", "sr", "cr", "b2", "t2"), strict=True)),
    **dict(zip(range(1000011, 1000017), ("el-", "sve", "mul-", "svm", "ta1-", "svt"), strict=True)),
    **{2000011: "er-", 2000013: "mur-", 2000015: "ta2-"},
}


def _refuse_record(record: Record, reason: str) -> NoReturn:
    raise ModelError(f"{record.location}: the {record.kind} {str(record)!r} {reason}.")


def _get_default_name(pdg: int) -> str | None:
    """Return MadGraph's name for a PDG number. It has none for 25, whose name differs between models."""
    if standard := build_standard_model().particles.get(pdg):
        return None if pdg == HIGGS else standard.name
    name = _SUPERSYMMETRIC_NAMES.get(abs(pdg))
    if name is None or pdg > 0:
        return name
    return name[:-1] + {"+": "-", "-": "+"}.get(name[-1], name[-1] + "~")


def _assign_names(particles: Mapping[int, Particle]) -> tuple[dict[int, Particle], dict[str, int]]:
    """Return the particles with distinct lower-case names, and the aliases.

    Names that differ only in case are aliases as they are written. All but one get their PDG number as a suffix.
    """
    owners: dict[str, list[int]] = {}
    for pdg, particle in particles.items():
        owners.setdefault(particle.name.lower(), []).append(pdg)
    defaults = {pdg: name for pdg in particles if (name := _get_default_name(pdg))}
    # A default name is not taken from another particle that the model gives exactly that name.
    names = {
        pdg: name
        for pdg, name in defaults.items()
        if pdg in owners.get(name, [pdg]) or all(particles[other].name != name for other in owners[name])
    }
    taken, aliases = set(names.values()), {}
    for pdg, particle in sorted(particles.items(), key=lambda item: not item[1].name.islower()):
        lower = particle.name.lower()
        if pdg not in names:
            names[pdg] = f"{lower}_{pdg}".replace("_-", "_") if lower in taken else lower
            taken.add(names[pdg])
        if names[pdg] != lower or len(owners[lower]) > 1:
            aliases[particle.name if lower in taken or len(owners[lower]) > 1 else lower] = pdg
    aliases = {name: pdg for name, pdg in aliases.items() if name != names[pdg]}
    return {pdg: particle._replace(name=names[pdg]) for pdg, particle in particles.items()}, aliases


def _is_standard_propagator(particle: Particle, numerator: str, denominator: str) -> bool:
    def normalise(text: str) -> str:
        return "".join(text.split()).replace("-1*", "-")

    standard = normalise(_STANDARD_NUMERATORS.get((particle.spin, particle.massive), "?"))
    numerators = {
        standard,
        f"complex(0,1)*{standard}".removesuffix("*1"),
        standard.replace("-", "-complex(0,1)*"),
    }
    denominators = {
        normalise(_STANDARD_DENOMINATOR),
        *(() if particle.massive else ["P('mu',id)*P('mu',id)"]),
    }
    return normalise(numerator) in numerators and normalise(denominator) in {
        form for each in denominators for form in (each, f"({each})")
    }


class _Converter:
    def __init__(self, records: Mapping[str, list[Record]]) -> None:
        self.records, self.size = records, 0
        self.couplings: dict[str, Coupling] = {}
        self.coupling_names: dict[Record, str] = {}
        self.pdg_numbers: dict[Record, int] = {}
        self.structures: dict[Record, str] = {}

    def check_value(self, record: Record, name: str, value: Any, expected: Any) -> Any:
        """Return `value`, a part of the field `name`, if it has the `expected` type or is a record of that kind."""
        if isinstance(value, Unknown):
            raise ModelError(f"{value.message} The {record.kind} {str(record)!r} needs it for {name!r}.")
        if isinstance(expected, str):
            is_valid = isinstance(value, Record) and value.kind.lower().endswith(expected.lower())
        else:
            is_valid = isinstance(value, expected)
        if not is_valid or (isinstance(value, float | complex) and not cmath.isfinite(value)):
            _refuse_record(record, f"has a missing or invalid {name!r}")
        if isinstance(value, str | list | tuple | dict):
            self.charge_size(record, len(value) * (1 if isinstance(value, str) else _ITEM_SIZE))
        return value

    def charge_size(self, record: Record, size: int) -> None:
        self.size += size
        if self.size > MAX_MODEL_SIZE:
            _refuse_record(record, f"makes the model larger than the limit of {MAX_MODEL_SIZE} characters")

    def get_field(self, record: Record, name: str, expected: Any, default: Any = None) -> Any:
        return self.check_value(record, name, record.fields.get(name, default), expected)

    def get_items(self, record: Record, name: str, expected: Any, default: Any = None) -> list[Any]:
        items = self.get_field(record, name, _SEQUENCE, default)
        return [self.check_value(record, name, item, expected) for item in items]

    def get_expression(self, record: Record) -> str:
        return str(self.get_field(record, "value", (str, complex, *_NUMBER))).strip()

    def convert_external(self, record: Record) -> ExternalParameter:
        try:
            value = complex(self.get_expression(record))
        except ValueError:
            value = cmath.nan
        if value.imag or not cmath.isfinite(value):
            _refuse_record(record, "is external, so its value must be a real number")
        block = re.sub(r"[^A-Z0-9_.+-]", "_", self.get_field(record, "lhablock", str).strip().upper())
        code = tuple(map(int, self.get_items(record, "lhacode", int)))
        if not block or (block == "DECAY" and len(code) != 1):
            _refuse_record(record, "has an invalid 'lhablock' or 'lhacode'")
        return ExternalParameter(value.real, block, code)

    def convert_parameters(self) -> tuple[dict[str, ExternalParameter], dict[str, str]]:
        parameters: dict[str, ExternalParameter | str] = {}
        for record in self.records["Parameter"]:
            name, nature = self.get_field(record, "name", str), self.get_field(record, "nature", str)
            if not name.isidentifier() or nature not in ("external", "internal"):
                _refuse_record(record, "has an invalid 'name' or 'nature'")
            if nature == "external":
                value: ExternalParameter | str = self.convert_external(record)
            else:
                is_real = self.get_field(record, "type", str).lower() == "real"
                value = f"re({self.get_expression(record)})" if is_real else self.get_expression(record)
            if name != ZERO and parameters.setdefault(name, value) != value:
                _refuse_record(record, "is defined twice")
        externals = {name: each for name, each in parameters.items() if not isinstance(each, str)}
        definitions = {name: each for name, each in parameters.items() if isinstance(each, str)}
        inputs = [name for name, each in externals.items() if (each.block, each.code) == ("SMINPUTS", (3,))]
        if inputs and ALPHA_S not in externals:
            # An internal aS is α_s at some scale, and becomes the input, as it does in MadGraph's events.
            externals = {ALPHA_S if name == inputs[0] else name: each for name, each in externals.items()}
            definitions.pop(ALPHA_S, None)
            definitions[inputs[0]] = ALPHA_S
        return externals, definitions

    def convert_functions(self) -> Iterator[tuple[str, Function]]:
        for record in self.records["Function"]:
            if (name := self.get_field(record, "name", str)) not in _STANDARD_FUNCTIONS:
                if isinstance(record.fields.get("arguments"), str):  # ('z'), without a comma
                    arguments = self.get_field(record, "arguments", str).replace(",", " ").split()
                else:
                    arguments = self.get_items(record, "arguments", str)
                yield name, Function(tuple(arguments), self.get_field(record, "expression", str))

    def get_parameter_name(self, record: Record, field: str) -> str:
        value = record.fields.get(field)
        if not isinstance(value, str):
            value = self.get_field(self.get_field(record, field, "Parameter"), "name", str)
        return ZERO if value.upper() == ZERO else str(value)

    def convert_propagator(self, record: Record, particle: Particle) -> tuple[str, str] | None:
        value = record.fields.get("propagator")
        if not value:
            return None
        if isinstance(value, dict | list | tuple):  # by gauge, of which 0 is the unitary one
            value = value.get(0) if isinstance(value, dict) else value[0]
        propagator = self.check_value(record, "propagator", value, "Propagator")
        numerator = self.get_field(propagator, "numerator", str)
        denominator = self.get_field(propagator, "denominator", str | None) or _STANDARD_DENOMINATOR
        return None if _is_standard_propagator(particle, numerator, denominator) else (numerator, denominator)

    def convert_particle(self, record: Record) -> Iterator[Particle]:
        """Yield the particle and any distinct antiparticle, unless it is a ghost or a Goldstone boson."""
        pdg, spin = int(self.get_field(record, "pdg_code", int)), int(self.get_field(record, "spin", int))
        name, antiname = self.get_field(record, "name", str), self.get_field(record, "antiname", str)
        flags = [key for key in record.fields if key.lower() in _GOLDSTONE_FLAGS]
        if spin < 0 or any(self.get_field(record, key, (*_NUMBER, type(None))) for key in flags):
            return
        if not (pdg and spin and name and antiname):
            _refuse_record(record, "has an invalid 'pdg_code', 'spin', 'name' or 'antiname'")
        colour, charge = (
            int(self.get_field(record, "color", int)),
            float(self.get_field(record, "charge", _NUMBER)),
        )
        mass, width = self.get_parameter_name(record, "mass"), self.get_parameter_name(record, "width")
        particle = Particle(pdg, name, spin, colour, charge, mass, width)
        yield (particle := particle._replace(propagator=self.convert_propagator(record, particle)))
        if name != antiname:
            anticolour = colour if colour in (1, 8) else -colour
            yield particle._replace(pdg=-pdg, name=antiname, colour=anticolour, charge=0.0 - charge)

    def convert_particles(self) -> dict[int, Particle]:
        particles: dict[int, Particle] = {}
        for record in self.records["Particle"]:
            for index, particle in enumerate(self.convert_particle(record)):
                if particles.setdefault(particle.pdg, particle).name != particle.name:
                    _refuse_record(record, f"has the same PDG number as {particles[particle.pdg].name!r}")
                if index == 0:
                    self.pdg_numbers[record] = particle.pdg
        # Some models identify their Goldstone bosons only by their PDG numbers and masses.
        for pdg, partner in _GOLDSTONE_PARTNERS.items():
            if {pdg, partner} <= particles.keys() and particles[pdg].mass == particles[partner].mass:
                particles = {key: each for key, each in particles.items() if abs(key) != pdg}
        return particles

    def get_pdg_number(self, record: Record, particles: Mapping[int, Particle]) -> int:
        """Return the PDG number of a vertex's leg, or 0 for a ghost or a Goldstone boson."""
        if record.kind == "Particle":
            return self.pdg_numbers.get(record, 0)
        pdg = self.pdg_numbers.get(self.get_field(record, "particle", "Particle"), 0)
        return -pdg if -pdg in particles else pdg

    def convert_coupling(self, record: Record) -> str:
        """Add the coupling to `couplings`, and return its name there."""
        if record not in self.coupling_names:
            orders = {
                self.check_value(record, "order", name, str): int(
                    self.check_value(record, "order", power, int)
                )
                for name, power in self.get_field(record, "order", dict).items()
            }
            name = self.get_field(record, "name", str)
            self.coupling_names[record] = f"{name}#{len(self.couplings)}" if name in self.couplings else name
            self.couplings[self.coupling_names[record]] = Coupling(self.get_expression(record), orders)
        return self.coupling_names[record]

    def convert_lorentz(self, record: Record) -> str:
        """Return the Lorentz structure, with the expressions of its form factors in place of their names."""
        if record not in self.structures:
            structure = self.get_field(record, "structure", str, "external")
            factors = (
                self.get_items(record, "formfactors", "FormFactor")
                if record.fields.get("formfactors")
                else []
            )
            for index, factor in enumerate(factors, 1):
                if isinstance(factor.fields.get("value"), str):
                    # Each form factor gets summation indices of its own.
                    value = re.sub(r"\bP\(\s*+-", f"P(-{index}00", self.get_expression(factor))
                    parts = re.split(
                        rf"\b{re.escape(self.get_field(factor, 'name', str))}\b(?!\s*+\()", structure
                    )
                    self.charge_size(record, len(structure) + len(parts) * len(value))
                    structure = f"({value})".join(parts)
            self.structures[record] = structure
        return self.structures[record]

    def convert_terms(self, record: Record) -> Iterator[VertexTerm]:
        colours, structures = (
            self.get_items(record, "color", str),
            self.get_items(record, "lorentz", "Lorentz"),
        )
        for key, value in self.get_field(record, "couplings", dict).items():
            match key:
                case (int(row), int(column)) if 0 <= row < len(colours) and 0 <= column < len(structures):
                    colour, lorentz = colours[row], self.convert_lorentz(structures[column])
                case _:
                    _refuse_record(
                        record, "has a key in 'couplings' that indexes no colour and Lorentz structure"
                    )
            for coupling in value if isinstance(value, _SEQUENCE) else [value]:
                self.charge_size(record, _ITEM_SIZE + len(colour) + len(lorentz))
                name = self.convert_coupling(self.check_value(record, "couplings", coupling, "Coupling"))
                yield VertexTerm(colour, lorentz, name)

    def convert_vertices(self, particles: Mapping[int, Particle]) -> Iterator[Vertex]:
        for record in self.records["Vertex"]:
            legs = [
                self.get_pdg_number(each, particles)
                for each in self.get_items(record, "particles", "Particle")
            ]
            if all(pdg in particles for pdg in legs) and (terms := tuple(self.convert_terms(record))):
                yield Vertex(tuple(legs), terms)

    def convert_orders(self) -> dict[str, CouplingOrder]:
        """An order that the model does not declare has the hierarchy 1, or 2 for QED beside QCD alone."""
        orders = {
            self.get_field(record, "name", str): CouplingOrder(
                self.get_field(record, "hierarchy", _NUMBER, 1),
                int(self.get_field(record, "expansion_order", _NUMBER, 99)),
            )
            for record in self.records["CouplingOrder"]
        }
        used = sorted({name for coupling in self.couplings.values() for name in coupling.orders})
        for name in used:
            orders.setdefault(name, CouplingOrder(2 if name == "QED" and used == ["QCD", "QED"] else 1))
        return orders


def read_ufo(directory: Path) -> Model:
    """Return the unrestricted model in a UFO directory, without its ghosts, Goldstone bosons and counter-terms.

    Raises:
        ModelError: the model is malformed, exceeds a limit, or depends on code that cannot be evaluated statically.
    """
    records = read_records(directory)
    # The lists are visible to the model's own code.
    if not records["Particle"] or not all(
        isinstance(each, Record) and each.kind == kind for kind, items in records.items() for each in items
    ):
        raise ModelError(f"The model in {str(directory)!r} has no particles, or a list with foreign objects.")
    converter = _Converter(records)
    externals, definitions = converter.convert_parameters()
    particles, aliases = _assign_names(converter.convert_particles())
    for particle in particles.values():
        for name in (particle.mass, particle.width):
            if name != ZERO and name not in externals and name not in definitions:
                raise ModelError(
                    f"The particle {particle.name!r} uses the undefined parameter {name[:80]!r}."
                )
    vertices = tuple(converter.convert_vertices(particles))
    functions, couplings = dict(converter.convert_functions()), converter.couplings
    check_expression_cost(definitions, functions, (each.expression for each in couplings.values()))
    orders = converter.convert_orders()
    return Model(
        directory.name, particles, vertices, couplings, orders, externals, definitions, functions, aliases
    )
