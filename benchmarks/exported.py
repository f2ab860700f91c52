"""Exported surrogates in onnxruntime on one core: microseconds per point, and the agreement with JAX.

    python benchmarks/exported.py DIRECTORY [CARD ...]

DIRECTORY holds one generator per card, as written by `generation.py --prepared`. The default cards are those of
arXiv:2301.13562.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from timeit import repeat

import numpy as np
import onnxruntime
from timing import PAPER_CARDS, pin_process, print_table

import jaxdip
from jaxdip.surrogate.export.onnx import export
from jaxdip.training.generator import Generator

ROUND_COUNT = 40
CALL_COUNTS = {1: 500, 10_000: 2}  # batch size: calls per round


def load_session(directory: Path) -> tuple[onnxruntime.InferenceSession, np.ndarray, float]:
    """Export the first subprocess's surrogate. Return its session, test momenta and maximum deviation from JAX."""
    generator: Generator = jaxdip.prepare(directory, 1e6)
    surrogate = generator.evaluators[0].surrogate
    momenta = jaxdip.generate(generator, max(CALL_COUNTS), weighted=True, seed=1).momenta
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as output_directory:
        export(surrogate, path := Path(output_directory, "surrogate.onnx"), {})
        session = onnxruntime.InferenceSession(path, options)
    ratio = session.run(None, {"momenta": momenta})[0] / surrogate(momenta.transpose(1, 2, 0))
    return session, momenta, float(np.abs(ratio - 1).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("cards", nargs="*", default=PAPER_CARDS)
    options = parser.parse_args()
    pin_process()
    loaded = {card: load_session(options.directory / card) for card in options.cards}
    times: dict[tuple[str, int], list[float]] = {
        (card, batch_size): [] for card in loaded for batch_size in CALL_COUNTS
    }
    for _ in range(ROUND_COUNT):  # interleaving exposes all cards to the same background load
        for (card, batch_size), samples in times.items():
            session, momenta, _ = loaded[card]
            call = partial(session.run, None, {"momenta": momenta[:batch_size]})
            samples += repeat(call, number=1, repeat=CALL_COUNTS[batch_size])

    def format_times(card: str, batch_size: int) -> str:
        return ", ".join(
            f"{1e6 * statistic(times[card, batch_size]) / batch_size:.3g}" for statistic in (min, np.median)
        )

    print_table(
        ("card", "one point / µs: best, median", "in a batch of 10,000", "deviation"),
        (
            [card, *(format_times(card, batch_size) for batch_size in CALL_COUNTS), f"{loaded[card][2]:.0e}"]
            for card in loaded
        ),
    )


if __name__ == "__main__":
    main()
