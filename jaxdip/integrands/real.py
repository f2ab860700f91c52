"""The real emission minus its Catani-Seymour dipoles (hep-ph/9605323), as an integrand for testing samplers.

It is only one term of an NLO cross section: the Born, the virtual correction and the integrated dipoles are missing.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from jaxdip.amplitudes.amplitude import Amplitude
from jaxdip.amplitudes.correlations import PolarisedAmplitude, compute_colour_correlation
from jaxdip.config.card import CardSource, read_card
from jaxdip.config.parameters import Parameters
from jaxdip.config.run_config import RunConfig, resolve_config
from jaxdip.dipoles.dipoles import evaluate_dipoles_at_point
from jaxdip.dipoles.enumeration import Dipole, enumerate_dipoles
from jaxdip.dipoles.spin import compute_spin_correlation
from jaxdip.errors import CardError, ProcessError, SamplingError
from jaxdip.integrands.evaluator import get_exact_batch_size, get_trial_batch_size, map_batches
from jaxdip.integrands.weights import (
    compute_flux,
    compute_luminosity,
    compute_scale_factors,
    count_parton_pairs,
)
from jaxdip.models.model import Model
from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.particles import GLUON
from jaxdip.phasespace.space import PhaseSpace, build_phase_spaces
from jaxdip.physics import kinematics as kin
from jaxdip.physics.cuts import Cuts, LegClasses, apply_cuts, classify_legs
from jaxdip.processes.spec import Filters
from jaxdip.processes.subprocesses import Subprocess, subprocesses

_JET_CUT_NAMES = ("jet_pt", "jet_y", "jet_dr")


class _DipoleKernels(NamedTuple):
    """The dipoles of all subprocesses, without their colour factors and Born matrix elements."""

    spin_averaged: Float[Any, "dipoles n"]
    azimuthal: Float[Any, "dipoles n"]  # the coefficient of the spin correlation
    polarisation: Float[
        Any, "dipoles 4 n"
    ]  # the vector that the emitter gluon's Lorentz indices contract with
    born_momenta: Float[Any, "dipoles legs 4 n"]


@partial(jax.jit, static_argnames="dipoles")
def _evaluate_kernels(
    dipoles: tuple[Dipole, ...], model: ParameterPoint, momenta: Array, is_quark: Bool[Array, "legs n"]
) -> _DipoleKernels:
    def evaluate_point(p: Array, is_quark: Array) -> _DipoleKernels:
        values, correlations = (
            evaluate_dipoles_at_point(dipoles, 2, is_quark, jnp.zeros(len(p)), model.alpha_s, p),
            [],
        )
        for dipole, mapping, fraction in zip(dipoles, values.mapping, values.fraction, strict=True):
            quarks = is_quark[dipole.emitter], is_quark[dipole.emitted]
            correlations.append(
                compute_spin_correlation(dipole.kind, p[np.array(dipole.legs)], quarks, mapping, fraction)
            )
        azimuthal, polarisation = map(jnp.stack, zip(*correlations, strict=True))
        return _DipoleKernels(values.value, 8 * jnp.pi * model.alpha_s * azimuthal, polarisation, values.born)

    return jax.vmap(evaluate_point, -1, -1)(momenta, is_quark)


def _apply_jet_cuts(cuts: Cuts, legs: LegClasses, momenta: Array, jet_count: int) -> Bool[Array, " n"]:
    """Return which events pass the cuts and have `jet_count` (0 or 1) or more kT jets of radius `jet_dr`."""
    disabled: dict[str, Any] = dict.fromkeys(_JET_CUT_NAMES)
    inside = apply_cuts(replace(cuts, **disabled), legs, momenta)
    if not jet_count:
        return inside

    def is_jet(p: Array) -> Array:
        central = True if cuts.jet_y is None else jnp.abs(jnp.arctanh(p[3] / p[0])) < cuts.jet_y
        return (kin.compute_pt(p) > cuts.list_jet_pt_thresholds(1)[0]) & central

    partons = [momenta[leg] for leg in legs.list_final("jet")]
    if len(partons) == 1:
        return inside & is_jet(partons[0])
    first, second = partons
    rapidity_gap = kin.compute_massless_rapidity(first) - kin.compute_massless_rapidity(second)
    azimuthal_gap = kin.compute_delta_phi(kin.compute_azimuth(first), kin.compute_azimuth(second))
    clustered = jnp.hypot(rapidity_gap, azimuthal_gap) < jnp.asarray(cuts.jet_dr)
    return inside & jnp.where(clustered, is_jet(first + second), is_jet(first) | is_jet(second))


@jax.jit
def _map_phase_space(
    space: PhaseSpace, parameters: Parameters, technical_cut: float | Array, u: Array, channel: Array
) -> tuple[Array, Array]:
    """Return the momenta, and the Jacobian times the flux, which is zero below the technical cut."""
    # The maps may use only the dilepton mass cut: no other observable is equal for an event and its counter-events.
    momenta, _, jacobian = space(
        u, channel, parameters.model, Cuts(dilepton_mass=parameters.cuts.dilepton_mass)
    )
    pairs = itertools.combinations([0, 1, *space.legs.list_final("jet")], 2)
    products = jnp.stack([kin.dot(momenta[a], momenta[b]) for a, b in pairs])
    resolved = (products.min(0) > technical_cut * products[0]) & (jacobian > 0)
    return momenta, jnp.where(resolved, jacobian * compute_flux(momenta, 2), 0.0)


@partial(jax.jit, static_argnames=("jet_count", "alpha_s_power"))
def _compute_event_factors(
    parameters: Parameters,
    legs: LegClasses,
    jet_count: int,
    alpha_s_power: int,
    momenta: Array,
    x: Array,
    pair_counts: Array,
) -> Array:
    """Return cuts × luminosity × running couplings for momenta [events, legs, 4, n], each at its own scale."""

    def compute_factor(p: Array) -> Array:
        inside = _apply_jet_cuts(parameters.cuts, legs, p, jet_count)
        factors = compute_scale_factors(parameters, legs, p, x, inside)
        luminosity = compute_luminosity(pair_counts, factors.pdf_values)
        return jnp.where(factors.inside, luminosity * factors.alpha_s_ratio**alpha_s_power, 0.0)

    return jax.lax.map(compute_factor, momenta)


@cache
def _get_born_amplitude(pdg: tuple[int, ...], model: Model) -> Amplitude:
    return Amplitude(Subprocess((pdg,), model=model))


@cache
def _get_polarised_amplitude(pdg: tuple[int, ...], model: Model, leg: int) -> PolarisedAmplitude:
    return PolarisedAmplitude(Subprocess((pdg,), model=model), leg)


def _tabulate_colour_factors(
    groups: Sequence[Subprocess], dipoles: Sequence[Dipole]
) -> dict[tuple[tuple[int, ...], int], Float[np.ndarray, "dipoles subprocesses"]]:
    """Return colour correlation / symmetry factor, in one table for each pair of Born flavours and emitter leg."""
    tables: dict[tuple[tuple[int, ...], int], np.ndarray] = {}
    for subprocess_index, group in enumerate(groups):
        for dipole in enumerate_dipoles(group):
            born_spectator = dipole.spectator - (dipole.spectator > dipole.emitted)
            table = tables.setdefault((dipole.born, dipole.emitter), np.zeros((len(dipoles), len(groups))))
            factor = (
                compute_colour_correlation(
                    Subprocess((dipole.born,), model=group.model), dipole.emitter, born_spectator
                )
                / group.symmetry_factor
            )
            table[dipoles.index(dipole._replace(born=())), subprocess_index] = factor
    return tables


def _list_real_subprocesses(born_config: RunConfig) -> tuple[Subprocess, ...]:
    """Return the Born process with one more jet, or raise ProcessError if its dipoles would not cancel it."""
    text, borns = born_config.card.process, born_config.subprocesses
    model, refusal = borns[0].model, f"Subtraction does not cover {text!r}"
    if (
        any(each.production or each.polarisations or each.filters != Filters() for each in borns)
        or "@" in text
    ):
        raise ProcessError(
            f"{refusal}: it has a decay chain, a polarised leg, a diagram filter or a process tag."
        )
    for constraint in borns[0].constraints:
        text = re.sub(rf"(?i)\b{constraint.name}\s*(\^\s*2)?\s*[<=>]+\s*\d+", "", text)
    selected, lowest_order = (
        {(frozenset(each.flavours), each.diagrams.couplings) for each in groups}
        for groups in (borns, subprocesses(text, model))
    )
    if selected != lowest_order or any(constraint.squared for constraint in borns[0].constraints):
        raise ProcessError(f"{refusal}: its coupling orders must select the diagrams of lowest order.")
    reals = subprocesses(text + " j", model)
    legs = {tuple(model.get_particle(pdg) for pdg in row) for each in reals for row in each.flavours}
    if massive := [each.name for row in legs for each in row if each.colour != 1 and each.massive]:
        raise ProcessError(f"{refusal}: the parton {min(massive)!r} is massive in the model {model.name!r}.")
    if len({tuple(each.mass for each in row) for row in legs}) > 1:
        raise ProcessError(f"{refusal}: the masses differ between its subprocesses. Name one lepton flavour.")
    reduced = [Subprocess((term.born,), model=model) for each in reals for term in enumerate_dipoles(each)]
    powers = {power for each in (*borns, *reduced) for power in each.diagrams.strong_powers}
    if len(powers) > 1 or any(each.diagrams.strong_powers != {min(powers) + 1} for each in reals):
        raise ProcessError(f"{refusal}: its diagrams differ in their power of α_s.")
    return reals


class SubtractedIntegrand:
    """A callable `f(u, index)` in pb, for `integrate(f, dim=f.dim, indices=f.indices)`. It is not differentiable.

    `subtracted_integrand` creates it.

    Attributes:
        dim: the dimension of the hypercube.
        indices: the number of values of `index`, which selects a real-emission subprocess and a phase-space channel.
        subprocesses: the subprocesses of the real emission.
    """

    def __init__(self, born_config: RunConfig, technical_cut: float) -> None:
        self.subprocesses = groups = _list_real_subprocesses(born_config)
        self._alpha_s_power = groups[0].alpha_s_power
        self._parameters, self._technical_cut = born_config.parameters, technical_cut
        self._born_legs = classify_legs(born_config.subprocesses[0])
        # All subprocesses share the channels of the one with the most final gluons.
        reference = max(groups, key=lambda group: group.pdg[2:].count(GLUON))
        cuts = Cuts(dilepton_mass=born_config.cuts.dilepton_mass)
        (self._space,) = build_phase_spaces(
            [reference], True, born_config.card.beams.cm_energy, cuts, born_config.model, symmetric=False
        )
        self.dim, self.indices = self._space.dim, len(groups) * self._space.channels
        self._pair_counts = np.stack([count_parton_pairs(group) for group in groups], -1)
        self._is_quark = np.array([group.pdg for group in groups]).T != GLUON
        self._amplitudes = [Amplitude(group) for group in groups]
        self._dipoles = tuple(
            sorted({dipole._replace(born=()) for group in groups for dipole in enumerate_dipoles(group)})
        )
        self._colour_factors = _tabulate_colour_factors(groups, self._dipoles)

    def _evaluate_m2(self, amplitude: Amplitude, momenta: np.ndarray) -> np.ndarray:
        model = self._parameters.model
        return map_batches(
            lambda batch, count: amplitude.evaluate_points(batch, model, count),
            momenta,
            get_exact_batch_size(),
        )

    def _evaluate_polarised_m2(
        self, amplitude: PolarisedAmplitude, momenta: np.ndarray, polarisation: np.ndarray
    ) -> np.ndarray:
        model = self._parameters.model
        return map_batches(
            lambda batch, count: amplitude(batch[0], batch[1], model, count),
            (momenta, polarisation),
            get_exact_batch_size(),
        )

    def _evaluate_real(
        self, momenta: np.ndarray, subprocess_index: np.ndarray, mask: np.ndarray
    ) -> np.ndarray:
        """Return the real-emission |M|² [n] where `mask` is true, and zero elsewhere."""
        values = np.zeros(subprocess_index.size)
        for index in np.unique(subprocess_index[mask]):
            selected = mask & (subprocess_index == index)
            values[selected] = self._evaluate_m2(self._amplitudes[index], momenta[..., selected])
        return values

    def _evaluate_dipoles(
        self, kernels: _DipoleKernels, subprocess_index: np.ndarray, mask: np.ndarray
    ) -> np.ndarray:
        """Return the complete dipoles [dipoles, n] where `mask` is true, and zero elsewhere."""
        values, model = np.zeros(mask.shape), self.subprocesses[0].model
        for (born_pdg, emitter), colour_factors in self._colour_factors.items():
            dipole_index, point_index = np.nonzero(colour_factors[:, subprocess_index] * mask)
            if not dipole_index.size:
                continue
            spin_averaged, azimuthal, polarisation, born_momenta = (
                np.moveaxis(array[dipole_index, ..., point_index], 0, -1) for array in kernels
            )
            m2 = self._evaluate_m2(_get_born_amplitude(born_pdg, model), born_momenta)
            value = spin_averaged * m2
            if born_pdg[emitter] == GLUON:
                amplitude = _get_polarised_amplitude(born_pdg, model, emitter)
                polarised_m2 = self._evaluate_polarised_m2(amplitude, born_momenta, polarisation)
                value += azimuthal * (2 * polarised_m2 - m2)
            values[dipole_index, point_index] = (
                value * colour_factors[dipole_index, subprocess_index[point_index]]
            )
        return values

    def _evaluate_terms(
        self, momenta: np.ndarray, subprocess_index: np.ndarray, mask: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        parameters, jet_count = self._parameters, len(self._born_legs.list_final("jet"))
        is_quark, pair_counts = self._is_quark[:, subprocess_index], self._pair_counts[..., subprocess_index]
        kernels = jax.tree.map(
            np.asarray, _evaluate_kernels(self._dipoles, parameters.model, momenta, is_quark)
        )
        x = momenta[:2, 0] / np.asarray(self._space.energy)
        real_factor, dipole_factors = (
            np.where(
                mask,
                _compute_event_factors(
                    parameters, legs, jet_count, self._alpha_s_power, events, x, pair_counts
                ),
                0,
            )
            for legs, events in ((self._space.legs, momenta[None]), (self._born_legs, kernels.born_momenta))
        )
        real = real_factor[0] * self._evaluate_real(momenta, subprocess_index, real_factor[0] != 0)
        return real, dipole_factors * self._evaluate_dipoles(kernels, subprocess_index, dipole_factors != 0)

    def terms(self, momenta: ArrayLike | Sequence[Any], subprocess: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the real emission and its dipoles separately, each with its cuts, PDFs and running coupling.

        Args:
            momenta: real-emission momenta [n, legs, 4] in GeV, in the laboratory frame.
            subprocess: an index into `subprocesses`.

        Returns:
            The real emission [n] and the dipoles [dipoles, n], without the flux and the phase-space Jacobian.

        Example:
            >>> f = jaxdip.subtracted_integrand("u u~ > e- e+")
            >>> event = [[65, 0, 0, 65], [65, 0, 0, -65], [50, -15, 0, 2275**0.5], [50, -15, 0, -(2275**0.5)]]
            >>> real, dipoles = f.terms([[*event, [30, 30, 0, 0]]], 0)
            >>> real.shape, dipoles.shape
            ((1,), (2, 1))
        """
        p = np.asarray(momenta, float).transpose(1, 2, 0)
        return self._evaluate_terms(p, np.full(p.shape[-1], subprocess), np.ones(p.shape[-1], bool))

    def _compute_weights(self, points: tuple[np.ndarray, np.ndarray], count: int) -> np.ndarray:
        u, index = points
        subprocess_index, channel = np.divmod(index, self._space.channels)
        momenta, weight = map(
            np.asarray, _map_phase_space(self._space, self._parameters, self._technical_cut, u, channel)
        )
        mask = (weight != 0) & (np.arange(weight.size) < count)
        real, dipoles = self._evaluate_terms(momenta, subprocess_index, mask)
        return weight * (real - dipoles.sum(0))

    def __call__(self, u: ArrayLike | Sequence[Any], index: ArrayLike | Sequence[int] = 0) -> np.ndarray:
        """Return the weights [n] in pb at the points `u` [n, dim], or raise SamplingError for another shape."""
        u = np.asarray(u, float)
        if u.shape[1:] != (self.dim,):
            raise SamplingError(f"The points must have the shape [n, {self.dim}], not {list(u.shape)}.")
        indices = np.broadcast_to(np.asarray(index, np.int32), len(u))
        return map_batches(self._compute_weights, (u.T, indices), get_trial_batch_size())


def subtracted_integrand(
    source: CardSource, *, settings: Mapping[str, Any] | None = None, technical_cut: float = 1e-7
) -> SubtractedIntegrand:
    """Return the real emission minus its dipoles, for a lepton pair or a heavy boson with zero or one jet.

    Args:
        source: the Born process, such as "p p > e- e+ j", or its run card. `jet_pt` and `jet_y` apply to kT jets of
            radius `jet_dr`.
        settings: overrides of card values, such as {"cuts.jet_pt": 30}.
        technical_cut: a point has zero weight if two partons have 2 p·p < technical_cut × ŝ.

    Returns:
        A callable `f(u, index)` with the attributes `dim`, `indices` and `subprocesses`.

    Raises:
        ProcessError: the process is not a lepton pair or one colourless boson with up to one jet from proton
            beams, at its lowest order and with massless partons.
        CardError: a cut is not infrared-safe, or `technical_cut` is not between 0 and 1.

    Example:
        >>> f = jaxdip.subtracted_integrand("u u~ > e- e+")
        >>> f.subprocesses[0].name
        'u u~ > e- e+ g'
    """
    config = resolve_config(read_card(source, settings))
    if ";" in config.card.process or len({each.roles for each in config.subprocesses}) > 1:
        raise ProcessError(
            "Subtraction covers one process line, whose subprocesses have the same kinds of legs."
        )
    final = config.subprocesses[0].particles[2:]
    others = [each for each in final if each.role != "jet"]
    is_pair = len(others) == 2 and all(each.role in ("lepton", "neutrino") for each in others)
    is_boson = len(others) == 1 and others[0].role == "heavy" and others[0].colour == 1
    if not config.hadronic or not (is_pair or is_boson) or len(final) > len(others) + 1:
        raise ProcessError(
            "Subtraction covers a lepton pair with up to one jet from protons, or a colourless boson in place of the "
            f"pair, not {config.card.process!r}."
        )
    if len(final) > len(others) and (final[-1].role != "jet" or not config.cuts.jet_dr):
        raise CardError(
            "For subtraction, the jet must be the last particle, and cuts.jet_dr must set its radius."
        )
    if config.cuts.jet_kt is not None or config.cuts.durham_y is not None:
        raise CardError("Subtraction needs infrared-safe cuts, which cuts.jet_kt and cuts.durham_y are not.")
    cuts, beams = config.cuts, config.card.beams
    if cuts.ranges or cuts.max_jet_flavour != Cuts.max_jet_flavour:
        raise CardError(f"Subtraction does not support cuts.{next(iter(cuts.ranges), 'max_jet_flavour')}.")
    if beams.particles or beams.energy != beams.cm_energy:
        raise CardError("Subtraction supports neither beams.particles nor unequal values of beams.energy.")
    if not 0 < technical_cut < 1:
        raise CardError(f"technical_cut must be between 0 and 1, but is {technical_cut}.")
    return SubtractedIntegrand(config, technical_cut)
