"""Time set-up and generation in named models, each in a new process with an empty compilation cache.

    python benchmarks/models.py smeft
    python benchmarks/models.py sm-no_b_mass sm-ckm_no_b_mass

The case "smeft" needs SMEFTsim_topU3l_MwScheme_UFO in JAXDIP_MODEL_PATH.
"""

import argparse
import itertools
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from timing import print_table

CASES = {
    "smeft": ("SMEFTsim_topU3l_MwScheme_UFO-massless", "p p > t t~ j NP<=1"),
    "sm-no_b_mass": ("sm-no_b_mass", "p p > l+ vl j j"),
    "sm-ckm_no_b_mass": ("sm-ckm_no_b_mass", "p p > l+ vl j j"),
}
HEADER = ("model", "process", "subprocesses", "σ / pb", "set-up / s", "first run / s", "second run / s")


def measure_case(name: str, event_count: int, thread_count: int) -> list[str]:
    """Return one row of the table. Each time is given as wall time, then CPU time."""
    import jaxdip

    (model, process), clocks = CASES[name], [(time.perf_counter(), time.process_time())]
    generator = jaxdip.prepare(
        process, event_count, settings={"model.name": model}, seed=1, threads=thread_count
    )
    clocks.append((time.perf_counter(), time.process_time()))
    for seed in (2, 3):  # the first run includes compilation
        jaxdip.generate(generator, event_count, seed=seed, threads=thread_count)
        clocks.append((time.perf_counter(), time.process_time()))
    times = [
        f"{end[0] - start[0]:.1f} ({end[1] - start[1]:.1f})" for start, end in itertools.pairwise(clocks)
    ]
    estimate = f"{generator.cross_section:.5g} ± {generator.error:.2g}"
    return [model, f"`{process}`", str(len(generator.evaluators)), estimate, *times]


def run_case(name: str, event_count: int, thread_count: int) -> list[str]:
    """Run `measure_case` from a cold start."""
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache_directory
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            return executor.submit(measure_case, name, event_count, thread_count).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--events", type=int, default=10_000)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    print_table(HEADER, (run_case(name, arguments.events, arguments.threads) for name in arguments.cases))
