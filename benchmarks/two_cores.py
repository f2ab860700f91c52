"""The rate of one job on two cores, relative to one core, in wall time and LHE file included. Needs Linux.

    python benchmarks/two_cores.py CARD:EVENTS ... --prepared DIRECTORY [--repeats 3]

Runs on one core and on two alternate, and the table has the median ratio. Two independent jobs on one core each give
the limit that the machine's shared caches and memory set. Compilation is excluded.
"""

import argparse
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from timing import prepare_card, print_table

# It generates once for each line of input, and prints the seconds.
SCRIPT = """
import os, sys, tempfile, time
import jaxdip

generator = jaxdip.prepare(sys.argv[1])
for _ in sys.stdin:
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        jaxdip.generate_file(generator, float(sys.argv[2]), os.path.join(directory, "events.lhe"), seed=2)
        seconds = time.perf_counter() - start
    print(seconds, flush=True)
"""


def measure_rate(jobs: Sequence[subprocess.Popen[str]]) -> float:
    """Run `jobs` at the same time, and return the sum of their runs per second."""
    for job in jobs:
        print(file=job.stdin, flush=True)
    return sum(1 / float(job.stdout.readline()) for job in jobs)


def measure_card(request: str, options: argparse.Namespace) -> list[str]:
    """Return the table row of one `CARD:EVENTS`."""
    card, event_count = request.split(":")
    prepare_card(card, options.prepared)
    first_core, second_core = sorted(os.sched_getaffinity(0))[:2]
    first, second, both = jobs = [
        subprocess.Popen(
            ["taskset", "-c", cores, sys.executable, "-c", SCRIPT, options.prepared / card, event_count],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for cores in (f"{first_core}", f"{second_core}", f"{first_core},{second_core}")
    ]
    measure_rate(jobs)  # compiles
    rates = [list(map(measure_rate, ([first], [both], [first, second]))) for _ in range(options.repeats)]
    for job in jobs:
        job.communicate()
    ratios = ([rate[column] / rate[0] for rate in rates] for column in (1, 2))
    return [card, *(f"{statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f})" for each in ratios)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cards", nargs="+")
    parser.add_argument("--prepared", type=Path, required=True, help="a directory that stores the generators")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    header = ("card", "one job on two cores", "two jobs")
    print_table(header, (measure_card(card, options) for card in options.cards))


if __name__ == "__main__":
    main()
