"""The tables of Perelstein and Gao, "Monte Carlo Simulations with Neural Networks" (KITP, 2021).

    python benchmarks/talk_tables.py [toys] [jets] [subtracted] [--jets 0 1 2 3 4] [--bosons W+ W- Z]

Each cell is the unweighting efficiency of all trials from the reduced maximum, then in brackets that from the plain
maximum of 100,000 points.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from talk_toys import TOY_INTEGRANDS
from timing import measure_time, pin_process, print_table

import jaxdip
from jaxdip.random_keys import derive_key
from jaxdip.training.generator import Generator
from jaxdip.training.trainer import SubprocessTrainer
from jaxdip.unweighting.maxima import WeightStatistics
from jaxdip.unweighting.trials import BATCH_SIZE, build_weight_function, draw_batch

SAMPLER_OPTIONS = {"vegas": jaxdip.VegasOptions, "flow": jaxdip.FlowOptions, "mcnn": jaxdip.McnnOptions}
BOSON_PROCESSES = {"W+": "p p > e+ ve", "W-": "p p > e- ve~", "Z": "p p > e- e+"}
SETTINGS = {"beams.energy": 7000, "cuts.jet_y": 6, "cuts.dilepton_mass": [66, 116]}
# The better of the talk's two rows, by jet count. Two misprinted cells are recomputed from the talk's gain factors.
PUBLISHED_LO_EFFICIENCIES = {
    "W+": (0.61, 0.12, 0.010, 0.0018, 0.00089),
    "W-": (0.70, 0.15, 0.011, 0.0022, 0.00097),
    "Z": (0.38, 0.10, 0.015, 0.0047, math.nan),
}
PUBLISHED_SUBTRACTED_EFFICIENCIES = {"W+": (0.16, 0.0045), "W-": (0.15, 0.0045), "Z": (0.18, 0.0057)}
PLAIN_MAXIMUM_POINT_COUNT = 100_000


def format_efficiencies(reduced: float, plain: float) -> str:
    return f"{100 * reduced:.3g} ({100 * plain:.2g})"


def integrate_and_measure(
    integrand: Callable, dim: int, indices: int, sampler: Any
) -> tuple[jaxdip.Integral, str]:
    """Return the integral, and the formatted efficiencies of 400,000 independent points."""
    result = jaxdip.integrate(integrand, dim=dim, indices=indices, sampler=sampler, seed=1, precision=0.02)
    compute_weights, key = build_weight_function(integrand, indexed=indices > 1), derive_key(1, "benchmark")
    weights = np.abs(
        np.concatenate([compute_weights(draw_batch(result.sampler, key, i, BATCH_SIZE)) for i in range(98)])
    )
    return result, format_efficiencies(
        WeightStatistics().add_batch(weights).efficiency,
        weights.mean() / weights[:PLAIN_MAXIMUM_POINT_COUNT].max(),
    )


def iter_toy_rows(options: argparse.Namespace) -> Iterator[list[str]]:
    for name, (integrand, dim) in TOY_INTEGRANDS.items():
        budget = {"points": int(options.points)} if options.points else {}
        yield [
            name,
            *(
                integrate_and_measure(integrand, dim, 1, SAMPLER_OPTIONS[sampler](**budget))[1]
                for sampler in options.samplers
            ),
        ]


def measure_plain_efficiency(generator: Generator) -> float:
    """Return the efficiency of the generator's mixture of subprocesses, with exact weights and one plain maximum."""
    maxima = np.array(
        [
            calibration.cross_section / (calibration.efficiency_full or 1)
            for calibration in generator.calibrations
        ]
    )
    counts, max_weight = (
        np.random.default_rng(1).multinomial(PLAIN_MAXIMUM_POINT_COUNT, maxima / maxima.sum()),
        0.0,
    )
    for index in np.flatnonzero(counts):
        trainer = SubprocessTrainer(
            replace(generator.evaluators[index], surrogate=None), generator.config, 2, index
        )
        abs_weights = np.concatenate([batch.abs_weights for batch in trainer.iter_batches(counts[index])])[
            : counts[index]
        ]
        max_weight = max(max_weight, abs_weights.max() / maxima[index] * maxima.sum())
    return generator.cross_section / max_weight


def iter_jet_rows(options: argparse.Namespace) -> Iterator[list[str]]:
    for jet_count in options.jets:
        for boson in options.bosons:
            process = BOSON_PROCESSES[boson] + " j" * jet_count
            generator: Generator
            generator, seconds = measure_time(
                lambda p=process: jaxdip.prepare(p, options.plan, settings=SETTINGS, seed=1)
            )
            maxima = sum(
                calibration.cross_section / (calibration.efficiency_full or 1)
                for calibration in generator.calibrations
            )
            efficiency, published = (
                generator.cross_section / maxima,
                PUBLISHED_LO_EFFICIENCIES[boson][jet_count],
            )
            cells = (
                format_efficiencies(efficiency, measure_plain_efficiency(generator)),
                f"{100 * published:.3g}",
                f"{efficiency / published:.2g}",
            )
            yield [
                f"{boson} + {jet_count}",
                *cells,
                f"{generator.cross_section:.5g} ± {generator.error:.2g}",
                f"{seconds:.0f}",
            ]


def iter_subtracted_rows(options: argparse.Namespace) -> Iterator[list[str]]:
    for jet_count in sorted({0, 1} & set(options.jets)):
        for boson in options.bosons:
            integrand = jaxdip.subtracted_integrand(
                BOSON_PROCESSES[boson] + " j" * jet_count, settings=SETTINGS
            )
            points = int(options.points or 1e6)
            flow = jaxdip.FlowOptions(
                points=points, defensive=8, vegas=jaxdip.VegasOptions(bins=64, points=points)
            )
            result, efficiencies = integrate_and_measure(integrand, integrand.dim, integrand.indices, flow)
            cells = f"{result.value:.4g} ± {result.error:.2g}", f"{result.negative_fraction:.0%}"
            yield [
                f"{boson} + {jet_count}",
                efficiencies,
                f"{100 * PUBLISHED_SUBTRACTED_EFFICIENCIES[boson][jet_count]:.3g}",
                *cells,
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", choices=("toys", "jets", "subtracted"))
    parser.add_argument(
        "--samplers", nargs="+", choices=SAMPLER_OPTIONS, default=list(SAMPLER_OPTIONS), help="for the toys"
    )
    parser.add_argument(
        "--points", type=float, help="the maximum number of training points, for the toys and the subtraction"
    )
    parser.add_argument("--jets", nargs="+", type=int, choices=range(5), default=range(5))
    parser.add_argument("--bosons", nargs="+", choices=BOSON_PROCESSES, default=list(BOSON_PROCESSES))
    parser.add_argument("--plan", type=float, default=1e5, help="the number of events that set-up plans for")
    options = parser.parse_args()
    pin_process()
    tables = {
        "toys": (iter_toy_rows, ("integrand", *options.samplers)),
        "jets": (iter_jet_rows, ("process", "efficiency / %", "the talk", "ratio", "σ / pb", "set-up / s")),
        "subtracted": (
            iter_subtracted_rows,
            ("process", "efficiency / %", "the talk", "integral / pb", "negative"),
        ),
    }
    for name, (iter_rows, header) in tables.items():
        if not options.tables or name in options.tables:
            print_table(header, iter_rows(options))


if __name__ == "__main__":
    main()
