"""The report's χ² and the layout of its figures. tests/cli writes a whole page."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from jaxdip.studies import figures
from jaxdip.studies.comparisons import Comparison, Quantity, compute_chi_squared, fill_histogram

EDGES = np.linspace(0, 8, 25)


def fill_histograms(rng, slope=1.0):
    """Return a weighted and an unweighted histogram of exponential spectra. The second has this `slope`."""
    values = rng.exponential(2, 8000)
    weighted = fill_histogram(values, 2 * np.exp(-values / 2), EDGES)
    return weighted, fill_histogram(rng.exponential(1 / slope, 4000), np.full(4000, 1.02), EDGES)


def test_chi_squared_has_the_mean_ndf_and_detects_a_bias():
    rng = np.random.default_rng(1)
    values, ndf, p_values = np.array([compute_chi_squared(*fill_histograms(rng)) for _ in range(100)]).T
    assert abs(np.sum(values - ndf)) < 4 * np.sqrt(2 * ndf.sum())
    assert abs(p_values.mean() - 0.5) < 4 / np.sqrt(12 * 100)
    assert compute_chi_squared(*fill_histograms(rng, slope=1.2)).p_value < 1e-4
    sparse = fill_histogram(np.ones(3), np.ones(3), EDGES)
    assert compute_chi_squared(sparse, sparse).degrees_of_freedom == 0


def list_overlapping_labels(figure, monkeypatch):
    """Return the pairs of drawn texts whose boxes overlap."""
    boxes, draw_text = {}, Text.draw

    def record_text(text, renderer):
        if text.get_visible() and text.get_text():
            boxes[text] = text.get_window_extent(renderer)
        draw_text(text, renderer)

    monkeypatch.setattr(Text, "draw", record_text)
    FigureCanvasAgg(figure).draw()
    assert len(boxes) > 5
    return [(a, b) for a, b in itertools.combinations(boxes, 2) if boxes[a].overlaps(boxes[b])]


@pytest.mark.parametrize(
    "plot_figure",
    [
        lambda: figures.plot_losses(
            [
                SimpleNamespace(
                    step=step, training_loss=130 / step, validation_loss=1500 / step, efficiency=0.5
                )
                for step in (200, 400, 900)
            ]
        ),
        lambda: figures.plot_event_times({"sampler": 12345.0, "phase space, cuts and PDFs": 1e-7}),
        lambda: figures.plot_comparison(
            Comparison(
                Quantity("mass", "m", "GeV"), 1500 * EDGES, *fill_histograms(np.random.default_rng(1))
            ),
            2,
        ),
    ],
)
def test_labels_do_not_overlap(plot_figure, monkeypatch):
    assert list_overlapping_labels(plot_figure(), monkeypatch) == []
