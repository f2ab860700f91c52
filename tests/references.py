"""The reference values in tests/data."""

import json
from pathlib import Path

import numpy as np

import jaxdip

DATA_DIRECTORY = Path(__file__).parent / "data"
CROSS_SECTIONS = json.loads((DATA_DIRECTORY / "cross_sections.json").read_text())
MATRIX_ELEMENTS = sorted(path.stem for path in (DATA_DIRECTORY / "matrix_elements").glob("*.json"))


def get_card_path(name):
    return DATA_DIRECTORY / "cards" / f"{name}.toml"


def load_matrix_element(name):
    """Return the process string, the momenta, the reference |M|² and the model."""
    reference = json.loads((DATA_DIRECTORY / "matrix_elements" / f"{name}.json").read_text())
    parameters = reference["parameters"]
    model = jaxdip.StandardModel(top_mass=parameters["MT"], z_width=parameters["WZ"])
    return reference["process"], np.array(reference["momenta"]), np.array(reference["m2"]), model


def compute_pull(name, value, error):
    reference = CROSS_SECTIONS["cross_sections"][name]
    return (value - reference["sigma_pb"]) / np.hypot(error, reference["error_pb"])
