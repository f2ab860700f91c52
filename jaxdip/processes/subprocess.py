"""A subprocess: one amplitude, and the flavour assignments that share it."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdip.models.model import Model, Particle
from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.standard_model import build_default_model
from jaxdip.processes.diagrams import Diagrams, attach_decays, build_diagrams
from jaxdip.processes.orders import Constraints
from jaxdip.processes.spec import Filters, Helicities

type Flavours = tuple[int, ...]
DEFAULT_BREIT_WIGNER_CUTOFF = 15.0
_POLARISATION_NAMES = {(): "", (-1, 1): "{T}", (-1,): "{L}", (1,): "{R}", (0,): "{0}"}


class Resonance(NamedTuple):
    """A particle that a decay chain decays: `pdg` goes to the legs in `mask`, with the selected `helicities`."""

    mask: int
    pdg: int
    helicities: Helicities


@jax.tree_util.register_static
@dataclass(frozen=True)
class Subprocess:
    """One amplitude, with every assignment of PDG numbers to its legs whose |M|² equals it up to a constant.

    In a decay chain, the legs are the incoming and the stable outgoing particles: the products replace their parent.

    Attributes:
        flavours: the assignments, each with the incoming legs first.
        incoming: the number of incoming legs.
        mirrored: whether each assignment also occurs with the beams exchanged.
        model: the model.
        constraints: the constraints on the coupling orders. Without any, the WEIGHTED order is the lowest.
        flavour_factors: for each assignment, an expression for its |M|² over that of the first, such as a ratio of
            CKM elements. It is empty if they all have the same |M|².
        filters: the conditions on the propagators.
        polarisations: the selected helicities of each leg. It is empty if no leg is polarised.
        production: in a decay chain, the subprocess before the decays, with its representative assignment.
        decays: in a decay chain, the decay of each leg of `production`, or None where it has none.
        process_id: the number of the process line.
        breit_wigner_cutoff: the half-width of the mass window of a resonance or of `$ X`, in units of its width.
    """

    flavours: tuple[Flavours, ...]
    incoming: int = 2
    mirrored: bool = False
    model: Model = field(default_factory=build_default_model)
    constraints: Constraints = ()
    flavour_factors: tuple[str, ...] = ()
    filters: Filters = field(default_factory=Filters)
    polarisations: tuple[Helicities, ...] = ()
    production: Subprocess | None = None
    decays: tuple[Subprocess | None, ...] = ()
    process_id: int = 1
    breit_wigner_cutoff: float = DEFAULT_BREIT_WIGNER_CUTOFF

    @property
    def pdg(self) -> Flavours:
        """The representative assignment, with the incoming legs first."""
        return self.flavours[0]

    @property
    def particles(self) -> tuple[Particle, ...]:
        """The particles of the representative assignment."""
        return tuple(map(self.model.get_particle, self.pdg))

    @property
    def roles(self) -> tuple[str, ...]:
        return tuple(particle.role for particle in self.particles)

    @property
    def helicities(self) -> tuple[Helicities, ...]:
        """The selected helicities of each leg, which are empty where it is unpolarised."""
        return self.polarisations or ((),) * len(self.pdg)

    @property
    def name(self) -> str:
        """The process string of the representative assignment, without orders and filters."""
        if self.production:
            decays = (f"({each.name})" if each.production else each.name for each in self.decays if each)
            return ", ".join([self.production.name, *decays])
        names = [
            particle.name + _POLARISATION_NAMES.get(states, f"{{{','.join(map(str, states))}}}")
            for particle, states in zip(self.particles, self.helicities, strict=True)
        ]
        return " ".join([*names[: self.incoming], ">", *names[self.incoming :]])

    @cached_property
    def production_masks(self) -> tuple[int, ...]:
        """For each leg of the production, the mask of the legs that it decays to, or of itself if it is stable."""
        sizes = [len(each.pdg) - 1 if each else 1 for each in self.decays or (None,) * len(self.pdg)]
        ends = [1 << end for end in itertools.accumulate(sizes, initial=0)]
        return tuple(end - start for start, end in itertools.pairwise(ends))

    def list_stages(self) -> list[tuple[Subprocess, tuple[int, ...]]]:
        """Return the production and then each decay, parents first, with the mask of legs behind each of its legs.

        None of them is a chain. The mask of a decay's incoming leg holds all legs that are not its products.
        """
        stages = [(self.production or self, self.production_masks)]
        all_legs = 2 ** len(self.pdg) - 1
        for decay, mask in zip(self.decays, self.production_masks, strict=False):
            for stage, (_, *masks) in decay.list_stages() if decay else ():
                products = [each // 2 * (mask & -mask) for each in masks]
                stages.append((stage, (all_legs - sum(products), *products)))
        return stages

    @cached_property
    def resonances(self) -> tuple[Resonance, ...]:
        """The particles that the decay chain decays, each before its products."""
        return tuple(
            Resonance(mask, pdg, helicities)
            for stage, masks in self.list_stages()
            for mask, pdg, helicities in list(zip(masks, stage.pdg, stage.helicities, strict=True))[
                stage.incoming :
            ]
            if mask.bit_count() > 1
        )

    @cached_property
    def identical_leg_ids(self) -> tuple[int, ...]:
        """For each leg, the first outgoing leg with which |M|² is symmetric under exchange, or else the leg itself.

        Such legs are equal particles with equal polarisations, and come from the same stage of a decay chain.
        """
        ids = list(range(len(self.pdg)))
        for stage, masks in self.list_stages():
            first_legs: dict[tuple[int, Helicities], int] = {}
            for mask in masks[stage.incoming :]:
                if mask.bit_count() == 1:
                    leg = mask.bit_length() - 1
                    ids[leg] = first_legs.setdefault((self.pdg[leg], self.helicities[leg]), leg)
        return tuple(ids)

    @property
    def symmetry_factor(self) -> int:
        """The number of permutations among identical final particles, and among identical decays."""
        stage, decays = self.production or self, self.decays or (None,) * len(self.pdg)
        keys = list(zip(stage.pdg, stage.helicities, (each and each.name for each in decays), strict=True))
        permutations = math.prod(map(math.factorial, Counter(keys[self.incoming :]).values()))
        return permutations * math.prod(each.symmetry_factor for each in decays if each)

    @property
    def diagrams(self) -> Diagrams:
        if self.production is None:
            return build_diagrams(self.model, self.pdg, self.incoming, self.constraints, self.filters)
        decays = tuple(each and each.diagrams for each in self.decays)
        return attach_decays(self.production.diagrams, decays, self.production_masks)

    @property
    def mixes_alpha_s_powers(self) -> bool:
        """Whether the diagrams differ in their power of the strong coupling."""
        return len(self.diagrams.strong_powers) > 1

    @property
    def alpha_s_power(self) -> int:
        """The power of α_s in |M|². If powers are mixed, it is that of pure QCD, and the amplitude has the rest."""
        return len(self.pdg) - 2 if self.mixes_alpha_s_powers else min(self.diagrams.strong_powers, default=0)

    def compute_flavour_factors(self, point: ParameterPoint) -> Any:
        """Return each assignment's |M|² over that of the first, as an array that is differentiable by `point`."""
        if not self.flavour_factors:
            return np.ones(len(self.flavours))
        evaluate = self.model.build_evaluator(point.values)
        indices = {expression: index for index, expression in enumerate(dict.fromkeys(self.flavour_factors))}
        values = list(map(evaluate, indices))
        xp = jax.numpy if any(isinstance(value, jax.Array) for value in values) else np
        return xp.array(values)[np.array([indices[each] for each in self.flavour_factors])]
