"""The phase space of a decay chain, as a product over its stages: the production and each decay.

    dΦₙ = dΦ(production) ∏ dm² / 2π dΦ(decay)

The resonances' masses are sampled first. Each stage then has the maps of a subprocess without decays, with those masses
at each point. A decay is mapped in the helicity frame of its parent.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxdip.models.parameters import ParameterPoint
from jaxdip.phasespace import frames
from jaxdip.phasespace.channels.topologies import Stage, list_set_bits
from jaxdip.phasespace.densities import ResonanceDensity
from jaxdip.phasespace.stable import PhaseSpace, PhaseSpacePoint
from jaxdip.phasespace.stage_bounds import StageContext
from jaxdip.phasespace.tables import Table, gather_rows
from jaxdip.physics import kinematics as kin
from jaxdip.physics.bounds import CutBounds
from jaxdip.physics.cuts import Cuts, LegClasses, Momenta, sum_momenta
from jaxdip.processes.subprocesses import Subprocess

_MIN_MASS = 1e-3  # GeV; keeps the boost to a resonance's rest frame finite


def _compute_min_masses(
    stage_masks: Sequence[Sequence[int]], leg_masses: Any, window_minima: dict[int, Any], xp: Any = jnp
) -> dict[int, Any]:
    """Return the minimum mass of each leg and each resonance, by its mask."""
    minima = {1 << leg: mass for leg, mass in enumerate(leg_masses)}
    for _, *products in reversed(stage_masks[1:]):
        threshold = sum(minima[mask] for mask in products) + _MIN_MASS
        minima[sum(products)] = xp.maximum(threshold, window_minima[sum(products)])
    return minima


def list_map_stages(subprocess: Subprocess, model: ParameterPoint) -> list[Stage]:
    """Return the stages of a chain in the order of `Subprocess.list_stages`, each with its decaying legs marked."""
    stages, cutoff = subprocess.list_stages(), subprocess.breit_wigner_cutoff
    minima = _compute_min_masses(
        [masks for _, masks in stages],
        [float(model.mass(pdg)) for pdg in subprocess.pdg],
        {mask: float(model.mass(pdg) - cutoff * model.width(pdg)) for mask, pdg, _ in subprocess.resonances},
        np,
    )
    return [
        Stage(
            **{each.name: getattr(stage, each.name) for each in fields(stage)},
            min_masses=tuple(
                (leg, float(minima[mask]))
                for leg, mask in enumerate(masks)
                if leg >= stage.incoming and mask.bit_count() > 1
            ),
        )
        for stage, masks in stages
    ]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ChainSpace:
    """The maps of a decay chain, with the interface of `PhaseSpace`. A channel selects one channel of each stage.

    The maps cover only the masses inside each resonance's window.

    Attributes:
        legs: the roles of the chain's legs in the cuts.
        stages: the maps of the production and of each decay, parents first.
        mass_indices: each leg's index into `Model.mass_table`.
        resonance_indices: that index for the parent of each decay.
        breit_wigner_cutoff: the half-width of a mass window, in units of the resonance's width.
        stage_masks: for each stage, the mask of the chain's legs behind each of its legs.
    """

    legs: LegClasses
    stages: tuple[PhaseSpace, ...]
    mass_indices: Int[Table, " legs"]
    resonance_indices: Int[Table, " decays"]
    breit_wigner_cutoff: Float[Table, ""]
    stage_masks: tuple[tuple[int, ...], ...] = field(metadata={"static": True})

    @property
    def hadronic(self) -> bool:
        return self.stages[0].hadronic

    @property
    def energy(self) -> Float[Table, ""]:
        return self.stages[0].energy

    @property
    def dim(self) -> int:
        return len(self.stages) - 1 - self._has_fixed_mass + sum(stage.dim for stage in self.stages)

    @property
    def channels(self) -> int:
        return math.prod(stage.channels for stage in self.stages)

    @property
    def active(self) -> Bool[Table, " channels"]:
        """A mask of the channels that are not padding."""
        return reduce(lambda a, b: (a[:, None] & b[None]).ravel(), (stage.active for stage in self.stages))

    @property
    def _has_fixed_mass(self) -> bool:
        """Whether lepton beams annihilate into one resonance, whose mass is then the collision energy."""
        return not self.hadronic and len(self._product_masks[0]) == 1

    @cached_property
    def _product_masks(self) -> list[tuple[int, ...]]:
        return [self.stage_masks[0][self.legs.incoming :], *(masks[1:] for masks in self.stage_masks[1:])]

    @cached_property
    def _resonance_masks(self) -> list[int]:
        return [sum(masks) for masks in self._product_masks[1:]]

    def _build_cut_bounds(self, model: ParameterPoint, cuts: Cuts) -> CutBounds:
        limits = self.stages[0].build_cut_bounds(model, cuts)
        return replace(limits, legs=self.legs, mass_indices=tuple(jnp.asarray(self.mass_indices)))

    def _map_masses(
        self, values: Sequence[Array], index: Array, limits: CutBounds, *, invert: bool
    ) -> tuple[dict[int, Array], list[Array], Array]:
        """Return the resonances' masses by their masks, their u, and ∏ dm² / (2π du).

        `values` holds u, or m² if `invert`, for each of `_resonance_masks` whose mass is not fixed.
        """
        masks, ones = self._resonance_masks, jnp.ones(index.shape)
        leg_masses = list(limits.masses[self.mass_indices])
        poles, widths = (
            dict(zip(masks, table[self.resonance_indices], strict=True))
            for table in (limits.masses, limits.widths)
        )
        window_minima, maxima = {}, {}
        for mask in masks:
            low, high = limits.compute_mass_range(*list_set_bits(mask))
            window_minima[mask] = jnp.maximum(low, poles[mask] - self.breit_wigner_cutoff * widths[mask])
            maxima[mask] = jnp.minimum(high, poles[mask] + self.breit_wigner_cutoff * widths[mask])
        minima = _compute_min_masses(self.stage_masks, leg_masses, window_minima)
        inputs = dict(zip(masks[self._has_fixed_mass :], values, strict=True))
        masses: dict[int, Array] = {}
        coordinates, jacobian = {}, ones
        for k, (products, channel) in enumerate(
            zip(self._product_masks, self._split_index(index), strict=True)
        ):
            if not (pending := [mask for mask in products if mask in poles]):
                continue
            is_closed = gather_rows(self.stages[k].find_closed_channels(limits.model, limits.cuts), channel)
            available = masses[sum(products)] if k else limits.energy * ones
            available -= sum(minima[mask] for mask in products if mask not in poles)
            while pending:
                mask = pending.pop(0)
                low, pole = minima[mask], poles[mask]
                high = jnp.minimum(maxima[mask], available - sum(minima[each] for each in pending))
                is_open = high > low
                if mask not in inputs:
                    masses[mask], jacobian = available, jnp.where(is_open & (high >= available), ones, 0.0)
                    continue
                width = pole * jnp.where(widths[mask] > 0, widths[mask], pole)
                # Where the stage's resonances cannot all be on shell, about 40% of the points lie below the peak.
                needs_tail = is_closed | bool(pending) & (
                    pole + sum(poles[each] for each in pending) > available
                )
                density = ResonanceDensity(
                    low**2 * ones,
                    jnp.where(is_open, high, 1.001 * low) ** 2,
                    power_law_pole=-(pole**2),
                    transition=jnp.where(needs_tail, pole**2 - pole * jnp.sqrt(width / 3), 0.0),
                    pole=pole**2,
                    width=width,
                )
                coordinates[mask] = density.map_to_unit(inputs[mask]) if invert else inputs[mask]
                s, slope = density.map_from_unit(jnp.clip(coordinates[mask], 0, 1))
                masses[mask], jacobian = jax.lax.optimization_barrier(
                    (jnp.sqrt(s), jacobian * jnp.where(is_open, slope / (2 * jnp.pi), 0.0))
                )
                available -= masses[mask]
        return masses, [coordinates[mask] for mask in inputs], jacobian

    def _split_index(self, index: Array) -> tuple[Array, ...]:
        """Return the channel of each stage."""
        return jnp.unravel_index(index, [stage.channels for stage in self.stages])

    def _iter_stages(
        self, index: Array, masses: dict[int, Array], limits: CutBounds
    ) -> Iterator[tuple[PhaseSpace, Array, StageContext]]:
        """Yield each stage with its own channel index and its context."""
        channels = self._split_index(index)
        for k, (stage, products) in enumerate(zip(self.stages, self._product_masks, strict=True)):
            incoming = [masses[sum(products)]] if k else [None] * self.legs.incoming
            chain_legs = [None if mask in masses else mask.bit_length() - 1 for mask in products]
            context = StageContext(
                limits, (*[None] * len(incoming), *chain_legs), (*incoming, *map(masses.get, products))
            )
            yield stage, channels[k], context

    def _is_at_rest(self, mask: int) -> bool:
        """Whether the resonance `mask` is the only product of the production."""
        return self._product_masks[0] == (mask,)

    def _join_stages(self, stage_momenta: Sequence[Momenta], masses: dict[int, Array]) -> Momenta:
        """Return the chain's momenta, from the production's in the laboratory and each decay's in its rest frame."""
        beams, products = jnp.split(stage_momenta[0], [self.legs.incoming])
        exp_y = frames.compute_exp_rapidity(beams.sum(0))
        stage_products = [
            frames.boost_along_z(products, 1 / exp_y),
            *(each[1:] for each in stage_momenta[1:]),
        ]
        descendants: dict[int, Momenta] = {}
        for masks, momenta in zip(self._product_masks[::-1], stage_products[::-1], strict=True):
            parts = []
            for mask, momentum in zip(masks, momenta, strict=True):
                if mask not in masses:
                    parts.append(momentum[None])
                elif self._is_at_rest(mask):
                    parts.append(descendants[mask])
                else:
                    parts.append(frames.from_helicity_frame(descendants[mask], momentum, masses[mask]))
            descendants[sum(masks)] = jax.lax.optimization_barrier(jnp.concatenate(parts))
        return jnp.concatenate([beams, frames.boost_along_z(descendants[sum(self._product_masks[0])], exp_y)])

    def _split_stages(self, momenta: Momenta, masses: dict[int, Array]) -> list[Momenta]:
        """Invert `_join_stages`."""
        exp_y = frames.compute_exp_rapidity(momenta[: self.legs.incoming].sum(0))
        events = {sum(self._product_masks[0]): frames.boost_along_z(momenta, 1 / exp_y)}
        result = [jnp.stack([sum_momenta(momenta, list_set_bits(mask)) for mask in self.stage_masks[0]])]
        for index, masks in enumerate(self._product_masks):
            event = events[sum(masks)]
            products = jnp.stack([sum_momenta(event, list_set_bits(mask)) for mask in masks])
            if index:
                result.append(jnp.concatenate([products.sum(0, keepdims=True), products]))
            for mask, momentum in zip(masks, products, strict=True):
                if mask in masses and not self._is_at_rest(mask):
                    events[mask] = frames.to_helicity_frame(event, momentum, masses[mask])
        return result

    def _compute_masses(self, momenta: Momenta) -> dict[int, Array]:
        return {
            mask: kin.compute_mass(sum_momenta(momenta, list_set_bits(mask)))
            for mask in self._resonance_masks
        }

    @jax.numpy_rank_promotion("allow")  # a stage's masses have the shape [n] where they are otherwise scalars
    def _map_stages(
        self, u: Array, index: Array, model: ParameterPoint, cuts: Cuts, *, with_fraction: bool
    ) -> PhaseSpacePoint:
        limits, dims = self._build_cut_bounds(model, cuts), [stage.dim for stage in self.stages]
        u_masses, *u_stages = jnp.split(u, list(itertools.accumulate([self.dim - sum(dims), *dims[:-1]])))
        masses, _, weight = self._map_masses(list(u_masses), index, limits, invert=False)
        points = [
            (stage if with_fraction else stage.map_forward)(u_stage, channel, model, cuts, context)
            for u_stage, (stage, channel, context) in zip(
                u_stages, self._iter_stages(index, masses, limits), strict=True
            )
        ]
        points = jax.lax.optimization_barrier(points)
        for point in points:
            weight = jnp.where((weight > 0) & (point.weight > 0), weight * point.weight, 0.0)
        momenta = self._join_stages([point.momenta for point in points], masses)
        return points[0]._replace(momenta=momenta, weight=weight)

    def map_forward(
        self, u: Float[Array, "dim n"], index: Int[Array, " n"], model: ParameterPoint, cuts: Cuts
    ) -> PhaseSpacePoint:
        """Apply the map of the channel `index`. The weight is its Jacobian, without its fraction."""
        return self._map_stages(u, index, model, cuts, with_fraction=False)

    def __call__(
        self, u: Float[Array, "dim n"], index: Int[Array, " n"], model: ParameterPoint, cuts: Cuts
    ) -> PhaseSpacePoint:
        """Apply the map of the channel `index`. The weight is its Jacobian times its fraction."""
        return self._map_stages(u, index, model, cuts, with_fraction=True)

    @jax.numpy_rank_promotion("allow")
    def compute_fraction(
        self, momenta: Momenta, index: Int[Array, " n"], model: ParameterPoint, cuts: Cuts
    ) -> Array:
        """Return the product of the stages' fractions in their partitions of unity."""
        masses = self._compute_masses(momenta)
        stages = self._iter_stages(index, masses, self._build_cut_bounds(model, cuts))
        fractions = (
            stage.compute_fraction(each, channel, model, cuts, context)
            for each, (stage, channel, context) in zip(
                self._split_stages(momenta, masses), stages, strict=True
            )
        )
        return reduce(jnp.multiply, fractions)

    @jax.numpy_rank_promotion("allow")
    def map_inverse(
        self, momenta: Momenta, index: Int[Array, " n"], model: ParameterPoint, cuts: Cuts
    ) -> Array:
        """Return the u that the channel `index` maps to `momenta`, which must pass the cuts and the mass windows."""
        masses, limits = self._compute_masses(momenta), self._build_cut_bounds(model, cuts)
        squares = [mass**2 for mass in masses.values()][self._has_fixed_mass :]
        _, u_masses, _ = self._map_masses(squares, index, limits, invert=True)
        u_stages = (
            stage.map_inverse(each, channel, model, cuts, context)
            for each, (stage, channel, context) in zip(
                self._split_stages(momenta, masses), self._iter_stages(index, masses, limits), strict=True
            )
            if stage.dim
        )
        return jnp.concatenate([*(each[None] for each in u_masses), *u_stages])
