"""Exact amplitudes against MadGraph and Sherpa, and the executor against a NumPy reference."""

import itertools
import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdip
from jaxdip.amplitudes import inputs
from jaxdip.amplitudes.amplitude import Amplitude
from jaxdip.processes.subprocesses import Subprocess, parse_subprocess
from tests import references
from tests.amplitudes.evaluation import compute_reference_m2

MODEL = jaxdip.StandardModel()
# tests/validation/test_model_amplitudes.py has these too, and compiles every tape.
LARGEST_PROCESSES = {"gg_emepgggddx", "gg_ttxggg", "ug_ttxgggu"}


def draw_momenta(group, n, seed):
    masses, rng = [MODEL.mass(pdg) for pdg in group.pdg[2:]], np.random.default_rng(seed)
    return np.array(jaxdip.rambo(rng.random((n, 3 * len(masses) - 4)), 900.0, masses, beams=True)[0])


@pytest.mark.parametrize("name", sorted(set(references.MATRIX_ELEMENTS) - LARGEST_PROCESSES))
def test_agrees_with_madgraph(name):
    process, momenta, expected, model = references.load_matrix_element(name)
    values = compute_reference_m2(jaxdip.matrix_element(process), momenta[:4], model)
    np.testing.assert_allclose(values, expected[:4], rtol=1e-9)


@pytest.mark.parametrize(
    "reference",
    json.loads((references.DATA_DIRECTORY / "sherpa_electroweak.json").read_text())["points"],
    ids=lambda x: x["process"],
)
def test_electroweak_vertices_agree_with_sherpa(reference):
    model = replace(
        MODEL, z_width=float(reference["z_width"]), w_width=float(reference["w_width"]), higgs_width=0.0
    )
    values = compute_reference_m2(
        jaxdip.matrix_element(reference["process"]), np.array(reference["momenta"]), model
    )
    np.testing.assert_allclose(values, reference["m2"], rtol=1e-9)


def test_public_function_under_jit_and_vmap():
    process, momenta, expected, _ = references.load_matrix_element("gg_ttxg")
    me = jaxdip.matrix_element(process)
    assert me(momenta).dtype == np.float64
    np.testing.assert_allclose(me(momenta), expected, rtol=1e-9)
    np.testing.assert_allclose(
        jax.jit(jax.vmap(me))(momenta.reshape(2, 8, 5, 4)).ravel(), expected, rtol=1e-9
    )
    couplings = jax.vmap(lambda alpha_s: me(momenta[0], replace(MODEL, alpha_s=alpha_s)))(
        np.array([0.118, 0.236])
    )
    np.testing.assert_allclose(couplings, expected[0] * np.array([1, 8]), rtol=1e-9)
    assert me(momenta[:0]).shape == (0,)
    with pytest.raises(jaxdip.ProcessError, match=r"\[..., 5, 4\]"):
        me(momenta[:, :4])
    with pytest.raises(jaxdip.ProcessError, match="sum over subprocesses"):
        jaxdip.matrix_element("p p > t t~")


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-4)])
def test_executor_matches_the_numpy_reference(dtype, tolerance):
    amplitude = jaxdip.matrix_element("u u~ > t t~ g d d~")
    momenta = draw_momenta(amplitude.subprocess, 100, 1)
    values = amplitude.evaluate_points(momenta.transpose(1, 2, 0), MODEL, 100, dtype)
    np.testing.assert_allclose(values, compute_reference_m2(amplitude, momenta), rtol=tolerance)
    # Three quark lines are joined at leading colour by 2 of their 3! pairings, and the gluon takes one of 3 lines.
    assert amplitude.recorded.is_leading_flow.sum() == 6


@pytest.mark.parametrize("process", ["u u~ > g g g", "u g > u d d~ g", "g g > g g"])
def test_colour_matrix_matches_explicit_generators(process):
    basis = []
    for i, j in itertools.combinations(range(3), 2):
        unit = np.outer(np.eye(3)[i], np.eye(3)[j])
        basis += [unit + unit.T, 1j * (unit - unit.T)]
    generators = np.array([*basis, np.diag([1, -1, 0]), np.diag([1, 1, -2]) / 3**0.5]) / 2**0.5
    amplitude = jaxdip.matrix_element(process)
    tensors = []
    for tags in amplitude.recorded.colour_tags:
        operands = []
        for leg, (pdg, pair) in enumerate(zip(amplitude.subprocess.pdg, tags - 490, strict=True)):
            index = [int(tag) for tag in (pair if leg < 2 else pair[::-1]) if tag > 0]
            operands += [generators, [leg, *index]] if pdg == 21 else [np.eye(3), [leg, *index]]
        tensors.append(np.einsum(*operands, range(len(tags)), optimize=True).ravel())
    root = amplitude.recorded.colour_matrix_sqrt
    np.testing.assert_allclose(root.T @ root, np.array(tensors).conj() @ np.array(tensors).T, atol=1e-9)


@pytest.mark.parametrize("text", ["p p > e- e+ j j", "p p > l+ vl j j", "p p > t t~ j j"])
def test_merged_flavours_have_one_amplitude(text):
    for group in jaxdip.subprocesses(text):
        momenta = draw_momenta(group, 4, 2)
        first, last = (
            compute_reference_m2(Amplitude(Subprocess((row,))), momenta)
            for row in (group.pdg, group.flavours[-1])
        )
        np.testing.assert_allclose(first, last, rtol=1e-10)


GROUPS = st.sampled_from(
    [
        group
        for text in ("p p > e- e+ j j", "p p > e+ ve j j", "p p > j j j j")
        for group in jaxdip.subprocesses(text)
    ]
)
random_processes = settings(derandomize=True, deadline=None, max_examples=12)


@random_processes
@given(GROUPS, st.integers(0, 1000))
def test_lorentz_invariance(group, seed):
    momenta, rng = draw_momenta(group, 4, seed), np.random.default_rng(seed)
    generator = np.diag([1.0, -1, -1, -1]) @ (lambda a: a - a.T)(rng.normal(size=(4, 4)) / 2)
    transformation = np.asarray(jax.scipy.linalg.expm(generator))
    amplitude = Amplitude(group)
    np.testing.assert_allclose(
        compute_reference_m2(amplitude, momenta @ transformation.T),
        compute_reference_m2(amplitude, momenta),
        rtol=1e-9,
    )


@random_processes
@given(GROUPS, st.permutations(range(2)), st.permutations(range(2, 6)))
def test_permutation_invariance(group, beams, final):
    order, momenta = [*beams, *final], draw_momenta(group, 4, 3)
    permuted = Amplitude(Subprocess((tuple(group.pdg[leg] for leg in order),)))
    np.testing.assert_allclose(
        compute_reference_m2(permuted, momenta[:, order]),
        compute_reference_m2(Amplitude(group), momenta),
        rtol=1e-9,
    )


@random_processes
@given(GROUPS.filter(lambda group: 21 in group.pdg[2:]))
def test_gauge_invariance(group):
    leg, momenta, amplitude = group.pdg.index(21, 2), draw_momenta(group, 4, 4), Amplitude(group)

    def add_momentum_to_polarisations(work):
        for offset in range(8):
            momentum = work[inputs.get_leg_row(leg, inputs.MOMENTUM + offset % 4, 6)]
            work[inputs.get_leg_row(leg, inputs.POLARISATIONS + offset, 6)] += 3 * momentum

    shifted = compute_reference_m2(amplitude, momenta, edit=add_momentum_to_polarisations)
    np.testing.assert_allclose(shifted, compute_reference_m2(amplitude, momenta), rtol=1e-9)


@pytest.mark.parametrize(
    "process", ["g g > t t~", "u g > z u", "u d~ > w+ g", "e- e+ > w+ w-", "u u~ > d d~"]
)
def test_crossing_all_legs(process):
    group = parse_subprocess(process)
    momenta, backward = draw_momenta(group, 4, 5), Subprocess((group.pdg[2:] + group.pdg[:2],))
    summed = [
        compute_reference_m2(amplitude, at) / amplitude.get_kernel().averaging_factor
        for amplitude, at in ((Amplitude(group), momenta), (Amplitude(backward), np.roll(momenta, 2, 1)))
    ]
    np.testing.assert_allclose(*summed, rtol=1e-9)


@pytest.mark.parametrize("angle", [0.0, 1e-9, np.pi - 1e-9, np.pi])
def test_legs_along_the_beam_keep_their_precision(angle):
    direction = np.array([np.sin(angle), 0, np.cos(angle)])
    momenta = 50 * np.array([[[1, 0, 0, 1], [1, 0, 0, -1], [1, *direction], [1, *-direction]]] * 4)
    value = compute_reference_m2(jaxdip.matrix_element("u u~ > d d~"), momenta)
    exact = (4 * np.pi * 0.118) ** 2 * 2 / 9 * (1 + np.cos(angle) ** 2)
    np.testing.assert_allclose(value, exact, rtol=1e-13)
