"""Squared amplitudes on NumPy arrays. This is the sweep's only use of jaxdip beyond its public API.

The public `matrix_element(...)(momenta)` compiles a program for each subprocess. These calls share theirs with
each other and with `cross_section`.
"""

import jax
import numpy as np

import jaxdip
from jaxdip.amplitudes.correlations import PolarisedAmplitude
from tests.sweep.particles import MODEL

BATCH_SIZE = 1024


def map_padded(function, *arrays):
    """Apply `function(count, *batches)` along the last axis, in batches of one shape to avoid recompiling."""
    size, results = arrays[0].shape[-1], []
    for start in range(0, size, BATCH_SIZE):
        count = min(BATCH_SIZE, size - start)
        indices = np.minimum(np.arange(start, start + BATCH_SIZE), size - 1)
        results.append(np.asarray(function(count, *(each[..., indices] for each in arrays)))[..., :count])
    return np.concatenate(results, -1)


def build_squared_amplitude(subprocess_name):
    """Return a function from momenta [legs, 4, n] to |M|² [n]."""
    amplitude, model = jaxdip.matrix_element(subprocess_name), jax.device_put(MODEL)
    return lambda momenta: map_padded(
        lambda count, batch: amplitude.evaluate_points(batch, model, count), momenta
    )


def compute_polarised_amplitude(subprocess, leg, momenta, vectors, model=MODEL):
    """Return |M·v|², with `vectors` [4, n] as the polarisation of the photon or gluon `leg`."""
    amplitude, model = PolarisedAmplitude(subprocess, leg), jax.device_put(model)
    return map_padded(lambda count, batch, vector: amplitude(batch, vector, model, count), momenta, vectors)
