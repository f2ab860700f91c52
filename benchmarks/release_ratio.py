"""Effective events per second on one core, LHE file included, relative to another checkout of jaxdip.

    python benchmarks/release_ratio.py CHECKOUT CARD[:EVENTS] ... --prepared DIRECTORY

Each version prepares its own generator for a million events, unless DIRECTORY/this/CARD or DIRECTORY/other/CARD exists.
The two then generate at the same time on the same core, so that a change in the machine's load affects both. The times
are CPU times without compilation.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from timing import pin_process, print_table, resolve_source

# It uses only names that every release has. A first run compiles, and both versions then wait for a line of input.
SCRIPT = """
import json, os, sys, tempfile, time
import jaxdip

source, directory, event_count = json.loads(sys.argv[1])
generator = jaxdip.prepare(directory) if os.path.isdir(directory) else jaxdip.prepare(source, output=directory, seed=1)
with tempfile.TemporaryDirectory() as output_directory:
    path = os.path.join(output_directory, "events.lhe")
    jaxdip.generate_file(generator, event_count if event_count >= 65_536 else 100, path, seed=2)
    os.remove(path)
    print(flush=True)
    input()
    start = time.process_time()
    summary = jaxdip.generate_file(generator, event_count, path, seed=3)
    print(json.dumps(summary | {"rate": summary["effective_events"] / (time.process_time() - start)}))
"""


def measure_card(request: str, options: argparse.Namespace) -> list[str]:
    """Return the table row of one `CARD[:EVENTS]`."""
    card, _, event_count = request.partition(":")
    jobs = []
    for name, checkout in (("other", options.checkout), ("this", Path(__file__).resolve().parents[1])):
        directory = options.prepared.resolve() / name / card
        directory.parent.mkdir(parents=True, exist_ok=True)
        arguments = json.dumps([resolve_source(card), directory, int(float(event_count or 5e4))], default=str)
        environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
        command = [sys.executable, "-P", "-c", SCRIPT, arguments]
        jobs.append(subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    for job in jobs:
        job.stdout.readline()
    for job in jobs:
        os.write(job.stdin.fileno(), b"\n")
    other, this = (json.loads(job.stdout.read()) for job in jobs)
    errors = this["run_error_pb"] ** 2 + other["error_pb"] ** 2
    return [
        card,
        *(f"{each['rate']:,.0f}" for each in (other, this)),
        f"{this['rate'] / other['rate']:.2f}",
        *(f"{this[f'efficiency_stage{stage}']:.1%}" for stage in (1, 2)),
        ", ".join(f"{this[f'overweight_share_stage{stage}']:.2%}" for stage in (1, 2)),
        f"{(this['run_cross_section_pb'] - other['cross_section_pb']) / errors**0.5:+.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("cards", nargs="+")
    parser.add_argument("--prepared", type=Path, required=True, help="a directory that stores the generators")
    options = parser.parse_args()
    pin_process()
    header = ("card", "other", "this", "ratio", "ε1", "ε2", "overweights", "difference of σ / error")
    print_table(header, (measure_card(card, options) for card in options.cards))


if __name__ == "__main__":
    main()
