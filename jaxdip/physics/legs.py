"""What cuts and scales know about the legs of a subprocess."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxdip.models.parameters import ParameterPoint
from jaxdip.physics import kinematics as kin
from jaxdip.processes.subprocesses import Subprocess

type Momenta = Float[Array, "legs 4 n"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LegClasses:
    """The particle classes that cuts and scales select. Subprocesses that share a program share the static fields.

    Attributes:
        dileptons: for each of `lepton_pairs`, whether it has opposite signs and the same flavour.
        roles: each leg's `Particle.role`.
        colourless: the indices of the colourless final legs.
        incoming: the number of incoming legs.
        massive_roles: which of "jet" and "lepton" have a massive particle in the model.
        pdg: each leg's PDG number, and that of its antiparticle. None in a generator of format 1.
        resonances: for each resonance of a decay chain, the mask of its products.
        resonance_indices: each resonance's index into `Model.mass_table`, or None without a decay chain.
        breit_wigner_cutoff: the half-width of each resonance's mass window, in units of its width.
    """

    dileptons: Bool[np.ndarray | Array, " pairs"]
    roles: tuple[str, ...] = field(metadata={"static": True})
    colourless: tuple[int, ...] = field(metadata={"static": True})
    incoming: int = field(metadata={"static": True})
    massive_roles: tuple[str, ...] = field(default=(), metadata={"static": True})
    pdg: Int[np.ndarray | Array, "legs 2"] | None = None
    resonances: tuple[int, ...] = field(default=(), metadata={"static": True})
    resonance_indices: Int[np.ndarray | Array, " resonances"] | None = None
    breit_wigner_cutoff: float = field(default=0.0, metadata={"static": True})

    def list_final(self, *roles: str) -> list[int]:
        """Return the indices of the final legs with any of these `roles`, or of all final legs by default."""
        outgoing = range(self.incoming, len(self.roles))
        return [leg for leg in outgoing if not roles or self.roles[leg] in roles]

    def list_masked(self, mask: int) -> list[int]:
        """Return the indices of the final legs in `mask`."""
        return [leg for leg in self.list_final() if mask >> leg & 1]

    def is_decay_product(self, leg: int) -> bool:
        return any(mask >> leg & 1 for mask in self.resonances)

    def compute_mass_window(self, mask: int, model: ParameterPoint) -> tuple[Any, Any]:
        """Return the centre and the half-width of the mass window of the resonance with the products `mask`."""
        assert self.resonance_indices is not None
        index = self.resonance_indices[self.resonances.index(mask)]
        if isinstance(index, np.integer):
            mass, width = model.mass(pdg := model.model.mass_table[index]), model.width(pdg)
        else:
            mass, width = model.tabulate_masses()[index], model.tabulate_widths()[index]
        return mass, self.breit_wigner_cutoff * width

    @property
    def lepton_pairs(self) -> list[tuple[int, int]]:
        return list(itertools.combinations(self.list_final("lepton"), 2))


def classify_legs(subprocess: Subprocess) -> LegClasses:
    """Return the classes of the last flavour assignment. The first may have the flavour factor 0."""
    model, roles, pdg = subprocess.model, subprocess.roles, subprocess.flavours[-1]
    outgoing = range(subprocess.incoming, len(pdg))
    leptons = [pdg[leg] for leg in outgoing if roles[leg] == "lepton"]
    massive_roles = {each.role for each in model.particles.values() if each.massive} & {"jet", "lepton"}
    indices = [model.get_mass_index(each.pdg) for each in subprocess.resonances]
    return LegClasses(
        np.array([a == -b for a, b in itertools.combinations(leptons, 2)], bool),
        roles,
        tuple(leg for leg in outgoing if model.get_particle(pdg[leg]).colour == 1),
        subprocess.incoming,
        tuple(sorted(massive_roles)),
        np.array([(each, model.get_antiparticle(each)) for each in pdg], np.int32),
        tuple(each.mask for each in subprocess.resonances),
        np.array(indices, np.int32) if indices else None,
        min(subprocess.breit_wigner_cutoff, kin.TINY**-0.25) if indices else 0.0,
    )


def sum_momenta(momenta: Momenta, legs: Sequence[int]) -> Float[Array, "4 n"]:
    return reduce(jnp.add, (momenta[leg] for leg in legs))


def compute_ht(momenta: Momenta, legs: LegClasses) -> Float[Array, " n"]:
    """Return the sum of the final transverse masses, with all leptons and neutrinos as one system."""
    massless, massive = ["jet", "photon"], ["heavy"]
    if "jet" in legs.massive_roles:
        massless, massive = ["photon"], ["jet", "heavy"]
    terms = [kin.compute_pt(momenta[leg]) for leg in legs.list_final(*massless)]
    terms += [kin.compute_transverse_mass(momenta[leg]) for leg in legs.list_final(*massive)]
    if leptons := legs.list_final("lepton", "neutrino"):
        terms.append(kin.compute_transverse_mass(sum_momenta(momenta, leptons)))
    return reduce(jnp.add, terms)
