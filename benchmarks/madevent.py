"""Unweighted events per second in MadEvent and in jaxdip, from the same MadGraph commands, on one core.

    python benchmarks/madevent.py MADGRAPH_DIRECTORY [CASE ...] [--python python3.11] [--timeout 3600]

MADGRAPH_DIRECTORY holds bin/mg5_aMC, and MadEvent needs gfortran. Each program uses its own embedded PDF. All times
are CPU times, and both rates include writing an LHE file. MadEvent's rate includes its survey, whose points it also
unweights, and excludes code generation and compilation. If MadEvent exceeds the timeout, its rate is an upper bound.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import psutil
from timing import measure_time, pin_process, print_table

import jaxdip
from jaxdip.config.madgraph.conversion import convert_cards

POLL_SECONDS = 0.2
MADGRAPH_OPTIONS = ("auto_update 0", "automatic_html_opening False", "run_mode 0", "nb_core 1")
COMMON_SETTINGS = ("dynamical_scale_choice 3", "use_syst False", "iseed 1")
# The cuts of CMS's sample WWjj_OS_noTop_ewk.
VBS_SETTINGS = (
    *("ptj 10", "ptl 0", "etaj -1", "etal -1", "drjj 0.4", "drll 0.4", "drjl 0.4", "mmjj 100"),
    *("maxjetflavor 5", "cut_decays True"),
)
VBS_DECAYS = "QED=4 QCD=0, w+ > l+ vl, w- > l- vl~"
# For each case: the model, the process line and the run card's settings.
CASES = {
    "dileptonic": ("sm", "p p > t t~, (t > w+ b, w+ > l+ vl), (t~ > w- b~, w- > l- vl~)", ()),
    "vbs": ("sm-zeromass_ckm", f"p p > w+ w- j j {VBS_DECAYS}", VBS_SETTINGS),
    "vbs_subprocess": ("sm-zeromass_ckm", f"u d > w+ w- u d {VBS_DECAYS}", VBS_SETTINGS),
}


def write_commands(case: str, event_count: int, directory: Path) -> Path:
    """Write the MadGraph commands of `case` into `directory`, and return their path."""
    model, process, settings = CASES[case]
    commands = [
        *(f"set {option} --no_save" for option in MADGRAPH_OPTIONS),
        *(f"import model {model}", f"generate {process}", "output madevent process -nojpeg", "launch"),
        *(f"set {setting}" for setting in (*COMMON_SETTINGS, *settings, f"nevents {event_count}")),
    ]
    path = directory / "commands.txt"
    path.write_text("\n".join(commands) + "\n")
    return path


def run_madgraph(command: Sequence[str], directory: Path, timeout: float) -> tuple[dict[str, float], bool]:
    """Run `command` for at most `timeout` CPU seconds. Return the seconds of each phase, and whether it finished."""
    seconds: dict[str, float] = defaultdict(float)
    with (directory / "log.txt").open("w") as log:
        root = psutil.Popen(
            command, cwd=directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    try:
        while root.poll() is None and sum(seconds.values()) < timeout:
            time.sleep(POLL_SECONDS)
            with contextlib.suppress(psutil.NoSuchProcess):  # the next poll includes this interval
                processes = [root, *root.children(recursive=True)]
                # The four times include those of the children that have ended.
                total = sum(sum(each.cpu_times()[:4]) for each in processes)
                phase = "generation" if b"Running Survey" in (directory / "log.txt").read_bytes() else "code"
                if any(each.name() == "make" and each.status() != psutil.STATUS_ZOMBIE for each in processes):
                    phase = "compilation"
                seconds[phase] += total - sum(seconds.values())
        return seconds, root.poll() is not None
    finally:
        if root.poll() is None:
            os.killpg(root.pid, signal.SIGKILL)
            root.wait()


def measure_madevent(
    commands: Path, event_count: int, options: argparse.Namespace
) -> tuple[list[str], float, bool]:
    """Return MadEvent's table cells, its events per second, and whether that rate is only an upper bound."""
    directory = commands.parent
    command = [options.python, str(options.madgraph.resolve() / "bin" / "mg5_aMC"), str(commands)]
    seconds, has_finished = run_madgraph(command, directory, options.timeout)
    cross_section, generation_seconds = "timeout", seconds["generation"]
    if has_finished:
        log = (directory / "log.txt").read_text()
        if not (result := re.search(r"Cross-section :\s+(\S+).*?Nb of events :\s+(\d+)", log, re.DOTALL)):
            raise SystemExit(f"MadEvent wrote no events:\n{log[-2000:]}")
        cross_section, event_count = result[1], int(result[2])
    rate = event_count / generation_seconds if generation_seconds else float("inf")
    times = [f"{seconds[phase]:.0f}" for phase in ("code", "compilation", "generation")]
    return [cross_section, *times, f"{'' if has_finished else '< '}{rate:.3g}"], rate, not has_finished


def measure_jaxdip(commands: Path, event_count: int) -> tuple[list[str], float]:
    """Return jaxdip's table cells and its events per second."""
    card = convert_cards(commands).table
    generator, setup_seconds = measure_time(lambda: jaxdip.prepare(card, event_count, seed=1))
    jaxdip.generate(generator, 100, seed=2)  # compiles the functions that set-up does not call
    summary, seconds = measure_time(
        lambda: jaxdip.generate_file(generator, event_count, commands.with_name("events.lhe"), seed=3)
    )
    rate = summary["effective_events"] / seconds
    return [f"{generator.cross_section:.4g}", f"{setup_seconds:.0f}", f"{rate:,.0f}"], rate


def measure_case(case: str, options: argparse.Namespace) -> list[str]:
    """Return the table row of one case."""
    with tempfile.TemporaryDirectory() as directory:
        commands = write_commands(case, options.madevent_events, Path(directory))
        reference_cells, reference_rate, is_bound = measure_madevent(
            commands, options.madevent_events, options
        )
        if not options.events:
            return [case, *reference_cells, *[""] * 4]
        cells, rate = measure_jaxdip(commands, options.events)
    return [case, *reference_cells, *cells, f"{'> ' * is_bound}{rate / reference_rate:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("madgraph", type=Path, help="the directory that holds bin/mg5_aMC")
    parser.add_argument("cases", nargs="*", choices=list(CASES), help="by default, all")
    parser.add_argument("--python", default="python3", help="the interpreter that runs MadGraph")
    parser.add_argument("--timeout", type=float, default=3600, help="MadGraph's CPU seconds for each case")
    parser.add_argument("--madevent-events", type=int, default=10_000)
    parser.add_argument("--events", type=int, default=100_000, help="jaxdip's events; 0 times only MadEvent")
    options = parser.parse_args()
    pin_process()
    madevent_columns = ["MadEvent σ / pb", "code / s", "compilation / s", "generation / s", "events / s"]
    print_table(
        ["case", *madevent_columns, "jaxdip σ / pb", "set-up / s", "events / s", "ratio"],
        (measure_case(case, options) for case in options.cases or CASES),
    )


if __name__ == "__main__":
    main()
