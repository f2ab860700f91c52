"""A cut as an observable, particle classes and a range, and the legs that its classes select."""

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, NamedTuple

from jaxdip.errors import CardError, format_suggestion
from jaxdip.models.particles import BOTTOM
from jaxdip.physics.legs import LegClasses

LEG_OBSERVABLES = ("pt", "energy", "abs_rapidity")
PAIR_OBSERVABLES = ("dr", "mass", "pair_pt", "delta_rapidity", "opposite_rapidity")
SYSTEM_OBSERVABLES = ("total_mass", "total_pt", "sum_pt")
OBSERVABLES = (*LEG_OBSERVABLES, *PAIR_OBSERVABLES, *SYSTEM_OBSERVABLES)
ANTIPARTICLE = "antiparticle"
_RANKED_CLASSES = ("jet", "b", "lepton", "photon", "neutrino", "heavy")
_SKIPPING_OBSERVABLES = (*LEG_OBSERVABLES, "dr", "mass")  # they skip decay products unless cut_decays
_HEAVY_MASS = 10.0  # GeV

# A Python bool if it is the same for all subprocesses that share a program, and otherwise a boolean array.
type Condition = Any
type Members = dict[int, Condition]  # the legs that can be in a class, and whether each is


class ParticleClass(NamedTuple):
    """A class name or a PDG number, and a rank in pT counted from 1. The rank 0 selects every leg of the class."""

    name: str
    rank: int = 0


class Range(NamedTuple):
    """The cut `low` ≤ `observable` ≤ `high` on legs of these `classes`. A limit of None is absent.

    Attributes:
        sees_decays: whether the classes include the products of a decay chain.
        absent_is_zero: whether the observable is 0 where its legs are absent. Otherwise the cut has no effect there.
    """

    key: str
    observable: str
    classes: tuple[ParticleClass, ...]
    low: Any
    high: Any
    sees_decays: bool
    absent_is_zero: bool = False

    @property
    def is_ranked(self) -> bool:
        return any(each.rank for each in self.classes)


@cache
def _parse_class(key: str, text: str) -> ParticleClass:
    if text in ("all", ANTIPARTICLE) or re.fullmatch("[1-9][0-9]{0,8}", text):
        return ParticleClass(text)
    if match := re.fullmatch(f"({'|'.join(_RANKED_CLASSES)})([1-9][0-9]?)?", text):
        return ParticleClass(match[1], int(match[2] or 0))
    suggestion = format_suggestion(text, [*_RANKED_CLASSES, "all", ANTIPARTICLE])
    raise CardError(f"Unknown particle class {text!r} in cuts.{key}.{suggestion}")


def parse_range(key: str, low: Any = None, high: Any = None, cut_decays: bool = False) -> Range:
    """Return the cut with a `key` such as "mass.jet_jet", or raise CardError if that key is invalid."""
    observable, _, names = key.partition(".")
    if observable not in OBSERVABLES:
        raise CardError(
            f"Unknown observable {observable!r} in cuts.{key}.{format_suggestion(observable, OBSERVABLES)}"
        )
    classes = tuple(_parse_class(key, name) for name in names.split("_"))
    is_pair, is_system = observable in PAIR_OBSERVABLES, observable in SYSTEM_OBSERVABLES
    if not is_system and len(classes) != 1 + is_pair:
        expected = "two particle classes, such as jet_lepton" if is_pair else "one particle class"
        raise CardError(f"cuts.{observable} takes {expected}, not {names!r}.")
    if any(each.name == ANTIPARTICLE for each in (classes[:1] if is_pair else classes)):
        raise CardError(f"In cuts.{key}, {ANTIPARTICLE!r} can only be the second class of a pair.")
    if is_pair and classes[0].rank and classes[0] == classes[1]:
        raise CardError(f"cuts.{key} names the same leg twice.")
    is_ranked = any(each.rank for each in classes)
    sees_decays = cut_decays or is_ranked or observable not in _SKIPPING_OBSERVABLES
    is_ranked_pt = observable == "pt" and is_ranked and classes[0].name != "heavy"
    return Range(
        key, observable, classes, low, high, sees_decays, is_ranked_pt or (is_system and not is_ranked)
    )


def conjoin_conditions(conditions: Iterable[Condition]) -> Condition:
    return reduce(operator.and_, conditions, True)


def disjoin_conditions(conditions: Iterable[Condition]) -> Condition:
    listed = list(conditions)
    return any(each is True for each in listed) or reduce(operator.or_, listed, False)


def count_members(members: Members) -> Any:
    return sum(1 * is_member for is_member in members.values())


@dataclass(frozen=True)
class LegSelector:
    """Selects the legs of particle classes.

    Attributes:
        get_mass: returns the mass of a leg.
        get_pt2: returns the squared pT of a leg in each event. Without it, a ranked class selects only the legs that it
            selects in every event.
    """

    legs: LegClasses
    max_jet_flavour: int
    get_mass: Callable[[int], Any]
    get_pt2: Callable[[int], Any] | None = None

    def _get_pdg(self, leg: int, column: int = 0) -> Any:
        assert self.legs.pdg is not None
        return self.legs.pdg[leg, column]

    def _is_member(self, name: str, leg: int) -> Condition:
        role = self.legs.roles[leg]
        if name.isdigit():
            return abs(self._get_pdg(leg)) == int(name)
        if name == "heavy":
            return role in ("heavy", *self.legs.massive_roles) and self.get_mass(leg) > _HEAVY_MASS
        if name in ("jet", "b") and role == "jet" and self.max_jet_flavour < BOTTOM:
            flavour = abs(self._get_pdg(leg))
            return ((flavour > self.max_jet_flavour) & (flavour <= BOTTOM)) ^ (name == "jet")
        return name in (role, "all")

    def select_class(self, name: str, sees_decays: bool = True) -> Members:
        """Return the legs of an unranked class."""
        final = (leg for leg in self.legs.list_final() if sees_decays or not self.legs.is_decay_product(leg))
        return {leg: is_member for leg in final if (is_member := self._is_member(name, leg)) is not False}

    def _select_ranked(self, particle_class: ParticleClass, sees_decays: bool) -> Members:
        members, rank, pt2 = (
            self.select_class(particle_class.name, sees_decays),
            particle_class.rank,
            self.get_pt2,
        )
        if not rank or rank > len(members):
            return {} if rank else members
        if pt2 is None:
            is_only = count_members(members) == 1 if rank == 1 else False
            return {leg: is_member & is_only for leg, is_member in members.items()}

        def count_harder(leg: int) -> Any:
            return count_members(
                {
                    other: is_member & (pt2(other) >= pt2(leg) if other < leg else pt2(other) > pt2(leg))
                    for other, is_member in members.items()
                    if other != leg
                }
            )

        return {leg: is_member & (count_harder(leg) == rank - 1) for leg, is_member in members.items()}

    def select_legs(self, cut: Range) -> Members:
        """Return the union of the classes of `cut`."""
        parts = [self._select_ranked(each, cut.sees_decays) for each in cut.classes]
        legs = sorted(set[int]().union(*parts))
        return {leg: disjoin_conditions(part[leg] for part in parts if leg in part) for leg in legs}

    def _is_antiparticle(self, a: int, b: int) -> Condition:
        if self.legs.roles[a] != self.legs.roles[b]:
            return False
        if self.legs.roles[a] == "lepton":
            return self.legs.dileptons[self.legs.lepton_pairs.index((a, b))]
        return self._get_pdg(a) == self._get_pdg(b, 1)

    def select_pair(self, cut: Range, a: int, b: int) -> Condition:
        """Whether the legs a < b are one from each of the two classes of `cut`."""
        first_class, second_class = cut.classes
        if self.get_pt2 is None and sorted(cut.classes) == [(first_class.name, 1), (first_class.name, 2)]:
            members = self.select_class(first_class.name)
            return a in members and b in members and members[a] & members[b] & (count_members(members) == 2)
        first, is_conjugate = (
            self._select_ranked(first_class, cut.sees_decays),
            second_class.name == ANTIPARTICLE,
        )
        second = self._select_ranked(ParticleClass("all") if is_conjugate else second_class, cut.sees_decays)
        orders = [first[i] & second[j] for i, j in ((a, b), (b, a)) if i in first and j in second]
        if not orders or (condition := not is_conjugate or self._is_antiparticle(a, b)) is False:
            return False
        return disjoin_conditions(orders) & condition

    def has_legs(self, cut: Range) -> Condition:
        """Whether each ranked class of `cut` has a leg, or without ranked classes, whether any class has one."""
        if not cut.is_ranked:
            return disjoin_conditions(self.select_legs(cut).values())
        return conjoin_conditions(
            count_members(self.select_class(name)) >= rank for name, rank in cut.classes
        )

    def is_subset(self, cut: Range, group: Sequence[int]) -> Condition:
        """Whether `cut` has legs, and in every event all of them are in `group`."""
        members = (self.select_class(name, cut.sees_decays) for name, _ in cut.classes)
        outside = (each for part in members for leg, each in part.items() if leg not in group)
        return self.has_legs(cut) & (disjoin_conditions(outside) ^ True)

    def is_superset(self, cut: Range, group: Sequence[int]) -> Condition:
        """Whether `cut` applies, and selects every leg in `group`."""
        members = self.select_legs(cut)
        return self.has_legs(cut) & conjoin_conditions(members.get(leg, False) for leg in group)
