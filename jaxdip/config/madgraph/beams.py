"""The [beams] and [scales] tables for a MadGraph run card."""

import math
from typing import Any

from jaxdip.config.madgraph.run_card import DEFAULTS, RunCard
from jaxdip.errors import CardError, PdfError
from jaxdip.physics.pdf.member import DEFAULT_PDF, load_pdf

_EMBEDDED_PDF_ID = 261000
# The LHAPDF numbers of the sets that MadGraph has built in.
_PDF_IDS = {
    "nn23lo": 246800,
    "nn23lo1": 247000,
    "nn23nlo": 244800,
    "cteq6_m": 10000,
    "cteq6_l": 10041,
    "cteq6l1": 10042,
}
_HADRONS = {1: "p", -1: "p~"}
_ION_NAMES = [f"{name}{beam}" for name in ("nb_proton", "nb_neutron", "mass_ion") for beam in (1, 2)]
_DYNAMIC_SCALES = {1: "sum(ET)", 2: "sum(mT)", 3: "sum(mT)/2", 4: "sqrt(s)"}


def _validate_beam_types(run: RunCard, beam_kind: str) -> None:
    for name in ("lpp1", "lpp2"):
        if beam_kind == "hadron" and run[name] not in _HADRONS:
            raise CardError(
                f"{name} = {run[name]} is not supported: incoming partons come from protons (1) or antiprotons (-1), "
                "and not from a fixed-energy (0), elastic-photon (2) or lepton (3, 4) beam."
            )
        if beam_kind == "lepton" and run[name] != 0:
            raise CardError(
                f"{name} = {run[name]} is not supported: lepton beams have no PDF, initial-state radiation or "
                "equivalent photons. Add --set lpp=0 for beams of fixed energy."
            )
    for name in _ION_NAMES:
        if run[name] != DEFAULTS[name]:
            raise CardError(f"{name} = {run[name]:g} asks for an ion beam. Remove it for protons.")
    for name in ("polbeam1", "polbeam2"):
        if beam_kind == "hadron" and run[name] != 0:
            raise CardError(f"{name} = {run[name]:g} needs lepton beams. Set it to 0.")
        if abs(run[name]) > 100:
            raise CardError(f"{name} must be from -100 to 100, not {run[name]:g}.")
    for name in ("ebeam1", "ebeam2"):
        if run[name] <= 0:
            raise CardError(f"{name} must be positive, not {run[name]:g}.")


def _is_pdf_installed(lhapdf_id: int) -> bool:
    try:
        load_pdf(str(lhapdf_id))
    except PdfError:
        return False
    return True


def _convert_pdf(run: RunCard) -> tuple[int, list[str]]:
    """Return the LHAPDF number of the run card's set if it is installed, and else that of the embedded set."""
    labels = sorted({run["pdlabel1"] or run["pdlabel"], run["pdlabel2"] or run["pdlabel"]})
    label = "lhapdf" if "lhapdf" in labels else labels[0]
    number = run["lhaid"] if label == "lhapdf" else str(_PDF_IDS.get(label, ""))
    source = f"lhaid = {number[:60]}" if label == "lhapdf" else f"pdlabel = {' and '.join(labels)[:60]}"
    if not run.explicit_names & {"pdlabel", "pdlabel1", "pdlabel2"}:
        reason = "is MadGraph's default" + ", and lhaid needs pdlabel = lhapdf" * (
            "lhaid" in run.explicit_names
        )
    elif number.startswith("$"):
        source, reason = source.replace(number[:60], number[:60].upper()), "is a gridpack placeholder"
    elif not (number.isdecimal() and len(number) < 10) or (len(labels) > 1 and label != "lhapdf"):
        reason = "is not one LHAPDF set"
    elif int(number) == _EMBEDDED_PDF_ID or _is_pdf_installed(int(number)):
        return int(number), []
    else:
        reason = "is not on LHAPDF_DATA_PATH"
    return _EMBEDDED_PDF_ID, [
        f"The PDF is the embedded {DEFAULT_PDF} ({_EMBEDDED_PDF_ID}): {source} {reason}."
    ]


def convert_beams(run: RunCard, beam_kind: str) -> tuple[dict[str, Any], list[str]]:
    """Return the keys of [beams], and the notes. `beam_kind` is "decay", "hadron" or "lepton"."""
    if beam_kind == "decay":
        return {}, []
    _validate_beam_types(run, beam_kind)
    energies = [run["ebeam1"], run["ebeam2"]]
    beams: dict[str, Any] = {"energy": energies[0] if energies[0] == energies[1] else energies}
    if beam_kind == "lepton":
        polarisation = [run["polbeam1"] / 100, run["polbeam2"] / 100]
        return beams | ({"polarisation": polarisation} if any(polarisation) else {}), []
    if (particles := [_HADRONS[run["lpp1"]], _HADRONS[run["lpp2"]]]) != ["p", "p"]:
        beams["particles"] = particles
    beams["pdf"], notes = _convert_pdf(run)
    return beams, notes


def _convert_fixed_muf(run: RunCard) -> tuple[float | None, list[str]]:
    names = ("fixed_fac_scale1", "fixed_fac_scale2")
    is_fixed = {run[name if name in run.explicit_names else "fixed_fac_scale"] for name in names}
    first, second = run["dsqrt_q2fact1"], run["dsqrt_q2fact2"]
    if is_fixed == {False}:
        return None, []
    if len(is_fixed) > 1:
        return None, ["fixed_fac_scale1 and fixed_fac_scale2 differ: both beams use the dynamic scale."]
    if first == second:
        return first, []
    return math.sqrt(abs(first * second)), [
        "dsqrt_q2fact1 and dsqrt_q2fact2 differ: both beams use their geometric mean."
    ]


def convert_scales(run: RunCard, beam_kind: str) -> tuple[dict[str, Any], list[str]]:
    """Return the keys of [scales], and the notes."""
    if beam_kind != "hadron":
        return {}, [
            "The strong coupling is the model's aS. MadGraph evolves it from the Z mass to the scale of the run card."
        ]
    muf, notes = _convert_fixed_muf(run)
    fixed = {"mur": run["scale"] if run["fixed_ren_scale"] else None, "muf": muf}
    if muf is not None and fixed["mur"] == muf:
        return {"mu": muf}, notes
    scales: dict[str, Any] = {name: value for name, value in fixed.items() if value is not None}
    if len(scales) == len(fixed):
        return scales, notes
    if run["scalefact"] != 1:  # it multiplies only the dynamic scales
        scales |= {f"{name}_factor": run["scalefact"] for name in fixed if name not in scales}
    if (choice := run["dynamical_scale_choice"]) not in _DYNAMIC_SCALES:
        replaced = "MadGraph's clustering scale" if choice == -1 else "a scale in the user's Fortran code"
        notes.append(f"The scale is HT/2, in place of {replaced} (dynamical_scale_choice = {choice}).")
    return {"mu": _DYNAMIC_SCALES.get(choice, "HT/2")} | scales, notes
