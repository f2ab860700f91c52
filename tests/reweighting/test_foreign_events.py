"""Les Houches files in the styles of other programs: reading, matching to subprocesses, and adding weights."""

import gzip
import re
import sys
from dataclasses import replace

import numpy as np
import pytest

import jaxdip
from jaxdip.reweighting.kinematics import compute_mass, project_momenta
from jaxdip.reweighting.matching import _find_matches, _Signature
from tests.models.ufo_files import TOY
from tests.reweighting.samples import build_flat_events, sample_flat_momenta

PROCESS, SETTINGS = "u u~ > t t~ NP<=1", {"model.name": str(TOY)}
HEADER = """<header>
A \x1b[1mbanner that is not XML: NP<=1 & <init> in a <!-- comment </init> -->
<slha>
BLOCK TOY
  1 0.25 # gvq
  2 0.1 # gaq
BLOCK EFT
  3 4.0e-01 # ctg
</slha>
<initrwgt>
<weightgroup combine='envelope'><weight id='7' MUR='2.0'> muF=0.5 </weight></weightgroup>
</initrwgt>
</header>
"""
INIT = "<init>\n\n2212 2212 6.5D+03 6.5D+03 0 0 261000 261000 {} 1\n 6.0 0.1 1.0 9999\n# a comment\n</init>\n"
DECAY_EVENT = """<event mur2="400">
 7 9999 1.0 91.0 0.0078 0.12
 -2 -1 0 0 0 501 0 0 -50 50 0 0 1
 2 -1 0 0 502 0 0 0 50 50 0 0 -1
 21 1 1 2 502 501 10 0 0 10 0 0 9
 23 2 1 2 0 0 -10 0 0 90 89.4 0 9
 11 1 4 4 0 0 40 0 0 40 0 0 9
 22 3 0 0 0 0 0 0 0 0 0 0 9
 -11 1 4 0 0 0 -50 0 0 50 0 0 9

#pdf 2 -2 0.1 0.1 30.0 0.5 0.25
<weights> 2.0 3.0 </weights>
</event>
"""


def format_events(events, extra=""):
    """Return events with the beams and the top quarks in reverse order, and momenta of eight digits."""
    text = ""
    for index in range(len(events)):
        text += f"<event>\n4 9999 {events.weights[index]:.10e} 200 0.0078 {events.alpha_s[index]:.10e}\n"
        for leg in (1, 0, 3, 2):
            status = "-1 0 0" if leg < 2 else "1 1 2"
            momentum = " ".join(f"{part:.7e}" for part in np.roll(events.momenta[index, leg], -1))
            text += f"{events.pdg[index, leg]}\t{status} 0 0 {momentum} {events.masses[leg]} 0. 9.\n"
        text += f"{extra}</event>\n"
    return text


def format_file(events_text, header="", strategy=-4):
    body = header + INIT.format(strategy) + events_text
    return f'<LesHouchesEvents version="1.0">\n{body}</LesHouchesEvents>\n#seed 1\n'


@pytest.fixture(scope="module")
def events():
    return build_flat_events(PROCESS, SETTINGS | {"model.parameters.ctG": 0.4})


def test_resonances_multiplicities_and_weights_are_read(events, tmp_path):
    text = format_file(DECAY_EVENT + format_events(events[:1], "<weights>1 1</weights>\n"), strategy=3)
    (tmp_path / "events.lhe.gz").write_bytes(gzip.compress(text.replace("\n", "\r\n").encode("utf-8-sig")))
    read = jaxdip.read_events(tmp_path / "events.lhe.gz")
    assert read.pdg.tolist() == [[2, -2, 21, 11, -11], [2, -2, -6, 6, 0]]
    assert (read.resonances.tolist(), read.daughters.tolist()) == ([[23], [0]], [[0b11000], [0]])
    assert read.momenta[0, 0].tolist() == [50, 0, 0, 50] and read.helicities[0, :3].tolist() == [-1, 1, 9]
    assert (read.mu_r[0], read.mu_f[0], *read.pdf_values[0]) == (20, 30, 0.5, 0.25)
    assert read.weights.mean() == pytest.approx(read.cross_section) == 6
    np.testing.assert_allclose(read.variations[0] / read.weights[0], [2, 3])
    jaxdip.write_events(tmp_path / "copy.lhe", read)
    np.testing.assert_allclose(jaxdip.read_events(tmp_path / "copy.lhe").momenta, read.momenta, atol=1e-6)


@pytest.mark.parametrize("header", [HEADER, ""], ids=["header", "no header"])
def test_reweighting_adds_weights_and_keeps_the_text(events, tmp_path, header):
    extra = "# a & b\n<rwgt>\n<wgt id='7'>2.5</wgt>\n</rwgt>\n<other>1</other>\n" if header else ""
    original = format_file(format_events(events, extra), header)
    (tmp_path / "in.lhe").write_text(original)
    settings = (
        SETTINGS | {"variations.models": [{"ctu": 2.0}]} | ({} if header else {"model.parameters.ctG": 0.4})
    )
    jaxdip.reweight_file(tmp_path / "in.lhe", tmp_path / "out.lhe", PROCESS, settings=settings)

    read, text = jaxdip.read_events(tmp_path / "out.lhe"), (tmp_path / "out.lhe").read_text()
    expected = jaxdip.reweight(events, {"varied": {"ctu": 2.0}}).variations[:, 0] / events.weights
    np.testing.assert_allclose(read.variations[:, -1] / read.weights, expected, rtol=1e-6)
    if header:
        assert (read.info.variations[0].mur, read.info.variations[0].muf) == (2, 0.5)
        added = r'<weightgroup name="jaxdip(?s:.*?)</weightgroup>\n|<wgt id="ctu=2.0">.*\n'
        assert re.sub(added, "", text) == original.replace('"1.0"', '"3.0"').replace("\x1b", "\\u001b")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("</LesHouchesEvents>", "<event>\n 4 1", "incomplete"),
        ("</LesHouchesEvents>", "", "incomplete"),
        (" 7 9999", " 9 9999", "announces 9 lines"),
        ("89.4", "heavy", "could not convert"),
        ("40 0 0 40", "nan 0 0 40", "not finite"),
        (DECAY_EVENT, "", "no events"),
    ],
)
def test_corrupt_files_are_refused(tmp_path, old, new, message):
    (tmp_path / "events.lhe").write_text(format_file(DECAY_EVENT).replace(old, new))
    with pytest.raises(jaxdip.FileError, match=message):
        jaxdip.read_events(tmp_path / "events.lhe")


def test_foreign_files_need_pylhe(tmp_path, monkeypatch):
    (tmp_path / "events.lhe").write_text(format_file(DECAY_EVENT))
    monkeypatch.setitem(sys.modules, "pylhe", None)
    with pytest.raises(jaxdip.MissingExtraError, match=r"\[lhe\]"):
        jaxdip.read_events(tmp_path / "events.lhe")


def test_events_that_do_not_fit_the_card_are_refused(events):
    heavier = jaxdip.assign_process(events, PROCESS, SETTINGS | {"model.parameters.MT": 173.5})
    other = jaxdip.assign_process(events, "g g > t t~", SETTINGS)
    unbalanced = replace(events, momenta=events.momenta * np.array([1, 1, 1, 1.1])[None, :, None])
    for sample, message in [
        (heavier, "model.parameters.MT"),
        (other, "does not have"),
        (jaxdip.assign_process(unbalanced, PROCESS, SETTINGS), "conserve momentum"),
    ]:
        with pytest.raises(jaxdip.CardError, match=message):
            jaxdip.reweight(sample, {"varied": {"ctG": 1.0}})


def test_projection_changes_masses_and_keeps_resonances():
    momenta = sample_flat_momenta([91.0, 4.7, 4.7], 300.0, 10).transpose(1, 2, 0)
    projected = project_momenta(momenta, [0, 0, 91, 0, 0], 2, [0b11000])
    np.testing.assert_allclose(compute_mass(projected).T, np.tile([0, 0, 91, 0, 0], (10, 1)), atol=1e-4)
    np.testing.assert_allclose(projected[3:].sum(0), momenta[3:].sum(0), atol=1e-10)
    np.testing.assert_allclose(projected[:2].sum(0), projected[2:].sum(0), atol=1e-10)


def test_resonances_assign_identical_particles_to_their_decays():
    groups = jaxdip.subprocesses("e+ e- > z h, z > b b~, h > b b~", "sm")
    pdg, resonances = (11, -11, 5, 5, -5, -5), ((0b100100, 25), (0b011000, 23))
    (match,) = _find_matches(_Signature(7, pdg, resonances), groups, True)
    assert match.order == (1, 0, 3, 4, 2, 5)
    with pytest.raises(jaxdip.CardError, match="several decay chains"):
        _find_matches(_Signature(7, pdg, ()), groups, True)
