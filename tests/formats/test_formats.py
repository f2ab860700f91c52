"""Event files, read back by the libraries that experiments use."""

import gzip
import xml.etree.ElementTree as ET
from dataclasses import fields, replace

import h5py
import jax
import numpy as np
import pyhepmc
import pylhe
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxdip.errors import FileError
from jaxdip.formats import metadata
from jaxdip.formats import writer as writer_module
from jaxdip.formats.blocks import fixed_width, program
from jaxdip.formats.events import Events, Variation
from jaxdip.formats.particle_lines import find_open_colours
from jaxdip.formats.reader import read_events, read_records
from jaxdip.formats.writer import open_writer, write_events
from tests.sample_events import make_decay_events, make_lepton_events, make_z_jets_events, open_pythia

EXTENSIONS = [".lhe", ".lhe.gz", ".h5", ".hepmc", ".hepmc3.gz"]
SPECIAL_TEXT = (
    "# </header> <init>\n</init>\n<event>\n]]> --> <!-- & &amp; "
    "' \" \\ \\| \\\\ \0\x1b\x85 é μ \ud800 \ufffe\r\n"
    "A 0 jaxdip_trailer {}\n<jaxdip_trailer>\nHepMC::Asciiv3-END_EVENT_LISTING\n</LesHouchesEvents>"
)


def make_special_text_events(event_count):
    variations = (Variation("a<b>&\"c\" 'd'", mur=2.0), Variation("μ\\|\n\0", muf=2.0))
    return make_z_jets_events(event_count, card=SPECIAL_TEXT, version='1<2>"', variations=variations)


def build_reference_lines(events, index):
    """One event's lines: PDG id, status, two mothers, two colours, px, py, pz, E and mass."""
    incoming, legs = events.info.incoming, range(len(events.masses))
    bosons = [
        (pdg, {leg for leg in legs if mask >> leg & 1})
        for pdg, mask in zip(events.resonances[index], events.daughters[index], strict=True)
        if pdg
    ]
    bosons.sort(key=lambda boson: -len(boson[1]))

    def find_mothers(descendants):
        ancestors = [incoming + 1 + i for i, (_, others) in enumerate(bosons) if descendants < others]
        return [ancestors[-1]] * 2 if ancestors else [1, incoming]

    lines = []
    for leg in legs:
        history = [-1, 0, 0] if leg < incoming else [1, *find_mothers({leg})]
        energy, *p = events.momenta[index, leg]
        lines.append(
            [events.pdg[index, leg], *history, *events.colours[index, leg], *p, energy, events.masses[leg]]
        )
    for i, (pdg, descendants) in enumerate(bosons):
        energy, *p = events.momenta[index, sorted(descendants)].sum(axis=0)
        lines.insert(
            incoming + i,
            [pdg, 2, *find_mothers(descendants), 0, 0, *p, energy, np.sqrt(energy**2 - np.dot(p, p))],
        )
    return np.array(lines)


def get_pylhe_lines(event):
    names = ["id", "status", "mother1", "mother2", "color1", "color2", "px", "py", "pz", "e", "m"]
    return [[getattr(particle, name) for name in names] for particle in event.particles]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-11)


def test_events_can_be_sliced_and_concatenated():
    events = replace(make_z_jets_events(10), summary={"trials": 99})
    joined = Events.concatenate([events[:3], events[3], events[np.arange(10) > 3]])
    assert len(joined) == 10 and joined.summary == {}
    np.testing.assert_array_equal(joined.momenta, events.momenta)
    assert replace(events[:3], weights=np.array([1.0, 2.0, -1.0])).effective_events == pytest.approx(4 / 6)
    assert (events.cross_section, events.error, events[:0].effective_events) == (175.25, 0.5, 0)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.floats(-9e98, 9e98))
@example(9.9999999999995)
@example(9.9999999999994)
@example(9.99999999999949e40)
@example(1e-99)
@example(1000.0)
def test_numbers_keep_thirteen_digits(value):
    text = fixed_width.format_floats(np.array([value])).tobytes().decode()
    expected = f"{value if abs(value) >= 1e-99 else 0.0:20.12e}"
    assert len(text) == 20 and text[0] == " " and text[3] == "."
    assert text == expected or float(text) == pytest.approx(value, rel=6e-13, abs=0)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["numpy", "xla"])
def test_lossless_numbers_are_read_back_exactly(transform):
    rng, powers = np.random.default_rng(1), np.array([float(f"1e{exponent}") for exponent in range(-98, 99)])
    random = rng.normal(size=20_000) * 10.0 ** rng.integers(-90, 90, 20_000)
    values = np.concatenate([random, [0.0], *(powers * (1 + step * 2.0**-53) for step in range(-600, 9, 7))])
    words = transform(lambda array: fixed_width.format_floats(array, is_lossless=True))(values)
    np.testing.assert_array_equal(list(map(float, np.asarray(words).tobytes().split())), values)


@pytest.mark.parametrize(("single_space", "template"), [(False, "%12d"), (True, " %011d")])
def test_long_integers_match_printf(single_space, template):
    values = [0, 1, -1, 9, -10, 999, -1000, 1000022, 10**9, 2**31 - 1, 1 - 2**31]
    words = fixed_width.format_integers(np.array(values, np.int32), False, single_space=single_space)
    assert words.tobytes().decode() == "".join(template % value for value in values)


def test_open_colours_can_be_found_under_jit():
    colours, masks = np.array([[[501, 0], [502, 501], [503, 0], [502, 503]]]), np.array([[0b1100, 0b1000]])
    expected = [[[[0, 0], [0, 0], [0, 0], [502, 0]], [[0, 0], [0, 0], [0, 0], [502, 503]]]]
    assert jax.jit(find_open_colours)(colours, masks).tolist() == expected


@pytest.mark.parametrize("make_events", [make_z_jets_events, make_lepton_events, make_decay_events])
@pytest.mark.parametrize("extension", [".lhe", ".lhe.gz"])
def test_pylhe_reads_lhe(tmp_path, make_events, extension):
    events, path = make_events(60), tmp_path / f"events{extension}"
    write_events(path, events)
    file, info = pylhe.LHEFile.fromfile(path), events.info
    init, (process,) = file.init.initInfo, file.init.procInfo
    assert (init.beamA, init.beamB, init.energyA, init.weightingStrategy) == (
        *info.beams,
        info.energies[0],
        -4,
    )
    assert (init.PDFsetA, process.xSection, process.error) == (info.pdf_id, info.cross_section, info.error)
    for index, event in zip(range(60), file.events, strict=True):
        assert_close(get_pylhe_lines(event), build_reference_lines(events, index))
        event_info = event.eventinfo
        assert event_info.nparticles == len(event.particles)
        assert event_info.weight == pytest.approx(events.weights[index], rel=1e-12, abs=0)
        assert_close(
            [event_info.scale, event_info.aqed, event_info.aqcd],
            [events.mu_r[index], info.alpha_qed, events.alpha_s[index]],
        )
        assert_close([event.scales["mur"], event.scales["muf"]], [events.mu_r[index], events.mu_f[index]])
        assert_close(list(event.weights.values()), events.variations[index])


def test_h5py_and_pylhe_read_lheh5(tmp_path):
    events, path = make_z_jets_events(2200), tmp_path / "events.h5"
    write_events(path, events)
    with h5py.File(path) as file:
        assert file["version"][:].tolist() == [2, 0, 1]
        assert file["init"][:].tolist() == [2212, 2212, 6500, 6500, 0, 0, 261000, 261000, -4, 1]
        assert file["procInfo"][:].tolist() == [[1, 6, -1, 175.25, 0.5, 170]]
        assert list(file["events"].attrs) == ["properties"]
        column = dict(zip(file["events"].attrs["properties"], file["events"][:].T, strict=True))
        assert file["particles"].shape == (13200, 13)
    np.testing.assert_array_equal(column["start"], 6 * np.arange(2200))
    assert column["NOMINAL"].sum() / column["trials"].sum() == pytest.approx(events.weights.mean())
    expected = {"scale": events.mu_r, "rscale": events.mu_r, "fscale": events.mu_f, "aqcd": events.alpha_s}
    for name, values in (expected | {"PDF1": events.variations[:, 2]}).items():
        np.testing.assert_array_equal(column[name], values)
    without_resonances = replace(events, resonances=0 * events.resonances)
    for index, event in zip(range(20), pylhe.LHEFile.fromfile(path).events, strict=False):
        assert_close(get_pylhe_lines(event), build_reference_lines(without_resonances, index))


@pytest.mark.parametrize(
    ("make_events", "beams"), [(make_z_jets_events, 2), (make_lepton_events, 0), (make_decay_events, 0)]
)
def test_pyhepmc_reads_hepmc(tmp_path, make_events, beams):
    events, path = make_events(40), tmp_path / "events.hepmc.gz"
    write_events(path, events)
    info = events.info
    with pyhepmc.open(path) as file:
        for index, event in zip(range(40), file, strict=True):
            assert [(p.pid, p.momentum.e) for p in event.particles if p.status == 4] == list(
                zip(info.beams, info.energies, strict=True)
            )[: info.incoming]
            assert event.weight_names == ["Nominal", *(variation.name for variation in info.variations)]
            assert event.weights == [events.weights[index], *events.variations[index]]
            assert event.cross_section.xsec() == info.cross_section
            assert_close(event.attributes["mu_r"].astype(float), events.mu_r[index])
            assert (event.pdf_info is not None) == (beams == 2)
            if pdf := event.pdf_info:
                assert (pdf.parton_id1, pdf.parton_id2, pdf.pdf_id1, pdf.pdf_id2) == (2, 21, 261000, 261000)
                assert_close([pdf.x1, pdf.x2], events.momenta[index, :2, 0] / 6500)
                assert_close([pdf.scale, pdf.xf1, pdf.xf2], [events.mu_f[index], *events.pdf_values[index]])
            for p, line in zip(event.particles[beams:], build_reference_lines(events, index), strict=True):
                flows = [
                    p.attributes[key].astype(int) if key in p.attributes else 0 for key in ("flow1", "flow2")
                ]
                assert_close([p.pid, *flows, *p.momentum, p.generated_mass], [line[0], *line[4:]])
                assert (p.status == 1) == (line[1] == 1)
                if line[1] != -1:
                    assert {parent.id - beams for parent in p.parents} == set(line[2:4])


@pytest.mark.parametrize("make_events", [make_z_jets_events, make_special_text_events])
def test_pythia_reads_lhe(tmp_path, make_events):
    events, path = make_events(200), tmp_path / "events.lhe"
    write_events(path, events)
    pythia = open_pythia(path)
    ids = read_weight_ids(path)
    for index in range(200):
        assert pythia.next()
        info = pythia.infoPython()
        assert_close([info.weight(), info.scalup()], [events.weights[index], events.mu_r[index]])
        assert_close([info.QFac(), info.pdf1(), info.pdf2()], [events.mu_f[index], *events.pdf_values[index]])
        assert_close([info.x1pdf(), info.x2pdf()], events.momenta[index, :2, 0] / 6500)
        assert_close(info.getScalesAttribute("mur"), events.mu_r[index])
        assert_close(sorted(map(info.getWeightsDetailedValue, ids)), sorted(events.variations[index]))
        actual = [[p.id(), p.col(), p.acol(), p.px(), p.py()] for p in list(pythia.process)[3:]]
        # Pythia moves decay products to the end.
        expected = build_reference_lines(events, index)[:, [0, 4, 5, 6, 7]].tolist()
        np.testing.assert_allclose(sorted(actual), sorted(expected), atol=1e-6)
    assert not pythia.next()
    assert 1e9 * pythia.infoPython().sigmaGen() == pytest.approx(events.weights.mean(), rel=1e-9)


def test_pythia_gets_one_shower_scale_from_lhe_and_lheh5(tmp_path):
    """Pythia's LHEH5 reader, which its wheel lacks, starts the shower at `rscale`. Sherpa's uses `scale`."""
    events = make_z_jets_events(5)
    for extension in (".lhe", ".h5"):
        write_events(tmp_path / f"events{extension}", events)
    with h5py.File(tmp_path / "events.h5") as file:
        columns = dict(zip(file["events"].attrs["properties"], file["events"][:].T, strict=True))
    pythia = open_pythia(tmp_path / "events.lhe")
    for index in range(5):
        assert pythia.next()
        assert_close([columns["scale"][index], columns["rscale"][index]], [pythia.process.scale()] * 2)
    assert np.all(columns["fscale"] != columns["rscale"])


def read_weight_ids(path):
    return [weight.get("id") for weight in ET.parse(path).iter("weight")]


def test_markup_and_control_characters_are_escaped(tmp_path):
    events = make_special_text_events(3)
    for extension in EXTENSIONS:
        write_events(tmp_path / f"events{extension}", events)
        assert read_records(tmp_path / f"events{extension}")[0] == events.info
    root = ET.fromstring(gzip.decompress((tmp_path / "events.lhe.gz").read_bytes()))
    assert len(root.findall(".//event")) == 3
    assert root.find("header/jaxdip_card").text.strip() == metadata.escape_control_characters(SPECIAL_TEXT)
    assert [len(event.weights) for event in pylhe.LHEFile.fromfile(tmp_path / "events.lhe").events] == [2] * 3
    with pyhepmc.open(tmp_path / "events.hepmc") as file:
        assert [len(event.weight_names) for event in file] == [3] * 3


@pytest.mark.parametrize("make_events", [make_z_jets_events, make_lepton_events, make_decay_events])
@pytest.mark.parametrize("extension", EXTENSIONS)
def test_round_trip_preserves_every_field(tmp_path, monkeypatch, make_events, extension):
    monkeypatch.setattr(metadata, "READ_BYTES", 5000)
    events = replace(
        make_events(50), summary={"trials": np.int64(7), "heavy_tail": np.False_, "note": SPECIAL_TEXT}
    )
    write_events(tmp_path / f"events{extension}", events)
    restored = read_events(tmp_path / f"events{extension}")
    assert (restored.info, restored.summary) == (events.info, events.summary)
    for field in fields(Events):
        if getattr(events, field.name) is None:
            assert getattr(restored, field.name) is None
        elif field.name not in ("info", "summary", "resonances", "daughters"):
            np.testing.assert_allclose(getattr(restored, field.name), getattr(events, field.name), rtol=1e-12)
    for index in range(50):
        np.testing.assert_array_equal(
            build_reference_lines(restored, index)[:, :6], build_reference_lines(events, index)[:, :6]
        )


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_the_same_events_give_the_same_bytes(tmp_path, extension):
    events = make_z_jets_events(4200)
    write_events(tmp_path / f"whole{extension}", events)
    with open_writer(tmp_path / f"chunks{extension}", events.info, threads=3) as writer:
        for chunk in np.split(np.arange(4200), [0, 1, 700, 4199]):
            writer.write(events[chunk])
        writer.finish_file({})
    assert (tmp_path / f"whole{extension}").read_bytes() == (tmp_path / f"chunks{extension}").read_bytes()


def make_irregular_events(event_count):
    """Events of two multiplicities, with unordered and unused resonance slots, and long ids and colour tags."""
    events = make_z_jets_events(event_count, has_decay_chains=True)
    has_jets = np.arange(event_count)[:, None] % 3 == 0
    is_leg = has_jets | (np.arange(6) < 4)
    return replace(
        events,
        momenta=events.momenta * is_leg[..., None],
        pdg=events.pdg * is_leg,
        colours=11 * events.colours * is_leg[..., None],
        helicities=-1 * is_leg,
        resonances=np.hstack([events.resonances, -9000006 * has_jets]),
        daughters=np.hstack([events.daughters, 0b011100 * has_jets]),
    )


@pytest.mark.parametrize("extension", [".lhe.gz", ".h5", ".hepmc"])
def test_xla_writes_the_same_events_as_numpy(tmp_path, monkeypatch, extension):
    events = make_irregular_events(4200)
    paths = [tmp_path / f"{name}{extension}" for name in ("numpy", "whole", "chunks", "invalid")]
    write_events(paths[0], events)
    monkeypatch.setattr(writer_module, "MIN_XLA_EVENTS", 4100)
    program_count = program._run_compiled._cache_size()
    write_events(paths[1], events)
    with open_writer(paths[2], events.info, threads=3) as writer:
        for chunk in np.split(np.arange(4200), [1, 4096, 4199]):
            writer.write(events[chunk])
        writer.finish_file({})
    assert paths[1].read_bytes() == paths[2].read_bytes()
    expected, actual = map(read_events, paths[:2])
    jax.tree.map(assert_close, actual, expected)
    for name in ("pdg", "colours", "helicities", "momenta"):
        assert_close(getattr(actual, name), getattr(events, name))
    last_weight_is_nan = replace(
        events, weights=np.append(events.weights[1:], np.nan), info=replace(events.info, seed=5)
    )
    with pytest.raises(FileError, match="not finite"):
        write_events(paths[3], last_weight_is_nan)
    assert program._run_compiled._cache_size() == program_count + 1


def test_hepmc_events_are_numbered_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(writer_module, "CPU_BLOCK_SIZE", 4)
    write_events(tmp_path / "events.hepmc", make_irregular_events(9))
    with pyhepmc.open(tmp_path / "events.hepmc") as file:
        actual = [(event.event_number, "jaxdip_trailer" in event.attributes) for event in file]
    assert actual == [(number, number == 9) for number in range(1, 10)]


@pytest.mark.parametrize("extension", [".lhe", ".h5", ".hepmc"])
def test_bytes_do_not_depend_on_dtypes(tmp_path, extension):
    narrow = jax.tree.map(lambda array: array.astype(array.dtype.kind + "4"), make_z_jets_events(20))
    narrow = replace(
        narrow, helicities=narrow.helicities.astype(np.int8), colours=narrow.colours.astype(np.uint16)
    )
    wide = jax.tree.map(lambda array: array.astype(float if array.dtype.kind == "f" else int), narrow)
    paths = [tmp_path / f"{name}{extension}" for name in ("narrow", "wide")]
    write_events(paths[0], narrow)
    write_events(paths[1], wide)
    assert paths[0].read_bytes() == paths[1].read_bytes()
