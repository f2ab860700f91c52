"""The leading-order integrand of one subprocess, without |M|²: from the unit hypercube to momenta and weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxdip.config.parameters import Parameters
from jaxdip.config.run_config import RunConfig
from jaxdip.errors import ProcessError
from jaxdip.integrands.orientation import find_identical_legs, orient_event
from jaxdip.integrands.weights import (
    compute_flux,
    compute_luminosity,
    compute_scale_factors,
    count_parton_pairs,
)
from jaxdip.phasespace.chains import ChainSpace
from jaxdip.phasespace.space import PhaseSpace, PhaseSpacePoint, build_phase_spaces
from jaxdip.physics.cuts import LegClasses, apply_cuts, classify_legs
from jaxdip.physics.kinematics import boost_along_z
from jaxdip.processes.subprocesses import Subprocess


class Trial(NamedTuple):
    """A batch of phase-space points. Weights lack the factor |M|², and give pb with it (GeV for a decay).

    The fields are JAX arrays, or NumPy arrays after a selection on the host.
    """

    momenta: Float[Any, "legs 4 n"]  # in the leg order of the amplitude, before the random orientation
    x: Float[Any, "2 n"]
    orientation_uniform: Float[
        Any, " n"
    ]  # the uniform random number that determines the orientation of the event
    mu_r: Float[Any, " n"]
    mu_f: Float[Any, " n"]
    pdf_values: Float[Any, "11 2 n"]  # f(x, μF) of each parton in each beam
    alpha_s_ratio: Float[Any, " n"]  # α_s(μR) / model.alpha_s
    weight: Float[Any, " n"]
    abs_weight: Float[Any, " n"]  # the weight with |f| in place of each PDF, which can be negative
    # With sampled colours: the class of the colour assignment, and each leg's colour and anticolour index.
    assignment: Int[Any, " n"] | None = None
    colours: Int[Any, "legs 2 n"] | None = None

    def pack_points(self, xp: ModuleType = np) -> Float[Any, "legs columns n"]:
        """Return the input of amplitudes and surrogates: each leg's momentum, then its colour indices if sampled."""
        return self.momenta if self.colours is None else xp.concatenate([self.momenta, self.colours], axis=1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Integrand:
    """One subprocess as a pytree. Those of one family have equal shapes, and share compiled programs.

    The leaves have an extra leading axis when the integrands of several subprocesses are stacked.
    """

    space: PhaseSpace | ChainSpace
    legs: LegClasses
    pair_counts: Float[Any, "*stack 11 11"]  # see `count_parton_pairs`
    alpha_s_power: Float[Any, "*stack"]
    identical_leg_ids: Int[Any, "*stack legs"]  # see `find_identical_legs`
    mirrored: Bool[Any, "*stack"]

    @staticmethod
    def from_subprocess(subprocess: Subprocess, space: PhaseSpace | ChainSpace) -> Integrand:
        return Integrand(
            space,
            classify_legs(subprocess),
            count_parton_pairs(subprocess),
            np.array(float(subprocess.alpha_s_power)),
            find_identical_legs(subprocess),
            np.array(subprocess.mirrored),
        )

    def orient_momenta(
        self, momenta: Float[Array, "legs 4 n"], orientation_uniform: Float[Array, " n"]
    ) -> Float[Array, "n legs 4"]:
        """Return the momenta as the event record and user functions get them: oriented, with the batch axis first."""
        oriented, _ = orient_event(
            momenta, orientation_uniform, self.identical_leg_ids[:, None], self.mirrored[None]
        )
        return oriented.transpose(2, 0, 1)

    def map_points(
        self, u: Float[Array, "dim n"], channel: Int[Array, " n"], parameters: Parameters
    ) -> PhaseSpacePoint:
        """Return points in the laboratory. The maps work in the centre-of-mass frame of the beams."""
        if not (rapidity := parameters.beam_rapidity):
            return self.space(u, channel, parameters.model, parameters.cuts)
        point = self.space(u, channel, parameters.model, parameters.cuts.widen_rapidities(abs(rapidity)))
        return point._replace(momenta=boost_along_z(point.momenta.swapaxes(0, 1), rapidity).swapaxes(0, 1))

    def __call__(
        self,
        u: Float[Array, "dim n"],
        channel: Int[Array, " n"],
        orientation_uniform: Float[Array, " n"],
        parameters: Parameters,
    ) -> Trial:
        momenta, x, jacobian = jax.lax.optimization_barrier(self.map_points(u, channel, parameters))
        inside = apply_cuts(parameters.cuts, self.legs, momenta, parameters.model) & (jacobian != 0)
        user_scale = None
        if parameters.cut:
            inside &= parameters.cut(self.orient_momenta(momenta, orientation_uniform)) > 0
        if parameters.scale:
            user_scale = jnp.asarray(parameters.scale(self.orient_momenta(momenta, orientation_uniform)))
        inside, mu_r, mu_f, pdf_values, alpha_s_ratio = compute_scale_factors(
            parameters, self.legs, momenta, x, inside, user_scale
        )
        flux = compute_flux(momenta, self.legs.incoming)
        prefactor = jacobian * flux * jnp.exp(self.alpha_s_power * jnp.log(alpha_s_ratio))
        weight, abs_weight = (
            jnp.where(inside, prefactor * compute_luminosity(self.pair_counts, values), 0.0)
            for values in (pdf_values, jnp.abs(pdf_values))
        )
        return Trial(
            momenta, x, orientation_uniform, mu_r, mu_f, pdf_values, alpha_s_ratio, weight, abs_weight
        )


def describe_legs(subprocess: Subprocess) -> tuple[object, ...]:
    """Return a key that is equal within a family: the subprocesses with the same kinds of legs and decay stages."""
    return tuple(
        (masks, stage.roles, tuple(particle.colour == 1 for particle in stage.particles[stage.incoming :]))
        for stage, masks in subprocess.list_stages()
    )


def list_families(subprocesses: Sequence[Subprocess]) -> list[list[int]]:
    """Return the indices of the subprocesses in each family."""
    families = defaultdict(list)
    for index, subprocess in enumerate(subprocesses):
        families[describe_legs(subprocess)].append(index)
    return list(families.values())


def check_single_family(subprocesses: Sequence[Subprocess], feature: str) -> None:
    """Raise ProcessError, which names `feature`, unless all subprocesses have the same kinds of legs."""
    if len(families := list_families(subprocesses)) > 1:
        first, second = (subprocesses[family[0]].name for family in families[:2])
        raise ProcessError(
            f"{feature} needs subprocesses with the same kinds of legs, unlike {first!r} and {second!r}. "
            "Treat each process line separately."
        )


def build_integrands(config: RunConfig) -> list[Integrand]:
    """Return the integrand of each subprocess, with the phase-space maps that suit the card's cuts and masses."""
    integrands: dict[int, Integrand] = {}
    for indices in list_families(config.subprocesses):
        family = [config.subprocesses[index] for index in indices]
        spaces = build_phase_spaces(
            family, config.hadronic, config.card.beams.cm_energy, config.cuts, config.model
        )
        integrands.update(zip(indices, map(Integrand.from_subprocess, family, spaces), strict=True))
    return [integrands[index] for index in range(len(integrands))]
