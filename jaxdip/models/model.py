"""A model as static data: particles, vertices, couplings, coupling orders and parameter definitions.

Colour and Lorentz structures are strings in the syntax and conventions of UFO (arXiv:1108.2040).
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxdip.errors import ModelError, format_suggestion
from jaxdip.models.expressions import Function, evaluate_expression
from jaxdip.models.particles import HIGGS, TOP, W, Z

ZERO = "ZERO"  # the name of the mass or width of a particle that has none
ALPHA_S = "aS"  # the name of the strong coupling
DEFAULT_ALPHA_S = 0.118
# The size of the relative variations of the parameters in each of a model's sample points.
_SAMPLE_SPREADS = np.array([0.03, 0.03, 0.03, 0.0, 0.3, 0.3, 0.3, 0.3, 2, 2, 2, 2, 2, 2, 2, 2])


class Particle(NamedTuple):
    """One particle. An antiparticle that differs from its particle has an entry of its own.

    Attributes:
        pdg: the PDG number.
        name: the name in process strings, in lower case.
        spin: 2s + 1.
        colour: the dimension of the SU(3) representation, negative for a conjugate one.
        charge: the electric charge, in units of the positron's.
        mass: the name of the mass parameter. Its value is negative for some Majorana fermions.
        width: the name of the width parameter.
        propagator: the numerator and denominator of a custom propagator.
    """

    pdg: int
    name: str
    spin: int
    colour: int
    charge: float
    mass: str = ZERO
    width: str = ZERO
    propagator: tuple[str, str] | None = None

    @property
    def massive(self) -> bool:
        return self.mass != ZERO

    @property
    def role(self) -> str:
        """The class by which cuts select the particle: "heavy", "jet", "photon", "lepton" or "neutrino".

        The five light quarks are jets and the leptons are leptons, whether or not they have a mass.
        """
        if self.massive and not (abs(self.pdg) < TOP or 11 <= abs(self.pdg) <= 16):
            return "heavy"
        if self.colour != 1:
            return "jet"
        if self.pdg == 22:
            return "photon"
        return "lepton" if self.charge else "neutrino"

    @property
    def helicity_count(self) -> int:
        return 2 if self.spin == 3 and not self.massive else self.spin


class VertexTerm(NamedTuple):
    """The product of a colour structure, a Lorentz structure and the coupling with the name `coupling`."""

    colour: str
    lorentz: str
    coupling: str


class Vertex(NamedTuple):
    """A Feynman rule, which is the sum of `terms`. Its particles and their momenta are all outgoing."""

    particles: tuple[int, ...]
    terms: tuple[VertexTerm, ...]


class Coupling(NamedTuple):
    """A complex expression in the parameters, with the vertex's factor i, and its power of each coupling order."""

    expression: str
    orders: Mapping[str, int]


class CouplingOrder(NamedTuple):
    """`hierarchy` is the order's weight in WEIGHTED. An `expansion_order` from 1 to 98 limits it in any diagram."""

    hierarchy: float = 1
    expansion_order: int = 99


class ExternalParameter(NamedTuple):
    """A real input parameter, with its SLHA block in upper case and its indices there."""

    default: float
    block: str
    code: tuple[int, ...]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A physics model, as `load_model` returns it. It is immutable, and equal to any model with the same contents.

    Attributes:
        name: the name that the model was loaded by.
        particles: the particles and antiparticles, by PDG number.
        vertices: the tree-level Feynman rules in unitary gauge.
        couplings: the couplings that the vertices name.
        orders: the coupling orders, such as "QCD".
        externals: the external parameters, including those that a restriction fixes.
        definitions: an expression for each internal parameter, and for each external one that is fixed or tied.
        functions: the functions that the expressions call.
        aliases: further names of particles in process strings, with their PDG numbers.
        auto_widths: the width parameters that are computed from the model's decays.

    Example:
        >>> model = jaxdip.load_model("sm-ckm")
        >>> model.parameters["lamWS"], model.get_particle(5).mass
        (0.2253, 'MB')
    """

    name: str
    particles: Mapping[int, Particle]
    vertices: tuple[Vertex, ...]
    couplings: Mapping[str, Coupling]
    orders: Mapping[str, CouplingOrder]
    externals: Mapping[str, ExternalParameter]
    definitions: Mapping[str, str]
    functions: Mapping[str, Function] = field(default_factory=dict)
    aliases: Mapping[str, int] = field(default_factory=dict)
    auto_widths: tuple[str, ...] = ()

    @cached_property
    def digest(self) -> str:
        """A hash of the model's contents, without its name."""
        contents = [getattr(self, each.name) for each in fields(self)[1:]]
        return hashlib.sha256(json.dumps(contents).encode()).hexdigest()[:16]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and (self.name, self.digest) == (other.name, other.digest)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<Model {self.name!r}: {len(self.particles)} particles, {len(self.vertices)} vertices>"

    @property
    def parameters(self) -> dict[str, float]:
        """The default value of each free external parameter."""
        return {name: each.default for name, each in self.externals.items() if name not in self.definitions}

    @cached_property
    def mass_table(self) -> tuple[int, ...]:
        """The PDG number of each row of the mass and width tables. Row 0 stands for every massless particle."""
        massive = {abs(pdg) for pdg, particle in self.particles.items() if particle.massive}
        first = [pdg for pdg in (TOP, Z, W, HIGGS) if pdg in massive]
        return (0, *first, *sorted(massive.difference(first)))

    def get_particle(self, pdg: int) -> Particle:
        """Return the particle with this PDG number."""
        return self.particles[pdg]

    def get_antiparticle(self, pdg: int) -> int:
        """Return the PDG number of the antiparticle."""
        return -pdg if -pdg in self.particles else pdg

    def get_mass_index(self, pdg: int) -> int:
        """Return the particle's index into `mass_table`."""
        return self.mass_table.index(abs(pdg)) if abs(pdg) in self.mass_table else 0

    def check_parameter_names(self, names: Any) -> None:
        """Raise ModelError unless each of `names` is a free external parameter."""
        for name in names:
            if name in self.definitions:
                reason = "is fixed by its restriction" if name in self.externals else "is derived from others"
                raise ModelError(
                    f"The parameter {name!r} of the model {self.name!r} {reason}: {self.definitions[name][:80]}."
                )
            if name not in self.externals:
                suggestion = format_suggestion(str(name), self.parameters)
                raise ModelError(f"The model {self.name!r} has no parameter {name!r}.{suggestion}")

    def build_evaluator(self, values: Mapping[str, Any]) -> Callable[[str], Any]:
        """Return a function from an expression to its value. `values` override the defaults, and may be traced."""

        @cache
        def look_up(name: str) -> Any:
            if name == ZERO:
                return np.float64(0)
            if name in self.definitions:
                return evaluate(self.definitions[name])
            if name not in self.externals:
                raise ModelError(f"The model {self.name!r} uses the undefined parameter {name!r}.")
            value = values.get(name, self.externals[name].default)
            return 1.0 * value if isinstance(value, jax.core.Tracer) else np.asarray(value, float)[()]

        def evaluate(expression: str) -> Any:
            return evaluate_expression(expression, look_up, self.functions)

        return evaluate

    @cached_property
    def _sample_evaluators(self) -> dict[float, Callable[[str], Any]]:
        generator, values = np.random.default_rng(0), {}
        for name, default in self.parameters.items():
            normal = _SAMPLE_SPREADS * generator.standard_normal(_SAMPLE_SPREADS.size)
            values[name] = default * np.exp(normal) if default else normal
        return {g: self.build_evaluator(values | {ALPHA_S: g**2 / (4 * np.pi)}) for g in (1.0, 2.0)}

    def sample_expression(self, expression: str, strong_coupling: float = 1.0) -> NDArray[np.complex128]:
        """Return the expression's values at fixed random parameter points, with g_s equal to 1 or 2.

        An identity that holds at all of them holds for any parameters. The first points are near the defaults. The
        last ones are far from them, and may give NaN.
        """
        value = self._sample_evaluators[strong_coupling](expression)
        return np.broadcast_to(value, _SAMPLE_SPREADS.shape).astype(complex)

    def replace_defaults(self, values: Mapping[str, float]) -> Model:
        """Return the model with other default values of free parameters. A width given here is no longer automatic."""
        self.check_parameter_names(values)
        externals = {
            name: each._replace(default=float(values.get(name, each.default)))
            for name, each in self.externals.items()
        }
        auto_widths = tuple(name for name in self.auto_widths if name not in values)
        return replace(self, externals=externals, auto_widths=auto_widths)

    def fix_parameters(self, definitions: Mapping[str, str]) -> Model:
        """Return the model with these parameters defined by expressions, and without what then vanishes.

        Couplings that are identically zero are dropped with their terms, and so are masses and widths.
        """
        fixed = replace(self, definitions={**self.definitions, **definitions})

        @cache
        def is_zero(expression: str) -> bool:
            try:
                values = fixed.sample_expression(expression)
            except ModelError:
                return False  # the error is raised again if a process needs the expression
            return bool(values[0] == 0 and not values[np.isfinite(values)].any())

        couplings = {name: each for name, each in self.couplings.items() if not is_zero(each.expression)}
        vertices = (
            Vertex(particles, tuple(term for term in terms if term.coupling in couplings))
            for particles, terms in self.vertices
        )
        particles = {
            pdg: each._replace(
                mass=ZERO if is_zero(each.mass) else each.mass,
                width=ZERO if is_zero(each.width) or is_zero(each.mass) else each.width,
            )
            for pdg, each in self.particles.items()
        }
        return replace(
            fixed,
            particles=particles,
            vertices=tuple(vertex for vertex in vertices if vertex.terms),
            couplings=couplings,
        )
