"""Time Sherpa on one of the cards in sherpa_cards/, pinned to one core.

Sherpa needs a Python 3.13 environment of its own:

    python3.13 -m venv sherpa-env && sherpa-env/bin/pip install sherpa-mc==3.0.3b2
    python benchmarks/sherpa.py sherpa-env pp_emepjj -n 1000
"""

import argparse
import gzip
import json
import os
import shutil
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from jaxdip.physics.pdf.lhapdf import EMBEDDED_DIRECTORY

CARD_DIRECTORY = Path(__file__).resolve().parent / "sherpa_cards"
# With a target error of 90%, Sherpa accepts the integration stored in Results.zip.
REUSE_INTEGRATION_SETTINGS = ("INTEGRATION_ERROR: 0.9", "ERROR: 0.9")


@dataclass(frozen=True)
class SherpaTiming:
    """CPU times of one run, in seconds.

    Attributes:
        events: the number of unweighted events. No file is written.
        events_per_second: their rate, without start-up.
        generate_seconds: the time for the events, without start-up.
        startup_seconds: the time to start from a finished integration.
        setup_seconds: the time to start and integrate; None when stored results were used.
    """

    events: int
    events_per_second: float
    generate_seconds: float
    startup_seconds: float
    setup_seconds: float | None


def time_sherpa(
    environment: str | Path,
    card: str,
    events: int,
    *,
    core: int = 0,
    results: str | Path | None = None,
    seed: int = 777,
) -> SherpaTiming:
    """Run Sherpa, and measure it in CPU time.

    Args:
        environment: the virtual environment that holds sherpa-mc.
        card: the name of a card in sherpa_cards/, such as "pp_emepjj".
        events: the number of events to time. They should take at least several seconds.
        core: the CPU core to run on.
        results: a Results.zip from an earlier run of this card, to skip the integration.
        seed: Sherpa's random seed.
    """
    programs = sorted(Path(environment).resolve().glob("lib/python*/site-packages/bin/Sherpa"))
    if not programs:
        raise FileNotFoundError(f"sherpa-mc is not installed in {environment}.")
    card_path = CARD_DIRECTORY / f"{card}.yaml"
    if not card_path.is_file():
        card_names = ", ".join(sorted(path.stem for path in CARD_DIRECTORY.glob("*.yaml")))
        raise FileNotFoundError(f"There is no Sherpa card {card!r}. The cards are {card_names}.")
    with tempfile.TemporaryDirectory(prefix="sherpa-") as directory_name:
        directory = Path(directory_name)
        environment_variables = _build_environment(programs[0].parents[1], unpack_pdf(directory / "pdf"))
        command = ["taskset", "-c", str(core), str(programs[0]), "-f", str(card_path), f"RANDOM_SEED: {seed}"]

        def time_run(event_count: int, *overrides: str) -> float:
            return _measure_cpu_seconds(
                [*command, "-e", str(event_count), *overrides], directory, environment_variables
            )

        # The first run also builds the process's files, which later ones only read.
        if results is None:
            setup_seconds = time_run(0)
        else:
            setup_seconds = None
            shutil.copyfile(results, directory / "Results.zip")
            time_run(0, *REUSE_INTEGRATION_SETTINGS)
        startup_seconds = time_run(0, *REUSE_INTEGRATION_SETTINGS)
        generate_seconds = time_run(events, *REUSE_INTEGRATION_SETTINGS) - startup_seconds
    if generate_seconds < startup_seconds / 2:
        raise ValueError(
            f"{events} events are too few: they take less than half of the start-up time of {startup_seconds:.1f} s."
        )
    return SherpaTiming(events, events / generate_seconds, generate_seconds, startup_seconds, setup_seconds)


def _build_environment(site_packages: Path, pdf_directory: Path) -> dict[str, str]:
    share_directory, library_directory = (
        site_packages / "share" / "SHERPA-MC",
        site_packages / "lib64" / "SHERPA-MC",
    )
    return os.environ | {
        "SHERPA_SHARE_PATH": str(share_directory),
        "SHERPA_LIBRARY_PATH": str(library_directory),
        "LD_LIBRARY_PATH": str(library_directory),
        "LHAPDF_DATA_PATH": f"{pdf_directory}:{share_directory / 'LHAPDF'}",
    }


def unpack_pdf(directory: Path) -> Path:
    """Decompress jaxdip's embedded PDF set into `directory`, for Sherpa's LHAPDF."""
    shutil.copytree(EMBEDDED_DIRECTORY, directory, ignore=shutil.ignore_patterns("*.gz"))
    for compressed_path in EMBEDDED_DIRECTORY.glob("*/*.dat.gz"):
        (directory / compressed_path.parent.name / compressed_path.stem).write_bytes(
            gzip.decompress(compressed_path.read_bytes())
        )
    return directory


def _measure_cpu_seconds(command: list[str], directory: Path, environment_variables: dict[str, str]) -> float:
    """Run `command` to completion, and return the sum of its user and system time."""
    before = os.times()
    result = subprocess.run(
        command, cwd=directory, env=environment_variables, capture_output=True, stdin=subprocess.DEVNULL
    )
    after = os.times()
    if result.returncode:
        output = (result.stdout + result.stderr).decode(errors="replace")[-2000:]
        raise RuntimeError(f"Sherpa failed with exit code {result.returncode}:\n{output}")
    return after.children_user + after.children_system - before.children_user - before.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description="Time Sherpa on one card and core.")
    parser.add_argument("environment", help="the virtual environment that holds sherpa-mc")
    parser.add_argument("card", choices=sorted(path.stem for path in CARD_DIRECTORY.glob("*.yaml")))
    parser.add_argument("-n", "--events", type=int, default=1000)
    parser.add_argument("--core", type=int, default=0)
    parser.add_argument("--results", help="a stored Results.zip, to skip the integration")
    print(json.dumps(asdict(time_sherpa(**vars(parser.parse_args())))))


if __name__ == "__main__":
    main()
