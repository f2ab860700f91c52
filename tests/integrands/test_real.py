"""The real emission minus its dipoles."""

import json
from functools import cache

import numpy as np
import pytest

import jaxdip
from jaxdip.dipoles.enumeration import enumerate_dipoles
from jaxdip.integrands import real as subtraction
from tests import references

LIMIT_PARAMETER = 1e-4  # the relative energy of a soft parton, or the angle of a collinear pair


@cache
def get_integrand(process, model=None):
    return jaxdip.subtracted_integrand(process, settings={"model.name": model} if model else None)


def add_massless_energy(spatial):
    return np.concatenate([np.linalg.norm(spatial, axis=-1, keepdims=True), spatial], -1)


def sample_near_limit(legs, emitter, emitted, rng):
    """Return events whose parton `emitted` is collinear to `emitter`, or soft if that is None."""
    spatial = rng.normal(size=(20, legs, 3)) * 80
    direction = (
        {None: 0, 0: [0, 0, 70], 1: [0, 0, -70]}[emitter]
        if emitter in (None, 0, 1)
        else 0.6 * spatial[:, emitter]
    )
    spatial[:, emitted] = direction + LIMIT_PARAMETER * spatial[:, emitted]
    spatial[:, 2, :2] = -spatial[:, 3:, :2].sum(1)
    final = add_massless_energy(spatial[:, 2:])
    energy, pz = final[..., 0].sum(1), final[..., 3].sum(1)
    beams = [np.outer(energy + side * pz, [0.5, 0, 0, side / 2]) for side in (1, -1)]
    return np.concatenate([np.stack(beams, 1), final], 1)


def compute_limit_ratios(process, model=None):
    """Return dipoles / real emission for each point, in each singular limit of each subprocess."""
    rng, ratios = np.random.default_rng(1), {}
    for index, group in enumerate(get_integrand(process, model).subprocesses):
        limits = {(dipole.emitter, dipole.emitted) for dipole in enumerate_dipoles(group)}
        for limit in limits | {(None, leg) for leg in range(2, len(group.pdg)) if group.pdg[leg] == 21}:
            real, dipoles = get_integrand(process, model).terms(
                sample_near_limit(len(group.pdg), *limit, rng), index
            )
            ratios[group.name, limit] = dipoles.sum(0)[real != 0] / real[real != 0]
    return ratios


def find_failing_limits(process):
    return [
        limit
        for limit, ratio in compute_limit_ratios(process).items()
        if np.abs(ratio - 1).max() > 100 * LIMIT_PARAMETER
    ]


@pytest.mark.parametrize("process", ["p p > e- e+", "p p > e+ ve j"])
def test_dipoles_match_the_real_emission_in_every_limit(process):
    assert not find_failing_limits(process)


def test_the_limits_need_the_spin_correlations(monkeypatch):
    evaluate_kernels = subtraction._evaluate_kernels

    def evaluate_spin_averaged_kernels(*arguments):
        kernels = evaluate_kernels(*arguments)
        return kernels._replace(azimuthal=0 * kernels.azimuthal)

    monkeypatch.setattr(subtraction, "_evaluate_kernels", evaluate_spin_averaged_kernels)
    assert find_failing_limits("p p > e+ ve j")


def integrate_with_technical_cuts(process, cuts, precision, points):
    """Return the integral with the first technical cut, and the pull of the integral with each other one."""
    first, *others = (
        jaxdip.subtracted_integrand(process, settings={"scales.mu": 91.188}, technical_cut=cut)
        for cut in cuts
    )
    options = {"dim": first.dim, "indices": first.indices, "precision": precision}
    result = jaxdip.integrate(first, sampler=jaxdip.VegasOptions(bins=32, points=points), seed=1, **options)
    repeats = [jaxdip.integrate(f, sampler=result.sampler, seed=2, **options) for f in others]
    return result, [
        abs(repeat.value - result.value) / np.hypot(repeat.error, result.error) for repeat in repeats
    ]


def compute_sherpa_pull(process, value, error):
    reference = json.loads((references.DATA_DIRECTORY / "sherpa_subtracted.json").read_text())[
        "integrals_pb"
    ][process]
    return abs(value - reference[0]) / np.hypot(error, reference[1])


@pytest.mark.parametrize(
    ("process", "settings", "message"),
    [
        ("p p > e- e+ j j", {}, "up to one jet"),
        ("p p > t t~", {}, "a lepton pair"),
        ("p p > e- e+ j", {"cuts.jet_kt": 10}, "infrared-safe"),
    ],
)
def test_unsupported_requests_are_rejected(process, settings, message):
    with pytest.raises(jaxdip.JaxdipError, match=message):
        jaxdip.subtracted_integrand(process, settings=settings)
