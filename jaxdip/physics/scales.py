"""The renormalisation and factorisation scales."""

from dataclasses import dataclass, field
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxdip.errors import CardError, format_suggestion
from jaxdip.physics import kinematics as kin
from jaxdip.physics.legs import LegClasses, Momenta, compute_ht, sum_momenta

KINDS = ("fixed", "HT/2", "sqrt(s)", "sum(ET)", "sum(mT)", "sum(mT)/2")


def _sum_transverse_energies(momenta: Momenta, legs: LegClasses) -> Float[Array, " n"]:
    """Return Σ E pT / |p| over the final legs, in the partonic centre-of-mass frame."""
    beams = sum_momenta(momenta, range(legs.incoming))
    final = (kin.boost_to_rest(momenta[leg], beams) for leg in legs.list_final())
    terms = (p[0] * kin.compute_pt(p) / jnp.sqrt(jnp.sum(p[1:] ** 2, 0) + kin.TINY) for p in final)
    return reduce(jnp.add, terms)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scales:
    """A central scale, and the factors that give μR and μF from it. Only the kind "fixed" reads `mu`."""

    kind: str = field(default="HT/2", metadata={"static": True})
    mu: float | Array | None = None
    mur_factor: float | Array = 1.0
    muf_factor: float | Array = 1.0
    mur: float | Array | None = None  # a fixed value that replaces the central scale in μR
    muf: float | Array | None = None

    def apply_factors(self, central: Float[Array, " n"]) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
        """Return (μR, μF) for this central scale."""
        mu_r, mu_f = (
            central if mu is None else jnp.full(central.shape, mu, float) for mu in (self.mur, self.muf)
        )
        return self.mur_factor * mu_r, self.muf_factor * mu_f

    def __call__(self, momenta: Momenta, legs: LegClasses) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
        """Return (μR, μF) in GeV."""
        if self.kind == "HT/2":
            central = compute_ht(momenta, legs) / 2
        elif self.kind == "sqrt(s)":
            central = kin.compute_mass(sum_momenta(momenta, range(legs.incoming)))
        elif self.kind == "sum(ET)":
            central = _sum_transverse_energies(momenta, legs)
        elif self.kind in ("sum(mT)", "sum(mT)/2"):
            masses = (kin.compute_transverse_mass(momenta[leg]) for leg in legs.list_final())
            central = reduce(jnp.add, masses) / (2 if self.kind == "sum(mT)/2" else 1)
        elif self.kind != "fixed":
            raise CardError(f"{self.kind!r} is not a kind of scale.{format_suggestion(self.kind, KINDS)}")
        elif self.mu is None:
            raise CardError("A fixed scale needs its value, mu, in GeV.")
        else:
            central = jnp.full(momenta.shape[2:], self.mu, float)
        return self.apply_factors(central)
