"""The Standard-Model process definitions of CMS's production cards convert, pass `inspect`, and give events.

The run cards are read from a clone of cms-sw/genproductions, whose path is in JAXDIP_GENPRODUCTIONS. The time limit is
multiplied by JAXDIP_SLOWNESS.
"""

import json
import os
import random
import subprocess
import time
from pathlib import Path

import pytest

import jaxdip
from jaxdip.cli.inspect import inspect_source
from jaxdip.config.madgraph.conversion import convert_cards
from jaxdip.errors import ProcessError
from tests.generation.test_whole_processes import check_showering

REQUESTS_PATH = Path(__file__).parents[3] / "shared" / "reference" / "requests" / "cms_standard_model.json"
REQUESTS = json.loads(REQUESTS_PATH.read_text()) if REQUESTS_PATH.is_file() else []
SAMPLED_REQUESTS = random.Random(0).sample(REQUESTS, min(20, len(REQUESTS)))
# These definitions name a particle that their model lacks.
UNKNOWN_PARTICLES = {"Vector_Dijet_LO_Mphi": "y1"}
# This run card is a template. The values are those of CMS's sample ZJetsToNuNu_Zpt-100to200.
PLACEHOLDER_VALUES = {"ZJetsToNuNu_Zpt-HTx": ["ptllmin=100", "ptllmax=200"]}
MAX_SECONDS = 60 * float(os.environ.get("JAXDIP_SLOWNESS", 1))
CARD_REVISION, CARD_DIRECTORY = "c57767c", "bin/MadGraph5_aMCatNLO/cards/production"


def write_proc_card(entry, directory):
    first, *others = entry["process"]
    commands = [f"import model {entry['model']}", *entry["define"], f"generate {first}"]
    path = directory / "proc_card.dat"
    path.write_text("\n".join([*commands, *(f"add process {line}" for line in others)]))
    return path


def write_run_card(entry, directory):
    """Copy the first run card in genproductions that has the name of `entry`, and return the path of the copy."""
    if not (repository := os.environ.get("JAXDIP_GENPRODUCTIONS")):
        pytest.skip("JAXDIP_GENPRODUCTIONS is not set")
    git = ["git", "-C", repository]
    names = subprocess.check_output([*git, "ls-tree", "-r", "--name-only", CARD_REVISION, CARD_DIRECTORY])
    name = next(
        each for each in names.decode().splitlines() if each.endswith(f"/{entry['card']}_run_card.dat")
    )
    path = directory / "run_card.dat"
    path.write_bytes(subprocess.check_output([*git, "show", f"{CARD_REVISION}:{name}"]))
    return path


@pytest.mark.parametrize("entry", REQUESTS, ids=lambda entry: entry["card"])
def test_request_converts_and_passes_inspection(entry, tmp_path):
    proc_card, card = write_proc_card(entry, tmp_path), tmp_path / "card.toml"
    if particle := UNKNOWN_PARTICLES.get(entry["card"]):
        with pytest.raises(ProcessError, match=f"Unknown particle '{particle}'"):
            convert_cards(proc_card)
        return
    start = time.process_time()
    card.write_text(convert_cards(proc_card).to_toml())
    inspection = inspect_source(str(card), {})
    assert time.process_time() - start < MAX_SECONDS
    assert inspection["model"] == entry["model"]
    assert inspection["subprocesses"] and all(each["diagrams"] for each in inspection["subprocesses"])


@pytest.mark.parametrize("entry", SAMPLED_REQUESTS, ids=lambda entry: entry["card"])
def test_pythia_showers_a_request_with_its_run_card(entry, tmp_path):
    paths = write_proc_card(entry, tmp_path), write_run_card(entry, tmp_path)
    overrides = ["ickkw=0", "lhaid=261000", *PLACEHOLDER_VALUES.get(entry["card"], ())]
    card = convert_cards(*paths, overrides=overrides).table
    events = jaxdip.generate(card, 1000, seed=1)
    assert len(events) == 1000
    check_showering(events, tmp_path / "events.lhe")
