"""Time the public functions and commands on small and large inputs, cold and warm.

    python benchmarks/breadth.py [functions] [generation] [files] [commands] [scaling]

`functions`, `generation` and `files` give CPU times on one core. The others give wall times on all cores of this
process, with an empty compilation cache (cold) and then a filled one (warm).

In `files`, "total" is the CPU time for an event of a large file, and "host" is its part outside XLA's threads and the
system's write calls. That table needs Linux.
"""

import argparse
import io
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from timing import CARD_DIRECTORY, measure_best_time, measure_time, pin_process, print_table

import jaxdip
from jaxdip.formats.writer import MIN_XLA_EVENTS, get_block_size, open_writer
from jaxdip.sampling.flow import GENERATOR_FLOW_OPTIONS, create_identity_flow
from jaxdip.unweighting.trials import draw_batch

LARGE_POINT_COUNT = 16_384
FILE_EVENT_COUNT = 4 * MIN_XLA_EVENTS
PROCESS = "u g > t t~ g u"


def draw_uniform(point_count: int, dim: int) -> jax.Array:
    return jax.device_put(np.random.default_rng(1).random((point_count, dim)))


def draw_momenta(point_count: int) -> jax.Array:
    return jaxdip.rambo(draw_uniform(point_count, 8), 1500.0, [173.4, 173.4, 0.0, 0.0], beams=True)[0]


def iter_function_rows() -> Iterator[list[str]]:
    pdf, multichannel, integrand = jaxdip.load_pdf(), jaxdip.multichannel(PROCESS), jaxdip.integrand(PROCESS)
    key, vegas = jax.random.key(0), jaxdip.Vegas.uniform(16, 20)
    call_builders: dict[str, Callable[[int], Callable[[], Any]]] = {
        "`matrix_element`": lambda point_count: partial(
            jaxdip.matrix_element(PROCESS), draw_momenta(point_count)
        ),
        "`dipoles`": lambda point_count: partial(jaxdip.dipoles(PROCESS), draw_momenta(point_count)),
        "`rambo`": lambda point_count: partial(jaxdip.rambo, draw_uniform(point_count, 8), 100.0),
        "`multichannel`": lambda point_count: partial(
            multichannel,
            draw_uniform(point_count, multichannel.dim),
            np.arange(point_count) % multichannel.channels,
        ),
        "`integrand`": lambda point_count: partial(integrand, draw_uniform(point_count, integrand.dim)),
        "`pdf.partons`": lambda point_count: partial(
            pdf.partons, draw_uniform(point_count, 1), 20 + 900 * draw_uniform(point_count, 1)
        ),
        "VEGAS, 16 dimensions": lambda point_count: partial(draw_batch, vegas, key, 0, point_count),
        "flow, 16 dimensions": lambda point_count: partial(
            draw_batch, create_identity_flow(vegas, key, GENERATOR_FLOW_OPTIONS), key, 0, point_count
        ),
    }
    for name, build_call in call_builders.items():
        small_call, large_call = build_call(8), build_call(LARGE_POINT_COUNT)
        yield [
            name,
            f"{measure_time(large_call)[1]:.1f}",
            f"{1e6 * measure_best_time(small_call):.0f}",
            f"{1e6 * measure_best_time(large_call) / LARGE_POINT_COUNT:.2g}",
        ]


def iter_generation_rows() -> Iterator[list[str]]:
    generator = jaxdip.prepare("p p > e- e+ j", 1e5, seed=1)
    for name, settings in {
        "generating into memory": {},
        "generating with 7 scale weights": {"variations.scales": True},
    }.items():
        events = (generate_events := partial(jaxdip.generate, generator, 50_000, seed=2, settings=settings))()
        yield [name, f"{1e6 * measure_best_time(generate_events, 1) / len(events):.1f}"]


def get_xla_time() -> float:
    """Return the CPU time of XLA's threads so far, in seconds."""
    nanoseconds = 0
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError, FileNotFoundError):  # a thread of the writer has exited
            if "XLA" in (thread / "comm").read_text():
                nanoseconds += int((thread / "schedstat").read_text().split()[0])
    return 1e-9 * nanoseconds


@contextmanager
def record_write_times() -> Iterator[list[float]]:
    """Yield a list that receives the CPU time of each write and fsync call on a new event file."""
    times = []

    def add_timer(function: Callable[..., Any]) -> Callable[..., Any]:
        def call_function(*arguments: Any) -> Any:
            start = time.thread_time()
            result = function(*arguments)
            times.append(time.thread_time() - start)
            return result

        return call_function

    class TimedFile(io.FileIO):
        write = add_timer(io.FileIO.write)

    def open_file(path: Path, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if mode == "x+b":
            return io.BufferedRandom(TimedFile(path, mode))
        return open(path, mode, *arguments, **options)  # noqa: PTH123 (`Path.open` is patched)

    with (
        mock.patch.object(Path, "open", open_file),
        mock.patch.object(os, "fsync", add_timer(os.fsync)),
    ):
        yield times


def write_blocks(path: Path, block: jaxdip.Events, event_count: int) -> None:
    with open_writer(path, block.info, force=True) as writer:
        while writer.event_count < event_count:
            writer.write(block)
        writer.finish_file({})


def measure_writing(path: Path, block: jaxdip.Events) -> list[str]:
    """Return the start-up time in seconds, and the host time, total time and size of an event in a large file."""
    _, first_seconds = measure_time(partial(write_blocks, path, block, MIN_XLA_EVENTS))
    path.unlink()
    xla_start = get_xla_time()
    with record_write_times() as write_times:
        _, seconds = measure_time(partial(write_blocks, path, block, FILE_EVENT_COUNT))
    host_seconds = seconds - (get_xla_time() - xla_start) - sum(write_times)
    byte_count = path.stat().st_size
    path.unlink()
    return [
        f"{max(first_seconds - seconds * MIN_XLA_EVENTS / FILE_EVENT_COUNT, 0):.1f}",
        *(f"{1e6 * each / FILE_EVENT_COUNT:.2f}" for each in (host_seconds, sum(write_times), seconds)),
        f"{byte_count / FILE_EVENT_COUNT:.0f}",
    ]


def iter_file_rows() -> Iterator[list[str]]:
    for card in ("pp_ttx", "pp_emepjj"):
        block = jaxdip.generate(CARD_DIRECTORY / f"{card}.toml", get_block_size(), seed=2)
        for suffix in ("lhe", "lhe.gz", "h5", "hepmc"):
            path = Path(f"events.{suffix}")
            steps = partial(jaxdip.write_events, path, block, True), partial(jaxdip.read_events, path)
            times = [f"{1e6 * measure_best_time(step, 2) / len(block):.1f}" for step in steps]
            yield [card, f"`.{suffix}`", *measure_writing(path, block), *times]


def run_command(command: str, cache_directory: str) -> tuple[float, float, str]:
    """Run a jaxdip command, and return its wall time in seconds, peak memory in GB and standard output."""
    start, environment = time.perf_counter(), os.environ | {"JAX_COMPILATION_CACHE_DIR": cache_directory}
    arguments = [sys.executable, "-m", "jaxdip", *shlex.split(command)]
    with subprocess.Popen(
        arguments, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"jaxdip {command} failed.")
    return time.perf_counter() - start, usage.ru_maxrss / 1e6, output


def iter_command_rows() -> Iterator[list[str]]:
    Path("proc_card.dat").write_text(
        "import model sm-no_b_mass\ngenerate p p > t t~ z, t > b l+ vl, z > l+ l-\n"
    )
    for index, command in enumerate(
        (
            "--help",
            'generate "p p > t t~" -n 1e4 --force --seed 1',
            'generate "p p > e- e+ j j" -n 1e4 -o z.lhe.gz --force --seed 1',
            'integrate "h > e+ e- mu+ mu-"',
            f'prepare "{PROCESS}" -o prepared -n 1e5 --training-data data.npz --set surrogate.model=default --force',
            "generate prepared -n 100 --force",
            "export prepared -o surrogate.onnx --force",
            f'fit "{PROCESS}" data.npz -o fitted --steps 2000 --force',
            "merge z.lhe.gz -o z.h5 --force",
            "reweight z.lhe.gz -o reweighted.lhe.gz --point z_mass=91.3 --force",
            "convert proc_card.dat -o ttz.toml --force",
            "inspect ttz.toml",
            "generate ttz.toml -n 1e4 --force --seed 1",
        )
    ):
        (cold, gigabytes, _), (warm, *_) = (run_command(command, f"cache{index}") for _ in range(2))
        yield [f"`{command.partition(' --')[0]}`", f"{cold:.1f}", f"{warm:.1f}", f"{gigabytes:.1f}"]


def iter_scaling_rows() -> Iterator[list[str]]:
    """Yield one row per job. The jobs of a card are interleaved, and each reports its minimum over the rounds."""
    cores = sorted(os.sched_getaffinity(0))
    plans = {"pp_ttx": (1, [("1e6", 2), ("1e7", 2)]), "gg_ttxggg": (3, [("1e5", 1), ("1e5", 2)])}

    def time_job(card: str, events: str, core_count: int) -> tuple[float, float]:
        os.sched_setaffinity(0, cores[:core_count])
        _, gigabytes, output = run_command(
            f"generate {card} -n {events} -o events.h5 --force --json", "cache"
        )
        os.sched_setaffinity(0, cores)
        return json.loads(output)["generate_seconds"], gigabytes

    for card, (round_count, jobs) in plans.items():
        run_command(
            f"prepare {shlex.quote(str(CARD_DIRECTORY / card))}.toml -o {card} -n 1e5 --seed 1", "cache"
        )
        run_command(f"generate {card} -n 100 --force", "cache")
        best = np.min(
            [[time_job(card, *job_arguments) for job_arguments in jobs] for _ in range(round_count)], 0
        )
        for (events, core_count), (seconds, gigabytes) in zip(jobs, best, strict=True):
            yield [card, events, str(core_count), f"{seconds:.1f}", f"{gigabytes:.2f}"]


def main() -> None:
    tables = {
        "commands": (iter_command_rows, ("command", "cold / s", "warm / s", "GB")),
        "scaling": (iter_scaling_rows, ("card", "events", "cores", "seconds", "GB")),
        "functions": (
            iter_function_rows,
            ("function", "first call / s", "8 points / µs", f"each of {LARGE_POINT_COUNT:,} / µs"),
        ),
        "generation": (iter_generation_rows, ("Z + 1 jet", "µs")),
        "files": (
            iter_file_rows,
            (
                "card",
                "format",
                "start-up / s",
                "host / µs",
                "write calls / µs",
                "total / µs",
                "bytes",
                "small file / µs",
                "reading / µs",
            ),
        ),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", choices=tables)
    requested = parser.parse_args().tables
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        for name, (iter_rows, header) in tables.items():
            if not requested or name in requested:
                if name in ("functions", "generation", "files"):
                    pin_process()
                print_table(header, iter_rows())


if __name__ == "__main__":
    main()
