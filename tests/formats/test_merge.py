"""Merging event files of unequal size from different generators."""

import math
import re
from dataclasses import replace

import numpy as np
import pylhe
import pytest

from jaxdip.errors import FileError
from jaxdip.formats.merge import merge
from jaxdip.formats.reader import read_events
from jaxdip.formats.writer import write_events
from tests.sample_events import INFO, VARIATIONS, make_decay_events, make_z_jets_events


@pytest.fixture
def write_sample(tmp_path):
    def write_sample(name, event_count, seed, summary=None, **settings):
        events = replace(make_z_jets_events(event_count, seed, seed=seed, **settings), summary=summary or {})
        write_events(tmp_path / name, events)
        return tmp_path / name

    return write_sample


def build_summary(trials, value, error, overweight_share):
    sums = {"trials": trials, "sum_weights": trials / 10, "sum_squared_weights": trials / 5}
    return sums | {"run_cross_section_pb": value, "run_error_pb": error, "overweight_share": overweight_share}


@pytest.fixture
def three_files(write_sample):
    return [
        write_sample("a.lhe", 100, 1, build_summary(1000, 170.0, 6.0, 0.03)),
        write_sample("b.h5", 300, 2, build_summary(4000, 180.0, 3.0, 0.002)),
        write_sample(
            "c.lhe.gz",
            600,
            3,
            build_summary(9000, 160.0, 2.0, 0.001),
            generator="2",
            cross_section=172.0,
            error=2.0,
        ),
    ]


@pytest.mark.parametrize("extension", [".lhe", ".h5", ".hepmc"])
def test_cross_section_error_and_weights(tmp_path, three_files, extension):
    summary = merge(three_files, tmp_path / f"all{extension}")
    merged, parts = read_events(tmp_path / f"all{extension}"), [read_events(path) for path in three_files]
    assert merged.summary == summary
    assert merged.cross_section == summary["cross_section_pb"] == pytest.approx(0.4 * 175.25 + 0.6 * 172)
    assert merged.error == summary["error_pb"] == pytest.approx(math.hypot(0.4 * 0.5, 0.6 * 2))
    for name in ("weights", "variations", "momenta", "mu_r", "resonances", "daughters", "colours"):
        expected = np.concatenate([getattr(part, name) for part in parts])
        np.testing.assert_allclose(getattr(merged, name), expected, rtol=1e-12)
    assert (summary["events"], summary["trials"], summary["sum_weights"]) == (1000, 14000, 1400)
    assert summary["effective_events"] == pytest.approx(merged.effective_events)
    assert summary["run_cross_section_pb"] == pytest.approx(0.4 * (0.2 * 170 + 0.8 * 180) + 0.6 * 160)
    assert summary["run_error_pb"] == pytest.approx(math.hypot(0.08 * 6, 0.32 * 3, 0.6 * 2))
    assert (summary["overweight_share"], summary["heavy_tail"]) == (pytest.approx(0.0042), False)


def test_the_mean_weight_is_the_cross_section(tmp_path, write_sample):
    paths = [
        write_sample("a.lhe", 30, 1),
        write_sample("b.lhe", 2000, 2, generator="2", cross_section=150.0, error=5.0),
    ]
    merge(paths, tmp_path / "all.lhe")
    file = pylhe.LHEFile.fromfile(tmp_path / "all.lhe")
    weights = np.array([event.eventinfo.weight for event in file.events])
    error = weights.std() / math.sqrt(len(weights))
    assert abs(weights.mean() - file.init.procInfo[0].xSection) < 4 * error
    assert abs(weights.mean() - (175.25 + 150) / 2) > 4 * error, "the plain mean of the files would be wrong"


def test_errors_of_one_generator_are_fully_correlated(tmp_path, write_sample):
    heavy = build_summary(100, 170.0, 6.0, 0.02)
    summary = merge(
        [write_sample(f"{seed}.lhe", 10 * seed, seed, heavy) for seed in (1, 2, 3)], tmp_path / "all.lhe"
    )
    assert (summary["cross_section_pb"], summary["error_pb"]) == pytest.approx((175.25, 0.5))
    assert summary["run_error_pb"] == pytest.approx(6 / math.sqrt(3))
    assert summary["heavy_tail"]


def test_merged_files_merge_again(tmp_path, three_files):
    a, b, c = three_files
    merge([a, c], tmp_path / "ac.hepmc.gz")
    twice, once = (
        merge([tmp_path / "ac.hepmc.gz", b], tmp_path / "1.lhe"),
        merge([a, c, b], tmp_path / "2.lhe"),
    )
    assert twice.pop("runs") == once.pop("runs")
    assert twice == pytest.approx(once)
    with pytest.raises(FileError, match="seed 3"):
        merge([tmp_path / "ac.hepmc.gz", c], tmp_path / "3.lhe")


def test_processes_of_one_run_share_its_seed(tmp_path, write_sample):
    paths = [write_sample(f"{host}.lhe", 5, 1, {"process_index": host}) for host in (0, 1)]
    assert merge(paths, tmp_path / "all.lhe")["events"] == 10


def test_decays_give_a_width(tmp_path):
    for seed in (1, 2):
        events = make_decay_events(5, seed)
        write_events(tmp_path / f"{seed}.lhe", replace(events, info=replace(events.info, seed=seed)))
    summary = merge([tmp_path / "1.lhe", tmp_path / "2.lhe"], tmp_path / "all.lhe")
    assert (summary["width_gev"], summary["error_gev"]) == pytest.approx((2.4e-7, 1e-9), abs=0)


def build_function_settings(generator, signatures, names=None):
    comments = "".join(f"# A user's function: {name}\n" for name in names or signatures)
    return {"card": INFO.card + comments, "generator": generator, "function_signatures": signatures}


@pytest.mark.parametrize("name", ["cut", "scale", "amplitude u g > e- e+ u g"])
def test_user_functions_must_agree(tmp_path, write_sample, name):
    reference = write_sample("reference.lhe", 5, 1, **build_function_settings("a", {name: 0.5}))
    equal = write_sample("equal.h5", 5, 2, **build_function_settings("b", {name: 0.5 + 5e-7}))
    different = write_sample("different.lhe", 5, 3, **build_function_settings("c", {name: 0.5 + 2e-6}))
    unsigned = write_sample("unsigned.lhe", 5, 4, **build_function_settings("a", {}, [name]))
    unsigned_too = write_sample("unsigned_too.lhe", 5, 5, **build_function_settings("a", {}, [name]))
    unknown = write_sample("unknown.lhe", 5, 6, **build_function_settings("d", {}, [name]))
    merged = tmp_path / "merged.lhe"
    assert merge([unsigned, unsigned_too], merged)["events"] == 10
    assert merge([unsigned, equal, reference], merged, force=True)["events"] == 15
    assert read_events(merged).info.function_signatures == {name: pytest.approx(0.5, abs=1e-6)}
    for paths, message in [
        ([reference, different], "a different user-supplied"),
        ([merged, different], "a different user-supplied"),
        ([reference, write_sample("plain.lhe", 5, 7)], "only one of them was made with a user-supplied"),
        ([unknown, reference], "no signature of its user-supplied"),
        ([unsigned, unknown], "no signature of its user-supplied"),
    ]:
        with pytest.raises(FileError, match=re.escape(f"{message} {name}")):
            merge(paths, tmp_path / "refused.lhe")


def test_incompatible_cross_sections_are_refused(tmp_path, write_sample):
    def write_with_pull(seed, pull):
        cross_section = INFO.cross_section + pull * math.sqrt(2) * INFO.error
        return write_sample(f"{seed}.lhe", 5, seed, generator=str(seed), cross_section=cross_section)

    merge([write_with_pull(1, 0), write_with_pull(2, 5.9)], tmp_path / "merged.lhe")
    with pytest.raises(FileError, match="differ by more than 6 standard errors"):
        merge([tmp_path / "merged.lhe", write_with_pull(3, -0.2)], tmp_path / "refused.lhe")


def test_variations_from_different_pdf_sets_are_refused(tmp_path, write_sample):
    paths = [
        write_sample(f"{seed}.lhe", 5, seed, variations=(replace(VARIATIONS[2], pdf_checksum=checksum),))
        for seed, checksum in enumerate(["", "aa", "bb"])
    ]
    merge(paths[:2], tmp_path / "merged.lhe")
    with pytest.raises(FileError, match="different PDFs"):
        merge([tmp_path / "merged.lhe", paths[2]], tmp_path / "refused.lhe")


def test_the_validator_sees_every_file_and_the_oldest_version_is_kept(tmp_path, write_sample):
    paths, seen = (
        [write_sample("a.lhe", 5, 1, version="0.10.0"), write_sample("b.lhe", 5, 2, version="0.9.1")],
        [],
    )
    merge(paths, tmp_path / "merged.lhe", validate=seen.extend)
    assert [(path, info.version) for path, info in seen] == [(paths[0], "0.10.0"), (paths[1], "0.9.1")]
    assert read_events(tmp_path / "merged.lhe").info.version == "0.9.1"


def test_incompatible_and_corrupt_files_are_refused(tmp_path, write_sample):
    valid = write_sample("good.lhe", 20, 1)
    text = write_sample("other.lhe", 20, 2).read_bytes()
    first, second = text.index(b"<event>"), text.index(b"</event>\n") + 9
    corrupt = {
        "cut.lhe": (text[: len(text) // 2], "incomplete"),
        "unclosed.lhe": (text[:-10], "incomplete"),
        "short.lhe": (text[:first] + text[second:], "19 events, but its trailer counts 20"),
        "garbled.lhe": (text.replace(b" 501 ", b" 5x1 "), "garbled.lhe"),
        "newer.lhe": (text.replace(b'"format": 2', b'"format": 3'), "newer release"),
        "foreign.lhe": (b'<LesHouchesEvents version="3.0">\n</LesHouchesEvents>\n', "did not write"),
        "empty.lhe.gz": (b"", "did not write"),
        "text.h5": (text, "text.h5"),
    }
    for extension in (".lhe.gz", ".h5", ".hepmc"):
        corrupt[f"cut{extension}"] = (
            write_sample(f"whole{extension}", 20, 2).read_bytes()[:-30],
            f"cut{extension}",
        )
    cases = [
        (write_sample("physics.lhe", 5, 2, physics="other"), "physics settings differ"),
        (write_sample("plain.lhe", 5, 2, variations=()), "variation weights differ"),
        (write_sample("seed.h5", 5, 1, generator="other"), "seed 1"),
        (valid, "seed 1"),
        (tmp_path / "absent.lhe", "No such file"),
    ]
    for name, (data, message) in corrupt.items():
        (tmp_path / name).write_bytes(data)
        cases.append((tmp_path / name, message))
    before = set(tmp_path.iterdir())
    for path, message in cases:
        with pytest.raises(FileError, match=message):
            merge([valid, path], tmp_path / "all.lhe")
    with pytest.raises(FileError, match="no files"):
        merge([], tmp_path / "all.lhe")
    with pytest.raises(FileError, match="exists already"):
        merge([valid], valid)
    assert set(tmp_path.iterdir()) == before
