"""Amplitudes, surrogates and events with explicit colours."""

import itertools

import numpy as np
import pytest

import jaxdip
from jaxdip.amplitudes.colour_assignments import ColourAssignments
from tests import references

SAMPLED = {"amplitudes.colour": "sampled"}


def evaluate_assignments(amplitude, point, colours, model):
    """|M|² at one point for each of the assignments [n, legs, 2]."""
    points = np.concatenate([np.broadcast_to(point, (len(colours), *point.shape)), colours], 2)
    return amplitude.sampled(points.transpose(1, 2, 0), model)


def check_sum_over_assignments(amplitude, momenta, m2, model):
    table = ColourAssignments.from_subprocess(amplitude.subprocess)
    sums = [
        evaluate_assignments(amplitude, point, table.representatives, model) @ table.sizes
        for point in momenta
    ]
    np.testing.assert_allclose(sums, m2, rtol=1e-9)


@pytest.mark.parametrize("name", ["gg_ggg", "gg_ttxgg", "uu_uug", "gu_emepug", "uux_ttxgddx"])
def test_the_sum_over_assignments_is_madgraphs_colour_sum(name):
    process, momenta, m2, model = references.load_matrix_element(name)
    check_sum_over_assignments(jaxdip.matrix_element(process), momenta[:2], m2[:2], model)


def test_the_classes_stand_for_every_assignment():
    process, momenta, m2, model = references.load_matrix_element("uu_uug")
    amplitude = jaxdip.matrix_element(process)
    present = ColourAssignments.from_subprocess(amplitude.subprocess).representatives[0] >= 0
    every = np.full((3 ** present.sum(), *present.shape), -1)
    every[:, present] = list(itertools.product(range(3), repeat=present.sum()))
    values = evaluate_assignments(amplitude, momenta[0], every, model)
    assert values.sum() == pytest.approx(m2[0], rel=1e-9)
    assert 0 < np.mean(values > 0) < 0.2


@pytest.mark.parametrize(
    ("process", "options", "message"),
    [
        ("e+ e- > mu+ mu-", {}, "no coloured leg"),
        ("g g > t t~", {"amplitudes": np.sum}, "built-in amplitudes"),
    ],
)
def test_refusals(process, options, message):
    with pytest.raises(jaxdip.CardError, match=message):
        jaxdip.generate(process, 1, settings=SAMPLED, **options)
