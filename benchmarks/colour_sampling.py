"""Compare colour sampling, with each surrogate and without one, with the colour sum (arXiv:2301.13562, section 4.2).

    python benchmarks/colour_sampling.py [CARD ...] [--plan 1e5]

The colour sum and the coloured dipoles get a full set-up. The other rows reuse the sampler of the coloured dipoles.
Rates are computed from the measured efficiencies and times. They include selecting the colour flow, but no file.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace

from timing import pin_process, print_table, resolve_source

import jaxdip
from jaxdip.config.card import build_card
from jaxdip.integrands.evaluator import SubprocessEvaluator
from jaxdip.studies.report import measure_event_times, measure_point_times
from jaxdip.training.calibration import Calibration, calibrate_subprocesses
from jaxdip.training.generator import Generator
from jaxdip.training.trainer import SubprocessTrainer


def train_other_surrogate(generator: Generator, model: str) -> tuple[SubprocessEvaluator, Calibration]:
    """Train the surrogate `model` for the generator's sampler, with as many points and steps as its own surrogate."""
    card = build_card(generator.config.card.to_settings() | {"surrogate.model": model})
    trainer = SubprocessTrainer(generator.evaluators[0], replace(generator.config, card=card), 2, 0)
    trainer.measure_weights(1)
    point_count = generator.training_point_counts[0]
    trainer.collect_training_data(point_count, 10 * point_count)
    trainer.evaluator = replace(trainer.evaluator, surrogate=None)
    trainer.train_surrogate(generator.training_histories[0][-1].step)
    trainer.measure_weights(200_000)
    return trainer.evaluator, calibrate_subprocesses([trainer], 1, 0.05, 3, 1, False)[0]


def iter_card_rows(card: str, planned_event_count: float) -> Iterator[list[str]]:
    summed: Generator
    sampled: Generator
    summed, sampled = (
        jaxdip.prepare(
            resolve_source(card),
            planned_event_count,
            seed=1,
            settings={"amplitudes.colour": colour_mode, "surrogate.model": "default"},
        )
        for colour_mode in ("summed", "sampled")
    )

    def remove_surrogate(
        evaluator: SubprocessEvaluator, calibration: Calibration
    ) -> tuple[SubprocessEvaluator, Calibration]:
        return replace(evaluator, surrogate=None), calibration._replace(
            efficiency_stage1=calibration.efficiency_full, efficiency_stage2=1
        )

    def format_row(
        name: str, evaluator: SubprocessEvaluator, calibration: Calibration, baseline: Generator
    ) -> list[str]:
        seconds, one_stage_seconds = (
            sum(measure_event_times(*pair).values())
            for pair in (
                (evaluator, calibration),
                remove_surrogate(*baseline.evaluators, *baseline.calibrations),
            )
        )
        return [
            card,
            name,
            f"{calibration.cross_section:.4g} ± {calibration.error:.2g}",
            f"{1e6 * measure_point_times(evaluator)['exact |M|²']:.0f}",
            f"{calibration.efficiency_stage1 / calibration.cut_efficiency:.2%}",
            f"{calibration.efficiency_stage2:.1%}",
            f"{one_stage_seconds / seconds:.2g}",
            f"{1 / seconds:,.0f}",
        ]

    yield format_row("colour sum", *summed.evaluators, *summed.calibrations, summed)
    yield format_row(
        "sampled, one stage", *remove_surrogate(*sampled.evaluators, *sampled.calibrations), sampled
    )
    yield format_row("coloured dipoles", *sampled.evaluators, *sampled.calibrations, sampled)
    for model in ("paper", "paper-weight"):
        yield format_row(model, *train_other_surrogate(sampled, model), sampled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cards", nargs="*", default=("gg_emepggddx", "gg_ttxggg"))
    parser.add_argument("--plan", type=float, default=1e5, help="the number of events that set-up plans for")
    options = parser.parse_args()
    pin_process()
    header = "card", "method", "σ / pb", "amplitude / µs", "ε1", "ε2", "f_eff", "events / s"
    print_table(header, (row for card in options.cards for row in iter_card_rows(card, options.plan)))


if __name__ == "__main__":
    main()
