"""The physics settings of a run as one pytree, which jitted functions take and gradients differentiate."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxdip.models.model import DEFAULT_ALPHA_S
from jaxdip.models.parameters import ParameterPoint
from jaxdip.physics.cuts import Cuts
from jaxdip.physics.pdf.grid import Grid
from jaxdip.physics.scales import Scales

# A user's cut, scale or observable: a JAX function of momenta [n, legs, 4] with one value for each event.
type MomentumFunction = Callable[[Float[Array, "n legs 4"]], Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Parameters:
    """The parameters of a cross section. Every number is a traced leaf, so changing one needs no recompilation."""

    model: ParameterPoint
    cuts: Cuts
    scales: Scales
    pdf: Grid
    hadronic: bool = field(metadata={"static": True})
    cut: MomentumFunction | None = field(default=None, metadata={"static": True})
    scale: MomentumFunction | None = field(default=None, metadata={"static": True})
    antiprotons: tuple[bool, ...] = field(default=(False, False), metadata={"static": True})  # for each beam
    beam_rapidity: float = field(default=0.0, metadata={"static": True})  # of the beams' centre-of-mass frame

    def drop_user_functions(self) -> Parameters:
        """Return a copy without the user's cut and scale, which would be part of the compilation key."""
        return replace(self, cut=None, scale=None)

    def compute_alpha_s_ratio(self, mu_r: Float[Array, " n"]) -> Float[Array, " n"]:
        """Return α_s(μR) / `model.alpha_s`.

        With proton beams, α_s(μR) is the PDF's, multiplied by `model.alpha_s` over its default. Otherwise
        `model.alpha_s` is the coupling at the central scale, and the PDF's α_s gives only the evolution to μR.
        """
        reference = DEFAULT_ALPHA_S if self.hadronic else self.pdf.alpha_s(mu_r / self.scales.mur_factor)
        return self.pdf.alpha_s(mu_r) / reference

    def evaluate_pdfs(self, x: Float[Array, "2 n"], mu_f: Float[Array, " n"]) -> Float[Array, "11 2 n"]:
        """Return f(x, μF) of both beams, for PDG numbers -5 to 5 with the gluon as 0. Without protons it is 1."""
        if not self.hadronic:
            return jnp.ones((11, *x.shape))
        values = self.pdf.partons(x, jnp.broadcast_to(mu_f[None], x.shape)) / x[None]
        if not any(self.antiprotons):
            return values
        return jnp.stack(
            [values[:: -1 if each else 1, beam] for beam, each in enumerate(self.antiprotons)], 1
        )
