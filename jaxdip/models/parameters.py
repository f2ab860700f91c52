"""Parameter points: pytrees of a model's free parameters, from which its masses, widths and couplings follow."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdip.models.model import ALPHA_S, DEFAULT_ALPHA_S, Model

type Parameter = float | Array


class ParameterPoint:
    """The base class of `ModelPoint` and `StandardModel`.

    Attributes:
        model: the model that the parameters belong to.
        values: the parameters that replace the model's defaults, by the model's own names.
        alpha_s: the strong coupling.
    """

    if TYPE_CHECKING:

        @property
        def model(self) -> Model: ...
        @property
        def values(self) -> Mapping[str, Parameter]: ...
        @property
        def alpha_s(self) -> Parameter: ...

    def evaluate_expression(self, expression: str) -> Any:
        """Return the value of an expression in the model's external and internal parameters."""
        return self.model.build_evaluator(self.values)(expression)

    def _read_property(self, evaluate: Callable[[str], Any], pdg: int, name: str) -> Any:
        return abs(evaluate(getattr(self.model.get_particle(pdg), name)).real) if pdg else 0.0

    def mass(self, pdg: int) -> Parameter:
        """Return the positive mass in GeV of the particle with this PDG number. The number 0 gives 0."""
        return self._read_property(self.evaluate_expression, pdg, "mass")

    def width(self, pdg: int) -> Parameter:
        """Return the width in GeV of the particle with this PDG number. The number 0 gives 0."""
        return self._read_property(self.evaluate_expression, pdg, "width")

    def _tabulate_property(self, name: str) -> Array:
        evaluate = self.model.build_evaluator(self.values)
        return jnp.array([self._read_property(evaluate, pdg, name) for pdg in self.model.mass_table], float)

    def tabulate_masses(self) -> Array:
        """Return the masses of the particles in `model.mass_table`."""
        return self._tabulate_property("mass")

    def tabulate_widths(self) -> Array:
        """Return the widths of the particles in `model.mass_table`."""
        return self._tabulate_property("width")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ModelPoint(ParameterPoint):
    """A named model, with the values of some of its free parameters as the leaves of a pytree."""

    model: Model = field(metadata={"static": True})
    values: Mapping[str, Parameter] = field(default_factory=dict)

    @property
    def alpha_s(self) -> Parameter:
        return self.evaluate_expression(ALPHA_S) if ALPHA_S in self.model.externals else DEFAULT_ALPHA_S
