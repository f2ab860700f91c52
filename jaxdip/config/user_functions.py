"""User-defined amplitudes, cuts and scales, and the fingerprints with which a stored generator verifies them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxdip.amplitudes.external import ExternalAmplitude
from jaxdip.config.parameters import MomentumFunction
from jaxdip.errors import CardError
from jaxdip.models.parameters import ModelPoint
from jaxdip.processes.subprocesses import Subprocess, parse_subprocess

type AmplitudeProvider = Callable | ExternalAmplitude
type Amplitudes = AmplitudeProvider | Mapping[str, AmplitudeProvider | None] | None

FINGERPRINT_TRIAL_COUNT = 4096
# The trials that pass the cuts come first. A cut's fingerprint needs rejected points too.
_FINGERPRINT_POINTS = {"cut": slice(0, FINGERPRINT_TRIAL_COUNT, 2), "scale": slice(64), "amplitude": slice(8)}


class FunctionFingerprint(NamedTuple):
    """The values that a user function returned at set-up, on fixed phase-space points."""

    name: str  # "cut", "scale", or "amplitude" followed by the name of a subprocess
    momenta: np.ndarray  # [n, legs, 4]
    values: np.ndarray


def format_amplitude_name(subprocess: Subprocess) -> str:
    """Return the name under which stored generators and event files record a user's amplitude."""
    return f"amplitude {subprocess.name}"


def find_leg_order(pdg: tuple[int, ...], subprocess: Subprocess) -> tuple[int, ...] | None:
    """Return the leg index in `subprocess` of each particle in `pdg`, or None if it has no such flavours."""
    incoming = subprocess.incoming
    for row in subprocess.flavours:
        if len(row) != len(pdg) or sorted(row[incoming:]) != sorted(pdg[incoming:]):
            continue
        for initial_order in (range(incoming), range(incoming)[::-1]):
            if tuple(row[leg] for leg in initial_order) == pdg[:incoming]:
                final_order = np.empty(len(row) - incoming, int)
                final_order[np.argsort(pdg[incoming:])] = np.argsort(row[incoming:]) + incoming
                return (*initial_order, *final_order.tolist())
    return None


def match_subprocesses(name: str, subprocesses: Sequence[Subprocess]) -> dict[int, tuple[int, ...]]:
    """Return `find_leg_order` by the index of each subprocess that has this `name`, or else these flavours."""
    orders = {
        index: tuple(range(len(each.pdg))) for index, each in enumerate(subprocesses) if each.name == name
    }
    if not orders:
        pdg = parse_subprocess(str(name), subprocesses[0].model).pdg
        orders = {
            index: order for index, each in enumerate(subprocesses) if (order := find_leg_order(pdg, each))
        }
    if not orders:
        raise CardError(
            f"{name!r} is not a subprocess of this process. One of them is {subprocesses[0].name!r}."
        )
    return orders


def check_flavour_factor(subprocess: Subprocess, row_index: int, name: str) -> None:
    """Raise CardError unless the flavours `name`, in row `row_index`, have the |M|² of the representative ones."""
    factor = subprocess.compute_flavour_factors(ModelPoint(subprocess.model))[row_index]
    if not abs(factor - 1) < 1e-12:
        raise CardError(
            f"The |M|² of {name!r} is computed as {factor:.6g} times that of {subprocess.name!r}. Name "
            f"{subprocess.name!r} instead."
        )


def _check_replaceable(subprocess: Subprocess, name: str) -> None:
    """Raise CardError unless a user's amplitude for the flavours `name` determines the weights of `subprocess`."""
    if subprocess.mixes_alpha_s_powers:
        raise CardError(
            f"{name!r} mixes powers of α_s, so a user's amplitude cannot be scaled to the running coupling. "
            "Select one power with coupling orders, or pass None for the built-in amplitude."
        )
    pdg = parse_subprocess(name, subprocess.model).pdg
    for index, row in enumerate(subprocess.flavours):
        if find_leg_order(pdg, replace(subprocess, flavours=(row,))):
            check_flavour_factor(subprocess, index, name)


def assign_amplitudes(
    amplitudes: Amplitudes, subprocesses: Sequence[Subprocess]
) -> list[ExternalAmplitude | None]:
    """Return the external amplitude of each subprocess, or None where it uses the built-in amplitude."""
    if amplitudes is None:
        return [None] * len(subprocesses)
    if any(each.production or len(each.pdg) != len(subprocesses[0].pdg) for each in subprocesses):
        raise CardError(
            "`amplitudes` does not support decay chains, or process lines of different multiplicity."
        )
    if not isinstance(amplitudes, Mapping):
        amplitudes = {subprocesses[0].name: amplitudes}
    assigned: dict[Subprocess, ExternalAmplitude | None] = {}
    for name, provider in amplitudes.items():
        orders = {
            group: find_leg_order(parse_subprocess(name, group.model).pdg, group) for group in subprocesses
        }
        group = next((group for group, order in orders.items() if order), None)
        if group is None:
            raise CardError(f"There is an amplitude for {name!r}, which is not a subprocess of this process.")
        if group in assigned:
            raise CardError(f"There are two amplitudes for {group.name!r}, whose flavours include {name!r}.")
        if provider is not None:
            _check_replaceable(group, name)
        if callable(provider):
            provider = ExternalAmplitude(provider)
        assigned[group] = None if provider is None else replace(provider, order=orders[group])
    if missing := [group.name for group in subprocesses if group not in assigned]:
        raise CardError(
            f"`amplitudes` needs a function, or None for the built-in one, for each subprocess. It lacks {missing}."
        )
    return [assigned[group] for group in subprocesses]


def collect_functions(
    cut: MomentumFunction | None,
    scale: MomentumFunction | None,
    externals: Sequence[ExternalAmplitude | None],
    subprocesses: Sequence[Subprocess],
) -> dict[str, Callable]:
    """Return the user functions that are present, by fingerprint name. Each takes momenta [n, legs, 4]."""
    functions: dict[str, Callable] = {
        name: function for name, function in (("cut", cut), ("scale", scale)) if function
    }
    for external, group in zip(externals, subprocesses, strict=True):
        if external:
            functions[format_amplitude_name(group)] = lambda momenta, amplitude=external: (
                amplitude.evaluate_batch(momenta.transpose(1, 2, 0))
            )
    return functions


def compute_fingerprints(
    functions: Mapping[str, Callable], momenta: np.ndarray
) -> tuple[FunctionFingerprint, ...]:
    """Evaluate each function on its subset of `momenta` [n, legs, 4], of which those inside the cuts come first."""
    subsets = {name: momenta[_FINGERPRINT_POINTS[name.split()[0]]] for name in functions}
    return tuple(
        FunctionFingerprint(name, points, np.asarray(functions[name](points), float))
        for name, points in subsets.items()
    )


def verify_fingerprints(
    fingerprints: Sequence[FunctionFingerprint], functions: Mapping[str, Callable]
) -> None:
    """Raise CardError unless `functions` are exactly those that the fingerprints were computed from."""
    if unexpected := sorted(functions.keys() - {fingerprint.name for fingerprint in fingerprints}):
        raise CardError(f"This generator was prepared without a user's {unexpected[0]}. Prepare a new one.")
    for name, momenta, expected in fingerprints:
        if name not in functions:
            raise CardError(f"This generator was prepared with a user's {name}. Pass it again, from Python.")
        actual = np.asarray(functions[name](momenta), float)
        if not np.allclose(actual, expected, rtol=1e-6, atol=0, equal_nan=True):
            raise CardError(f"The {name} differs from the one that this generator was prepared with.")
