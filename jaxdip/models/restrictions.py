"""Restrictions with MadGraph's meaning, the built-in models' restrictions, and the effect of a parameter card."""

import math
from collections.abc import Mapping
from dataclasses import replace

from jaxdip.errors import ModelError
from jaxdip.models.builtin import build_effective_higgs_model, build_standard_model
from jaxdip.models.model import Model

type CardValues = Mapping[str, float | None]  # None is an automatic width

# A restriction card writes these for a free parameter with the default 0 or 1.
_FREE_VALUES = {0.000001e-99: 0.0, 9.999999e-1: 1.0}
_CARD_TOLERANCE = 1e-5  # cards are usually written with seven digits

_NO_MIXING = dict.fromkeys(("lamWS", "AWS", "rhoWS", "etaWS"), 0.0)
_MASSLESS_B, _MASSLESS_TAU = {"MB": 0.0, "ymb": 0.0}, {"MTA": 0.0, "ymtau": 0.0}
_LIGHT_MASSES = ("MC", "ymc", "Me", "yme", "MM", "ymm")
_INPUTS = {"aEWM1": 132.507, "MT": 173.0, "WT": 1.4915, "WZ": 2.441404, "WW": 2.0476, "WTau": 0.0}
_SM_CKM = _INPUTS | dict.fromkeys(_LIGHT_MASSES, 0.0) | {"ymb": 4.7, "ymt": 173.0}
_SM = _SM_CKM | _NO_MIXING
_LEPTON_MASSES = {"Me": 0.000511, "yme": 0.000511, "MM": 0.10566, "ymm": 0.10566, "WTau": 2.27e-12}
_NO_WIDTHS = dict.fromkeys(("WT", "WZ", "WW", "WH"), 0.0) | {"MH": 120.0, "ymb": 4.2, "ymt": 164.5}
_SM_RESTRICTIONS = {
    "default": _SM,
    "full": {},
    "no_b_mass": _SM | _MASSLESS_B,
    "no_tau_mass": _SM | _MASSLESS_TAU,
    "no_masses": _SM | _MASSLESS_B | _MASSLESS_TAU,
    "no_widths": _SM | _NO_WIDTHS,
    "c_mass": _SM | {"MC": 1.55, "ymc": 1.55},
    "lepton_masses": _SM | _LEPTON_MASSES,
    "lepton_masses_no_b_mass": _SM | _LEPTON_MASSES | _MASSLESS_B,
    "ckm": _SM_CKM,
    "ckm_no_b_mass": _SM_CKM | _MASSLESS_B,
    "ckm_lepton_masses": _SM_CKM | _LEPTON_MASSES,
    "ckm_lepton_masses_no_b_mass": _SM_CKM | _LEPTON_MASSES | _MASSLESS_B,
    "zeromass_ckm": _SM_CKM | _MASSLESS_B | _MASSLESS_TAU,
}
_HEFT_FULL = {"Gf": 1.16637e-5, "ymb": 4.7, "ymt": 172.0, "MZ": 91.1876, "MP": 120.0}
_HEFT_RESTRICTIONS = {
    "default": _INPUTS | _NO_MIXING,
    "full": _HEFT_FULL | _NO_MIXING | {"WT": 1.4611, "WH1": 0.00575308848},
    "no_b_mass": _INPUTS | _NO_MIXING | _MASSLESS_B,
    "ckm": _INPUTS,
}
# For each built-in model and restriction, the values that differ from those in builtin.py.
BUILTIN_RESTRICTIONS: Mapping[str, Mapping[str, Mapping[str, float]]] = {
    "sm": _SM_RESTRICTIONS,
    "loop_sm": _SM_RESTRICTIONS,
    "heft": _HEFT_RESTRICTIONS,
}


def _replace_values(model: Model, values: CardValues) -> Model:
    """Return the model with new defaults. An automatic width keeps a non-zero default."""
    automatic = [name for name, value in values.items() if value is None]
    numbers = {name: value for name, value in values.items() if value is not None}
    model = model.replace_defaults(
        numbers | {name: model.externals[name].default or 1.0 for name in automatic}
    )
    return replace(model, auto_widths=(*model.auto_widths, *automatic))


def apply_restriction(model: Model, values: CardValues) -> Model:
    """Return the model with the defaults of a restriction card, and without the freedom that the card removes.

    A parameter of 0 is fixed. So is one of 1, unless it is a mass or a width, or the model is an SLHA2 model of
    supersymmetry. Parameters of one block with equal or opposite values, except widths, are tied to the first of them.
    """
    masses_and_widths = {name for each in model.particles.values() for name in (each.mass, each.width)}
    is_slha2 = any(external.block == "USQMIX" for external in model.externals.values())
    definitions: dict[str, str] = {}
    first_names: dict[tuple[str, float], str] = {}
    for name, external in model.externals.items():
        value = values.get(name)
        if value is None or value in _FREE_VALUES:
            continue
        if value == 0 or (value == 1 and name not in masses_and_widths and not is_slha2):
            definitions[name] = str(int(value))
        elif value != 1 and external.block != "DECAY":
            first = first_names.setdefault((external.block, abs(value)), name)
            if first != name:
                definitions[name] = first if values[first] == value else f"-{first}"
    # Particles with tied masses share one mass parameter.
    ties = {name: first for name, first in definitions.items() if first in model.externals}
    particles = {
        pdg: each._replace(mass=ties.get(each.mass, each.mass)) for pdg, each in model.particles.items()
    }
    defaults = {name: value and _FREE_VALUES.get(value, value) for name, value in values.items()}
    return _replace_values(replace(model, particles=particles), defaults).fix_parameters(definitions)


def apply_param_card(model: Model, values: CardValues) -> Model:
    """Return the model with the defaults of a parameter card.

    Raises:
        ModelError: the card changes a parameter that the restriction fixes, other than by following its tie.
    """
    updated = _replace_values(
        model, {name: each for name, each in values.items() if name not in model.definitions}
    )
    evaluate_old, evaluate_new = model.build_evaluator({}), updated.build_evaluator({})
    for name, value in values.items():
        if name in model.definitions and value is not None:
            # MadGraph's cards list tied parameters, and ignore them: an edited card may still have the old value.
            allowed = (float(evaluate(name).real) for evaluate in (evaluate_new, evaluate_old))
            if not any(math.isclose(value, each, rel_tol=_CARD_TOLERANCE, abs_tol=1e-90) for each in allowed):
                raise ModelError(
                    f"The parameter card sets {name!r} to {value:g}, but the restriction of the model {model.name!r} "
                    f"fixes it to {model.definitions[name]}. Use another restriction, or the suffix -full."
                )
    return updated


def build_builtin_model(name: str, restriction: str) -> Model:
    """Return a built-in model, for keys of `BUILTIN_RESTRICTIONS`."""
    model = build_standard_model()
    if name == "heft":
        # As in MadGraph, this model has no parameters for the masses of c, e and μ.
        model = build_effective_higgs_model().fix_parameters(dict.fromkeys(_LIGHT_MASSES, "0"))
        model = replace(model, externals={k: v for k, v in model.externals.items() if k not in _LIGHT_MASSES})
    values = BUILTIN_RESTRICTIONS[name][restriction]
    return model.replace_defaults(values) if restriction == "full" else apply_restriction(model, values)
