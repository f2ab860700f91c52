"""Kinematic bounds that the cuts imply. The phase-space maps may omit only the regions beyond them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from types import ModuleType
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdip.models.parameters import ParameterPoint
from jaxdip.physics.cuts import Cuts, LegClasses, Threshold, Thresholds, select_value, sort_descending
from jaxdip.physics.ranges import Condition, LegSelector, Members, Range, count_members

UNBOUNDED = 1e9  # GeV; replaces an infinite upper limit, so that derivatives stay finite
MAX_RAPIDITY = 50.0  # replaces an infinite upper limit on |y|


def get_window_limits(thresholds: Thresholds | None, xp: ModuleType = jnp) -> tuple[Any, Any]:
    """Return the finite limits (low, high) of a window cut, which may be unset."""
    low, high = xp.clip(
        xp.asarray((0.0, UNBOUNDED) if thresholds is None else thresholds, float), max=UNBOUNDED
    )
    return low, high


@dataclass(frozen=True)
class CutBounds:
    """The bounds of one subprocess, as scalar arrays in powers of GeV.

    Attributes:
        mass_indices: each leg's index into `Model.mass_table`. It is traced where it differs between subprocesses.
        energy: the collision energy of the beams, or the mass of the decaying particle.
        xp: `jax.numpy` for traced, differentiable bounds, or `numpy` for checks on the host.
    """

    cuts: Cuts
    legs: LegClasses
    model: ParameterPoint
    mass_indices: tuple[int | Array, ...]
    energy: Any
    hadronic: bool
    xp: ModuleType = jnp

    @property
    def masses(self) -> Array:
        return self.model.tabulate_masses()

    @property
    def widths(self) -> Array:
        return self.model.tabulate_widths()

    def _resolve_threshold(self, threshold: Threshold | None) -> Any:
        return self.xp.asarray(0.0 if threshold is None else threshold, float)

    def can_be_massive(self, leg: int) -> bool:
        """Whether the leg has a mass in any subprocess that shares these bounds. The result is never traced."""
        return not isinstance(index := self.mass_indices[leg], int) or index > 0

    def get_mass(self, leg: int) -> Any:
        if not isinstance(index := self.mass_indices[leg], int):
            return self.masses[index]
        return self.xp.asarray(self.model.mass(self.model.model.mass_table[index]), float)

    @property
    def selector(self) -> LegSelector:
        return LegSelector(self.legs, self.cuts.max_jet_flavour, self.get_mass)

    def list_ranges(self, *observables: str) -> list[Range]:
        """Return the cuts on these observables."""
        return self.cuts.list_ranges(observables)

    def _combine_limits(self, limits: Iterable[tuple[Condition, Any]], default: float = 0.0) -> Any:
        """Return the tightest of the limits that apply: the largest, or the smallest if `default` is positive."""
        values = [
            select_value(applies, limit, default, self.xp)
            for applies, limit in limits
            if limit is not None and applies is not False
        ]
        return reduce(
            self.xp.minimum if default else self.xp.maximum, values, self._resolve_threshold(default)
        )

    def _iter_ranked_pts(self) -> Iterator[tuple[Members, int, Any]]:
        """Yield (members, rank, pT) for each cut that requires this pT of that many members, or of all if fewer."""
        if self.cuts.jet_pt is not None:
            jets = self.selector.select_class("jet", self.cuts.cut_decays)
            for rank, pt in enumerate(self.cuts.list_jet_pt_thresholds(len(jets), self.xp), 1):
                yield jets, rank, select_value(rank <= count_members(jets), pt, 0.0, self.xp)
        for cut in self.list_ranges("pt"):
            if cut.is_ranked:
                (name, rank), applies = cut.classes[0], self.selector.has_legs(cut)
                yield self.selector.select_class(name), rank, select_value(applies, cut.low, 0.0, self.xp)

    @property
    def jet_pts(self) -> list[Any]:
        """The minimum pT of each leg with the role "jet", hardest first."""
        jets = self.legs.list_final("jet")
        ranked = [(rank, pt) for members, rank, pt in self._iter_ranked_pts() if {*members} <= {*jets}]
        return [
            self._combine_limits([(True, leg_pt), *((rank > index, pt) for rank, pt in ranked)])
            for index, leg_pt in enumerate(sort_descending(list(map(self.compute_min_pt, jets)), self.xp))
        ]

    def _iter_system_cuts(self, observable: str, group: Sequence[int]) -> Iterator[tuple[Condition, Range]]:
        """Yield each cut on `observable`, and whether its system consists of the legs in `group`."""
        for cut in self.list_ranges(observable):
            yield self.selector.is_subset(cut, group) & self.selector.is_superset(cut, group), cut

    def _iter_leg_cuts(self, observable: str, leg: int) -> Iterator[tuple[Condition, Range]]:
        return ((self.selector.select_legs(cut).get(leg, False), cut) for cut in self.list_ranges(observable))

    def _iter_pair_cuts(self, observable: str, a: int, b: int) -> Iterator[tuple[Condition, Range]]:
        return ((self.selector.select_pair(cut, a, b), cut) for cut in self.list_ranges(observable))

    def compute_min_pt(self, *group: int) -> Any:
        """Return the minimum pT of the sum of the legs in `group`, which is in ascending order."""
        cuts, limits = list(self._iter_system_cuts("total_pt", group)), []
        if len(group) == 1:
            cuts += [*self._iter_leg_cuts("pt", *group), *self._iter_system_cuts("sum_pt", group)]
            limits += [
                (members[group[0]] & (rank >= count_members(members)), pt)
                for members, rank, pt in self._iter_ranked_pts()
                if group[0] in members
            ]
        if len(group) == 2:
            cuts += self._iter_pair_cuts("pair_pt", *group)
        if group == self.legs.colourless:
            limits.append((True, get_window_limits(self.cuts.boson_pt, self.xp)[0]))
        return self._combine_limits([*limits, *((applies, cut.low) for applies, cut in cuts)])

    def compute_min_scalar_pt(self, *group: int) -> Any:
        """Return a lower limit on the scalar sum of the pT of the legs in `group`."""
        limits = [(True, sum(map(self.compute_min_pt, group)))]
        limits += [
            (self.selector.is_subset(cut, group), cut.low) for cut in self.list_ranges("sum_pt", "total_pt")
        ]
        for members, rank, pt in self._iter_ranked_pts():
            outside = count_members({leg: each for leg, each in members.items() if leg not in group})
            limits.append((outside < rank, pt))
        return self._combine_limits(limits)

    def compute_min_energy(self, leg: int) -> Any:
        """Return the lower limit of `cuts.energy` on a leg."""
        return self._combine_limits((applies, cut.low) for applies, cut in self._iter_leg_cuts("energy", leg))

    @property
    def ht_window(self) -> Thresholds | None:
        """The limits on HT that `cuts.ht` and the cuts on scalar sums imply, or None without such cuts."""
        summed = self.legs.list_final("jet", "photon", "heavy")
        if not (cuts := self.list_ranges("sum_pt")):
            return self.cuts.ht
        low, high = get_window_limits(self.cuts.ht, self.xp)
        limits = [(self.selector.is_subset(cut, summed), cut.low) for cut in cuts]
        return self.xp.stack([self._combine_limits([(True, low), *limits]), high])

    def get_max_rapidity(self, leg: int) -> Threshold | None:
        """Return the maximum |y| of a leg, or None if no cut can limit it. It is `MAX_RAPIDITY` if none does."""
        limits = [
            (each, cut.high) for each, cut in self._iter_leg_cuts("abs_rapidity", leg) if each is not False
        ]
        return self._combine_limits(limits, MAX_RAPIDITY) if limits else None

    def compute_min_distance(self, a: int, b: int) -> Any:
        """Return the minimum ΔR of the legs a < b."""
        return self._combine_limits(
            (applies, factor * cut.low)
            for observable, factor in (("dr", 1), ("delta_rapidity", 1), ("opposite_rapidity", 2))
            for applies, cut in self._iter_pair_cuts(observable, a, b)
        )

    def compute_mass_range(self, *group: int) -> tuple[Any, Any]:
        """Return the limits that mass cuts and resonance windows set on the mass of the legs in `group`, ascending."""
        exact = list(self._iter_system_cuts("total_mass", group))
        if len(group) == 2:
            exact += self._iter_pair_cuts("mass", *group)
        lows, highs = [(each, cut.low) for each, cut in exact], [(each, cut.high) for each, cut in exact]
        for cut in self.list_ranges("total_mass"):
            lows.append((self.selector.is_subset(cut, group), cut.low))
            highs.append((self.selector.is_superset(cut, group), cut.high))
        if len(group) == len(self.legs.list_final()):
            lows += [(self.selector.has_legs(cut), cut.low) for cut in self.list_ranges("sum_pt")]
        if (mask := sum(1 << leg for leg in group)) in self.legs.resonances:
            mass, half_width = self.legs.compute_mass_window(mask, self.model)
            lows.append((True, mass - half_width))
            highs.append((True, mass + half_width))
        return self._combine_limits(lows), self._combine_limits(highs, UNBOUNDED)

    def is_jet_pair(self, a: int, b: int, sees_decays: bool) -> Condition:
        jets = self.selector.select_class("jet", sees_decays)
        return a in jets and b in jets and jets[a] & jets[b]

    def compute_pair_range(self, a: int, b: int) -> tuple[Any, Any]:
        """Return the minimum and maximum of 2 pa·pb, for the legs a < b."""
        cuts, xp, mass_a, mass_b = self.cuts, self.xp, self.get_mass(a), self.get_mass(b)
        low, high = (limit**2 - mass_a**2 - mass_b**2 for limit in self.compute_mass_range(a, b))
        # 2 pa·pb ≥ 2 ma mb + 2 pTa pTb (cosh Δy - cos Δφ). At fixed ΔR it is smallest for Δy = 0.
        angular_factor = 2 * (1 - xp.cos(xp.minimum(self.compute_min_distance(a, b), xp.pi)))
        minimum = 2 * mass_a * mass_b + self.compute_min_pt(a) * self.compute_min_pt(b) * angular_factor
        limits = [(True, minimum), (True, low)]
        if cuts.jet_kt is not None:
            limits.append((self.is_jet_pair(a, b, False), (cuts.jet_kt * cuts.kt_radius * 2 / xp.pi) ** 2))
        if cuts.durham_y is not None and not self.hadronic:
            # With a mass, pa·pb can be as small as Ea Eb (1 - cos θ) / 2.
            factor = 0.5 if self.can_be_massive(a) or self.can_be_massive(b) else 1.0
            limits.append((self.is_jet_pair(a, b, cuts.cut_decays), factor * cuts.durham_y * self.energy**2))
        return self._combine_limits(limits), high
