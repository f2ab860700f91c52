"""Microseconds for one |M|² in jaxdip and in MadGraph's standalone Fortran, in float64 on one core.

    python benchmarks/madgraph_amplitudes.py DIRECTORY [--model NAME] [--process TEXT]

DIRECTORY is MadGraph's standalone output of the same model and process, already compiled with optimisation. A timing
loop is linked to its objects with gfortran. Both codes read its parameter card, and must agree at the same momenta.
They run alternately, and each figure is the minimum CPU time over the rounds.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from timing import measure_best_time, pin_process, print_table

import jaxdip

POINT_COUNT, FORTRAN_POINT_COUNT, ROUND_COUNT = 1024, 32, 3
TOLERANCE = 1e-9
# The first pass is not timed: in it MadGraph finds the helicities that vanish, which it then skips.
TIMING_LOOP = """
program timing_loop
  implicit none
  double precision, allocatable :: momenta(:, :, :), m2(:)
  double precision :: start_time, end_time
  integer :: point_count, leg_count, pass, point
  read (*, *) point_count, leg_count
  allocate (momenta(4, leg_count, point_count), m2(point_count))
  read (*, *) momenta
  call setpara('param_card.dat')
  do pass = 1, 2
    call cpu_time(start_time)
    do point = 1, point_count
      call smatrix(momenta(:, :, point), m2(point))
    end do
    call cpu_time(end_time)
  end do
  write (*, *) 'RESULT', (end_time - start_time) / point_count, m2
end program
"""


def link_timing_loop(process_directory: Path, output_directory: Path) -> Path:
    """Return the path of a program that times the compiled `matrix.o`."""
    source, program = output_directory / "timing_loop.f90", output_directory / "timing_loop"
    source.write_text(TIMING_LOOP)
    libraries = [f"-L{process_directory.parents[1] / 'lib'}", "-ldhelas", "-lmodel"]
    subprocess.run(
        ["gfortran", "-o", program, source, process_directory / "matrix.o", *libraries], check=True
    )
    return program


def time_fortran(program: Path, directory: Path, momenta: np.ndarray) -> tuple[float, np.ndarray]:
    """Return MadGraph's seconds per point, and its |M|² at `momenta` [n, legs, 4]."""
    text = "{} {}\n".format(*momenta.shape[:2]) + "\n".join(map(repr, momenta.ravel().tolist())) + "\n"
    result = subprocess.run([program], input=text, cwd=directory, capture_output=True, text=True, check=True)
    seconds, *m2 = map(float, result.stdout.partition("RESULT")[2].split())
    return seconds, np.array(m2)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="SMEFTsim_topU3l_MwScheme_UFO-massless")
    parser.add_argument("--process", default="g g > t t~ g g NP<=1")
    arguments = parser.parse_args()
    objects = list(arguments.directory.resolve().glob("SubProcesses/P*/matrix.o"))
    if len(objects) != 1:
        raise SystemExit(f"{arguments.directory} must hold one compiled subprocess, but has {len(objects)}.")
    pin_process()
    model = jaxdip.load_model(arguments.model, arguments.directory / "Cards" / "param_card.dat")
    matrix_element = jaxdip.matrix_element(arguments.process, model, keep_widths=True)
    evaluate = model.build_evaluator({})
    masses = [abs(evaluate(each.mass)) for each in matrix_element.subprocess.particles[2:]]
    u = np.random.default_rng(1).random((POINT_COUNT, 3 * len(masses) - 4))
    momenta = np.asarray(jaxdip.rambo(u, 1500.0, masses, beams=True)[0])
    m2 = np.asarray(matrix_element(momenta))
    own_times, fortran_times = [], []
    with tempfile.TemporaryDirectory() as output_directory:
        program = link_timing_loop(objects[0].parent, Path(output_directory))
        for _ in range(ROUND_COUNT):
            own_times.append(measure_best_time(lambda: matrix_element(momenta), 1) / POINT_COUNT)
            seconds, expected = time_fortran(program, objects[0].parent, momenta[:FORTRAN_POINT_COUNT])
            fortran_times.append(seconds)
    difference = np.max(np.abs(m2[:FORTRAN_POINT_COUNT] / expected - 1))
    own, fortran = 1e6 * min(own_times), 1e6 * min(fortran_times)
    print_table(
        ["process", "jaxdip, µs", "MadGraph, µs", "ratio", "largest relative difference"],
        [[arguments.process, f"{own:.0f}", f"{fortran:.0f}", f"{fortran / own:.1f}", f"{difference:.1e}"]],
    )
    if not difference < TOLERANCE:
        raise SystemExit(f"The two codes' |M|² differ by more than {TOLERANCE:g}.")


if __name__ == "__main__":
    main()
