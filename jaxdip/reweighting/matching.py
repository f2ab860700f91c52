"""Match each event to the subprocesses that can produce it, and evaluate their amplitudes at its momenta."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxdip.amplitudes.amplitude import Amplitude
from jaxdip.errors import CardError
from jaxdip.formats.events import Events
from jaxdip.integrands.evaluator import get_exact_batch_size, map_batches
from jaxdip.models.parameters import ParameterPoint
from jaxdip.processes.subprocesses import Flavours, Subprocess
from jaxdip.reweighting.kinematics import compute_mass, project_momenta
from jaxdip.reweighting.source import EventSource

get_amplitude = lru_cache(maxsize=512)(Amplitude)
_MOMENTUM_TOLERANCE = 1e-3  # relative to the total energy, for momentum conservation
_MASS_TOLERANCE = 1e-4  # on m Δm / E² of a heavy external particle


class Points(NamedTuple):
    """The arguments of one subprocess's amplitude, with the events along the last axis."""

    momenta: Any  # [legs, 4, n], in the subprocess's leg order
    alpha_s_ratio: Any  # α_s(μR) over the nominal α_s
    assignment: Any  # an index into `Subprocess.flavours`


class SubprocessEvents(NamedTuple):
    """The events that one subprocess can produce, with their indices in the sample."""

    amplitude: Amplitude
    indices: Int[np.ndarray, " n"]
    points: Points


class _Signature(NamedTuple):
    """What identifies an event's subprocess. `resonances` holds pairs of a leg mask and a PDG id."""

    process_id: int
    pdg: Flavours
    resonances: tuple[tuple[int, int], ...]


class _Match(NamedTuple):
    group: Subprocess
    assignment: int
    order: tuple[int, ...]  # the event's leg for each leg of `group`


def _sort_flavours(pdg: Flavours, incoming: int) -> Flavours:
    return (*sorted(pdg[:incoming]), *sorted(pdg[incoming:]))


@lru_cache(maxsize=16)
def _index_assignments(groups: tuple[Subprocess, ...]) -> dict[Flavours, list[tuple[Subprocess, int]]]:
    table = defaultdict(list)
    for group in groups:
        for index, row in enumerate(group.flavours):
            if group.flavour_factors[index : index + 1] != ("0",):
                table[_sort_flavours(row, group.incoming)].append((group, index))
    return dict(table)


def _iter_leg_orders(pdg: Flavours, row: Flavours, incoming: int) -> Iterator[tuple[int, ...]]:
    """Yield each choice of the legs of `pdg` that gives `row`. The first keeps equal particles in order."""
    beams = range(incoming) if pdg[:incoming] == row[:incoming] else (1, 0)
    outgoing = range(incoming, len(pdg))
    slots = np.argsort(np.argsort(row[incoming:], stable=True))
    species = ([leg for leg in outgoing if pdg[leg] == each] for each in sorted(set(pdg[incoming:])))
    for choice in itertools.product(*map(itertools.permutations, species)):
        yield (*beams, *np.concatenate(choice)[slots].tolist())


def _permute_mask(mask: int, order: Sequence[int]) -> int:
    return sum(1 << source for leg, source in enumerate(order) if mask >> leg & 1)


def _list_chain_resonances(match: _Match) -> frozenset[tuple[int, int]]:
    """Return the mask of the event's legs, and the absolute PDG id, of each particle that the chain decays."""
    return frozenset(
        (_permute_mask(each.mask, match.order), abs(each.pdg)) for each in match.group.resonances
    )


def _prefer_matches(matches: list[_Match], condition: Callable[[_Match], Any]) -> list[_Match]:
    return list(filter(condition, matches)) or matches


def _find_matches(signature: _Signature, groups: tuple[Subprocess, ...], is_assigned: bool) -> list[_Match]:
    """Return the subprocesses whose sum of |M|² an event with this signature follows."""
    (process_id, pdg, resonances), incoming = signature, groups[0].incoming
    matches = [
        _Match(group, index, order)
        for group, index in _index_assignments(groups).get(_sort_flavours(pdg, incoming), ())
        if is_assigned or group.process_id == process_id
        for order in itertools.islice(
            _iter_leg_orders(pdg, group.flavours[index], incoming), None if group.production else 1
        )
    ]
    if not matches:
        raise CardError(
            f"An event has the particles {pdg}, which the process on the sample's card does not have."
        )
    if not is_assigned:
        # jaxdip writes the legs in the subprocess's order, apart from the beams of a mirrored one.
        matches = _prefer_matches(
            matches, lambda each: each.order[incoming:] == tuple(range(incoming, len(pdg)))
        )
        matches = _prefer_matches(matches, lambda each: each.group.mirrored or not each.order[0])
    recorded = {(mask, abs(resonance)) for mask, resonance in resonances}
    matches = _prefer_matches(
        matches, lambda each: dict(_list_chain_resonances(each)).keys() <= dict(recorded).keys()
    )
    matches = _prefer_matches(matches, lambda each: _list_chain_resonances(each) <= recorded)
    matches = _prefer_matches(matches, lambda each: each.group.process_id == process_id)
    if len(set(map(_list_chain_resonances, matches))) > 1:
        raise CardError(
            f"An event with the process number {process_id} and the particles {pdg} fits several decay chains, and "
            "its resonances do not tell which. Give each process line the events' number, with @N."
        )
    return list({match.group: match for match in reversed(matches)}.values())


@lru_cache(maxsize=16)
def _get_matcher(groups: tuple[Subprocess, ...], is_assigned: bool) -> Callable[[_Signature], list[_Match]]:
    return cache(partial(_find_matches, groups=groups, is_assigned=is_assigned))


def _fit_momenta(
    momenta: np.ndarray, match: _Match, signature: _Signature, nominal: ParameterPoint
) -> np.ndarray:
    """Return another program's `momenta` with the model's masses, or raise CardError if they are too far off."""
    group, row = match.group, match.group.flavours[match.assignment]
    initial, final = momenta[: group.incoming].sum(0), momenta[group.incoming :].sum(0)
    if not np.all(np.abs(initial - final) <= _MOMENTUM_TOLERANCE * initial[0]):
        raise CardError(f"An event with the particles {signature.pdg} does not conserve momentum.")
    masses = [float(nominal.mass(pdg)) for pdg in row]
    for particle, mass, momentum in zip(map(group.model.get_particle, row), masses, momenta, strict=True):
        actual = compute_mass(momentum)
        is_off_shell = np.abs(actual - mass) > _MASS_TOLERANCE * momentum[0] ** 2 / (mass or 1)
        if particle.role == "heavy" and is_off_shell.any():
            raise CardError(
                f"An event's {particle.name} has the mass {actual[is_off_shell][0]:.7g} GeV, but the model's "
                f"{particle.mass} is {mass:.7g} GeV. Set model.parameters.{particle.mass} to the sample's value."
            )
    masks = {_permute_mask(mask, np.argsort(match.order).tolist()) for mask, _ in signature.resonances}
    return project_momenta(
        momenta, masses, group.incoming, [*masks, *(each.mask for each in group.resonances)]
    )


def _iter_signatures(events: Events, with_resonances: bool) -> Iterator[tuple[_Signature, np.ndarray]]:
    """Yield each distinct signature, with the indices of its events."""
    leg_count, slot_count = events.pdg.shape[1], events.resonances.shape[1] * with_resonances
    columns = (
        events.process_ids,
        events.pdg,
        events.daughters[:, :slot_count],
        events.resonances[:, :slot_count],
    )
    keys = np.column_stack(list(map(np.asarray, columns)))
    order = np.lexsort(keys.T)
    boundaries = 1 + np.flatnonzero(np.diff(keys[order], axis=0).any(1))
    for indices in np.split(order, boundaries) if len(events) else ():
        process_id, *key = keys[indices[0]].tolist()
        slots = zip(key[leg_count : leg_count + slot_count], key[leg_count + slot_count :], strict=True)
        resonances = tuple((mask, pdg) for mask, pdg in slots if pdg)
        yield _Signature(process_id, tuple(filter(None, key[:leg_count])), resonances), indices


def match_events(events: Events, source: EventSource) -> list[SubprocessEvents]:
    """Return the events of each subprocess. An event is in several, if they share its flavours and process number."""
    groups, all_momenta = source.subprocesses, np.asarray(events.momenta, float)
    ratios = np.asarray(events.alpha_s, float) / float(source.nominal.alpha_s)
    pieces, find_matches = defaultdict(list), _get_matcher(groups, source.is_assigned)
    with_resonances = source.is_assigned or any(group.production for group in groups)
    for signature, indices in _iter_signatures(events, with_resonances):
        for match in find_matches(signature):
            momenta = all_momenta[indices][:, match.order].transpose(1, 2, 0)
            if source.is_assigned:
                momenta = _fit_momenta(momenta, match, signature, source.nominal)
            pieces[match.group].append((indices, momenta, np.full(indices.size, match.assignment)))
    parts = []
    for group, own_pieces in pieces.items():
        indices, momenta, assignment = (np.concatenate(each, -1) for each in zip(*own_pieces, strict=True))
        amplitude, is_known = get_amplitude(group), ratios[indices] > 0
        if amplitude.mixes_alpha_s_powers and not is_known.all():
            raise CardError(f"{group.name!r} mixes powers of α_s, but an event has no value of α_s.")
        points = Points(momenta, np.where(is_known, ratios[indices], 1.0), assignment)
        parts.append(SubprocessEvents(amplitude, indices, points))
    return parts


def compute_prefactors(amplitude: Amplitude, points: Points, point: ParameterPoint) -> Any:
    """Return the factors that the amplitude omits: that of each event's flavours, and the overall power of α_s."""
    factors = amplitude.subprocess.compute_flavour_factors(point)
    if isinstance(points.assignment, Array):
        factors = jnp.asarray(factors)
    return factors[points.assignment] * points.alpha_s_ratio**amplitude.alpha_s_power


def compute_m2(amplitude: Amplitude, points: Points, point: ParameterPoint) -> Float[Array, " n"]:
    """Return each event's |M|² as a differentiable function."""
    m2 = amplitude.evaluate_batch(points.momenta, point, points.alpha_s_ratio)
    return compute_prefactors(amplitude, points, point) * m2


def evaluate_m2(
    amplitude: Amplitude, points: Points, count: int, model_points: Sequence[ParameterPoint]
) -> Float[np.ndarray, "points n"]:
    """Return what `compute_m2` does for each of the concrete `model_points`, for the first `count` events."""
    momenta, ratio, _ = points
    return np.stack(
        [
            compute_prefactors(amplitude, points, point)
            * np.asarray(amplitude.evaluate_points(momenta, point, count, np.float64, ratio))
            for point in model_points
        ]
    )


def sum_subprocesses(
    parts: Sequence[SubprocessEvents],
    shape: tuple[int, int],
    function: Callable[[Amplitude, Points, int], Any],
) -> Float[np.ndarray, "n columns"]:
    """Return the sum over each event's subprocesses of `function`, which maps a batch and its size to [columns, n]."""
    result = np.zeros(shape)
    for amplitude, indices, points in parts:
        result[indices] += map_batches(partial(function, amplitude), points, get_exact_batch_size()).T
    return result


def compute_weight_factors(events: Events, nominal_m2: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """Return w / |M|² for each event, or raise CardError if the model cannot have produced one."""
    weights = np.asarray(events.weights, float)
    for index in np.flatnonzero(~np.isfinite(nominal_m2) | ((nominal_m2 == 0) & (weights != 0))):
        raise CardError(
            f"An event with the particles {tuple(filter(None, events.pdg[index].tolist()))} has |M|² = "
            f"{nominal_m2[index]} at the card's parameters, so they are not those of the sample's generation."
        )
    return weights / np.where(nominal_m2 == 0, 1, nominal_m2)
