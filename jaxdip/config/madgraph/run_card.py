"""MadGraph's leading-order run card: its parameters, their defaults for a process, and its parser."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxdip.config.madgraph import syntax
from jaxdip.config.madgraph.names import CUT_LIMITS, PDG_CUT_LIMITS
from jaxdip.config.madgraph.syntax import Assignment
from jaxdip.errors import CardError, ProcessError
from jaxdip.models.model import Model
from jaxdip.models.particles import BOTTOM, GLUON
from jaxdip.processes.spec import ProcessSpec, Slot

_Z_MASS = 91.188
_PARTONS = frozenset({GLUON, *range(-BOTTOM, BOTTOM + 1)})
_CHARGED_LEPTONS = frozenset({11, -11, 13, -13, 15, -15})
_DISABLED_CUTS: dict[str, Any] = {
    **{low: 0.0 for _, (low, _) in CUT_LIMITS if low},
    **{high: -1.0 for _, (_, high) in CUT_LIMITS if high},
    **{name: {} for names in PDG_CUT_LIMITS.values() for name in names if name},
    **{"ptgmin": 0.0, "xqcut": 0.0, "ktdurham": -1.0, "ptlund": -1.0, "xmtcentral": 0.0},
}
# The type of a default is the type of the parameter.
DEFAULTS: dict[str, Any] = {
    **_DISABLED_CUTS,
    **{"ptj": 20.0, "pta": 10.0, "ptl": 10.0, "etaj": 5.0, "etaa": 2.5, "etal": 2.5},
    **dict.fromkeys(("drjj", "drll", "draa", "draj", "drjl", "dral"), 0.4),
    **{"bwcutoff": 15.0, "cut_decays": False, "maxjetflavor": 4, "cutuse": 0, "mxx_only_part_antipart": {}},
    **{"r0gamma": 0.4, "xn": 1.0, "epsgamma": 1.0, "isoem": True},
    **{
        "ickkw": 0,
        "ktscheme": 1,
        "d": 1.0,
        "auto_ptj_mjj": True,
        "dparameter": 0.4,
        "pdgs_for_merging_cut": (),
    },
    **{"lpp1": 1, "lpp2": 1, "ebeam1": 6500.0, "ebeam2": 6500.0, "polbeam1": 0.0, "polbeam2": 0.0},
    **{"nb_proton1": 1, "nb_proton2": 1, "nb_neutron1": 0, "nb_neutron2": 0},
    **{"mass_ion1": -1.0, "mass_ion2": -1.0},
    **{"pdlabel": "nn23lo1", "pdlabel1": "", "pdlabel2": "", "lhaid": "230000"},
    **dict.fromkeys(("fixed_ren_scale", "fixed_fac_scale", "fixed_fac_scale1", "fixed_fac_scale2"), False),
    **dict.fromkeys(("scale", "dsqrt_q2fact1", "dsqrt_q2fact2", "mue_ref_fixed"), _Z_MASS),
    **{"dynamical_scale_choice": -1, "scalefact": 1.0, "fixed_extra_scale": False, "mue_over_ref": 1.0},
    **{"bias_module": "none", "custom_fcts": "", "boost_event": "false", "me_frame": (1, 2)},
    **{"nevents": 10_000, "iseed": 0, "event_norm": "average", "lhe_version": 3.0, "time_of_flight": -1.0},
    **{"use_syst": True, "small_width_treatment": 1e-6, "fixed_couplings": True},
}
# These steer MadGraph's own integration and jobs, or act only with a setting that is refused or reported.
_INERT_NAMES = """run_tag gridpack gridrun gseed python_seed bypass_check keep_log nhel limhel sde_strategy
    job_strategy hard_survey tmin_for_channel second_refine_treshold survey_splitting survey_nchannel_per_job
    refine_evt_by_job hel_recycling hel_filtering hel_splitamp hel_zeroamp global_flag aloha_flag matrix_flag
    vector_size nb_warp issgridfile ptonium etaonium ievo_eva bias_parameters highestmult alpsfact chcluster pdfwgt
    asrwgtflavor clusinfo reweight_pdf systematics_program systematics_arguments sys_scalefact sys_alpsfact
    sys_matchscale sys_pdf sys_scalecorrelation mc_grouped_subproc"""
_NLO_NAMES = frozenset({"parton_shower", "req_acc", "req_acc_fo", "jetalgo", "jetradius"})
_PARSERS: dict[type, Any] = {
    float: syntax.parse_number,
    int: syntax.parse_integer,
    bool: syntax.parse_boolean,
    str: syntax.normalise_text,
    tuple: syntax.parse_integer_list,
}
_COLLIDERS = {"lhc": ("1", "*1000/2"), "lcc": ("1", "*1000/2"), "lep": ("0", "/2"), "ilc": ("0", "/2")}


@dataclass(frozen=True)
class RunCard:
    """The value of every parameter of `DEFAULTS`, and the names of those that the user set."""

    values: Mapping[str, Any]
    explicit_names: frozenset[str]

    def __getitem__(self, name: str) -> Any:
        return self.values[name]


def _is_parton_slot(slot: Slot) -> bool:
    return bool(_PARTONS.intersection(slot))


def classify_beams(specs: Sequence[ProcessSpec]) -> str:
    """Return "decay", "hadron" or "lepton", or raise ProcessError for any other initial state."""
    slots = [slot for spec in specs for slot in spec.beams]
    if len(slots) == len(specs):
        return "decay"
    if len(slots) < 2 * len(specs):
        raise ProcessError("The process lines mix collisions and decays.")
    if all(map(_is_parton_slot, slots)):
        return "hadron"
    if all(_CHARGED_LEPTONS.issuperset(slot) for slot in slots):
        return "lepton"
    raise ProcessError(
        "The beams are not supported: the incoming particles must be two partons or two charged leptons."
    )


def _differ_by_jets(specs: Sequence[ProcessSpec]) -> bool:
    """Whether a line with the most legs is the first line with the fewest, plus jets."""
    shortest = min(specs, key=lambda spec: len(spec.outgoing)).outgoing
    max_count = max(len(spec.outgoing) for spec in specs)

    def count_other_legs(slots: Iterable[Slot]) -> Counter[Slot]:
        return Counter(slot for slot in slots if not _is_parton_slot(slot))

    return max_count > len(shortest) and any(
        count_other_legs(spec.outgoing) <= count_other_legs(shortest)
        for spec in specs
        if len(spec.outgoing) == max_count
    )


def build_defaults(specs: Sequence[ProcessSpec], model: Model, has_run_card: bool) -> dict[str, Any]:
    """Return the values of the run card that MadGraph writes for this process.

    MadGraph's matching is a default only without a run card, since a card that omits `xqcut` has none.
    """
    values, beam_kind = dict(DEFAULTS), classify_beams(specs)
    values["pdgs_for_merging_cut"] = tuple(pdg for pdg, each in model.particles.items() if each.colour != 1)
    if beam_kind == "decay":
        return values | _DISABLED_CUTS | {"use_syst": False}
    if beam_kind == "lepton":
        values |= {"lpp1": 0, "lpp2": 0, "ebeam1": 500.0, "ebeam2": 500.0, "use_syst": False}
    if any(BOTTOM in map(abs, slot) for spec in specs for slot in spec.beams):
        values["maxjetflavor"] = BOTTOM
    if _differ_by_jets(specs) and not has_run_card:
        values |= {"ickkw": 1, "xqcut": 30.0, "drjj": 0.0, "drjl": 0.0}
    if any(constraint.squared for spec in specs for constraint in spec.constraints):
        values |= {"dynamical_scale_choice": 3, "use_syst": False}
    return values


def read_run_card(path: Path) -> tuple[list[Assignment], list[str]]:
    """Return the "VALUE = NAME" lines of a run card, and a note for each other line."""
    assignments, notes = [], []
    for location, line in syntax.iter_lines(path):
        text, separator, name = line.partition("!")[0].rpartition("=")
        if separator:
            assignments.append(Assignment(name.strip().lower(), text.strip(), location))
        elif name.strip():
            notes.append(f"{location}: {name[:60]!r} is skipped, since it is not of the form VALUE = NAME.")
    names = {each.name for each in assignments}
    if nlo_names := sorted(names & _NLO_NAMES):
        raise CardError(
            f"{path} is an NLO run card (it sets {nlo_names[0]}), and jaxdip is a leading-order generator. "
            "Give a leading-order run card, or none."
        )
    if not any(map(is_run_parameter, names)):
        raise CardError(f"{path} is not a run card: it has no line such as `6500 = ebeam1`.")
    for name, text, location in assignments:
        if name not in DEFAULTS and text.lower() in DEFAULTS:
            raise CardError(f"{location}: a run card has the value first, as in `{name[:60]} = {text}`.")
    return assignments, notes


def is_run_parameter(name: str) -> bool:
    return name in DEFAULTS or name in _INERT_NAMES.split()


def expand_shortcut(assignment: Assignment) -> list[Assignment]:
    """Return the assignments that a launch block's shortcut, such as `set ebeam 6800`, stands for."""
    name, text, location = assignment
    if name in ("ebeam", "lpp"):
        texts = {f"{name}1": text, f"{name}2": text}
    elif name in _COLLIDERS:
        beam_type, factor = _COLLIDERS[name]
        texts = dict.fromkeys(("lpp1", "lpp2"), beam_type) | dict.fromkeys(
            ("ebeam1", "ebeam2"), text + factor
        )
    elif name == "fixed_scale":
        texts = dict.fromkeys(("fixed_ren_scale", "fixed_fac_scale"), "true")
        texts |= dict.fromkeys(("scale", "dsqrt_q2fact1", "dsqrt_q2fact2"), text)
    elif name in ("no_parton_cut", "nocut"):
        texts = {key: str(value) for key, value in _DISABLED_CUTS.items()}
    elif name in ("pbp", "pbpb"):
        texts = {"nb_proton1": "82"}
    else:
        return [assignment]
    return [Assignment(key, value, location) for key, value in texts.items()]


def _parse_value(assignment: Assignment, previous: Any) -> Any:
    name, text, _ = assignment
    try:
        if not isinstance(previous, dict):
            return _PARSERS[type(previous)](text)
        parse = syntax.parse_boolean if name == "mxx_only_part_antipart" else syntax.parse_number
        return {key: parse(value) for key, value in syntax.parse_pdg_table(text).items()}
    except ValueError as error:
        raise syntax.build_value_error(assignment, error) from None


def build_run_card(defaults: Mapping[str, Any], assignments: Iterable[Assignment]) -> RunCard:
    """Return `defaults` after `assignments` to parameters of `DEFAULTS`. Only the last one of a name is parsed."""
    last = {each.name: each for each in assignments}
    explicit = {name: each for name, each in last.items() if syntax.normalise_text(each.text) != "default"}
    values = {name: _parse_value(each, DEFAULTS[name]) for name, each in explicit.items()}
    return RunCard({**defaults, **values}, frozenset(explicit))
