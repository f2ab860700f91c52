"""Cuts on the final state. Momenta are `[legs, 4, n]` in the laboratory, with the incoming legs first."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial, reduce
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.particles import BOTTOM
from jaxdip.physics import kinematics as kin
from jaxdip.physics.legs import LegClasses as LegClasses
from jaxdip.physics.legs import Momenta as Momenta
from jaxdip.physics.legs import classify_legs as classify_legs
from jaxdip.physics.legs import compute_ht as compute_ht
from jaxdip.physics.legs import sum_momenta as sum_momenta
from jaxdip.physics.ranges import (
    LEG_OBSERVABLES,
    OBSERVABLES,
    PAIR_OBSERVABLES,
    Condition,
    LegSelector,
    Members,
    Range,
    count_members,
    parse_range,
)

type Threshold = float | Array
type Thresholds = Sequence[float] | np.ndarray | Array

_MAX_RAPIDITY = 1e3  # replaces an infinite limit
# A field of `Cuts`, the key of the equivalent range, and which of its limits the field holds.
_EQUIVALENT_RANGES = (
    ("jet_kt", "pt.jet", "low"),
    ("jet_y", "abs_rapidity.jet", "high"),
    ("jet_dr", "dr.jet_jet", "low"),
    ("lepton_pt", "pt.lepton", "low"),
    ("lepton_eta", "abs_rapidity.lepton", "high"),
    ("missing_pt", "total_pt.neutrino", "low"),
    ("dilepton_mass", "mass.lepton_antiparticle", "both"),
    ("photon_pt", "pt.photon", "low"),
    ("isolation_pt", "pt.photon", "low"),
    ("photon_eta", "abs_rapidity.photon", "high"),
    ("photon_dr", "dr.photon_jet", "low"),
    ("photon_dr", "dr.photon_lepton", "low"),
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cuts:
    """Thresholds in GeV, as pytree leaves. None disables a cut, and a cut on absent particles has no effect."""

    jet_pt: Thresholds | None = None  # hardest first; the last entry holds for all softer jets
    jet_y: Threshold | None = None
    jet_dr: Threshold | None = None  # in (y, φ)
    jet_kt: Threshold | None = (
        None  # on the minimum of pT and min(pTi, pTj) ΔR / D, as in Pythia's kT merging
    )
    jet_kt_radius: Threshold | None = None  # D; None is 1, as in Pythia
    durham_y: Threshold | None = None  # 2 min(Ei², Ej²)(1 - cos θ) / s, in the centre-of-mass frame
    lepton_pt: Threshold | None = None
    lepton_eta: Threshold | None = None
    missing_pt: Threshold | None = None
    dilepton_mass: Thresholds | None = None  # [low, high] for each opposite-sign, same-flavour pair
    ht: Thresholds | None = None  # [low, high]
    boson_pt: Thresholds | None = None  # [low, high] for the sum of the colourless final legs
    photon_pt: Threshold | None = None
    photon_eta: Threshold | None = None
    photon_dr: Threshold | None = None  # to jets and charged leptons
    ranges: dict[str, Thresholds] = field(default_factory=dict)  # [low, high] by keys such as "mass.jet_jet"
    isolation_radius: Threshold | None = None  # R0 of Frixione's photon isolation
    isolation_epsilon: Threshold | None = None  # None is 1
    isolation_exponent: Threshold | None = None  # None is 1
    isolation_pt: Threshold | None = None  # on every photon, also a decay product
    isolation_em: bool = field(default=True, metadata={"static": True})
    max_jet_flavour: int = field(default=BOTTOM, metadata={"static": True})
    cut_decays: bool = field(default=False, metadata={"static": True})

    @property
    def kt_radius(self) -> Threshold:
        return 1.0 if self.jet_kt_radius is None else self.jet_kt_radius

    def list_jet_pt_thresholds(self, jet_count: int, xp: ModuleType = jnp) -> list[Threshold]:
        """Return the pT threshold of `jet_pt` for each jet, hardest first."""
        listed = xp.atleast_1d(xp.asarray(0.0 if self.jet_pt is None else self.jet_pt, float))
        return [listed[min(rank, len(listed) - 1)] for rank in range(jet_count)]

    def widen_rapidities(self, shift: float) -> "Cuts":
        """Return cuts with `shift` added to each upper limit on |y|, which then holds in a frame boosted by it."""
        limits = {name: getattr(self, name) for name in ("jet_y", "lepton_eta", "photon_eta")}
        ranges = {
            key: jnp.array([0.0, window[1] + shift]) if key.startswith("abs_rapidity.") else window
            for key, window in self.ranges.items()
        }
        return replace(
            self, ranges=ranges, **{name: y + shift for name, y in limits.items() if y is not None}
        )

    def list_ranges(self, observables: Sequence[str] = OBSERVABLES) -> list[Range]:
        """Return the entries of `ranges`, and the other cuts that have the same form, for these `observables`."""
        result = []
        for name, key, limits in _EQUIVALENT_RANGES:
            if (value := getattr(self, name)) is not None and key.partition(".")[0] in observables:
                low, high = {"low": (value, None), "high": (None, value), "both": value}[limits]
                cut = parse_range(key, low, high, self.cut_decays)
                sees_decays = {"jet_kt": False, "isolation_pt": True}.get(name, cut.sees_decays)
                result.append(cut._replace(key=name, sees_decays=sees_decays, absent_is_zero=False))
        return result + [
            parse_range(key, window[0], window[1], self.cut_decays)
            for key, window in self.ranges.items()
            if key.partition(".")[0] in observables
        ]


# A cut is a list of inequalities (large, small, kind), each met where large ≥ small. The kind says whether the two
# sides are squared masses, squares of other quantities cut on, those quantities themselves, or already logarithmic.
type Inequality = tuple[ArrayLike, ArrayLike, str]


def sort_descending(values: list[Any], xp: ModuleType = jnp) -> list[Any]:
    """Sort elementwise with a sorting network, since XLA's sort is slow along a short axis."""
    values = list(values)
    for end in range(1, len(values)):
        for k in range(end, 0, -1):
            pair = values[k - 1], values[k]
            values[k - 1], values[k] = xp.maximum(*pair), xp.minimum(*pair)
    return values


def select_value(condition: Condition, value: Any, default: Any, xp: ModuleType = jnp) -> Any:
    """Return `value` where `condition` holds and `default` elsewhere, with no operation for a Python bool."""
    if isinstance(condition, bool):
        return value if condition else default
    return xp.where(condition, value, default)


def _restrict_inequality(applies: Condition, large: ArrayLike, small: ArrayLike, kind: str) -> Inequality:
    return select_value(applies, large, _MAX_RAPIDITY), select_value(applies, small, 0.0), kind


def _iter_limits(
    value: Any, kind: str, low: Any, high: Any, applies: Condition = True
) -> Iterator[Inequality]:
    """Yield the inequalities low ≤ quantity ≤ high. `value` is the quantity, or its square if `kind` says so."""
    power, maximum = (1, _MAX_RAPIDITY) if kind == "logarithm" else (2, kin.TINY**-0.25)
    if low is not None:
        yield _restrict_inequality(applies, value, jnp.minimum(low, maximum) ** power, kind)
    if high is not None:
        yield _restrict_inequality(applies, jnp.minimum(high, maximum) ** power, value, kind)


def _compute_massive_durham_y(p: Array, q: Array, beams: Array) -> Array:
    """Return 2 min(E²)(1 - cos θ) / s in the rest frame of `beams`, for momenta of any mass."""
    p, q = kin.boost_to_rest(p, beams), kin.boost_to_rest(q, beams)
    norm = jnp.sqrt(jnp.sum(p[1:] ** 2, 0) * jnp.sum(q[1:] ** 2, 0) + kin.TINY)
    return (
        2 * jnp.minimum(p[0], q[0]) ** 2 * (1 - jnp.sum(p[1:] * q[1:], 0) / norm) / kin.compute_mass2(beams)
    )


class _Events:
    """The observables of a batch of events, each traced once."""

    def __init__(self, cuts: Cuts, legs: LegClasses, momenta: Momenta) -> None:
        self.cuts, self.legs, self.momenta = cuts, legs, momenta
        self.get_pt2 = cache(lambda leg: kin.compute_pt2(momenta[leg]))
        self.get_rapidity = cache(self._compute_rapidity)
        self.get_azimuth = cache(lambda leg: kin.compute_azimuth(momenta[leg]))
        self.selector = LegSelector(
            legs, cuts.max_jet_flavour, lambda leg: kin.compute_mass(momenta[leg]), self.get_pt2
        )

    @property
    def beams(self) -> Array:
        return sum_momenta(self.momenta, range(self.legs.incoming))

    def _is_massless(self, leg: int) -> bool:
        return self.legs.roles[leg] not in ("heavy", *self.legs.massive_roles)

    def _compute_rapidity(self, leg: int) -> Array:
        return (kin.compute_massless_rapidity if self._is_massless(leg) else kin.compute_rapidity)(
            self.momenta[leg]
        )

    def compute_delta_r2(self, a: int, b: int) -> Array:
        delta_phi = kin.compute_delta_phi(self.get_azimuth(a), self.get_azimuth(b))
        return (self.get_rapidity(a) - self.get_rapidity(b)) ** 2 + delta_phi**2

    def evaluate_leg(self, observable: str, leg: int) -> tuple[Array, str]:
        """Return an observable of one leg, and the kind of its inequalities."""
        if observable == "pt":
            return self.get_pt2(leg), "square"
        if observable == "energy":
            return kin.dot(self.momenta[leg], self.beams) ** 2 / kin.compute_mass2(self.beams), "square"
        return jnp.abs(self.get_rapidity(leg)), "logarithm"

    def evaluate_pair(self, observable: str, a: int, b: int) -> tuple[Array, str]:
        p, q = self.momenta[a], self.momenta[b]
        if observable == "dr":
            return self.compute_delta_r2(a, b), "square"
        if observable == "mass":
            is_massless = self._is_massless(a) and self._is_massless(b)
            return jnp.maximum(2 * kin.dot(p, q) if is_massless else kin.compute_mass2(p + q), 0.0), "mass"
        if observable == "pair_pt":
            return kin.compute_pt2(p + q), "square"
        first, second = self.get_rapidity(a), self.get_rapidity(b)
        if observable == "delta_rapidity":
            return jnp.abs(first - second), "logarithm"
        return -jnp.sign(first * second) * jnp.minimum(jnp.abs(first), jnp.abs(second)), "logarithm"

    def evaluate_system(self, observable: str, members: Members) -> tuple[Array, str]:
        parts = [
            select_value(
                each if isinstance(each, bool) else jnp.reshape(each, (1, -1)), self.momenta[leg], 0.0
            )
            for leg, each in members.items()
            if each is not False
        ]
        if observable == "sum_pt":
            return reduce(jnp.add, map(kin.compute_pt, parts)) ** 2, "square"
        if observable == "total_pt":
            return kin.compute_pt2(reduce(jnp.add, parts)), "square"
        return jnp.maximum(kin.compute_mass2(reduce(jnp.add, parts)), 0.0), "mass"


def _iter_range_inequalities(events: _Events, cut: Range) -> Iterator[Inequality]:
    selector, observable, low = events.selector, cut.observable, cut.low
    if low is not None and observable in ("abs_rapidity", "delta_rapidity"):
        low = jnp.where(low > 0, low, -_MAX_RAPIDITY)  # an absolute value has no boundary at 0
    iter_limits = partial(_iter_limits, low=low, high=cut.high)
    if observable in LEG_OBSERVABLES:
        for leg, applies in selector.select_legs(cut).items():
            yield from iter_limits(*events.evaluate_leg(observable, leg), applies=applies)
    elif observable in PAIR_OBSERVABLES:
        for pair in itertools.combinations(events.legs.list_final(), 2):
            if (applies := selector.select_pair(cut, *pair)) is not False:
                yield from iter_limits(*events.evaluate_pair(observable, *pair), applies=applies)
    elif (members := selector.select_legs(cut)) and (has_legs := selector.has_legs(cut)) is not False:
        yield from iter_limits(*events.evaluate_system(observable, members), applies=has_legs)
    if cut.absent_is_zero and (is_absent := selector.has_legs(cut) ^ True) is not False:
        yield from _iter_limits(0.0, "square", low, None, is_absent)


def _iter_jet_inequalities(events: _Events) -> Iterator[Inequality]:
    cuts, momenta = events.cuts, events.momenta
    jets = events.selector.select_class("jet", cuts.cut_decays)
    if cuts.jet_pt is not None:
        pt2, applies = (
            [select_value(each, events.get_pt2(leg), 0.0) for leg, each in jets.items()],
            [*jets.values()],
        )
        if jnp.size(jnp.asarray(cuts.jet_pt)) > 1:
            pt2, applies = sort_descending(pt2), [rank < count_members(jets) for rank in range(len(jets))]
        for value, low, each in zip(pt2, cuts.list_jet_pt_thresholds(len(jets)), applies, strict=True):
            yield from _iter_limits(value, "square", low, None, each)
    for a, b in itertools.combinations(jets, 2):
        p, q, restrict = momenta[a], momenta[b], partial(_restrict_inequality, jets[a] & jets[b])
        if cuts.jet_kt is not None and not any(map(events.legs.is_decay_product, (a, b))):
            min_pt2 = jnp.minimum(events.get_pt2(a), events.get_pt2(b))
            yield restrict(
                min_pt2 * events.compute_delta_r2(a, b), (cuts.jet_kt * cuts.kt_radius) ** 2, "square"
            )
        if cuts.durham_y is not None and "jet" in events.legs.massive_roles:
            yield restrict(_compute_massive_durham_y(p, q, events.beams), cuts.durham_y, "plain")
        elif cuts.durham_y is not None:
            energies = kin.dot(p, events.beams), kin.dot(q, events.beams)
            scale = jnp.maximum(*energies) * kin.compute_mass2(events.beams)
            yield restrict(2 * kin.dot(p, q) * jnp.minimum(*energies), cuts.durham_y * scale, "plain")


def _iter_cone_inequalities(events: _Events, photon: int, others: Members) -> Iterator[Inequality]:
    """Yield Frixione's condition on `photon` for the cone that ends at each of `others`."""
    cuts, radius = events.cuts, events.cuts.isolation_radius
    assert radius is not None
    epsilon, exponent = (
        1.0 if each is None else each for each in (cuts.isolation_epsilon, cuts.isolation_exponent)
    )
    distances = {leg: kin.compute_safe_sqrt(events.compute_delta_r2(photon, leg)) for leg in others}
    for leg, distance in distances.items():
        cone_pt = sum(
            jnp.where(others[other] & (each <= distance), kin.compute_pt(events.momenta[other]), 0.0)
            for other, each in distances.items()
        )
        profile = (jnp.sin(jnp.minimum(distance, radius) / 2) / jnp.sin(radius / 2)) ** 2
        allowed_pt = (
            epsilon * kin.compute_pt(events.momenta[photon]) * jnp.maximum(profile, kin.TINY) ** exponent
        )
        # The leg passes if it is outside the cone or its cone is soft enough, so the larger ratio is the margin.
        ratio = jnp.maximum(distance / radius, allowed_pt / jnp.maximum(cone_pt, kin.TINY))
        yield _restrict_inequality(others[leg], ratio, 1.0, "plain")


def _iter_inequalities(
    cuts: Cuts, legs: LegClasses, momenta: Momenta, model: ParameterPoint | None
) -> Iterator[Inequality]:
    events = _Events(cuts, legs, momenta)
    yield from _iter_jet_inequalities(events)
    for cut in cuts.list_ranges():
        yield from _iter_range_inequalities(events, cut)
    if cuts.boson_pt is not None and legs.colourless:
        yield from _iter_limits(
            kin.compute_pt2(sum_momenta(momenta, legs.colourless)), "square", *cuts.boson_pt
        )
    if cuts.ht is not None:
        yield from _iter_limits(compute_ht(momenta, legs) ** 2, "square", *cuts.ht)
    for photon in legs.list_final("photon") if cuts.isolation_radius is not None else ():
        yield from _iter_cone_inequalities(events, photon, events.selector.select_class("jet"))
        if cuts.isolation_em:
            others = {leg: True for leg in legs.list_final("lepton", "photon") if leg != photon}
            yield from _iter_cone_inequalities(events, photon, others)
    for mask in legs.resonances:
        if model is None:
            raise TypeError("The mass windows of a decay chain need the argument `model`.")
        centre, half_width = legs.compute_mass_window(mask, model)
        yield (
            half_width,
            jnp.abs(kin.compute_mass(sum_momenta(momenta, legs.list_masked(mask))) - centre),
            "plain",
        )


def apply_cuts(
    cuts: Cuts, legs: LegClasses, momenta: Momenta, model: ParameterPoint | None = None
) -> Bool[Array, " n"]:
    """Return whether each event passes every cut. A decay chain needs `model` for its mass windows."""
    inside = jnp.ones(momenta.shape[2:], bool)
    for large, small, _ in _iter_inequalities(cuts, legs, momenta, model):
        inside &= jnp.greater_equal(large, small)
    return inside


def compute_margins(
    cuts: Cuts,
    legs: LegClasses,
    momenta: Momenta,
    model: ParameterPoint | None = None,
    mass_factor: float = 1.0,
) -> Float[Array, "boundaries n"]:
    """Return the signed distance to each boundary, positive inside: ln(value / threshold), or y_max - |y|.

    A threshold of zero or infinity gives a large, finite margin that does not depend on it. `mass_factor` multiplies
    the margins of the cuts on invariant masses.
    """
    rows, factors = [jnp.zeros((0, *momenta.shape[2:]))], {"square": 0.5, "mass": mass_factor / 2}
    for large, small, kind in _iter_inequalities(cuts, legs, momenta, model):
        if kind == "logarithm":
            margin = jnp.subtract(large, small)
        else:
            # The floors differ, so that a value of zero lies well inside a threshold of zero.
            margin = jnp.log(jnp.maximum(large, kin.TINY)) - jnp.log(jnp.maximum(small, kin.TINY**2))
        rows.append(jnp.broadcast_to(factors.get(kind, 1.0) * margin, (1, *momenta.shape[2:])))
    return jnp.concatenate(rows)
