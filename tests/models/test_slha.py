import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdip import ModelError, load_model
from jaxdip.models.model import ExternalParameter
from jaxdip.models.slha import MAX_LINE_COUNT, format_param_card, read_card
from tests.models.ufo_files import CARD_TOKENS, TOY, exercise_model, mutate_text

CARD = """# A comment
Block SPINFO
  1 Some program
block mass Q= 9.1D+01 # a scale
\t6\t1.725d2 # MT
   24 80.0
   25 +.1255E3
DECAY 6 1.4
   1.0 2 5 24
decay 25 auto
BLOCK QNUMBERS 9000001 # x
   1 0
XSECTION 1.3E4 2212 2212 2 6 -6
   0 0 0 0 0 0 5.0E2 program
"""


@pytest.fixture
def card(tmp_path):
    return tmp_path / "card.dat"


@pytest.mark.parametrize(("prefix", "newline"), [(b"", "\n"), (b"\xef\xbb\xbf", "\r\n"), (b"# \xe9\n", "\r")])
def test_card_is_read_as_people_save_it(card, prefix, newline):
    card.write_bytes(prefix + CARD.replace("\n", newline).encode())
    assert read_card(card, load_model("sm")) == {"MT": 172.5, "MH": 125.5, "WT": 1.4, "WH": None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "sets no parameter"),
        ("BLOCK OTHER\n 1 2.0", "sets no parameter"),
        ("6 173.0", "line 1"),
        ("DECAY 6 1.4\nBLOK MASS\n 6 170.0", "line 2"),
        ("BLOCK MASS\n 6", "line 2"),
        ("BLOCK MASS\n 6 170.0 MT", "line 2"),
        ("BLOCK MASS\n 6 nan", "'MT' is not a finite number"),
        ("BLOCK MASS\n 6 1e999", "'MT' is not a finite number"),
        ("BLOCK MASS\n 6 Auto", "'MT' is not a finite number"),
        ("BLOCK MASS\n 6 scan:[170,175]", "'MT' is not a finite number"),
        ("BLOCK MASS\n 6 170\n 6 171", "line 3: .*'MT' already has"),
        pytest.param("\n" * (MAX_LINE_COUNT + 1), "more than", id="long"),
    ],
)
def test_malformed_card_is_refused(card, text, message):
    card.write_text(text)
    with pytest.raises(ModelError, match=message):
        load_model("sm", card)


def test_supersymmetric_blocks(card):
    externals = {
        "alp": ExternalParameter(0.0, "FRALPHA", (1,)),
        "R": ExternalParameter(0.0, "USQMIX", (3, 6)),
    }
    model = replace(load_model("sm"), externals=externals)
    card.write_text("BLOCK ALPHA\n -0.11\nBLOCK USQMIX\n 3 6 0.5")
    assert read_card(card, model) == {"alp": -0.11, "R": 0.5}
    card.write_text("BLOCK ALPHA\n -0.11\nBLOCK STOPMIX\n 1 2 0.5")
    with pytest.raises(ModelError, match="SLHA1"):
        read_card(card, model)


@pytest.mark.parametrize("name", ["sm", "heft", f"{TOY}-no_eft"], ids=["sm", "heft", "toy"])
def test_written_card_is_read_back_exactly(card, name):
    model = load_model(name)
    values = {key: value * 1.0123456789012345 for key, value in model.parameters.items()}
    card.write_text(format_param_card(model, values))
    assert read_card(card, model).keys() == model.externals.keys()
    assert load_model(name, card).parameters == values


def test_written_card_has_dependent_masses_and_quantum_numbers():
    lines = [line.split() for line in format_param_card(load_model("sm"), {}).splitlines()]
    assert next(float(line[1]) for line in lines if line[0] == "24") == pytest.approx(80.419, abs=1e-3)
    assert ["DECAY", "21", "0.000000e+00", "#", "g"] in lines and not any(
        "QNUMBERS" in line for line in lines
    )
    model = load_model(TOY)
    renamed = model.get_particle(9000002)._replace(name="</slha>&\nx")
    text = format_param_card(replace(model, particles={**model.particles, 9000002: renamed}), {})
    block = text.partition("BLOCK QNUMBERS 9000002 # __slha___x s3~\n")[2].splitlines()[:4]
    assert [line.split()[:2] for line in block] == [["1", "2"], ["2", "1"], ["3", "3"], ["4", "1"]]


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.binary() | mutate_text(CARD, CARD_TOKENS).map(str.encode))
def test_mutated_card_raises_only_model_errors(content):
    with tempfile.TemporaryDirectory() as directory:
        (card := Path(directory) / "card.dat").write_bytes(content)
        exercise_model("sm", card)
