"""The figures of the report. Each returns a matplotlib figure, whose legend is above its axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jaxdip.display import get_quantity_and_unit
from jaxdip.studies.comparisons import Comparison

_FIGURE_SIZE = (5.2, 3.9)
# A logarithmic axis with fewer than two major ticks labels its minor ticks, and those labels overlap.
_MIN_LOG_RANGE = 100.0


def _create_figure(**options: Any) -> tuple[Figure, Any]:
    figure = Figure(_FIGURE_SIZE, layout="constrained")
    return figure, figure.subplots(**options)


def _add_legend(figure: Figure) -> None:
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.align_ylabels()


def _choose_scale(values: Any) -> str:
    """Return "log" if the non-zero `values` are positive and span a wide range, and else "linear"."""
    values = np.extract(values, values)
    return "log" if values.size and 0 < _MIN_LOG_RANGE * values.min() < values.max() else "linear"


def plot_losses(history: Sequence[Any]) -> Figure:
    figure, (top, bottom) = _create_figure(nrows=2, sharex=True)
    steps = [checkpoint.step for checkpoint in history]
    losses = np.array([(checkpoint.training_loss, checkpoint.validation_loss) for checkpoint in history])
    top.plot(steps, losses.reshape(-1, 2), ".-", label=["training set", "validation set"])
    top.set(yscale=_choose_scale(losses), ylabel="loss")
    bottom.plot(steps, [checkpoint.efficiency for checkpoint in history], ".-", color="C1")
    bottom.set(xlabel="training step", xscale=_choose_scale(steps), ylabel="ε₂", ylim=(0, 1))
    _add_legend(figure)
    return figure


def plot_surrogate_accuracy(exact: np.ndarray, predicted: np.ndarray, leg_count: int) -> Figure:
    figure, axes = _create_figure()
    cells = axes.hexbin(np.log10(exact), np.log10(predicted / exact), gridsize=60, bins="log", mincnt=1)
    axes.axhline(0, color="black", linewidth=0.8)
    power = 8 - 2 * leg_count
    label = f"log₁₀ (exact |M|² / GeV$^{{{power}}}$)" if power else "log₁₀ exact |M|²"
    axes.set(xlabel=label, ylabel="log₁₀ (surrogate / exact)")
    axes.locator_params("x", nbins=6)
    figure.colorbar(cells, label="points in each cell")
    return figure


def plot_weight_ratios(x: np.ndarray, weights: np.ndarray, x_max: float) -> Figure:
    figure, axes = _create_figure()
    limits = min(x.min(), 0.9), max(x.max(), 1.1 * x_max)
    scale = _choose_scale(limits)
    edges = np.geomspace(*limits, 80) if scale == "log" else np.linspace(*limits, 80)
    axes.hist(x, edges, weights=weights / weights.sum(), histtype="step", log=True, label="stage-1 survivors")
    axes.axvline(x_max, color="C3", label=f"x_max = {x_max:.4g}")
    axes.set(xlabel="x = w / s", xscale=scale, ylabel="fraction of Σ|w| in each bin")
    _add_legend(figure)
    return figure


def plot_event_times(seconds: dict[str, float]) -> Figure:
    figure, axes = _create_figure()
    times = {step.replace(", ", ",\n"): 1e6 * each for step, each in seconds.items() if each}
    labels = [f" {each:,.0f}" if each >= 100 else f" {each:.3g}" for each in times.values()]
    axes.bar_label(axes.barh(list(times), list(times.values())), labels)
    axes.set(xlabel="CPU time per unweighted event / µs")
    axes.locator_params("x", nbins=4)
    axes.margins(x=0.25)
    axes.invert_yaxis()
    return figure


def plot_comparison(comparison: Comparison, incoming: int) -> Figure:
    """Plot both differential cross sections, and below them their ratio to the reference."""
    figure, (top, bottom) = _create_figure(nrows=2, sharex=True, height_ratios=(3, 1.3))
    quantity, edges, reference, tested = comparison
    centres, widths, errors = (edges[1:] + edges[:-1]) / 2, np.diff(edges), np.sqrt(tested.variances)
    top.stairs(reference.sums / widths, edges, baseline=None, label="weighted, no surrogate")
    top.errorbar(centres, tested.sums / widths, errors / widths, fmt=".", label="unweighted", color="C1")
    symbol, unit = get_quantity_and_unit(incoming)
    density_unit = f"({unit} / {quantity.unit})" if quantity.unit else unit
    top.set(
        yscale=_choose_scale(np.append(reference.sums, tested.sums)),
        ylabel=f"(d{symbol} / d{quantity.symbol}) / {density_unit}",
    )

    denominators = np.where(reference.sums != 0, reference.sums, np.nan)
    band = np.sqrt(reference.variances) / np.abs(denominators)
    bottom.stairs(1 + band, edges, baseline=1 - band, fill=True, alpha=0.3)
    bottom.errorbar(centres, tested.sums / denominators, errors / np.abs(denominators), fmt=".", color="C1")
    bottom.set(xlabel=" / ".join(filter(None, (quantity.symbol, quantity.unit))), ylabel="ratio")
    bottom.locator_params("x", nbins=6)
    bottom.locator_params("y", nbins=3)
    _add_legend(figure)
    return figure
