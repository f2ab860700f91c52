"""Unweighted events per second in MadGraph7 and in jaxdip, for the same cards on one core, LHE file included.

    python benchmarks/madgraph7.py MADGRAPH7_DIRECTORY PYTHON [CARD ...] [--device cppavx2]

MADGRAPH7_DIRECTORY holds bin/mg5_aMC, and PYTHON is an interpreter with its version of madspace. Both programs use the
embedded PDF, the card's cuts and scale, and an overweight share of 0.1%. All times are CPU times. Set-up includes
compilation, and for MadGraph7 also code generation. MadGraph7 has four light flavours instead of five, because its
version 0.1.3 loses the lighter quarks if the b quark is massless.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w
from sherpa import unpack_pdf
from timing import CARD_DIRECTORY, measure_time, pin_process, prepare_card, print_table

import jaxdip


class Case(NamedTuple):
    """How MadGraph7 runs one card, and the number of events that jaxdip makes."""

    madgraph_events: int
    jaxdip_events: int
    training_batches: int = 0  # of MadNIS; with 0 it keeps VEGAS
    channel_weights: str = "diagrams"
    output_format: str = "lhe"


CASES = {
    "pp_ttx": Case(300_000, 1_000_000),
    # In version 0.1.3 this process fails with the default channel weights, and in the LHE writer.
    "pp_emepjj": Case(10_000, 200_000, channel_weights="denominators", output_format="compact_npy"),
    "gg_ttxgg": Case(5000, 200_000, training_batches=500),
}
# It runs in the process's directory, and prints the generation's CPU seconds and the cross section.
SCRIPT = """
import json, sys, time
sys.path.insert(0, sys.argv[1])
from madgraph.iolibs.template_files.mg7.madevent import MadgraphProcess

process = MadgraphProcess()
process.survey()
if process.run_card["madnis"]["enable"]:
    process.train_madnis()
start = time.process_time()
process.generate_events()
print("\\n" + json.dumps([time.process_time() - start, process.event_generator.status().mean]))
"""


def edit_cards(directory: Path, card: dict[str, Any], case: Case, device: str) -> None:
    """Give MadGraph7's cards in `directory` the settings of jaxdip's `card`, and jaxdip's top mass."""
    run_path, parameter_path = directory / "run_card.toml", directory / "param_card.dat"
    run_card, cuts = tomllib.loads(run_path.read_text()), card.get("cuts", {})
    minima = {
        "jet-pt": cuts.get("jet_pt"),
        "jet-delta_r": cuts.get("jet_dr"),
        "lepton-sum-mass": cuts.get("dilepton_mass", [None])[0],
    }
    run_card["cuts"] = {name: {"min": value} for name, value in minima.items() if value}
    run_card["run"] |= {"devices": [device], "output_format": case.output_format, "verbosity": "log"}
    run_card["run"] |= dict.fromkeys(("cpu_thread_pool_size", "combine_thread_pool_size"), 1)
    run_card["beam"] |= {"pdf": card["beams"]["pdf"], "e_cm": 2 * card["beams"]["energy"]}
    run_card["beam"] |= dict.fromkeys(("ren_scale", "fact_scale1", "fact_scale2"), card["scales"]["mu"])
    run_card["generation"] |= {"events": case.madgraph_events, "max_overweight_truncation": 0.001}
    run_card["phasespace"]["sde_strategy"] = case.channel_weights
    run_card["madnis"] |= {"enable": bool(case.training_batches), "train_batches": case.training_batches}
    run_path.write_text(tomli_w.dumps(run_card))
    top_mass = jaxdip.StandardModel().top_mass
    parameter_path.write_text(re.sub(r"\S+(?= # MT\b)", str(top_mass), parameter_path.read_text()))


def measure_madgraph(name: str, directory: Path, options: argparse.Namespace) -> tuple[float, float, float]:
    """Return MadGraph7's cross section, its seconds of set-up and its events per second."""
    card, start = tomllib.loads((CARD_DIRECTORY / f"{name}.toml").read_text()), sum(os.times()[2:4])
    commands = "set auto_update 0 --no_save", f"generate {card['process']}", "output mg7 process", ""
    (directory / "commands.txt").write_text("\n".join(commands))
    environment = os.environ | {"LHAPDF_DATA_PATH": str(unpack_pdf(directory / "pdf"))}

    def run_python(working_directory: Path, *arguments: Any) -> str:
        command = [options.python.absolute(), *arguments]
        return subprocess.check_output(
            command, cwd=working_directory, env=environment, stdin=subprocess.DEVNULL, text=True
        )

    run_python(directory, options.madgraph.resolve() / "bin" / "mg5_aMC", "commands.txt")
    edit_cards(directory / "process" / "Cards", card, CASES[name], options.device)
    output = run_python(directory / "process", "-c", SCRIPT, options.madgraph.resolve())
    seconds, cross_section = json.loads(output.splitlines()[-1])
    return cross_section, sum(os.times()[2:4]) - start - seconds, CASES[name].madgraph_events / seconds


def measure_card(name: str, options: argparse.Namespace) -> list[str]:
    """Return the table row of one card."""
    with tempfile.TemporaryDirectory() as directory:
        cross_section, setup_seconds, reference_rate = measure_madgraph(name, Path(directory), options)
        (generator, setup_time), event_count = prepare_card(name, options.prepared), CASES[name].jaxdip_events
        for seed in (2, 3):  # the first run compiles
            summary, seconds = measure_time(
                lambda seed=seed: jaxdip.generate_file(
                    generator, event_count, Path(directory, f"{seed}.lhe"), seed=seed
                )
            )
    rate = summary["effective_events"] / seconds
    return [
        *(name, f"{cross_section:.4g}", f"{setup_seconds:.0f}", f"{reference_rate:,.0f}"),
        *(f"{generator.cross_section:.4g}", setup_time, f"{rate:,.0f}", f"{rate / reference_rate:.3g}"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("madgraph", type=Path, help="the directory that holds bin/mg5_aMC")
    parser.add_argument("python", type=Path, help="the interpreter that runs MadGraph7")
    parser.add_argument("cards", nargs="*", choices=list(CASES), help="by default, all")
    parser.add_argument("--device", default="cppavx2", help="MadGraph7's back end; cpp512z needs AVX-512")
    parser.add_argument(
        "--prepared", type=Path, help="a directory that stores jaxdip's generators between runs"
    )
    options = parser.parse_args()
    pin_process()
    columns = ["set-up / s", "events / s"]
    print_table(
        ["card", "MadGraph7 σ / pb", *columns, "jaxdip σ / pb", *columns, "ratio"],
        (measure_card(name, options) for name in options.cards or CASES),
    )


if __name__ == "__main__":
    main()
