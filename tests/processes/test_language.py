"""Multiparticles, several lines, filters, decay chains and the default model's Yukawa couplings."""

from collections import Counter

import pytest

import jaxdip
from jaxdip.models.standard_model import build_point


def sum_assignments(text, **options):
    """Return each final state's factor relative to that of distinguishable particles."""
    totals = Counter()
    for group in jaxdip.subprocesses(text, **options):
        for row, factor in zip(
            group.flavours, group.compute_flavour_factors(build_point(group.model)), strict=True
        ):
            totals[tuple(sorted(row[2:]))] += factor / group.symmetry_factor
    return {state: total for state, total in totals.items() if total}


def list_propagators(text):
    (group,) = jaxdip.subprocesses(text)
    return {abs(line.pdg) for line in group.diagrams.propagators}


def test_definitions_build_on_each_other():
    define = {"ell+": "e+ MU+ ta+", "Heavy+": "ell+ / e+", "p": "p / g"}
    groups = jaxdip.subprocesses("p p > heavy+ vl", define=define)
    assert {row[2] for group in groups for row in group.flavours} == {-13, -15}
    with pytest.raises(jaxdip.ProcessError, match="cannot be named 'z'"):
        jaxdip.subprocesses("p p > z", define={"z": "a"})


def test_lines_are_numbered_by_their_tag_or_position():
    groups = jaxdip.subprocesses(["u d~ > w+ h", "u u~ > z h g @ 7", "u u~ > z h"])
    assert [(each.process_id, len(each.pdg)) for each in groups] == [(1, 4), (7, 5), (3, 4)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("e+ e- > ve ve~", {23, 24}),
        ("e+ e- > ve ve~ /w-", {23}),
        ("e+ e- > ve ve~ $$ z w+ w-", {24}),
        ("e+ e- > z > ve ve~", {23}),
        ("e+ e- > a | z > e+ e- / a", {23}),
        ("u u~ > t t~ > b b~ w+ w-", {6, 21}),
        ("u u~ > d d~ / g", {22, 23, 24}),
    ],
)
def test_filters_select_propagators(text, expected):
    assert list_propagators(text) == expected


def test_s_channel_filters_distinguish_a_particle_from_its_antiparticle():
    assert list_propagators("u d~ > e+ ve $$ w-") == {24}
    with pytest.raises(jaxdip.ProcessError, match="passes the filters"):
        jaxdip.subprocesses("u d~ > e+ ve $$ w+")


EEEE, EEMM, MMMM = (-11, -11, 11, 11), (-13, -11, 11, 13), (-13, -13, 13, 13)


@pytest.mark.parametrize(
    ("decays", "expected"),
    [
        ("z > e+ e-", {EEEE: 0.5}),
        ("z > e+ e-, z > mu+ mu-", {EEMM: 1}),
        ("z > l+ l-", {EEEE: 0.5, EEMM: 1, MMMM: 0.5}),
        ("z > l+ l-, z > l+ l-", {EEEE: 0.5, EEMM: 1, MMMM: 0.5}),
        ("z > l+ l-, z > mu+ mu-", {EEMM: 1, MMMM: 0.5}),
    ],
)
def test_identical_decays_count_once(decays, expected):
    assert sum_assignments(f"u u~ > z z, {decays}") == expected
    assert len(jaxdip.subprocesses(f"u u~ > z z, {decays}")) == 1


def test_polarisations_make_particles_distinct():
    assert sum_assignments("u u~ > z{0} z{T}, z > l+ l-") == {EEEE: 1, EEMM: 2, MMMM: 1}


def test_a_chain_lists_its_resonances_and_identical_legs():
    (group,) = jaxdip.subprocesses("g g > t t~ g g, (t > w+ b, w+ > e+ ve), t~ > b~ w- g")
    assert group.pdg == (21, 21, -11, 12, 5, -5, -24, 21, 21, 21)
    assert {each[:2] for each in group.resonances} == {(0b11100, 6), (0b1100, 24), (0b11100000, -6)}
    assert group.identical_leg_ids == (0, 1, 2, 3, 4, 5, 6, 7, 8, 8) and group.symmetry_factor == 2
    assert jaxdip.subprocesses(group.name)[0] == group


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("e+ e- > mu+ mu- b b~", {"ymb"}),
        ("h > ta+ ta-", {"ymtau"}),
        ("b b~ > ta+ ta-", {"ymb", "ymtau"}),
        ("p p > z h, h > b b~", {"ymb"}),
        ("p p > ta+ ta-", set()),
        ("p p > t t~ b b~", set()),
        ("p p > z h", set()),
    ],
)
def test_a_named_b_or_tau_has_its_yukawa_coupling_where_it_contributes(text, expected):
    model = jaxdip.subprocesses(text)[0].model
    assert model.parameters.keys() & {"ymb", "ymtau"} == expected and not model.get_particle(5).massive


def test_ckm_mixing_adds_no_subprocess():
    diagonal, mixed = (
        jaxdip.subprocesses("p p > l+ vl j j", name) for name in ("sm-no_b_mass", "sm-ckm_no_b_mass")
    )
    assert len(mixed) == len(diagonal)
    assert sum(len(each.flavours) for each in mixed) > 2 * sum(len(each.flavours) for each in diagonal)
