import os

import pytest

from jaxdip import ModelError, load_model
from jaxdip.models.restrictions import BUILTIN_RESTRICTIONS
from tests.models.ufo_files import TOY, copy_toy


@pytest.mark.parametrize(
    ("name", "massive_fermions", "has_mixing"),
    [
        ("sm", [5, 6, 15], False),
        ("sm-no_b_mass", [6, 15], False),
        ("sm-ckm", [5, 6, 15], True),
        ("sm-ckm_no_b_mass", [6, 15], True),
        ("sm-lepton_masses", [5, 6, 11, 13, 15], False),
        ("sm-full", [4, 5, 6, 11, 13, 15], True),
        ("loop_sm-no_b_mass", [6, 15], False),
        ("heft", [5, 6, 15], False),
    ],
)
def test_builtin_model(name, massive_fermions, has_mixing):
    model = load_model(name)
    assert model.name == name and load_model(name) is model
    assert sorted(pdg for pdg in model.mass_table if 0 < pdg < 20) == massive_fermions
    assert any(vertex.particles == (-2, 3, 24) for vertex in model.vertices) == has_mixing


def test_every_builtin_restriction_is_distinct():
    names = [f"{base}-{suffix}" for base in ("sm", "heft") for suffix in BUILTIN_RESTRICTIONS[base]]
    assert len({load_model(name).digest for name in names}) == len(names)


def test_search_path_suffixes_and_default_restriction(tmp_path, monkeypatch):
    path = copy_toy(tmp_path).rename(tmp_path / "toy-v2")
    copy_toy(tmp_path).rename(tmp_path / "sm")
    monkeypatch.setenv("JAXDIP_MODEL_PATH", os.pathsep.join([str(tmp_path / "absent"), "", str(tmp_path)]))
    assert load_model("toy-v2").digest == load_model(TOY).digest
    (path / "restrict_default.dat").write_text("BLOCK TOY\n 5 0.0\n")
    assert "yS" not in load_model("toy-v2").parameters and "yS" in load_model("toy-v2-full").parameters
    assert load_model("toy-v2-no_eft").name == "toy-v2-no_eft"
    assert load_model(f"{path}-no_eft").digest == load_model(f"{TOY}-no_eft").digest
    assert 23 in load_model("sm").particles and 23 not in load_model(tmp_path / "sm").particles


def test_restriction_takes_its_defaults_from_a_param_file(tmp_path):
    path = copy_toy(tmp_path)
    (path / "param_no_eft.dat").write_text("BLOCK TOY\n 5 0.0\n")
    assert load_model(f"{path}-no_eft").parameters["yS"] == 0


def test_cached_model_follows_its_files(tmp_path):
    path = copy_toy(tmp_path)
    assert load_model(path) is load_model(str(path))
    source = path / "parameters.py"
    source.write_text(source.read_text().replace("173.0", "170.25"))
    assert load_model(path).parameters["MT"] == 170.25


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sm-no_b_mas"], "Did you mean 'no_b_mass'"),
        (["sm-"], "no restriction ''"),
        (["hef"], "JAXDIP_MODEL_PATH. Did you mean 'heft'"),
        ([""], "not built in"),
        (["a\0b"], "not built in"),
        (["~no_such_user/model"], "cannot be read"),
        (["-" * 100_000], "longer than"),
        ([f"{TOY}-eft"], "restrictions are: full, no_eft"),
        ([TOY.parent], "not a UFO model"),
        (["sm", TOY], "does not exist"),
        ([None], "must be strings or paths"),
    ],
)
def test_invalid_argument_is_refused(arguments, message):
    with pytest.raises(ModelError, match=message):
        load_model(*arguments)
