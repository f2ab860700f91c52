"""Unweighted events per second on one core, LHE file included, compared with Sherpa on the same card and core.

    python benchmarks/generation.py gg_ttxggg [--sherpa ENVIRONMENT] [-n 1e5] [--prepared DIRECTORY] [--whole]

A card is a name in tests/data/cards, or any source of `jaxdip generate`. Times are CPU times, or with `--whole`
wall times on all cores and GPUs. sherpa.py describes how to create Sherpa's environment.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from sherpa import time_sherpa
from timing import measure_time, pin_process, prepare_card, print_table

import jaxdip
from jaxdip.formats.writer import MIN_XLA_EVENTS
from jaxdip.studies.report import measure_gain_factor


def measure_card(card: str, options: argparse.Namespace, core: int) -> list[str]:
    """Return the table row of one card. Sherpa, if requested, runs on CPU `core`."""
    clock = time.perf_counter if options.whole else time.process_time
    generator, setup_time = prepare_card(card, options.prepared, options.plan, clock)
    with tempfile.TemporaryDirectory() as output_directory:
        # A large run uses programs that a small one does not compile.
        warmup_count = options.events if options.events >= MIN_XLA_EVENTS else 100
        jaxdip.generate_file(generator, warmup_count, Path(output_directory, "warmup.lhe"), seed=2)
        summary, seconds = measure_time(
            lambda: jaxdip.generate_file(
                generator, options.events, Path(output_directory, "events.lhe"), seed=3
            ),
            clock,
        )
    rate, sherpa_cells = summary["effective_events"] / seconds, ["", ""]
    if options.sherpa:
        results = options.sherpa_results and options.sherpa_results / f"{card}.results.zip"
        sherpa_timing = time_sherpa(options.sherpa, card, options.sherpa_events, core=core, results=results)
        sherpa_cells = [
            f"{sherpa_timing.events_per_second:.3g}",
            f"{rate / sherpa_timing.events_per_second:,.0f}",
        ]
    largest_index = int(np.argmax([calibration.cross_section for calibration in generator.calibrations]))
    return [
        card,
        f"{generator.cross_section:.5g} ± {generator.error:.2g}",
        setup_time,
        f"{rate:,.0f}",
        f"{summary['efficiency_stage1']:.1%}",
        f"{summary['efficiency_stage2']:.1%}",
        f"{summary['overweight_share_stage1']:.2%}, {summary['overweight_share_stage2']:.2%}",
        f"{measure_gain_factor(generator.evaluators[largest_index], generator.calibrations[largest_index]):.1f}",
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f}",
        *sherpa_cells,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cards", nargs="+")
    parser.add_argument("-n", "--events", type=float, default=5e4, help="the number of events to time")
    parser.add_argument("--plan", type=float, default=1e6, help="the number of events that set-up plans for")
    parser.add_argument("--prepared", type=Path, help="a directory that stores the generators between runs")
    parser.add_argument("--sherpa", type=Path, help="the virtual environment that holds sherpa-mc")
    parser.add_argument("--sherpa-events", type=int, default=100)
    parser.add_argument(
        "--sherpa-results", type=Path, help="a directory of CARD.results.zip, to skip its integration"
    )
    parser.add_argument("--whole", action="store_true", help="use all cores and GPUs, and report wall times")
    options = parser.parse_args()
    core = 0 if options.whole else pin_process()
    header = (
        "card",
        "σ / pb",
        "set-up / s",
        "events / s",
        "ε1",
        "ε2",
        "overweights",
        "f_eff",
        "GB",
        "Sherpa",
        "ratio",
    )
    print_table(header, (measure_card(card, options, core) for card in options.cards))


if __name__ == "__main__":
    main()
