"""The [cuts] table for a MadGraph run card."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from jaxdip.config.madgraph.names import CUT_LIMITS, PDG_CUT_LIMITS, SINGLE_LIMIT_KEYS, LimitNames
from jaxdip.config.madgraph.run_card import RunCard, classify_beams
from jaxdip.errors import CardError
from jaxdip.models.particles import BOTTOM, GLUON
from jaxdip.processes.spec import ProcessSpec

# Old cards disable an upper limit on a rapidity or on ΔR with this value, which no event reaches.
_UNREACHABLE_DISTANCE = 100.0
_HADRON_DEFAULT_KEYS = ("jet_pt", "jet_dr", "dilepton_mass")
_RANKED_JET_NAMES = [f"ptj{rank}{side}" for rank in range(1, 5) for side in ("min", "max")]


def _refuse_unsupported(run: RunCard) -> None:
    if run["ickkw"] != 0 and "ickkw" in run.explicit_names:
        raise CardError(
            f"ickkw = {run['ickkw']} asks for MLM matching, which is not supported: the events would lack its "
            "reweighting and clustering scales. Add --set ickkw=0 for an unmatched sample, in which xqcut becomes "
            "cuts.jet_kt. Pythia can merge that with CKKW-L."
        )
    for name in ("ptlund", "xmtcentral"):
        if run[name] > 0:
            raise CardError(
                f"The cut {name} = {run[name]:g} is not supported. Set it to 0, and use ktdurham."
            )
    if run["cutuse"] != 0 and any(run[name] > 0 for name in _RANKED_JET_NAMES):
        raise CardError(
            "cutuse = 1 keeps an event that passes any of the cuts ptj1min to ptj4max, which is not supported. "
            "With cutuse = 0 it must pass all."
        )
    if not 0 <= run["maxjetflavor"] <= BOTTOM:
        raise CardError(f"maxjetflavor must be from 0 to {BOTTOM}, not {run['maxjetflavor']}.")
    if run["xqcut"] > 0 and run["ktdurham"] > 0:
        raise CardError("xqcut and ktdurham would both become cuts.jet_kt. Set one of them to 0.")


def _list_overridden_limits(run: RunCard) -> Iterator[tuple[str, float, str]]:
    """Yield each limit that MadGraph replaces, with its new value and the parameter that causes it."""
    if (xqcut := run["xqcut"]) > 0:
        for name, is_automatic in (("ptj", run["ktscheme"] == 1), ("mmjj", True)):
            if run["auto_ptj_mjj"] and is_automatic and run[name] >= 0:
                yield name, xqcut, "xqcut"
            elif run[name] > xqcut:
                yield name, 0.0, "xqcut"
        yield from ((name, 0.0, "xqcut") for name in ("drjj", "drjl"))
    if run["ptgmin"] > 0:
        yield from (("pta", run["ptgmin"], "ptgmin"), ("draj", 0.0, "ptgmin"))


def _iter_windows(limits: dict[str, Any]) -> Iterator[tuple[str, LimitNames, float, float]]:
    """Yield each key with the names and values of its limits. A negative upper limit is disabled."""
    for key, names in CUT_LIMITS:
        yield key, names, limits.get(names[0] or "", 0.0), limits.get(names[1] or "", -1.0)
    antiparticle_only = limits["mxx_only_part_antipart"]
    for observable, names in PDG_CUT_LIMITS.items():
        lows, highs = (limits.get(name or "", {}) for name in names)
        for pdg in sorted((lows.keys() | highs.keys()) - {"default"}):
            is_restricted = antiparticle_only.get(pdg, antiparticle_only.get("default", False))
            partner = f"_{'antiparticle' if is_restricted else pdg}" if observable == "mass" else ""
            yield f"{observable}.{pdg}{partner}", names, lows.get(pdg, 0.0), highs.get(pdg, -1.0)


def _convert_limits(limits: dict[str, Any], max_energy: float) -> dict[str, Any]:
    """Return the cuts for the limits that can reject an event, whose energy is at most `max_energy`."""
    cuts: dict[str, Any] = {}
    windows: dict[str, tuple[float, float]] = {}
    for key, (low_name, high_name), typed_low, typed_high in _iter_windows(limits):
        unreachable = _UNREACHABLE_DISTANCE if key.startswith(("dr.", "abs_rapidity.")) else max_energy
        previous_low, previous_high = windows.get(key, (0.0, math.inf))
        low = max(typed_low, previous_low)
        high = min(typed_high if 0 <= typed_high < unreachable else math.inf, previous_high)
        if low >= high:
            raise CardError(
                f"The lower limit {low_name} = {low:g} is not below the upper limit {high:g} of "
                f"{high_name or key}. A cut is one range, and -1 disables an upper limit."
            )
        if low > 0 and low_name in SINGLE_LIMIT_KEYS:
            cuts[SINGLE_LIMIT_KEYS[low_name]], low = low, 0.0
        if high < math.inf and high_name in SINGLE_LIMIT_KEYS:
            cuts[SINGLE_LIMIT_KEYS[high_name]], high = high, math.inf
        windows[key] = low, high
    cuts |= {
        key: low if high == math.inf else [low, high]
        for key, (low, high) in windows.items()
        if low > 0 or high < math.inf
    }
    if limits["deltaeta"] > 0:  # it also puts the two hardest jets in opposite hemispheres
        cuts.setdefault("opposite_rapidity.jet1_jet2", 0.0)
    if isinstance(distance := cuts.get("dr.jet_photon"), float) and distance == cuts.get("dr.lepton_photon"):
        del cuts["dr.jet_photon"], cuts["dr.lepton_photon"]
        cuts["photon_dr"] = distance
    return cuts


def _validate_merging_particles(run: RunCard, specs: Sequence[ProcessSpec]) -> None:
    jets = {GLUON, *range(1, run["maxjetflavor"] + 1)}
    final = {abs(pdg) for spec in specs for slot in spec.outgoing for pdg in slot}
    if differing := final & (jets ^ set(map(abs, run["pdgs_for_merging_cut"]))):
        raise CardError(
            f"ktdurham becomes cuts.jet_kt, which acts on exactly the jets, but pdgs_for_merging_cut differs for the "
            f"PDG number {min(differing)}. Add --set pdgs_for_merging_cut={','.join(map(str, sorted(jets)))}."
        )


def _convert_kt_cut(
    run: RunCard, specs: Sequence[ProcessSpec], collision_energy: float
) -> tuple[dict[str, Any], list[str]]:
    name, radius = ("xqcut", run["d"]) if run["xqcut"] > 0 else ("ktdurham", run["dparameter"])
    if run[name] <= 0:
        return {}, []
    if classify_beams(specs) == "hadron":
        cuts = {"jet_kt": run[name]} | ({"jet_kt_radius": radius} if radius != 1 else {})
    else:
        cuts = {"durham_y": (run[name] / collision_energy) ** 2}
    replacement = f"{name} = {run[name]:g} becomes cuts.{next(iter(cuts))}"
    if name == "xqcut":
        measure = f", and replaces the measure of ktscheme = {run['ktscheme']}" * (run["ktscheme"] != 1)
        return cuts, [f"{replacement}, which acts on all jets whatever the diagram{measure}."]
    _validate_merging_particles(run, specs)
    has_cut_decays = run["cut_decays"] and any(spec.decays for spec in specs)
    return cuts, [f"{replacement}, which skips decay products."] * (has_cut_decays and "jet_kt" in cuts)


def _convert_isolation(run: RunCard, specs: Sequence[ProcessSpec]) -> dict[str, Any]:
    if run["ptgmin"] <= 0:
        return {}
    has_uncut_decays = not run["cut_decays"] and any(spec.decays for spec in specs)
    return {
        "isolation_radius": run["r0gamma"],
        "isolation_epsilon": run["epsgamma"],
        "isolation_exponent": abs(run["xn"]),
        "isolation_em": run["isoem"],
    } | ({"isolation_pt": run["ptgmin"]} if has_uncut_decays else {})


def convert_cuts(
    run: RunCard, specs: Sequence[ProcessSpec], collision_energy: float
) -> tuple[dict[str, Any], list[str]]:
    """Return the keys of [cuts], and the notes. `collision_energy` is √s, or the mass of a decaying particle."""
    _refuse_unsupported(run)
    kt_cuts, notes = _convert_kt_cut(run, specs, collision_energy)
    if run["ickkw"] != 0:
        notes.insert(
            0,
            "No matching: MadGraph's default for this process is MLM (ickkw = 1). Merge the jet multiplicities in "
            "the shower, or they are counted twice.",
        )
    limits = dict(run.values)
    for name, value, cause in _list_overridden_limits(run):
        if max(limits[name], 0) != value:
            notes.append(f"{name} = {limits[name]:g} becomes {value:g}, as in MadGraph with {cause} > 0.")
        limits[name] = value
    cuts = dict.fromkeys(_HADRON_DEFAULT_KEYS if classify_beams(specs) == "hadron" else (), 0.0)
    cuts |= _convert_limits(limits, collision_energy) | kt_cuts | _convert_isolation(run, specs)
    common = {"max_jet_flavour": run["maxjetflavor"], "bwcutoff": run["bwcutoff"]}
    return cuts | common | {"cut_decays": run["cut_decays"]}, notes
