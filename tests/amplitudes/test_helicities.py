"""Polarised legs add up to the whole, and the drawn helicities and flows follow the polarised amplitudes."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest
from jax.scipy.stats import chi2

import jaxdip
from jaxdip.amplitudes.amplitude import Amplitude
from jaxdip.models.standard_model import build_point
from tests.amplitudes.evaluation import compute_reference_amplitudes, compute_reference_m2, sample_momenta

DRAW_COUNT = 8192


def polarise_subprocess(subprocess, helicities):
    return replace(subprocess, polarisations=tuple((int(each),) for each in helicities))


@pytest.mark.parametrize(
    ("process", "parts"),
    [
        ("u u~ > w+{} w-", "0T"),
        ("u u~ > w+{} w- g", "0LR"),
        ("g g > t{} t~", "LR"),
        ("e+ e-{} > t t~", "LR"),
        ("u g{} > z u", "LR"),
    ],
)
def test_polarised_parts_add_up(process, parts):
    whole = jaxdip.matrix_element(process.replace("{}", ""))
    momenta = sample_momenta(whole.subprocess, 3)
    total = sum(
        compute_reference_m2(jaxdip.matrix_element(process.replace("{}", f"{{{part}}}")), momenta)
        for part in parts
    )
    averaging = 2 if re.search(r"\{\}.*>", process) else 1
    np.testing.assert_allclose(total / averaging, compute_reference_m2(whole, momenta), rtol=1e-11)


def test_a_resonance_with_every_helicity_is_unpolarised():
    whole, projected = (jaxdip.matrix_element(f"u u~ > w+{states} w-, w+ > e+ ve") for states in ("", "{0T}"))
    momenta = sample_momenta(whole.subprocess, 3)
    np.testing.assert_allclose(
        compute_reference_m2(projected, momenta), compute_reference_m2(whole, momenta), rtol=1e-10
    )


def test_a_top_decays_along_its_spin():
    """The charged lepton follows the spin as 1 + cos θ, so the parts of the two helicities are in that ratio."""
    process = "u u~ > t{} t~, t > b e+ ve"
    momenta = sample_momenta(jaxdip.matrix_element(process.format("")).subprocess, 4)
    right, left = (
        compute_reference_m2(jaxdip.matrix_element(process.format(each)), momenta) for each in ("{R}", "{L}")
    )
    top, lepton = momenta[:, 2:5].sum(1), momenta[:, 3]
    momentum = np.linalg.norm(top[:, 1:], axis=1)
    along = np.sum(lepton[:, 1:] * top[:, 1:], 1) / momentum
    cosine = (top[:, 0] * along - momentum * lepton[:, 0]) / (top[:, 0] * lepton[:, 0] - momentum * along)
    np.testing.assert_allclose(right / left, (1 + cosine) / (1 - cosine), rtol=1e-9)


@pytest.mark.parametrize("process", ["g g > t t~", "b g > t w-"])
def test_draws_follow_the_polarised_amplitudes(process):
    amplitude = jaxdip.matrix_element(process)
    subprocess, recorded, point = (
        amplitude.subprocess,
        amplitude.recorded,
        build_point(amplitude.subprocess.model),
    )
    momenta = sample_momenta(subprocess, 1)
    expected = np.zeros((len(recorded.helicity_table.helicities), len(recorded.colour_tags)))
    for row, helicities in zip(expected, recorded.helicity_table.helicities, strict=True):
        polarised = Amplitude(polarise_subprocess(subprocess, helicities))
        weights = (
            np.sum(compute_reference_amplitudes(polarised, momenta)[..., 0] ** 2, 1)
            * polarised.recorded.is_leading_flow
        )
        for (index, tags), (weight, other) in itertools.product(
            enumerate(recorded.colour_tags), zip(weights, polarised.recorded.colour_tags, strict=True)
        ):
            row[index] += np.array_equal(tags, other) * weight / weights.sum()
        row *= compute_reference_m2(polarised, momenta)
    uniforms = np.random.default_rng(1).random((4, DRAW_COUNT))
    m2, states, _ = amplitude.bind_parameters(point).evaluate_states(
        np.repeat(momenta[0, ..., None], DRAW_COUNT, -1), DRAW_COUNT, None, uniforms
    )
    np.testing.assert_allclose(m2[0], expected.sum() / 4, rtol=1e-10)
    counts = np.zeros_like(expected)
    np.add.at(counts, tuple(np.asarray(states)[:2]), 1)

    def compute_p_value(weights):
        means = DRAW_COUNT * weights.ravel() / weights.sum()
        is_populated = means > 5
        return chi2.sf(
            np.sum(((counts.ravel() - means) ** 2)[is_populated] / means[is_populated]), is_populated.sum()
        )

    assert compute_p_value(expected) > 1e-4
    assert compute_p_value(np.roll(expected, len(expected) // 2, 0)) < 1e-4
