"""Effective events per second on a whole machine, into an LHE file and from `iter_events`, and each stage's time.

    python benchmarks/gpu.py [CARD ...] [--prepared DIRECTORY] [--seconds 4]

All times are wall times. The default cards are pp_ttx, pp_emepjj and gg_ttxggg. The cards pp_ttxjjjj and
pp_emepjjjjj run only when named, because their set-up takes much longer.

Each stage is timed alone, for the subprocess with the largest cross section, on one thread that waits for the device
after every batch. A run overlaps several blocks, so the stages need not add up to its time.
"""

import argparse
import itertools
import tempfile
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
from timing import measure_best_time, measure_time, prepare_card, print_table

import jaxdip
from jaxdip.amplitudes.bound import UNIFORM_COUNT
from jaxdip.formats.blocks.program import get_block_size
from jaxdip.formats.events import Events
from jaxdip.generation.stream import MIN_COMPILED_EVENTS
from jaxdip.integrands.evaluator import gather_points, get_trial_batch_size
from jaxdip.training.generator import Generator

DEFAULT_CARDS = ("pp_ttx", "pp_emepjj", "gg_ttxggg")
STAGES = ("sampler", "maps and PDFs", "surrogate", "exact amplitude", "file")
MAX_FILE_EVENTS = 8_000_000  # about 8 GB

measure = partial(measure_time, clock=time.perf_counter)
measure_best = partial(measure_best_time, clock=time.perf_counter)


def measure_stages(generator: Generator, events: Events, path: Path) -> list[float]:
    """Return the seconds per event of each of `STAGES`."""
    index = int(np.argmax([each.unit_weight for each in generator.calibrations]))
    evaluator, calibration, key = (
        generator.evaluators[index],
        generator.calibrations[index],
        jax.random.key(0),
    )
    draw = evaluator.draw_points(key, 0)
    trial = evaluator.build_trial(draw, key, 0)
    batch_seconds = [
        measure_best(lambda: evaluator.draw_points(key, 0)),
        measure_best(lambda: evaluator.build_trial(draw, key, 0)),
        measure_best(lambda: evaluator.evaluate_surrogate(trial)) if evaluator.surrogate else 0.0,
    ]
    size, amplitude, sampler = (
        evaluator.survivor_batch_size,
        evaluator.bind_amplitude(),
        evaluator.helicity_sampler,
    )
    points = jax.device_put(gather_points(trial, np.resize(np.flatnonzero(trial.abs_weight), size)))
    uniforms = [jax.random.uniform(key, (row_count, size)) for row_count in (2, UNIFORM_COUNT)]

    def evaluate_exact() -> object:
        draws = sampler and sampler.draw_helicities(points.momenta, uniforms[0])
        return amplitude.evaluate_states(points.momenta, size, points.alpha_s_ratio, uniforms[1], draws)

    trial_count = 1 / (calibration.efficiency_stage1 * calibration.efficiency_stage2)
    exact_count = trial_count * (
        calibration.efficiency_stage1 if evaluator.surrogate else calibration.cut_efficiency
    )
    return [
        *(seconds * trial_count / get_trial_batch_size() for seconds in batch_seconds),
        measure_best(evaluate_exact) * exact_count / size,
        measure_best(lambda: jaxdip.write_events(path, events, force=True), 2) / len(events),
    ]


def measure_stream(generator: Generator, seconds: float) -> tuple[float, float, Events]:
    """Return the start-up time and the effective events per second of `iter_events`, and some of its events."""
    batches = jaxdip.iter_events(generator, get_block_size(), seed=2)
    first, startup_seconds = measure(lambda: next(batches))
    # The events that are ready after start-up must not count as new ones.
    for duration in (seconds / 2, seconds):
        start, weights = time.perf_counter(), []
        while time.perf_counter() - start < duration:
            weights.append(next(batches).weights)
        jax.block_until_ready(weights)
        elapsed = time.perf_counter() - start
    values = np.concatenate(weights)
    events = Events.concatenate(jax.device_get([first, *itertools.islice(batches, 3)]))
    batches.close()
    return startup_seconds, values.sum() ** 2 / np.square(values).sum() / elapsed, events


def measure_card(card: str, options: argparse.Namespace) -> list[str]:
    """Return the table row of one card."""
    generator, setup_time = prepare_card(card, options.prepared, options.plan, time.perf_counter)
    startup_seconds, stream_rate, events = measure_stream(generator, options.seconds)
    event_count = min(round(stream_rate * options.seconds), MAX_FILE_EVENTS)
    if jax.default_backend() == "cpu":
        event_count = max(event_count, MIN_COMPILED_EVENTS)
    with tempfile.TemporaryDirectory(dir=options.output_directory) as output_directory:
        path = Path(output_directory, "events.lhe")
        stage_seconds = measure_stages(generator, events, path)
        path.unlink()
        summary, file_seconds = measure(lambda: jaxdip.generate_file(generator, event_count, path, seed=3))
    return [
        card,
        f"{summary['effective_events'] / file_seconds:,.0f}",
        f"{stream_rate:,.0f}",
        *(f"{1e6 * seconds:.3f}" for seconds in stage_seconds),
        setup_time,
        f"{startup_seconds:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cards", nargs="*", default=DEFAULT_CARDS)
    parser.add_argument(
        "--seconds", type=float, default=4.0, help="the approximate duration of each timed run"
    )
    parser.add_argument("--plan", type=float, default=1e6, help="the number of events that set-up plans for")
    parser.add_argument("--prepared", type=Path, help="a directory that stores the generators between runs")
    parser.add_argument("--output-directory", type=Path, help="where the temporary LHE files are written")
    options = parser.parse_args()
    print(f"{jax.local_device_count()} × {jax.local_devices()[0].device_kind}, JAX {jax.__version__}\n")
    header = ("card", "events / s, LHE", "events / s, iter_events", *(f"{stage} / µs" for stage in STAGES))
    print_table(
        (*header, "set-up / s", "start-up / s"), (measure_card(card, options) for card in options.cards)
    )


if __name__ == "__main__":
    main()
