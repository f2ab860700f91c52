"""Each command's files, summary and exit code."""

import json

import numpy as np
import pylhe
import pytest

import jaxdip
from tests import references

FORMAT_1_DIRECTORY = references.DATA_DIRECTORY / "format_1"


def test_generate(run_command, generator_directory):
    code, stdout, _ = run_command(
        "generate", generator_directory, "-n", "1e3", "-o", "events.lhe.gz", "--json"
    )
    summary = json.loads(stdout)
    assert code == 0 and summary["events"] == pylhe.LHEFile.count_events("events.lhe.gz") == 1000
    assert set(summary) >= {
        *("cross_section_pb", "error_pb", "effective_events", "trials", "exact_evaluations", "x_max"),
        *("efficiency_stage1", "efficiency_stage2", "overweight_share", "setup_seconds", "generate_seconds"),
    }
    assert summary["output"] == "events.lhe.gz"
    assert "output" not in jaxdip.read_events("events.lhe.gz").summary
    # The recorded seed reproduces the events.
    code, stdout, _ = run_command(
        "generate", generator_directory, "-n", 1000, "-o", "again.lhe.gz", "--seed", summary["seed"]
    )
    assert code == 0 and "1,000" in stdout
    np.testing.assert_array_equal(
        *(jaxdip.read_events(f"{name}.lhe.gz").momenta for name in ("events", "again"))
    )
    assert run_command("generate", generator_directory, "-o", "events.lhe.gz")[0] == 1
    assert run_command("merge", "events.lhe.gz", "again.lhe.gz", "-o", "both.lhe")[0] == 1


def test_integrate_and_prepare(run_command):
    card = references.get_card_path("uux_ttx")
    code, stdout, _ = run_command("integrate", card, "--precision", 0.001, "--json", "--seed", 1)
    value, error = map(json.loads(stdout).get, ("cross_section_pb", "error_pb"))
    assert code == 0 and error <= 0.001 * value and abs(references.compute_pull("uux_ttx", value, error)) < 4
    code, stdout, _ = run_command(
        "prepare", card, "-o", "heavier", "-n", 100, "--set", "model.top_mass=200", "--json"
    )
    assert code == 0 and json.loads(stdout)["cross_section_pb"] < 0.7 * value
    assert json.loads(stdout)["output"] == "heavier"


def test_fit_export_and_report(run_command, tmp_path):
    process = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text())["process"]
    times = ("--times", 100, 1, 1, "--efficiency", 0.01)
    code, stdout, _ = run_command(
        "fit", process, FORMAT_1_DIRECTORY / "training.npz", "-o", "fitted", "--steps", 200, *times, "--json"
    )
    assert code == 0 and json.loads(stdout)["gain_factor"] > 1 and json.loads(stdout)["output"] == "fitted"
    assert run_command("export", "fitted", "-o", "surrogate.onnx")[0] == 0
    assert run_command("report", FORMAT_1_DIRECTORY / "generator", "--seed", 1)[0] == 0
    page = (tmp_path / "report.html").read_text()
    assert page.count('src="data:image/png') == page.count("src=") >= 8


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["g g > t t"], "impossible"),
        (["g g > t tbr"], "Did you mean 'tbar'"),
        (["p p > t t~ [QCD]"], "NLO"),
        (["g g > g g g g g g g g g"], "10 legs"),
        (["g g > t t~", "--set", "cuts.jet_ptt=3"], "Did you mean 'cuts.jet_pt'"),
        (["g g > t t~ g", "--set", "cuts.jet_pt=0"], "jet_pt"),
        (["g g > t t~", "--set", "beams.energy=100"], "no phase space"),
        (["g g > t t~", "--set", "beams.pdf=NNPDF30_nnlo_as_118"], "Did you mean"),
        (["g g > t t~", "-n", "0"], "at least 1"),
        (["g g > t t~", "-n", "1e30"], "at most"),
        (["g g > t t~", "-o", "events.root"], ".lhe"),
        (["g g > t t~", "-o", "missing/events.lhe"], "does not exist"),
        (["g g > t t~", "-s", "model.name=sm-ckn"], "Did you mean 'ckm'"),
        (["g g > t t~", "-s", "model.name=heft", "-s", "model.parameters.MTT=1"], "no parameter 'MTT'"),
        (["missing.toml"], "No such file"),
        (["."], "jaxdip.json"),
    ],
)
def test_invalid_request_prints_one_line_and_writes_no_file(
    run_command, tmp_path, arguments, expected_message
):
    code, stdout, stderr = run_command("generate", *arguments)
    assert (code, stdout) == (1, "") and expected_message in stderr and len(stderr.splitlines()) == 1
    assert not any(tmp_path.iterdir())
