"""The bounds that the cuts on a whole decay chain imply for the maps of one of its stages."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdip.physics.bounds import UNBOUNDED, CutBounds
from jaxdip.physics.cuts import Threshold


class StageContext(NamedTuple):
    """What the maps of one stage need to know about the whole chain.

    Attributes:
        chain_limits: the bounds of the chain's own legs.
        chain_legs: for each leg of the stage, the leg of the chain whose cuts bound it, or None.
        masses: for each leg of the stage, its mass at each point if it is a resonance, or else None.
    """

    chain_limits: CutBounds
    chain_legs: tuple[int | None, ...]
    masses: tuple[Array | None, ...]

    def restrict_bounds(self, limits: CutBounds) -> StageBounds:
        """Return `limits`, which treat the stage as a whole event, with only the bounds that hold in the chain."""
        values: dict[str, Any] = {each.name: getattr(limits, each.name) for each in fields(limits)}
        values["cuts"] = replace(limits.cuts, ht=None, boson_pt=None, ranges={})
        return StageBounds(**values, context=self)


@dataclass(frozen=True, kw_only=True)
class StageBounds(CutBounds):
    """The bounds of one stage. No cut bounds a resonance's momentum, and its mass has the shape `[n]`."""

    context: StageContext

    def get_mass(self, leg: int) -> Any:
        return super().get_mass(leg) if (mass := self.context.masses[leg]) is None else mass

    def _find_chain_legs(self, *group: int) -> list[int]:
        """Return the chain's legs for `group`, or an empty list if the cuts do not bound one of them."""
        legs = [each for leg in group if (each := self.context.chain_legs[leg]) is not None]
        return legs if len(legs) == len(group) else []

    @property
    def jet_pts(self) -> list[Any]:
        jets, limits = self._find_chain_legs(*self.legs.list_final("jet")), self.context.chain_limits
        if jets and jets == limits.legs.list_final("jet"):
            return limits.jet_pts
        return [limits.compute_min_pt(jet) for jet in jets]  # a decay product may be the hardest jet

    def compute_min_pt(self, *group: int) -> Any:
        legs = self._find_chain_legs(*group)
        return self.context.chain_limits.compute_min_pt(*legs) if legs else jnp.zeros(())

    def get_max_rapidity(self, leg: int) -> Threshold | None:
        legs = self._find_chain_legs(leg)
        return self.context.chain_limits.get_max_rapidity(*legs) if legs else None

    def compute_mass_range(self, *group: int) -> tuple[Any, Any]:
        if legs := self._find_chain_legs(*group):
            return self.context.chain_limits.compute_mass_range(*legs)
        return jnp.zeros(()), jnp.asarray(UNBOUNDED)

    def compute_pair_range(self, a: int, b: int) -> tuple[Any, Any]:
        if legs := self._find_chain_legs(a, b):
            return self.context.chain_limits.compute_pair_range(*legs)
        return 2 * self.get_mass(a) * self.get_mass(b), jnp.asarray(UNBOUNDED**2)
