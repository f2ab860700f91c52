"""Process strings, and their expansion into subprocesses."""

import contextlib
import itertools
from collections import Counter

import chex
import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdip
from jaxdip.config.card import read_card
from jaxdip.config.run_config import resolve_config
from jaxdip.integrands.born import build_integrands
from jaxdip.models.standard_model import build_default_model
from jaxdip.processes.diagrams import build_diagrams
from jaxdip.processes.parser import parse_process
from jaxdip.processes.subprocesses import parse_subprocess

MODEL = build_default_model()
get_particle = MODEL.get_particle


@pytest.mark.parametrize(
    "text",
    [
        "g g > t t~ g",
        "G G > T T~ G",
        "gg>tt~g",
        " g  g\t->  t tbar g\r\n",
        "21 21 > 6 -6 21",
        "g g->t t~ gluon",
    ],
)
def test_spellings_of_one_process(text):
    assert parse_subprocess(text).pdg == (21, 21, 6, -6, 21)


@pytest.mark.parametrize(
    "text", ["e+ e- > mu+ mu-", "e+e->mu+mu-", "e+ e- -> mu+ mu-", "e+e-->mu+mu-", "-11 11 -> -13 13"]
)
def test_a_charge_is_not_half_an_arrow(text):
    assert parse_subprocess(text).pdg == (-11, 11, -13, 13)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("p p > t t~, t > b w+, w+ > e+ ve", "needs parentheses"),
        ("p p > t t~, (t > b w+", "not balanced"),
        ("p p > t t~, t > b w-", "in the decay of t, charge"),
        ("p p > t t~, g g > t t~", "one incoming particle"),
        ("p p > e+ e-, e- > e- a", "no width"),
        ("p p > t t~ @1 QED=2", "one tag"),
        ("p p > t{0} t~", "no polarisation"),
        ("p p > z{X} z", "A polarisation is"),
        ("p p > z{T} z{L}", "overlap"),
        ("p p > t t~; t > b w+", "mix collisions and decays"),
        ("p p > t t~ [QCD]", "NLO"),
        ("p p > j j QDE=2", "Did you mean 'QED'"),
        ("p p > j j QED<2", "compared by"),
        ("p p > j j QED=", "written as"),
        ("p p > j j QED=0 QED=2", "twice"),
        ("p p > j j QCD^2==-2", "Negative"),
        ("p p > e- e+ QED=1", "of these orders"),
        ("p p > h", "needs the model 'heft'"),
        ("u s~ > e+ ve", "needs the model 'sm-ckm"),
        ("p p > e- e+ / a z", "passes the filters"),
        ("p p > e- e+ $", "followed by particles"),
        ("p p > w+ > e- e+", "passes the filters"),
        ("p p > e- e+ gluno", "Did you mean 'gluon'"),
        ("p p t t~", "needs '>'"),
        ("g g g > t t~", "one or two incoming"),
        ("g g > t t~ g g g g g g g", "3 to 10 legs"),
        ("g g > g g g g g g", "7 of them gluons"),
        ("p p > t t~ j j j j j j", "9 coloured legs"),
        ("p p > e- e-", "not conserved"),
        ("g g > e- e+", "no tree diagram"),
    ],
)
def test_refusals_name_the_cause(text, cause):
    with pytest.raises(jaxdip.ProcessError, match=cause):
        jaxdip.subprocesses(text)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.text(max_size=20)
    | st.lists(st.sampled_from([*"gudtzhpj>~+-, 6/$(){}@=;", "e-", "e+", "ve", "w+", "->"]), max_size=7).map(
        "".join
    )
)
def test_any_text_parses_or_is_refused(text):
    try:
        assert jaxdip.subprocesses(text)
    except jaxdip.ProcessError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize(
    "text",
    [
        "p p > e- e+ j j",
        "p p > l+ vl j j",
        "p p > t t~ j j",
        "p p > j j",
        "u p > j j",
        "p p > t j",
        "p p > j j u",
        "p p > h j j",
    ],
)
def test_groups_hold_each_assignment_exactly_once(text):
    beams, outgoing, *_ = parse_process(text, MODEL)
    candidates = {
        (*first, *sorted(final))
        for first in itertools.product(*beams)
        for final in itertools.product(*outgoing)
        if sum(round(3 * get_particle(pdg).charge) for pdg in first)
        == sum(round(3 * get_particle(pdg).charge) for pdg in final)
        and sum((0 < pdg < 7) - (-7 < pdg < 0) for pdg in first)
        == sum((0 < pdg < 7) - (-7 < pdg < 0) for pdg in final)
    }
    orders = {pdg: build_diagrams(MODEL, pdg, 2, ()).orders.values() for pdg in candidates}
    orders = {pdg: min((each["WEIGHTED"] for each in found), default=None) for pdg, found in orders.items()}
    lowest = min(order for order in orders.values() if order is not None)
    found = Counter(
        (*first, *sorted(row[2:]))
        for group in jaxdip.subprocesses(text)
        for row in group.flavours
        for first in [row[:2], row[1::-1]][: 1 + group.mirrored]
    )
    assert found == Counter(pdg for pdg, order in orders.items() if order == lowest)


@pytest.mark.parametrize("beams", ["p p", "e+ e-", "h", "z", "w+", "t"])
def test_merged_flavours_have_the_same_diagrams(beams):
    def summarise_diagrams(pdg, incoming):
        lines = build_diagrams(MODEL, pdg, incoming, ()).lines.items()
        return Counter((line.mask, abs(line.pdg) * (abs(line.pdg) > 20), len(ways)) for line, ways in lines)

    systems = ["", "h", "z", "a", "w+", "l+ l-", "l+ vl", "vl vl~", "t", "t t~"]
    compared = 0
    for pair, jets in itertools.product(itertools.combinations_with_replacement(systems, 2), range(5)):
        text = f"{beams} > {' '.join(pair)}" + " j" * jets
        if len(text.split()) > 6:
            continue
        with contextlib.suppress(jaxdip.ProcessError):
            for group in jaxdip.subprocesses(text):
                for row in group.flavours[1:]:
                    assert summarise_diagrams(row, group.incoming) == summarise_diagrams(
                        group.pdg, group.incoming
                    ), (text, row)
                    compared += 1
    assert compared


@pytest.mark.parametrize(("jets", "groups"), [(2, 28), (3, 40), (4, 105)])
def test_flavours_and_mirrors_are_merged(jets, groups):
    assert len(jaxdip.subprocesses("p p > e- e+" + " j" * jets)) == groups


def test_the_subprocesses_of_a_process_share_one_compiled_integrand():
    setting = resolve_config(read_card("p p > e- e+ j j"))
    chex.clear_trace_counter()
    channels = jax.jit(chex.assert_max_traces(lambda integrand: integrand.space.active.sum(), n=1))
    assert len({int(channels(integrand)) for integrand in build_integrands(setting)}) > 1
