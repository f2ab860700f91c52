"""User-defined amplitudes, cuts and scales."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdip
from jaxdip.config.card import read_card
from jaxdip.config.run_config import resolve_config
from jaxdip.config.user_functions import assign_amplitudes
from jaxdip.integrands.signatures import compute_function_signatures
from tests.comparisons import compute_mean_and_error, compute_shape_p_value

PROCESS = "p p > t t~"


def is_forward(momenta):
    """A cut that breaks the beam-exchange and azimuthal symmetries, and keeps a quarter of the events."""
    return (momenta[:, 2, 3] > 0) & (momenta[:, 2, 1] > 0)


def compute_top_mt(momenta):
    return jnp.sqrt(momenta[:, 2, 0] ** 2 - momenta[:, 2, 3] ** 2)


def compute_annihilation_m2(momenta):
    """u~ u > t~ t, in plain NumPy (Ellis, Stirling and Webber, table 10.2)."""
    p = np.asarray(momenta)
    s, t1, t2 = (2 * (p[:, 0, 0] * p[:, k, 0] - np.sum(p[:, 0, 1:] * p[:, k, 1:], 1)) for k in (1, 2, 3))
    return (4 * np.pi * 0.118) ** 2 * 4 / 9 * ((t1**2 + t2**2) / s**2 + 2 * 173.4**2 / s)


AMPLITUDES = {
    "g g > t t~": None,
    "u~ u > t~ t": jaxdip.ExternalAmplitude(compute_annihilation_m2, seconds=1e-4),
}
FUNCTIONS = {"cut": is_forward, "scale": compute_top_mt, "amplitudes": AMPLITUDES}


@pytest.fixture(scope="module")
def generator_directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("functions") / "prepared"
    jaxdip.prepare(PROCESS, 10_000, output=path, seed=1, **FUNCTIONS)
    return path


def test_functions_give_the_built_in_result(generator_directory):
    events = jaxdip.generate(generator_directory, 20_000, seed=2, **FUNCTIONS)
    # In tt~ production, the default scale HT/2 is the top's transverse mass.
    built_in = jaxdip.generate(PROCESS, 80_000, seed=3)
    assert np.all(is_forward(events.momenta))
    np.testing.assert_allclose(events.mu_r, compute_top_mt(events.momenta))
    assert abs(4 * events.cross_section - built_in.cross_section) < 4 * np.hypot(
        4 * events.error, built_in.error
    )
    assert events.summary["exact_evaluations"] < events.summary["trials"]
    selected = built_in[is_forward(built_in.momenta)]
    for observable in (lambda e: e.momenta[:, 2, 3], lambda e: e.pdg[:, 0] - e.pdg[:, 1] / 30):
        assert (
            compute_shape_p_value(observable(events), events.weights, observable(selected), selected.weights)
            > 1e-4
        )
    # Quarks are harder than antiquarks, so forward tops prefer a quark from the +z beam. A cut applied
    # before the random beam exchange would remove this asymmetry.
    mean, error = compute_mean_and_error(np.sign(events.pdg[:, 0] - events.pdg[:, 1]))
    assert mean > 4 * error


def test_events_record_the_signatures_and_the_summary_names_the_functions(generator_directory):
    events = jaxdip.generate(generator_directory, 10, seed=2, **FUNCTIONS)
    names = ["cut", "scale", "amplitude u u~ > t t~"]
    config = resolve_config(read_card(PROCESS), is_forward, compute_top_mt)
    expected = compute_function_signatures(config, assign_amplitudes(AMPLITUDES, config.subprocesses))
    assert events.info.function_signatures == expected and list(expected) == names
    assert (events.summary["user_functions"], events.summary["scale"]) == (names, "user function")


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({"cut": None}, "prepared with a user's cut"),
        ({"cut": lambda p: p[:, 2, 3] > 0}, "The cut differs"),
        ({"cut": lambda p: is_forward(p) & (p[:, 2, 1] > 0.02)}, "The cut differs"),
        ({"scale": lambda p: 1.01 * compute_top_mt(p)}, "The scale differs"),
        (
            {"amplitudes": AMPLITUDES | {"u~ u > t~ t": lambda p: 2 * compute_annihilation_m2(p)}},
            "amplitude u u~ > t t~ differs",
        ),
        ({"amplitudes": AMPLITUDES | {"g g > t t~": compute_annihilation_m2}}, "prepared without"),
    ],
)
def test_stored_generator_rejects_other_functions(generator_directory, replacements, message):
    with pytest.raises(jaxdip.CardError, match=message):
        jaxdip.generate(generator_directory, 1, **FUNCTIONS | replacements)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"amplitudes": compute_annihilation_m2}, "It lacks"),
        ({"amplitudes": {"g g > g g": None}}, "not a subprocess"),
        ({"cut": lambda p: np.asarray(p)[:, 0, 0] > 0}, "must be a JAX function"),
        ({"scale": lambda p: p[2, 0]}, r"to shape \[11\]"),
    ],
)
def test_invalid_functions_are_rejected(options, message):
    with pytest.raises(jaxdip.CardError, match=message):
        jaxdip.generate(PROCESS, 1, **options)


def test_legs_arrive_in_the_order_that_the_user_named():
    groups = jaxdip.subprocesses("u p > e- e+ u g")
    (external,) = assign_amplitudes(
        {"g u > g e+ u e-": lambda p: p[:, :, 0] @ 10.0 ** np.arange(6)[::-1]}, groups
    )
    assert external.evaluate_batch(np.arange(6.0)[:, None, None] * np.ones((6, 4, 1))) == 105342
