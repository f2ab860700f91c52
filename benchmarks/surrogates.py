"""Tables 2 and 3 and Figure 9 of arXiv:2301.13562: the naive, the paper's and the default surrogate.

    python benchmarks/surrogates.py [CARD ...] [--prepared DIRECTORY] [--points 80000] [--epochs 40] [--replicas 1]

All models are trained on the same weighted trials of one prepared sampler, and evaluated on the same independent ones.
"""

import argparse
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from timing import PAPER_CARDS, pin_process, print_table, resolve_source

import jaxdip
from jaxdip.random_keys import derive_key
from jaxdip.studies.report import measure_point_times
from jaxdip.surrogate.safety_margin import estimate_stage2_efficiency
from jaxdip.surrogate.training import evaluate_surrogate, train_surrogate
from jaxdip.surrogate.training_schedules import BATCH_SIZE
from jaxdip.training.generator import Generator
from jaxdip.training.trainer import SubprocessTrainer
from jaxdip.unweighting.maxima import compute_gain_factor, compute_reduced_maximum

PUBLISHED_X_MAX = dict(zip(PAPER_CARDS, (1.5, 2.6, 1.4, 1.8, 3.6), strict=True))


def iter_card_rows(card: str, options: argparse.Namespace) -> Iterator[list[str]]:
    generator: Generator = jaxdip.prepare(
        options.prepared / card if options.prepared else resolve_source(card), seed=1
    )
    evaluator, cut_efficiency = generator.evaluators[0], generator.calibrations[0].cut_efficiency
    trainer = SubprocessTrainer(evaluator, generator.config, 2, 0)
    trainer.measure_weights(1)

    def draw_sample(point_count: float, trials_per_point: int) -> tuple[np.ndarray, ...]:
        """Return the momenta, |M|², the rest of the weight and the event weights of stage-1 survivors."""
        survivors = trainer.sample_survivors(point_count, trials_per_point * point_count)
        m2 = evaluator.evaluate_exact(survivors.trial.momenta)
        return (
            survivors.trial.momenta,
            m2,
            survivors.trial.abs_weight,
            survivors.factor * m2 / survivors.estimate,
        )

    # The training set keeps half of the trials that pass the cuts. The test set is nearly unweighted.
    momenta, m2, weight_factor, weights = draw_sample(options.points, 2)
    test_momenta, test_m2, test_weight_factor, test_weights = draw_sample(options.tests, 10)
    w, cross_section = test_m2 * test_weight_factor, generator.cross_section
    efficiency_full = cross_section / compute_reduced_maximum(w, test_weights)
    for kind, fraction in [("naive", 1), *itertools.product(("paper", "default"), options.shares)]:
        point_count, predicts_weight = int(fraction * m2.size), kind == "naive"
        surrogate, _ = train_surrogate(
            evaluator.amplitude.subprocess,
            generator.config.model,
            momenta[..., :point_count],
            (m2 * weight_factor if predicts_weight else m2)[:point_count],
            weights[:point_count],
            derive_key(3, "benchmark"),
            steps=math.ceil(options.epochs * point_count / BATCH_SIZE),
            kind=kind,
            replicas=options.replicas,
        )
        x = (w if predicts_weight else test_m2) / evaluate_surrogate(surrogate, test_momenta)
        x_max, efficiency_stage2 = estimate_stage2_efficiency(x, test_weights)
        efficiency_stage1 = (
            cross_section
            * np.average(1 / x, weights=test_weights)
            / compute_reduced_maximum(w / x, test_weights / x)
        )
        sampler_time, phase_space_time, surrogate_time, exact_time = measure_point_times(
            replace(evaluator, surrogate=surrogate)
        ).values()
        f_eff = compute_gain_factor(
            t_exact=exact_time * cut_efficiency,
            t_phase_space=sampler_time + phase_space_time,
            t_surrogate=surrogate_time,
            efficiency_full=efficiency_full,
            efficiency_stage1=efficiency_stage1,
            efficiency_stage2=efficiency_stage2,
        )
        trial_time = sampler_time + phase_space_time + surrogate_time
        yield [
            card,
            kind,
            f"{point_count:,}",
            f"{x_max:.3g}",
            str(PUBLISHED_X_MAX.get(card, "")) if kind == "paper" else "",
            f"{efficiency_stage1 / cut_efficiency:.1%}",
            f"{efficiency_stage2:.1%}",
            f"{f_eff:.2g}",
            f"{efficiency_stage2 / (trial_time / efficiency_stage1 + exact_time):,.0f}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cards", nargs="*", default=PAPER_CARDS)
    parser.add_argument("--prepared", type=Path, help="the directory written by generation.py --prepared")
    parser.add_argument("--points", type=float, default=80_000, help="the number of training points")
    parser.add_argument("--tests", type=float, default=30_000, help="the number of test points")
    parser.add_argument(
        "--shares", type=float, nargs="+", default=(1 / 16, 1 / 4, 1), help="fractions of the training points"
    )
    parser.add_argument("--epochs", type=float, default=40)
    parser.add_argument("--replicas", type=int, default=1)
    options = parser.parse_args()
    pin_process()
    header = "card", "model", "points", "x_max", "published", "ε1", "ε2", "f_eff", "events / s"
    print_table(header, (row for card in options.cards for row in iter_card_rows(card, options)))


if __name__ == "__main__":
    main()
