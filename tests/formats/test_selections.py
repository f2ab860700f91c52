"""The cross section of events that a boolean mask selects, in memory and in files."""

import math
from dataclasses import replace

import h5py
import jax.numpy as jnp
import numpy as np
import pyhepmc
import pylhe
import pytest

from jaxdip.errors import FileError, JaxdipError
from jaxdip.formats.events import Events
from jaxdip.formats.merge import merge
from jaxdip.formats.reader import read_events
from jaxdip.formats.writer import write_events
from tests.sample_events import INFO, make_decay_events, make_z_jets_events

EVENTS = make_z_jets_events(400)


def is_hard(events):
    return np.hypot(*events.momenta[:, 4, 1:3].T) > 60


def is_forward(events):
    return events.momenta[:, 2, 3] > 0


def compute_expected_cross_section(events, mask):
    return events.cross_section * events.weights[mask].sum() / events.weights.sum()


def assert_same_estimate(actual, expected):
    assert (actual.cross_section, actual.error) == pytest.approx((expected.cross_section, expected.error))


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, list, jnp.asarray, lambda mask: (mask,)])
def test_a_mask_gives_the_selected_cross_section_and_keeps_the_weights(convert):
    mask = is_hard(EVENTS)
    selected = EVENTS[convert(mask)]
    assert selected.cross_section == pytest.approx(compute_expected_cross_section(EVENTS, mask))
    np.testing.assert_array_equal(selected.weights, EVENTS.weights[mask])
    np.testing.assert_array_equal(selected.pdf_values, EVENTS.pdf_values[mask])


def test_the_error_is_binomial_for_equal_weights():
    events = replace(EVENTS, weights=np.full(400, INFO.cross_section))
    binomial_error = INFO.cross_section * math.sqrt(0.25 * 0.75 / 400)
    assert events[np.arange(400) < 100].error == pytest.approx(math.hypot(binomial_error, 0.25 * INFO.error))


def test_the_error_matches_the_scatter_of_signed_samples():
    samples = (make_z_jets_events(200, seed, error=0.0) for seed in range(400))
    selections = [sample[is_hard(sample)] for sample in samples]
    scatter = np.std([selection.cross_section for selection in selections])
    ratio, tolerance = (
        scatter / np.mean([selection.error for selection in selections]),
        4 / math.sqrt(2 * 400),
    )
    assert abs(ratio - 1) < tolerance < abs(1.3 * ratio - 1)


@pytest.mark.parametrize(
    "index", [slice(30), 7, [3, 3, 9], jnp.arange(20), np.nonzero(np.arange(50) > 9), []]
)
def test_slices_and_index_arrays_keep_the_cross_section(index):
    for events in (EVENTS, EVENTS[is_hard(EVENTS)]):
        assert (events[index].cross_section, events[index].error) == (events.cross_section, events.error)


def test_masks_of_masks_and_of_their_slices():
    hard = EVENTS[is_hard(EVENTS)]
    assert_same_estimate(hard[is_forward(hard)], EVENTS[is_hard(EVENTS) & is_forward(EVENTS)])
    subsample = hard[:40]
    mask = is_forward(subsample)
    assert subsample[mask].cross_section == pytest.approx(compute_expected_cross_section(subsample, mask))
    assert subsample[mask].error > 1.5 * hard[is_forward(hard)].error


def test_empty_and_full_masks_and_cancelling_weights():
    empty = EVENTS[np.zeros(400, bool)]
    assert (len(empty), empty.cross_section, empty[np.zeros(0, bool)].cross_section) == (0, 0, 0)
    assert empty.error == pytest.approx(INFO.cross_section / 400, rel=0.4)
    assert_same_estimate(EVENTS[np.ones(400, bool)], EVENTS)
    cancelling = replace(EVENTS[:2], weights=np.array([8.0, -8.0]))[[True, False]]
    assert (cancelling.cross_section, cancelling.error) == (4, 4)
    with pytest.raises(IndexError, match="does not fit 400 events"):
        EVENTS[[True, True]]


def test_concatenated_selections():
    hard, forward = is_hard(EVENTS), is_forward(EVENTS)
    selected, chunks = EVENTS[hard], [EVENTS[:1], EVENTS[1:3], EVENTS[3:150], EVENTS[150:]]
    nested = [selected[is_forward(selected)], EVENTS[~hard]]
    for parts, expected in [
        ([selected, EVENTS[~hard]], EVENTS),
        ([EVENTS[hard & forward], EVENTS[hard & ~forward]], selected),
        ([chunk[is_hard(chunk)] for chunk in chunks], selected),
        ([selected[:10], selected[10:]], selected),
        ([EVENTS[hard][:10], EVENTS[hard][10:20]], selected),
        ([part[is_forward(part)] for part in (selected[:50], selected[50:])], EVENTS[hard & forward]),
        (nested, EVENTS[forward | ~hard]),
    ]:
        assert_same_estimate(Events.concatenate(parts), expected)


def test_replacing_a_field_keeps_the_selection():
    selected = EVENTS[is_hard(EVENTS)]
    info = replace(INFO, variations=INFO.variations[:1])
    assert_same_estimate(replace(selected, variations=selected.variations[:, :1], info=info), selected)


def read_header_cross_section(path):
    if path.suffix == ".lhe":
        return pylhe.LHEFile.fromstring(path.read_text()).init.procInfo[0].xSection
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return file["procInfo"][0, 3]
    with pyhepmc.open(path) as file:
        return file.read().cross_section.xsec()


@pytest.mark.parametrize("extension", [".lhe", ".h5", ".hepmc"])
def test_a_written_selection_has_its_own_cross_section(tmp_path, extension):
    selected, path = EVENTS[is_hard(EVENTS)], tmp_path / f"selected{extension}"
    write_events(path, selected)
    restored = read_events(path)
    assert_same_estimate(restored, selected)
    values = read_header_cross_section(path), restored.summary["cross_section_pb"], restored.weights.mean()
    assert values == pytest.approx([selected.cross_section] * 3, rel=1e-11)
    factor = restored.info.unit_weight / INFO.unit_weight
    np.testing.assert_allclose(restored.weights, factor * selected.weights, rtol=1e-12)
    np.testing.assert_allclose(restored.variations, factor * selected.variations, rtol=1e-12)

    write_events(path, restored, force=True)
    rewritten = read_events(path)
    assert (rewritten.info, rewritten.summary) == (restored.info, restored.summary)
    np.testing.assert_array_equal(rewritten.weights, restored.weights)
    expected = EVENTS[is_hard(EVENTS) & is_forward(EVENTS)].cross_section
    assert restored[is_forward(restored)].cross_section == pytest.approx(expected)

    write_events(path, selected[:50], force=True)
    np.testing.assert_array_equal(read_events(path).weights, restored.weights[:50])


def test_a_selection_of_decays_has_a_partial_width(tmp_path):
    events = make_decay_events(50)
    write_events(tmp_path / "selected.lhe", events[is_forward(events)])
    expected = compute_expected_cross_section(events, is_forward(events))
    assert read_events(tmp_path / "selected.lhe").summary["width_gev"] == pytest.approx(
        expected, abs=0, rel=1e-12
    )


def test_a_selection_merges_with_no_other_sample(tmp_path):
    other = make_z_jets_events(400, 1, seed=1)
    for name, events in [
        ("hard", EVENTS[is_hard(EVENTS)]),
        ("forward", other[is_forward(other)]),
        ("all", other),
    ]:
        write_events(tmp_path / f"{name}.lhe", events)
    for name in ("forward", "all"):
        paths = [tmp_path / "hard.lhe", tmp_path / f"{name}.lhe"]
        with pytest.raises(FileError, match="a boolean mask selected"):
            merge(paths, tmp_path / "merged.lhe")
        with pytest.raises(JaxdipError, match="selection_id"):
            Events.concatenate([read_events(path) for path in paths])
    merge([tmp_path / "hard.lhe"], tmp_path / "converted.h5")
    assert read_events(tmp_path / "converted.h5").info.selection_id == read_events(paths[0]).info.selection_id
