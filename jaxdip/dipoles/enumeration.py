"""Enumeration of the Catani-Seymour dipoles of a subprocess."""

import itertools
from functools import lru_cache
from typing import NamedTuple

from jaxdip.models.model import Particle
from jaxdip.models.particles import GLUON
from jaxdip.processes.diagrams import Line
from jaxdip.processes.subprocesses import Subprocess


class Dipole(NamedTuple):
    """One dipole term. A final-state pair appears once, with the lower leg index as its emitter.

    Attributes:
        kind: "FF", "FI", "IF" or "II": whether the emitter, and then the spectator, is in the final or initial state.
        emitter: The zero-based leg index of the emitter.
        emitted: The leg index of the emitted parton.
        spectator: The leg index of the spectator.
        born: The PDG ids of the Born process, in which the emitter and the emitted parton are merged.

    Example:
        >>> jaxdip.dipoles("e+ e- > u u~ g").terms[0]
        Dipole(kind='FF', emitter=2, emitted=4, spectator=3, born=(-11, 11, 2, -2))
    """

    kind: str
    emitter: int
    emitted: int
    spectator: int
    born: tuple[int, ...]

    @property
    def legs(self) -> tuple[int, int, int]:
        return self.emitter, self.emitted, self.spectator


@lru_cache(maxsize=1024)
def enumerate_dipoles(subprocess: Subprocess) -> tuple[Dipole, ...]:
    """List each QCD splitting whose Born process has tree diagrams, once for every possible spectator.

    As in hep-ph/0201036, incoming partons are massless, and so are the partons that they emit.
    """
    pdg, incoming = subprocess.pdg, subprocess.incoming
    graph = subprocess.diagrams
    partons = [
        leg
        for leg, each in enumerate(subprocess.particles)
        if each.colour != 1 and not (leg < incoming and each.massive)
    ]
    terms = []
    for i, j in itertools.combinations(partons, 2):
        parent = _merge_flavours(graph.legs[i], graph.legs[j])
        if parent is None or Line(1 << i | 1 << j, parent) not in graph.lines:
            continue
        if parent == GLUON and pdg[i] != GLUON and not is_quark(subprocess.particles[i]):
            continue  # a gluon's splitting into heavy scalars or octets is not singular, and has no kernel
        if j < incoming or (i < incoming and subprocess.particles[j].massive):
            continue
        born = (
            *pdg[:i],
            parent if i < incoming else subprocess.model.get_antiparticle(parent),
            *pdg[i + 1 : j],
            *pdg[j + 1 :],
        )
        if len(born) == incoming + 1 and subprocess.model.get_particle(born[-1]).colour != 1:
            continue  # two partons cannot produce a single on-shell parton
        for k in partons:
            if k not in (i, j):
                terms.append(Dipole("FI"[i < incoming] + "FI"[k < incoming], i, j, k, born))
    return tuple(sorted(terms))


def is_quark(particle: Particle) -> bool:
    """Whether `particle` is a colour-triplet fermion, of any flavour and mass."""
    return abs(particle.colour) == 3 and particle.spin == 2


def _merge_flavours(a: int, b: int) -> int | None:
    """Return the PDG id of the parton that the incoming partons `a` and `b` merge into, or None."""
    if GLUON in (a, b):
        return b if a == GLUON else a
    return GLUON if a == -b else None
