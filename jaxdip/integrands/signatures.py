"""One number for each user function, with which `merge` detects samples made with different functions.

A signature is a randomly weighted sum of the function's values on fixed phase-space points. The points depend only on
the physics settings: not on the seed, the training, or the batch size of the device. Signatures of equal functions
agree within 1e-6.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxdip.amplitudes.external import ExternalAmplitude
from jaxdip.config.parameters import Parameters
from jaxdip.config.run_config import RunConfig
from jaxdip.config.user_functions import format_amplitude_name
from jaxdip.errors import CardError
from jaxdip.formats.events import SIGNATURE_TOLERANCE
from jaxdip.integrands.born import Integrand, build_integrands
from jaxdip.integrands.evaluator import concatenate_points
from jaxdip.physics.cuts import apply_cuts

_BATCH_SIZE, _BATCH_COUNT = 4096, 16
_AMPLITUDE_POINT_COUNT = 256


class _Probe(NamedTuple):
    """Fixed phase-space points, with the values of the user's cut and scale."""

    momenta: Float[Any, "legs 4 n"]
    inside_card_cuts: Bool[Any, " n"]
    inside_all_cuts: Bool[Any, " n"]
    scale: Float[Any, " n"]


@jax.jit
def _evaluate_probe(
    integrand: Integrand, parameters: Parameters, u: Float[Array, "dim n"], channel: Int[Array, " n"]
) -> _Probe:
    momenta, _, jacobian = jax.lax.optimization_barrier(integrand.map_points(u[:-1], channel, parameters))
    inside = apply_cuts(parameters.cuts, integrand.legs, momenta, parameters.model) & (jacobian != 0)
    oriented = integrand.orient_momenta(momenta, u[-1])
    return _Probe(
        momenta,
        inside,
        inside & (parameters.cut(oriented) > 0) if parameters.cut else inside,
        jnp.asarray(parameters.scale(oriented), float) if parameters.scale else jnp.zeros(inside.shape),
    )


def _sample_probe(integrand: Integrand, parameters: Parameters, batch_index: int) -> _Probe:
    uniforms = np.random.Generator(np.random.PCG64(batch_index)).random(
        (integrand.space.dim + 2, _BATCH_SIZE)
    )
    channels = np.flatnonzero(integrand.space.active).astype(np.int32)
    channel, u = channels[(uniforms[0] * channels.size).astype(int)], uniforms[1:]
    if batch_index >= _BATCH_COUNT // 2:
        # These batches are denser near the faces of the hypercube, which map to the tails of the distributions.
        # The orientation is a hash of the bits of u[-1], so that row is left as it is.
        u[:-1] = u[:-1] ** 2 * (3 - 2 * u[:-1])
    return _evaluate_probe(integrand, parameters, u, channel)


def _draw_coefficients(count: int) -> Float[np.ndarray, " n"]:
    """They are positive, so that a change of normalisation cannot average to zero."""
    return 1 + np.random.Generator(np.random.PCG64(_BATCH_COUNT)).random(count)


def _hash_values(values: Float[np.ndarray, " n"]) -> float:
    """Return a weighted mean of ln|value| + sign(value). Values that are zero or not finite contribute zero."""
    values = np.where(np.isfinite(values), values, 0.0)
    terms = np.log(np.where(values != 0, np.abs(values), 1.0)) + np.sign(values)
    return math.fsum(_draw_coefficients(terms.size) * terms) / max(terms.size, 1)


def _select_amplitude_points(integrand: Integrand, parameters: Parameters) -> Float[np.ndarray, "legs 4 n"]:
    """Return points inside all cuts or, if the user's cut rejects every one, inside the card's cuts."""
    batches: list[_Probe] = []
    passed_count = 0
    while len(batches) < _BATCH_COUNT and passed_count < _AMPLITUDE_POINT_COUNT:
        batches.append(_sample_probe(integrand, parameters, len(batches)))
        passed_count += int(np.count_nonzero(batches[-1].inside_all_cuts))
    probe = concatenate_points(batches)
    selected = np.flatnonzero(probe.inside_all_cuts if passed_count else probe.inside_card_cuts)
    return np.asarray(probe.momenta)[..., selected[:_AMPLITUDE_POINT_COUNT]]


def compute_function_signatures(
    config: RunConfig, externals: Sequence[ExternalAmplitude | None], integrands: Sequence[Integrand] = ()
) -> dict[str, float]:
    """Return the signatures of the user's functions, named "cut", "scale" and "amplitude SUBPROCESS".

    Args:
        config: holds the user's cut and scale.
        externals: the external amplitude of each subprocess, or None.
        integrands: the maps that give the points. By default they are built from `config`.
    """
    if not (config.cut or config.scale or any(externals)):
        return {}
    integrands, parameters, signatures = integrands or build_integrands(config), config.parameters, {}
    if config.cut or config.scale:
        probe = concatenate_points(
            _sample_probe(integrands[index % len(integrands)], parameters, index)
            for index in range(_BATCH_COUNT)
        )
        if config.cut:
            # This sum has no platform-dependent rounding. Modulo 1, a single point changes it by order 1.
            signatures["cut"] = math.fsum(_draw_coefficients(probe.scale.size)[probe.inside_all_cuts]) % 1
        if config.scale:
            signatures["scale"] = _hash_values(probe.scale[probe.inside_card_cuts])
    for group, integrand, external in zip(config.subprocesses, integrands, externals, strict=True):
        if external:
            values = external.evaluate_batch(_select_amplitude_points(integrand, parameters))
            signatures[format_amplitude_name(group)] = _hash_values(values)
    return signatures


def verify_signatures(expected: dict[str, float], config: RunConfig, integrands: Sequence[Integrand]) -> None:
    """Raise CardError if the cut or scale of `config` differs from the one that gave the `expected` signatures.

    `integrands` are those of the stored generator, so the result does not depend on the maps of this release.
    """
    actual = compute_function_signatures(config, [None] * len(integrands), integrands) if expected else {}
    for name, signature in actual.items():
        if not abs(signature - expected[name]) <= SIGNATURE_TOLERANCE:
            raise CardError(f"The {name} differs from the one that this generator was prepared with.")
