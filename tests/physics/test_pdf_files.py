"""Finding and parsing the files of PDF sets, including unusual and corrupt ones."""

import gzip
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdip.errors import PdfError
from jaxdip.physics.pdf import lhapdf
from jaxdip.physics.pdf.member import load_pdf

TOY = Path(__file__).parents[1] / "data" / "pdf" / "Toy"
INFO, GRID = "Toy.info", "Toy_0000.dat"


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(TOY, tmp_path / "Toy")


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_a_set_loads_by_name_or_directory(directory, monkeypatch):
    monkeypatch.setenv("LHAPDF_DATA_PATH", f"{directory / 'nothing'}::{directory.parent}")
    assert load_pdf("Toy").checksum == load_pdf(f"{directory}/").checksum
    assert load_pdf(directory.rename(directory.with_name("other"))).name == "Toy"


def test_lhapath_is_searched_after_lhapdf_data_path(directory, monkeypatch):
    replace_text(directory / INFO, "990000", "880000")
    monkeypatch.delenv("LHAPDF_DATA_PATH", raising=False)
    monkeypatch.setenv("LHAPATH", f"{directory / 'nothing'}:{directory.parent}")
    assert load_pdf("Toy").lhapdf_id == 880000
    monkeypatch.setenv("LHAPDF_DATA_PATH", str(directory))
    assert load_pdf("Toy").lhapdf_id == 880000
    monkeypatch.setenv("LHAPDF_DATA_PATH", str(TOY.parent))
    assert load_pdf("Toy").lhapdf_id == 990000


@pytest.mark.parametrize("name", [INFO, GRID])
@pytest.mark.parametrize("particle", [1000822080, 211, -2212, 2112])
def test_only_proton_pdfs_load(directory, name, particle):
    replace_text(directory / name, "Format:", "Particle: 2212\nFormat:")
    assert load_pdf(directory).name == "Toy"
    replace_text(directory / name, "Particle: 2212", f"Particle: {particle}")
    with pytest.raises(PdfError, match=f"Particle '{particle}'; only proton"):
        load_pdf(directory)


def test_a_misspelt_name_gets_a_suggestion(monkeypatch):
    monkeypatch.delenv("LHAPDF_DATA_PATH", raising=False)
    with pytest.raises(PdfError, match="Did you mean 'NNPDF30_nnlo_as_0118'"):
        load_pdf("nnpdf30_nlo_as_118")
    with pytest.raises(PdfError, match="Only member 0"):
        load_pdf(member=5)


@pytest.mark.parametrize("name", ["", "\0", "a" * 5000, "no/such/set"], ids=len)
def test_invalid_names(name):
    with pytest.raises(PdfError):
        load_pdf(name)


@pytest.mark.parametrize("member", [-1, 4, 1.5, "0", 10**30])
def test_members_that_do_not_exist(member):
    with pytest.raises(PdfError, match="member"):
        load_pdf(TOY, member)


def test_layout_does_not_matter(directory):
    replace_text(directory / INFO, "[1.5, 2.5, 4.0, ", "[1.5,  # the first knot\n  2.5, 4.0,\n  ")
    replace_text(
        directory / INFO, "[0.35, 0.27, 0.23, 0.232, 0.18, 0.116, 0.087]", "\n- 0.35\n- 0.27\n- 0.23\n- 0.232"
    )
    replace_text(directory / INFO, "- 0.232", "- 0.232\n- 0.18\n- 0.116\n- 0.087")
    replace_text(directory / INFO, "ipol", "'IPOL'")
    replace_text(directory / GRID, "-1 1 2 21 22", " -1\t1 2 0 22 ")
    for path in (directory / INFO, directory / GRID):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b" \r\n\r\n"))
    (directory / f"{GRID}.gz").write_bytes(gzip.compress((directory / GRID).read_bytes()))
    (directory / GRID).unlink()
    assert load_pdf(directory).checksum == load_pdf(TOY).checksum


def test_a_set_without_an_index(directory):
    replace_text(directory / INFO, "SetIndex: 990000\n", "")
    assert load_pdf(directory, 1).lhapdf_id == 0


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        (INFO, "AlphaS_Type: ipol", "AlphaS_Type: ode", "AlphaS_Type 'ode'"),
        (INFO, "AlphaS_Type: ipol", "", "AlphaS_Type 'analytic'"),
        (INFO, "DataVersion: 1", "Interpolator: linear", "Interpolator 'linear'"),
        (INFO, "0.35, ", "", "differ in length"),
        (GRID, "lhagrid1", "lhagrid2", "Format 'lhagrid2'"),
        (GRID, "0.0001 0.001", "0.001 0.0001", "x knots do not increase"),
        (GRID, "0.0001 0.001", "0.0002 0.001", "different x knots"),
        (GRID, "1.5 2 3\n", "1.5 2 3.5\n", "overlap"),
        (GRID, "1.5 2 3\n", "1.5 2 nan\n", "not all finite"),
        (GRID, "1.5 2 3\n", "1.5 3\n", "values instead of"),
        (GRID, "1.5 2 3\n", "1.5 " * 2000 + "\n", "more than 1000 Q knots"),
        (GRID, "-1 1 2 21 22", "-1 1 0 21 22", "listed twice"),
    ],
    ids=lambda value: value[:20],
)
def test_errors_name_the_cause(directory, name, old, new, message):
    replace_text(directory / name, old, new)
    with pytest.raises(PdfError, match=message):
        load_pdf(directory)


def test_truncated_and_oversized_files(directory, monkeypatch):
    (directory / GRID).write_bytes((directory / GRID).read_bytes()[:-6])
    with pytest.raises(PdfError, match="does not end"):
        load_pdf(directory)
    monkeypatch.setattr(lhapdf, "MAX_FILE_BYTES", 1000)
    with pytest.raises(PdfError, match="above the limit"):
        load_pdf(directory, 1)


TOKENS = [
    b"\n",
    b"---\n",
    b"nan",
    b"1e999",
    b"1e-320",
    b"-",
    b"0",
    b" ",
    b":",
    b"NumMembers: ",
    b"\xff",
    b"#",
]
EDITS = st.tuples(
    st.sampled_from([INFO, GRID]),
    st.integers(0, 500) | st.integers(0, 4000),
    st.integers(0, 3) | st.integers(0, 4000),
    st.sampled_from(TOKENS) | st.binary(max_size=6),
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(EDITS, min_size=1, max_size=3))
def test_corrupt_files_load_or_raise_pdf_error(tmp_path_factory, edits):
    directory = tmp_path_factory.getbasetemp() / "fuzzed"
    directory.mkdir(exist_ok=True)
    files = {name: bytearray((TOY / name).read_bytes()) for name in (INFO, GRID)}
    for name, start, length, insertion in edits:
        files[name][start : start + length] = insertion
    for name, data in files.items():
        (directory / name).write_bytes(data)
    try:
        pdf = load_pdf(directory)
    except PdfError as error:
        assert "\n" not in str(error)
    else:
        assert all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(pdf))
