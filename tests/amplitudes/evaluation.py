"""Evaluate a tape one layer at a time in NumPy. Only the small program for the inputs is compiled."""

import jax
import numpy as np

import jaxdip
from jaxdip.amplitudes import inputs
from jaxdip.models.standard_model import build_point

compute_input_rows = jax.jit(inputs.compute_input_rows)


def compute_reference_amplitudes(amplitude, momenta, model=None, edit=lambda rows: None):
    """Return the partial amplitudes [classes × flows, columns, points], normalised to add up to |M|²."""
    recorded, tape = amplitude.recorded, amplitude.recorded.tape
    values = amplitude.get_input_values(build_point(amplitude.subprocess.model, model))
    external = inputs.compute_externals(amplitude.subprocess, momenta.transpose(1, 2, 0), values)
    work = np.zeros((tape.depth.size, len(momenta)))
    work[: tape.input_count] = compute_input_rows(external, values)
    edit(work)
    for level in range(1, tape.depth.max() + 1):
        target, left, right, factor = tape.terms.take(tape.depth[tape.terms.target] == level)
        np.add.at(work, target, factor[:, None] * work[left] * work[right])
    coupling = (4 * np.pi * float(values.alpha_s)) ** recorded.alpha_s_power
    units = np.asarray(external.unit) ** (8 - 2 * momenta.shape[1])
    normalisation = coupling * float(amplitude.get_kernel().averaging_factor) * units
    return work[tape.outputs.row] * tape.outputs.scale[..., None] * np.sqrt(normalisation)


def compute_reference_m2(amplitude, momenta, model=None, edit=lambda rows: None):
    recorded, partial = amplitude.recorded, compute_reference_amplitudes(amplitude, momenta, model, edit)
    by_class = partial.reshape(len(recorded.order_matrix), -1, *partial.shape[1:])
    rotated = np.einsum("rf,cfhn->crhn", recorded.colour_matrix_sqrt, by_class)
    return np.einsum("cd,crhn,drhn->n", recorded.order_matrix, rotated, rotated)


def sample_momenta(subprocess, point_count, seed=1, energy=900.0):
    """Return collisions [points, legs, 4] of massless beams."""
    masses = [float(build_point(subprocess.model).mass(pdg)) for pdg in subprocess.pdg[2:]]
    uniforms = np.random.default_rng(seed).random((point_count, 3 * len(masses) - 4))
    return np.array(jaxdip.rambo(uniforms, energy, masses, beams=True)[0])
