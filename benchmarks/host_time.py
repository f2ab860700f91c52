"""CPU time per event outside XLA and the system's write calls, for `iter_events` and each file format. Needs Linux.

    python benchmarks/host_time.py [CARD ...] [--prepared DIRECTORY] [--outputs iter_events lhe]

Each figure is from a million events on one core, without compilation. "Total" includes XLA and the write calls.
"""

import argparse
import itertools
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
from breadth import get_xla_time, record_write_times, write_blocks
from timing import measure_time, pin_process, prepare_card, print_table

import jaxdip
from jaxdip.formats.writer import MIN_XLA_EVENTS, get_block_size
from jaxdip.generation.stream import MIN_COMPILED_EVENTS

OUTPUTS = ("iter_events", "lhe", "h5", "lhe.gz", "hepmc")
BATCH_SIZE = 65_536


def consume_batches(generator: jaxdip.Generator, event_count: int) -> None:
    for batch in itertools.islice(
        jaxdip.iter_events(generator, BATCH_SIZE, seed=1), event_count // BATCH_SIZE
    ):
        jax.block_until_ready(batch)


def iter_rows(card: str, options: argparse.Namespace, directory: Path) -> Iterator[list[str]]:
    generator, event_count = (
        prepare_card(card, options.prepared)[0],
        -(-MIN_COMPILED_EVENTS // BATCH_SIZE) * BATCH_SIZE,
    )
    block = jax.device_get(next(jaxdip.iter_events(generator, get_block_size(), seed=1)))
    for output in options.outputs:
        path = directory / f"events.{output}"
        if output == "iter_events":
            consume_batches(generator, BATCH_SIZE)
            run = partial(consume_batches, generator, event_count)
        else:
            write_blocks(path, block, MIN_XLA_EVENTS)
            run = partial(jaxdip.generate_file, generator, event_count, path, seed=1, force=True)
        xla_start = get_xla_time()
        with record_write_times() as write_times:
            _, seconds = measure_time(run)
        host_seconds = seconds - (get_xla_time() - xla_start) - sum(write_times)
        path.unlink(missing_ok=True)
        yield [card, output, *(f"{1e6 * each / event_count:.2f}" for each in (host_seconds, seconds))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cards", nargs="*", default=("pp_ttx", "pp_emepjj"))
    parser.add_argument("--prepared", type=Path, help="a directory that stores the generators between runs")
    parser.add_argument("--outputs", nargs="+", choices=OUTPUTS, default=OUTPUTS)
    options = parser.parse_args()
    pin_process()
    with tempfile.TemporaryDirectory() as directory:
        rows = (row for card in options.cards for row in iter_rows(card, options, Path(directory)))
        print_table(("card", "output", "host / µs", "total / µs"), rows)


if __name__ == "__main__":
    main()
