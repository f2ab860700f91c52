"""The resonances that events get from their diagrams, at chosen invariant masses."""

import jax
import numpy as np
import pytest

import jaxdip
from jaxdip.generation import resonances
from jaxdip.models.standard_model import build_point
from tests import references

TOY = str(references.DATA_DIRECTORY / "ufo" / "toy")


def decay_at_rest(node, rng):
    """Return {leg: momentum} for `node`, which is a massless leg's index or (mass, first product, second product)."""
    if isinstance(node, int):
        return {node: None}
    mass, *products = node
    first, second = (0.0 if isinstance(each, int) else each[0] for each in products)
    size = np.sqrt((mass**2 - (first + second) ** 2) * (mass**2 - (first - second) ** 2)) / (2 * mass)
    direction = rng.normal(size=3)
    momenta = {}
    for product, product_mass, sign in zip(products, (first, second), (1, -1), strict=True):
        p = sign * size * direction / np.linalg.norm(direction)
        energy = np.hypot(size, product_mass)
        for leg, q in decay_at_rest(product, rng).items():
            if q is None:
                momenta[leg] = np.array([energy, *p])
            else:
                boosted_energy = (energy * q[0] + p @ q[1:]) / product_mass
                shift = p * (q[0] + boosted_energy) / (energy + product_mass)
                momenta[leg] = np.array([boosted_energy, *(q[1:] + shift)])
    return momenta


def find_resonances(process, tree, colours=None, model=None, row=None, source_legs=None):
    """Return {legs: PDG number} for one event of the flavour assignment `row`, by default the first."""
    groups = jaxdip.subprocesses(process, model)
    index = next(index for index, each in enumerate(groups) if row is None or row in each.flavours)
    leg_count = len(groups[index].pdg)
    momenta, tags = np.zeros((leg_count, 4, 1)), np.zeros((leg_count, 2, 1), int)
    for leg, momentum in decay_at_rest(tree, np.random.default_rng(0)).items():
        momenta[leg, :, 0] = momentum
    for leg, pair in (colours or {}).items():
        tags[leg, :, 0] = pair
    assignment = sum(len(each.flavours) for each in groups[:index]) + (
        groups[index].flavours.index(row) if row else 0
    )
    table = resonances.build_resonance_table(groups, build_point(groups[0].model))
    legs = np.array(source_legs or range(leg_count))[:, None]
    columns = jax.jit(resonances.find_resonances)(table, index, np.array([assignment]), momenta, tags, legs)
    pdgs, masks = (np.ravel(column).tolist() for column in columns)
    legs = (tuple(leg for leg in range(leg_count) if mask >> leg & 1) for mask in masks)
    return {key: pdg for key, pdg in zip(legs, pdgs, strict=True) if pdg}


@pytest.mark.parametrize(("mass", "expected"), [(125.001, {(4, 5): 25}), (92, {(4, 5): 23}), (160, {})])
def test_quark_pair_is_the_boson_whose_window_holds_it(mass, expected):
    tree, colours = (400, (30, 2, 3), (mass, 4, 5)), {4: (501, 0), 5: (0, 501)}
    assert find_resonances("e+ e- > mu+ mu- b b~", tree, colours) == {(2, 3): 23} | expected


def test_colour_flow_must_fit_the_resonance():
    process, tree = "u u~ > d d~ QED<=2", (91, 2, 3)
    assert find_resonances(process, tree, {2: (501, 0), 3: (0, 501)}) == {(2, 3): 23}
    assert find_resonances(process, tree, {2: (501, 0), 3: (0, 502)}) == {}


@pytest.mark.parametrize(("top_mass", "expected"), [(174, {(2, 3, 4): 6}), (250, {})])
def test_top_contains_its_w(top_mass, expected):
    tree, colours = (900, (top_mass, 2, (80, 3, 4)), 5), {2: (501, 0), 5: (0, 502)}
    assert find_resonances("u d~ > b e+ ve b~ QCD=0", tree, colours) == {(3, 4): 24} | expected


def test_decay_chain_is_recorded_outside_the_window():
    tree, colours = (900, (250, 2, (10, 3, 4)), 5), {2: (501, 0), 3: (503, 0), 4: (0, 503), 5: (0, 502)}
    process = "u d~ > t b~, (t > b w+, w+ > c s~)"
    assert find_resonances(process, tree, colours) == {(2, 3, 4): 6, (3, 4): 24}


@pytest.mark.parametrize(("row", "expected"), [((2, -3), 24), ((3, -2), -24)])
def test_charge_of_the_w_follows_the_flavours(row, expected):
    groups = jaxdip.subprocesses("p p > j j QCD=0", "sm-ckm")
    initial = (2, -1) if expected > 0 else (1, -2)
    flavours = next(
        each
        for group in groups
        for each in group.flavours
        if each[:2] == initial and set(each[2:]) == set(row)
    )
    colours = {leg: (501, 0) if flavours[leg] > 0 else (0, 501) for leg in (2, 3)}
    assert find_resonances("p p > j j QCD=0", (80, 2, 3), colours, "sm-ckm", flavours) == {(2, 3): expected}


def test_identical_leptons_are_paired_by_mass_in_the_written_leg_order():
    process, tree = "u u~ > e- e+ e- e+", (400, (91, 2, 5), (90, 3, 4))
    assert find_resonances(process, tree) == {(2, 5): 23, (3, 4): 23}
    assert find_resonances(process, tree, source_legs=[0, 1, 4, 3, 2, 5]) == {(2, 3): 23, (4, 5): 23}


@pytest.mark.parametrize(("mass", "expected"), [(1010, {(2, 3): 9000032}), (91, {})])
def test_new_boson_in_a_model_without_z(mass, expected):
    assert find_resonances("u u~ > e- e+", (mass, 2, 3), model=TOY) == expected
