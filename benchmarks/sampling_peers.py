"""Compare the flow with madnis at equal time, and RAMBO with madspace, on one core.

    pip install madnis madspace
    python benchmarks/sampling_peers.py

jaxdip trains a flow on 600,000 points and integrates to 5e-4, compilation included. madnis then gets the same
time, with its defaults in float64. The best of three splits of that time between training and integration is reported.
"""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import madspace
import numpy as np
import torch
from madnis.integrator import Integrator
from timing import measure_best_time, measure_time, pin_process, print_table

import jaxdip

TRAINING_FRACTIONS = (0.25, 0.5, 0.75)


def evaluate_camel(u: Any, xp: ModuleType) -> Any:
    """Two Gaussians on the diagonal."""
    return sum(xp.exp(-(((u - centre) / 0.2) ** 2).sum(1)) for centre in (1 / 3, 2 / 3))


def evaluate_shell(u: Any, xp: ModuleType) -> Any:
    """A thin spherical shell."""
    return xp.exp(-(((xp.sqrt(((u - 0.5) ** 2).sum(1)) - 0.4) / 0.05) ** 2))


def evaluate_chain(u: Any, xp: ModuleType) -> Any:
    """A Gaussian in the difference of each pair of consecutive coordinates."""
    return xp.exp(-(((u[:, 1:] - u[:, :-1]) / 0.3) ** 2).sum(1))


INTEGRANDS = ((evaluate_camel, 4), (evaluate_shell, 8), (evaluate_chain, 16))


def integrate_with_madnis(integrand: Callable, dim: int, seconds: float) -> tuple[float, float]:
    """Return the value and error of the best split of `seconds`. Each split pays only for its own integration."""
    torch.manual_seed(1)
    integrator, training_seconds, results = (
        Integrator(partial(integrand, xp=torch), dims=dim, dtype=torch.float64),
        0.0,
        [],
    )
    for fraction in TRAINING_FRACTIONS:
        while training_seconds < fraction * seconds:
            training_seconds += measure_time(integrator.train_step)[1]
        start, estimates = time.process_time(), []
        while time.process_time() - start < seconds - training_seconds:
            estimates.append(integrator.integrate(20_000))
        values, errors = np.array(estimates).T
        results.append((values.mean(), math.hypot(*errors) / errors.size))
    return min(results, key=lambda result: result[1])


def iter_integral_rows() -> Iterator[list[str]]:
    for integrand, dim in INTEGRANDS:
        flow = jaxdip.FlowOptions(points=600_000)
        integral, seconds = measure_time(
            partial(
                jaxdip.integrate, partial(integrand, xp=jnp), dim=dim, sampler=flow, precision=5e-4, seed=1
            )
        )
        value, error = integrate_with_madnis(integrand, dim, seconds)
        statistics = (
            integral.error / integral.value,
            error / value,
            (integral.value - value) / math.hypot(integral.error, error),
        )
        yield [
            integrand.__name__.removeprefix("evaluate_"),
            str(dim),
            f"{seconds:.0f}",
            *(f"{number:.2g}" for number in statistics),
        ]


def time_rambo(point_count: int = 4096) -> list[str]:
    u, energies = np.random.default_rng(1).random((point_count, 11)), np.full(point_count, 100.0)
    call_madspace = partial(
        madspace.FastRamboMapping(5, massless=True).map_forward, list(u.T.copy()), [energies]
    )
    seconds = [
        measure_best_time(call, 50) / point_count
        for call in (partial(jaxdip.rambo, jax.device_put(u), 100.0), call_madspace)
    ]
    return [
        "five massless particles",
        *(f"{1e6 * value:.3f}" for value in seconds),
        f"{seconds[1] / seconds[0]:.2f}",
    ]


if __name__ == "__main__":
    pin_process()
    torch.set_num_threads(1)
    print_table(("RAMBO", "jaxdip / µs", "madspace / µs", "ratio"), [time_rambo()])
    print_table(
        ("integrand", "dimensions", "seconds", "jaxdip's relative error", "madnis's", "pull"),
        iter_integral_rows(),
    )
