"""A self-contained HTML report on a prepared generator."""

import base64
import io
import math
import time
from collections.abc import Callable
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import jax
import numpy as np

from jaxdip.api.generate import generate
from jaxdip.api.sources import Options, Source, ensure_generator, resolve_seed
from jaxdip.atomic_output import check_output_path, write_atomically
from jaxdip.display import format_estimate, get_quantity_and_unit, render_subprocesses, render_table
from jaxdip.errors import import_extra
from jaxdip.formats.writer import FilePath
from jaxdip.integrands.evaluator import (
    SubprocessEvaluator,
    concatenate_points,
    gather_points,
    get_trial_batch_size,
)
from jaxdip.random_keys import derive_key
from jaxdip.studies.comparisons import (
    MIN_EFFECTIVE_ENTRIES,
    ChiSquared,
    compute_chi_squared,
    iter_comparisons,
)
from jaxdip.training.calibration import Calibration
from jaxdip.training.generator import Generator

_SAMPLE_SECONDS = 10.0  # the CPU time of each sample that the report generates
_EXACT_STEP = "exact |M|²"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em }
section { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)); gap: 2em }
figure { margin: 0 }
img { width: 100% }
figcaption, caption { font-size: 14px; color: #444; text-align: left }
table { display: block; overflow-x: auto; border-collapse: collapse; margin: 1em 0 }
td, th { padding: 2px 14px; text-align: right; white-space: nowrap; border-bottom: 1px solid #ddd }
td:first-child, th:first-child { text-align: left }
dl { display: grid; grid-template-columns: max-content auto; gap: 0.3em 1.5em }
dt { font-weight: bold }
dd { margin: 0 }
pre { background: #f5f5f5; padding: 1em; overflow-x: auto }
"""
_TOTALS = {"σ": "The cross section", "Γ": "The decay width"}
_SYMBOLS = {
    "|M|²": "The squared matrix element, summed over colours and helicities and averaged over the incoming ones.",
    "w": "The exact weight of a trial point: |M|² times the flux, PDFs and Jacobian, over the sampling density.",
    "s": "The estimate of |w| that has the surrogate, a neural network, in place of |M|². Without one it is |w|.",
    "x": "The ratio |w| / s. It is 1 for a perfect surrogate.",
    "ε₁": "The fraction of the trials inside the cuts that survive stage 1, which accepts in proportion to s.",
    "ε₂": "The fraction of those survivors that pass stage 2, which accepts with the probability x / x_max.",
    "x_max": "The maximum of stage 2. An event with a larger x is kept, with a weight larger by x / x_max.",
    "χ²": "The sum over bins of the squared difference between two histograms, divided by its variance.",
    "ndf": "The number of degrees of freedom: the bins in χ², minus 1 for the fitted normalisation.",
    "p": "The probability of a χ² at least this large if both samples have the same distribution.",
}


class _Plot(NamedTuple):
    figure: Any
    title: str
    caption: str


def _render_plots(plots: list[_Plot], first_number: int) -> str:
    """Return a grid of numbered figures with their captions."""
    parts = []
    for number, (figure, title, caption) in enumerate(plots, first_number):
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=160)
        source = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
        parts.append(
            f'<figure><img alt="{escape(title)}" src="{source}">'
            f"<figcaption><b>Figure {number}. {escape(title)}.</b> {escape(caption)}</figcaption></figure>"
        )
    return "<section>" + "\n".join(parts) + "</section>"


def _measure_min_time(function: Callable[[], Any]) -> float:
    times = []
    for _ in range(4):
        start = time.process_time()
        jax.block_until_ready(function())
        times.append(time.process_time() - start)
    return min(times)


def measure_point_times(evaluator: SubprocessEvaluator) -> dict[str, float]:
    """Measure each step's CPU seconds per point. The entry "surrogate" is zero if there is none."""
    key, batch_size = derive_key(0, "timing"), get_trial_batch_size()
    samples = evaluator.draw_points(key, 0)
    trial = evaluator.build_trial(samples, key, 0)
    passed = np.flatnonzero(trial.abs_weight)
    momenta, ratio = gather_points(
        (trial.pack_points(), trial.alpha_s_ratio),
        np.resize(passed, 8 if evaluator.external else evaluator.survivor_batch_size),
    )
    return {
        "sampler": _measure_min_time(lambda: evaluator.draw_points(key, 0)) / batch_size,
        "phase space, cuts and PDFs": _measure_min_time(lambda: evaluator.build_trial(samples, key, 0))
        / batch_size,
        "surrogate": _measure_min_time(lambda: evaluator.evaluate_surrogate(trial)) / batch_size
        if evaluator.surrogate
        else 0.0,
        _EXACT_STEP: _measure_min_time(lambda: evaluator.estimate_exact(momenta, ratio, key, 0))
        / momenta.shape[-1],
    }


def measure_event_times(evaluator: SubprocessEvaluator, calibration: Calibration) -> dict[str, float]:
    """Measure each step's CPU seconds per unweighted event, including any extra evaluation for colour flows."""
    trials = 1 / (calibration.efficiency_stage1 * calibration.efficiency_stage2)
    exact = 1 / calibration.efficiency_stage2 if evaluator.surrogate else trials * calibration.cut_efficiency
    times = {
        step: each * (exact if step == _EXACT_STEP else trials)
        for step, each in measure_point_times(evaluator).items()
    }
    if evaluator.surrogate is None or not evaluator.is_traceable:
        times["colour flow"] = measure_point_times(
            replace(evaluator, surrogate=None, external=None, assignments=None)
        )[_EXACT_STEP]
    return times


def measure_gain_factor(evaluator: SubprocessEvaluator, calibration: Calibration) -> float:
    """Measure f_eff, the ratio of one-stage to two-stage time per event (arXiv:2301.13562, equation 13)."""
    if evaluator.surrogate is None:
        return 1.0
    one_stage = calibration._replace(efficiency_stage1=calibration.efficiency_full, efficiency_stage2=1.0)
    return sum(measure_event_times(replace(evaluator, surrogate=None), one_stage).values()) / sum(
        measure_event_times(evaluator, calibration).values()
    )


def _choose_sample_size(point_seconds: float, maximum: int) -> int:
    """Return a power of 2 that takes about `_SAMPLE_SECONDS`. Timing noise rarely changes it."""
    return 2 ** int(math.log2(np.clip(_SAMPLE_SECONDS / max(point_seconds, 1e-9), 1024, maximum)))


def _sample_survivors(
    evaluator: SubprocessEvaluator, calibration: Calibration, count: int, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the exact |M|², the surrogate's, and the overweight factor of at least `count` stage-1 survivors."""
    key, rng, survivor_count = derive_key(seed, "report"), np.random.default_rng(seed), 0
    parts: list[Any] = []
    while survivor_count < count:
        batch = evaluator.sample_batch(key, len(parts))
        ratios = np.asarray(batch.abs_weights) / calibration.weight_max
        accepted = np.flatnonzero(ratios > rng.random(ratios.size))
        parts.append(gather_points((batch.trial, batch.estimate, np.maximum(ratios, 1)), accepted))
        survivor_count += accepted.size
    trial, predicted, factors = concatenate_points(parts)
    exact = np.abs(evaluator.estimate_exact(trial.pack_points(), trial.alpha_s_ratio, key, len(parts)))
    return gather_points((exact, predicted, factors), np.flatnonzero(exact > 0))


def _plot_surrogate(generator: Generator, index: int, count: int, seed: int) -> list[_Plot]:
    from jaxdip.studies import figures

    evaluator, calibration = generator.evaluators[index], generator.calibrations[index]
    exact, predicted, factors = _sample_survivors(evaluator, calibration, count, seed)
    x, leg_count = exact / predicted, len(evaluator.amplitude.subprocess.pdg)
    note = " The scatter includes that of sampling the helicities." if evaluator.helicity_sampler else ""
    return [
        _Plot(
            figures.plot_losses(generator.training_histories[index]),
            "Training of the surrogate",
            "Above: the dimensionless loss that the optimiser minimises. Below: ε₂ on the validation set, whose "
            "points the optimiser does not see.",
        ),
        _Plot(
            figures.plot_surrogate_accuracy(exact, predicted, leg_count),
            "Accuracy of the surrogate",
            f"The surrogate's |M|² over the exact one, for {x.size:,} new survivors of stage 1. A perfect surrogate "
            f"lies on the line. Its errors lower ε₂, but do not bias the events.{note}",
        ),
        _Plot(
            figures.plot_weight_ratios(x, factors * x, calibration.x_max),
            "The ratio x that stage 2 unweights",
            "The same points, each counted with its exact weight. The narrower the peak, the higher ε₂. Events to "
            "the right of x_max keep a larger weight.",
        ),
    ]


def _format_chi_squared(result: ChiSquared) -> tuple[str, str]:
    """Return the texts of χ² / ndf and of the p-value."""
    if not result.degrees_of_freedom:
        return "undefined (too few events)", "undefined"
    return f"{result.value:.1f} / {result.degrees_of_freedom}", f"{result.p_value:.2g}"


def _render_distributions(generator: Generator, counts: tuple[int, int], seed: int, first_number: int) -> str:
    """Compare an unweighted sample with a weighted one. `counts` has their sizes."""
    from jaxdip.studies import figures

    unweighted = generate(generator, counts[0], seed=seed)
    exact_only = replace(
        generator, evaluators=tuple(replace(evaluator, surrogate=None) for evaluator in generator.evaluators)
    )
    weighted = generate(exact_only, counts[1], seed=seed + 1, weighted=True)
    plots: list[_Plot] = []
    rows = []
    for comparison in iter_comparisons(weighted, unweighted, generator.config.subprocesses[0].model):
        description, symbol, _ = comparison.quantity
        chi_squared, p_value = _format_chi_squared(
            compute_chi_squared(comparison.reference, comparison.tested)
        )
        rows.append((description, str(first_number + len(plots)), chi_squared, p_value))
        plots.append(
            _Plot(
                figures.plot_comparison(comparison, generator.config.incoming),
                f"The {description}, {symbol}",
                f"The lower panel is unweighted over weighted. χ² / ndf = {chi_squared}, p = {p_value}.",
            )
        )
    text = (
        f"<p>These figures test the unweighting of all subprocesses together. They compare {len(unweighted):,} "
        f"unweighted events (points) with {len(weighted):,} independent weighted events that use no surrogate "
        "(lines). The bars and the bands are one standard error of those two samples.</p>"
    )
    caption = (
        f"Agreement of the shapes. Bins with fewer than {MIN_EFFECTIVE_ENTRIES} effective events in either sample "
        "are pooled. A p below 0.001 suggests a bias."
    )
    table = render_table(caption, ("observable", "figure", "χ² / ndf", "p"), rows)
    return text + table + _render_plots(plots, first_number)


def _render_symbols(incoming: int) -> str:
    symbol, unit = get_quantity_and_unit(incoming)
    symbols = {symbol: f"{_TOTALS[symbol]} in {unit}, with its Monte Carlo standard error."} | _SYMBOLS
    return "<dl>" + "".join(f"<dt>{name}</dt><dd>{text}</dd>" for name, text in symbols.items()) + "</dl>"


def _render_page(generator: Generator, seed: int) -> str:
    from jaxdip.studies import figures

    index = int(np.argmax([abs(each.cross_section) for each in generator.calibrations]))
    evaluator, calibration = generator.evaluators[index], generator.calibrations[index]
    event_times, incoming = measure_event_times(evaluator, calibration), generator.config.incoming
    event_seconds = sum(event_times.values())
    plots = [
        _Plot(
            figures.plot_event_times(event_times),
            "Time per event in each step",
            f"In all {1e6 * event_seconds:,.1f} µs, measured on the machine that wrote this page. The time of the "
            "rejected trials is included, and that of writing a file is not.",
        )
    ]
    if evaluator.surrogate is not None:
        survivor_count = _choose_sample_size(event_seconds * calibration.efficiency_stage2, 2**15)
        plots += _plot_surrogate(generator, index, survivor_count, seed)
    counts = (
        _choose_sample_size(event_seconds, 2**16),
        _choose_sample_size(sum(measure_point_times(evaluator).values()), 2**18),
    )
    title = escape(generator.config.card.process)
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
            f"<p>{format_estimate(incoming, generator.cross_section, generator.error)} at leading order. ",
            f'The seed of this report is {seed}. All <a href="#symbols">symbols</a> are defined below.</p>',
            render_subprocesses(generator),
            f"<h2>The largest subprocess: {escape(evaluator.amplitude.subprocess.name)}</h2>",
            _render_plots(plots, 1),
            "<h2>Distributions</h2>",
            _render_distributions(generator, counts, seed, 1 + len(plots)),
            f'<h2 id="symbols">Symbols</h2>{_render_symbols(incoming)}',
            f"<h2>Run card</h2><pre>{escape(generator.config.card.to_toml())}</pre></html>",
        ]
    )


def report(
    source: Source, output: FilePath = "report.html", *, force: bool = False, **options: Unpack[Options]
) -> None:
    """Write an HTML page on a generator's training, surrogate accuracy, speed and distributions.

    Args:
        source: A process string, a run card, or a prepared generator.
        output: The path of the HTML file.
        force: Whether to overwrite an existing file.
        **options: `seed`, `settings`, `cut`, `scale`, `amplitudes`, `threads` and `progress`, as in `generate`.

    Returns:
        None. The page embeds its figures, and needs no other file.

    Raises:
        FileError: If `output` exists and `force` is false, or if it cannot be written.
        MissingExtraError: If matplotlib is not installed.

    Example:
        >>> jaxdip.report(jaxdip.prepare("u u~ > e- e+", 100, seed=1), "report.html", seed=1)
        >>> with open("report.html", encoding="utf-8") as page:
        ...     "<h2>Distributions</h2>" in page.read()
        True
    """
    import_extra("matplotlib", extra="plots")
    check_output_path(Path(output), force)
    options = resolve_seed(options)
    page = _render_page(ensure_generator(source, options, 100_000), options["seed"] or 0)
    with write_atomically(Path(output), force) as temporary_path:
        temporary_path.write_text(page, "utf-8")
