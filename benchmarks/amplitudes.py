"""Microseconds for one |M|² of g g > t t~ with one to three gluons, and for its gradient, on one core.

    python benchmarks/amplitudes.py [--cudacpp CHECK_G CHECK_GG CHECK_GGG]

The three paths are the `check_cpp.exe` programs of MadGraph's CUDACPP, built in float64 for the core's widest
vectors. The two codes run alternately, and each figure is the minimum over the rounds.
"""

import argparse
import re
import subprocess
from functools import partial
from pathlib import Path

import jax
import numpy as np
from timing import measure_best_time, pin_process, print_table

import jaxdip

MODEL = jaxdip.StandardModel()
POINT_COUNTS = (16_384, 4096, 1024)
ROUND_COUNT = 3


def time_cudacpp(program: Path, point_count: int) -> float:
    """Return the seconds per point that CUDACPP's own timer reports for the matrix elements alone."""
    command = [program.resolve(), "-p", str(point_count // 32), "32", "1"]
    output = subprocess.run(command, cwd=program.parent, capture_output=True, text=True, check=True).stdout
    if not re.search(r"FP precision\s+= DOUBLE", output):
        raise SystemExit(f"{program} was not built in float64.")
    return 1 / float(re.findall(r"EvtsPerSec\[MECalcOnly\].*?\(\s*([\d.e+]+)\s*\)", output)[0])


def measure_process(gluon_count: int, point_count: int, cudacpp_program: Path | None) -> list[str]:
    """Return the table row of g g > t t~ with `gluon_count` outgoing gluons."""
    process, masses = "g g > t t~" + " g" * gluon_count, [MODEL.top_mass] * 2 + [0.0] * gluon_count
    u = np.random.default_rng(1).random((point_count, 3 * len(masses) - 4))
    momenta, matrix_element = jaxdip.rambo(u, 1500.0, masses, beams=True)[0], jaxdip.matrix_element(process)
    gradient = jax.jit(jax.grad(lambda p, model: matrix_element(p, model).sum(), (0, 1)))
    calls = (
        partial(matrix_element, momenta),
        partial(matrix_element.evaluate_points, momenta.transpose(1, 2, 0), MODEL, point_count, np.float32),
        partial(gradient, momenta, MODEL),
    )
    rounds = [
        [
            *(measure_best_time(call, 1) / point_count for call in calls),
            time_cudacpp(cudacpp_program, point_count) if cudacpp_program else np.nan,
        ]
        for _ in range(ROUND_COUNT)
    ]
    float64_time, float32_time, gradient_time, cudacpp_time = 1e6 * np.min(rounds, 0)
    return [
        process,
        *(
            f"{value:.3g}"
            for value in (
                float64_time,
                float32_time,
                cudacpp_time,
                cudacpp_time / float64_time,
                gradient_time / float64_time,
            )
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cudacpp", nargs=3, type=Path, default=[None] * 3)
    cudacpp_programs = parser.parse_args().cudacpp
    pin_process()
    header = ("process", "float64", "float32", "CUDACPP", "CUDACPP / jaxdip", "gradient / value")
    print_table(header, map(measure_process, (1, 2, 3), POINT_COUNTS, cudacpp_programs))


if __name__ == "__main__":
    main()
