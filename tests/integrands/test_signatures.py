"""Signatures are equal for equivalent user functions, and differ otherwise."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from jaxdip.config.card import read_card
from jaxdip.config.run_config import resolve_config
from jaxdip.config.user_functions import assign_amplitudes
from jaxdip.integrands.signatures import compute_function_signatures

PROCESS = "g g > t t~"
TOLERANCE = 1e-6


def compute_top_pt(momenta):
    return jnp.hypot(momenta[:, 2, 1], momenta[:, 2, 2])


def compute_signatures(cut=None, scale=None, amplitude=None, settings=None):
    config = resolve_config(read_card(PROCESS, settings), cut, scale)
    return compute_function_signatures(config, assign_amplitudes(amplitude, config.subprocesses))


def test_no_function_has_no_signature():
    assert compute_signatures() == {}


def test_cut_and_scale_signatures():
    reference = compute_signatures(lambda p: compute_top_pt(p) > 300, compute_top_pt)
    equivalent = compute_signatures(
        lambda p: jnp.log(compute_top_pt(p) / 300),
        lambda p: jnp.hypot(p[:, 3, 1], p[:, 3, 2]),
        settings={"sampling.method": "flow"},
    )
    different = compute_signatures(lambda p: compute_top_pt(p) > 301, lambda p: 1.0001 * compute_top_pt(p))
    assert list(reference) == ["cut", "scale"]
    assert equivalent == pytest.approx(reference, abs=TOLERANCE)
    assert all(abs(different[name] - reference[name]) > 10 * TOLERANCE for name in reference)


def test_amplitude_signature_depends_on_sign_normalisation_and_shape():
    def compute_signature(function):
        return compute_signatures(amplitude=function)[f"amplitude {PROCESS}"]

    def compute_m2(p):
        return 1e-12 * p[:, 2, 0]

    variants = [
        compute_m2,
        lambda p: -compute_m2(p),
        lambda p: 1.0001 * compute_m2(p),
        lambda p: 1e-12 * p[:, 3, 0],
    ]
    signatures = list(map(compute_signature, variants))
    assert all(
        abs(first - second) > 10 * TOLERANCE for first, second in itertools.combinations(signatures, 2)
    )
    rounded = compute_signature(lambda p: compute_m2(p).astype(np.float32))
    assert rounded == pytest.approx(signatures[0], abs=TOLERANCE)
