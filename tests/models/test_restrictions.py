import pytest

from jaxdip import ModelError, load_model
from jaxdip.models.restrictions import apply_param_card, apply_restriction
from tests.models.ufo_files import TOY


def restrict_toy(**values):
    return apply_restriction(load_model(TOY), values)


def list_fixed_names(model):
    return sorted(model.externals.keys() - model.parameters.keys())


def test_zero_removes_couplings_masses_and_widths():
    model = restrict_toy(yS=0.0, MT=0.0)
    assert list_fixed_names(model) == ["MT", "yS"]
    assert not any(9000022 in vertex.particles for vertex in model.vertices)
    assert (model.get_particle(-6).mass, model.get_particle(-6).width) == ("ZERO", "ZERO")
    assert "dipole" not in model.couplings and "four_quarks" in model.couplings


def test_one_is_fixed_unless_it_is_a_mass_or_width():
    model = restrict_toy(yS=1.0, MChi=1.0, MS3=1.0, WT=1.0)
    assert list_fixed_names(model) == ["yS"] and model.build_evaluator({})("yS") == 1


def test_special_values_stay_free():
    model = restrict_toy(gVq=0.000001e-99, gAq=0.000001e-99, gVe=9.999999e-1, gAe=9.999999e-1)
    assert [model.parameters[name] for name in ("gVq", "gAq", "gVe", "gAe")] == [0, 0, 1, 1]
    assert model.vertices == load_model(TOY).vertices


def test_equal_and_opposite_values_are_tied_within_a_block():
    model = restrict_toy(gVq=0.3, gAq=-0.3, gVe=0.3, ctu=0.3, MZp=700.0, MS3=700.0, WT=2.0, WZp=2.0)
    assert list_fixed_names(model) == ["MS3", "gAq", "gVe"]
    assert list(map(model.build_evaluator({"gVq": 0.5}), ["gAq", "gVe", "ctu"])) == [-0.5, 0.5, 0.3]
    assert model.get_particle(9000002).mass == "MZp"


def test_automatic_widths_have_a_non_zero_default():
    model = apply_restriction(load_model(TOY).replace_defaults({"WS3": 0.0}), {"WS3": None, "WT": None})
    assert model.auto_widths == ("WS3", "WT") and (model.parameters["WS3"], model.parameters["WT"]) == (
        1,
        1.5,
    )
    assert apply_param_card(model, {"WS3": 3.0, "WT": None, "WZp": None}).auto_widths == ("WT", "WZp")


def test_card_may_repeat_but_not_contradict_the_restriction():
    model = restrict_toy(gVq=0.3, gAq=-0.3, yS=0.0)
    for tied_value in (-0.3, -0.4):
        updated = apply_param_card(model, {"gVq": 0.4, "gAq": tied_value, "yS": 0.0})
        assert updated.build_evaluator({})("gAq") == -0.4
    for name in ("gAq", "yS"):
        with pytest.raises(ModelError, match=f"sets '{name}' to 0.1"):
            apply_param_card(model, {name: 0.1})
