"""The model readers against public UFO models on JAXDIP_MODEL_PATH, and long fuzzing runs.

MadGraph's own `sm` and `heft` are expected there as `mg_sm` and `mg_heft`, since built-in names take precedence.
"""

import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jaxdip import load_model
from jaxdip.models.slha import format_param_card
from jaxdip.models.ufo import read_ufo
from tests.models.ufo_files import CARD_TOKENS, SOURCE_TOKENS, TOY, exercise_model, mutate_text

REFERENCES = Path(__file__).parents[3] / "shared" / "reference" / "models" / "amplitudes"
MODELS = {
    path.parent.name: path.parent
    for root in filter(None, os.environ.get("JAXDIP_MODEL_PATH", "").split(os.pathsep))
    for path in sorted(Path(root).glob("*/vertices.py"))
}
SMEFTSIM = "SMEFTsim_topU3l_MwScheme_UFO"
FUZZ_SETTINGS = settings(
    max_examples=1000, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def require_model(name):
    if name not in MODELS:
        pytest.skip(f"{name} is not on JAXDIP_MODEL_PATH")
    return MODELS[name]


def list_restrictions(directory):
    return ["full", *sorted(path.stem.removeprefix("restrict_") for path in directory.glob("restrict_*.dat"))]


@pytest.mark.parametrize("name", MODELS)
def test_public_model_evaluates_and_round_trips(name, tmp_path):
    for restriction in list_restrictions(MODELS[name]):
        model = load_model(f"{MODELS[name]}-{restriction}")
        evaluate = model.build_evaluator({})
        assert np.isfinite([evaluate(coupling.expression) for coupling in model.couplings.values()]).all()
        (card := tmp_path / "card.dat").write_text(format_param_card(model, {}))
        assert load_model(model.name, card).parameters == model.parameters


@pytest.mark.parametrize("path", sorted(REFERENCES.glob("*.json")), ids=lambda path: path.stem)
def test_parameters_are_madgraphs(path):
    reference = json.loads(path.read_text())
    if reference["model"] not in ("sm", "heft"):
        require_model(reference["model"])
    model = load_model(f"{reference['model']}-{reference['restriction'] or 'full'}")
    assert model.externals.keys() == reference["parameters"].keys()
    assert model.externals.keys() - model.parameters.keys() == set(reference["fixed_by_restriction"])
    evaluate = model.build_evaluator({name: reference["parameters"][name] for name in reference["changed"]})
    assert {name: evaluate(name) for name in model.externals} == pytest.approx(
        reference["parameters"], rel=1e-14
    )


@pytest.mark.parametrize("name", ["sm", "heft"])
def test_builtin_restrictions_are_madgraphs(name):
    directory = require_model(f"mg_{name}")
    for restriction in list_restrictions(directory):
        builtin, original = load_model(f"{name}-{restriction}"), load_model(f"{directory}-{restriction}")
        assert builtin.externals == original.externals and builtin.parameters == original.parameters
        assert builtin.particles == original.particles
        legs = [{tuple(sorted(vertex.particles)) for vertex in each.vertices} for each in (builtin, original)]
        assert legs[0] == legs[1]


def test_smeftsim_loads_in_five_seconds_and_takes_madgraphs_card():
    directory, start = require_model(SMEFTSIM), time.process_time()
    read_ufo(directory)
    model = load_model(f"{directory}-massless", directory / "param_card_massless.dat")
    assert time.process_time() - start < 5
    assert model.parameters["MT"] == 172.76 and model.parameters["ctGRe"] == 0


@pytest.mark.parametrize("name", ["toy", "mg_sm", "sleptoquark_UE_UFO"])
@FUZZ_SETTINGS
@given(data=st.data())
def test_mutated_model_raises_only_model_errors(name, data):
    original = TOY if name == "toy" else require_model(name)
    filename = data.draw(st.sampled_from(sorted(path.name for path in original.glob("*.py"))))
    with tempfile.TemporaryDirectory() as directory:
        source = Path(shutil.copytree(original, Path(directory) / name)) / filename
        source.write_text(data.draw(mutate_text(source.read_text(), SOURCE_TOKENS)))
        exercise_model(f"{source.parent}-{list_restrictions(original)[-1]}")


@FUZZ_SETTINGS
@given(data=st.data())
def test_mutated_restriction_raises_only_model_errors(data):
    text = (require_model("mg_sm") / "restrict_ckm.dat").read_text()
    with tempfile.TemporaryDirectory() as directory:
        card = Path(shutil.copytree(MODELS["mg_sm"], Path(directory) / "model")) / "restrict_default.dat"
        card.write_text(data.draw(mutate_text(text, CARD_TOKENS)))
        exercise_model("sm-ckm", card)
        exercise_model(card.parent)


VALUES = st.sampled_from(
    [*SOURCE_TOKENS[:21], "MT", "MT.name", "x", "undefined", "all_parameters", "cmath", "str"]
)
TEMPLATES = """
[{},{}] ({},{}) {{{}:{}}} ({})+({}) ({})*({}) ({})%({}) ({})**({}) ({})<({}) ({})in({}) ({})[{}] ({})({}) ({})or({})
-({}) ({}).format({}) ({}).join({}) ({}).replace({},{}) ({}).get({}) ({}).extend({}) ({}).remove({}) ({}).anti()
({}).sqrt({}) int({}) repr({}) ({})if({})else({}) Parameter({},'internal','real',{})
Parameter('y','external',0,{},0,{},{})
"""
EXPRESSIONS = st.recursive(
    VALUES,
    lambda inner: st.builds(str.format, st.sampled_from(TEMPLATES.split()), inner, inner, inner),
    max_leaves=12,
)
TARGETS = [
    "x =",
    "x +=",
    "x[0] =",
    "x, y =",
    "MT.value =",
    "MT.name =",
    "MT.lhacode =",
    "G.value =",
    "G.type =",
]


@FUZZ_SETTINGS
@given(st.lists(st.tuples(st.sampled_from(TARGETS), EXPRESSIONS).map(" ".join), min_size=1, max_size=3))
def test_generated_source_raises_only_model_errors(statements):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(shutil.copytree(TOY, Path(directory) / "toy"))
        with (path / "parameters.py").open("a") as file:
            file.write("\n".join(["import cmath", "from object_library import *", "x = [1]", *statements]))
        exercise_model(path)
