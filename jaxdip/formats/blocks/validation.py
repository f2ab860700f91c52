"""The checks that every event passes before it is written."""

from functools import reduce
from operator import or_

import numpy as np

from jaxdip.formats.blocks.arrays import Array, get_namespace
from jaxdip.formats.events import UNKNOWN_HELICITY, Events, get_pdf_values, list_processes

_MAX_MAGNITUDE = 1e98  # text has two exponent digits, also for the summed momentum of a resonance
_MAX_INTEGER = 2**31 - 1  # readers of all formats use 32-bit integers
_CAUSES = (
    f"an event holds a number that is not finite, or above {_MAX_MAGNITUDE:g}",
    f"an event holds a PDG id or colour tag above {_MAX_INTEGER}",
    f"an event holds a helicity outside -{UNKNOWN_HELICITY} to {UNKNOWN_HELICITY}",
    "an event's process number is not in info.processes",
)


class InvalidEventError(ValueError):
    """An event cannot be written. The message is the cause."""


def find_failed_check(events: Events) -> Array:
    """Return the index of the first check that `events` fail, or the number of checks if they pass all."""
    xp = get_namespace(events.weights)

    def check_bounds(limit: float, *arrays: Array) -> list[Array]:
        return [(array >= -limit) & (array <= limit) for array in arrays]

    scalars = events.weights, events.variations, events.mu_r, events.mu_f, events.alpha_s
    checks = (
        check_bounds(_MAX_MAGNITUDE, events.momenta, events.masses, get_pdf_values(events), *scalars),
        check_bounds(_MAX_INTEGER, events.pdg, events.resonances, events.colours),
        check_bounds(UNKNOWN_HELICITY, events.helicities),
        [reduce(or_, (events.process_ids == process.id for process in list_processes(events.info)))],
    )
    # A single reduction, because XLA compiles several kernels for each one.
    indices = [
        xp.where(is_valid.ravel(), np.uint8(len(checks)), np.uint8(index))
        for index, results in enumerate(checks)
        for is_valid in results
    ]
    return xp.concatenate(indices).min()


def raise_failed_check(check_index: Array) -> None:
    """Raise InvalidEventError if this result of `find_failed_check` is a failure."""
    if check_index < len(_CAUSES):
        raise InvalidEventError(_CAUSES[check_index])
