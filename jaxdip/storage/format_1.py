"""Everything about releases 0.1.0 and 0.1.1: the reader of their format, and which of their results are wrong.

The reader is frozen. It converts stored data to a format-2 document, and depends on no class name.
"""

import itertools
import json
import math
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdip.formats.events import RunInfo
from jaxdip.models.particles import HIGGS, PHOTON, W, Z
from jaxdip.processes.subprocesses import Subprocess, subprocesses
from jaxdip.processes.widths import assign_widths
from jaxdip.storage.schema import Document, encode_document

ARRAY_DIRECTORY = "arrays"
RELEASES = ("0.1.0", "0.1.1")

# For each record of format 1: its name in format 2, and its keys that have another name there.
_RECORDS: dict[str, tuple[str, dict[str, str]]] = {
    "Calibration": ("calibration", {"accepted": "unit_weight", "passing": "cut_efficiency"}),
    "Partition": ("channel_partition", {}),
    "Clusters": ("cluster_channels", {"home": "cluster_index", "folded": "identical_beams"}),
    "Splits": ("cluster_splits", {}),
    "Assignments": ("colour_assignments", {}),
    "Coupling": ("coupling_flow", {}),
    "Trees": ("decay_channels", {"soft": "angular_peaks"}),
    "Lines": (
        "decay_propagators",
        {"code": "mass_index", "inner": "resonance_mass", "leads": "sampled_first"},
    ),
    "Layout": (
        "feature_layout",
        {
            "squares": "mass_squared",
            "quark": "is_non_gluon",
            "exchange": "beam_exchange",
            "fermion": "fermion_sign",
            "currents": "quark_currents",
            "active": "dipole_mask",
            "poles": "propagator_poles",
            "boson": "boson_pole",
            "couplings": "pair_couplings",
            "incoming": "incoming_count",
            "swaps": "identical_pairs",
            "pair": "lepton_pair",
            "lines": "propagator_masks",
        },
    ),
    "Check": ("function_fingerprint", {}),
    "Integrand": ("integrand", {"luminosity": "pair_counts", "twins": "identical_leg_ids"}),
    "Legs": ("leg_classes", {}),
    "Dense": ("mcnn_map", {}),
    "Network": ("mlp", {}),
    "Warped": ("neural_sampler", {"logits": "index_logits", "defensive": "defensive_period"}),
    "Pdf": ("pdf", {}),
    "Axis": ("pdf_axis", {"scales": "inverse_widths", "bends": "slope_weights", "curved": "is_cubic"}),
    "Grid": ("pdf_grid", {}),
    "PhaseSpace": ("phase_space", {"codes": "mass_indices"}),
    "Subprocess": ("subprocess", {}),
    "Surrogate": ("surrogate", {"mean": "feature_mean", "gain": "feature_inverse_std"}),
    "Fit": ("surrogate_fit", {}),
    "Checkpoint": ("training_metrics", {}),
    "Vegas": ("vegas", {}),
}
_EMPTY: dict[str, Any] = {"tuple": []}
_SUBPROCESS_DEFAULTS = {
    **dict.fromkeys(("constraints", "flavour_factors", "polarisations", "decays"), _EMPTY),
    "filters": {
        "record": "filters",
        "fields": dict.fromkeys(
            ("excluded", "excluded_s_channels", "vetoed_s_channels", "required_s_channels"), _EMPTY
        ),
    },
    "model": {"model": None},
    "production": None,
    "process_id": 1,
    "breit_wigner_cutoff": 15.0,
}
_HADRON_CUTS = {"jet_pt": [20.0], "jet_dr": 0.4, "dilepton_mass": [66.0, math.inf]}


def _read_pools(directory: Path) -> dict[str, np.ndarray]:
    """Read the orbax checkpoint, which is one zarr array for each dtype in an OCDBT database."""
    import tensorstore  # slow to import, and needed for this format only

    # The top-level database only refers to this one, and is missing if the path had glob characters when written.
    path = directory.resolve() / ARRAY_DIRECTORY / "ocdbt.process_0"
    database = tensorstore.KvStore.open(
        {"driver": "ocdbt", "base": {"driver": "file", "path": f"{path}/"}}
    ).result()
    dtypes = {key.decode().partition("/")[0] for key in database.list().result()}
    return {
        dtype: tensorstore.open({"driver": "zarr"}, kvstore=database / f"{dtype}/", read=True)
        .result()
        .read()
        .result()
        for dtype in dtypes
    }


def _encode_constant(value: Any) -> Any:
    return encode_document(value).tree


def _convert_node(node: Any) -> Any:
    """Return a node of format 2."""
    match node:
        case {"record": "dict", "fields": fields}:
            return {"dict": {key: _convert_node(each) for key, each in fields.items()}}
        case {"record": "Recorded"}:
            return None  # its input rows no longer exist, so the tape is recorded again from its subprocess
        case {"record": name, "fields": fields}:
            new_name, new_keys = _RECORDS[name]
            converted = {new_keys.get(key, key): _convert_node(each) for key, each in fields.items()}
            if name == "Subprocess":
                converted |= _SUBPROCESS_DEFAULTS
            if name == "Legs":
                converted |= {
                    "massive_roles": _EMPTY,
                    "pdg": None,
                    "resonances": _EMPTY,
                    "resonance_indices": None,
                    "breit_wigner_cutoff": 0.0,
                }
            if name == "PhaseSpace":
                converted |= {"subprocess_mass_indices": None, "resonant": None}
            return {"record": new_name, "fields": converted}
        case {"tuple": items} | {"list": items}:
            return {next(iter(node)): [_convert_node(each) for each in items]}
    return node


def _convert_generator(entries: dict[str, Any]) -> dict[str, Any]:
    settings, evaluators = entries["settings"]["dict"], []
    for part, tape in zip(entries["parts"]["list"], entries["tapes"]["list"], strict=True):
        stored = part["dict"]
        unchanged = {key: stored[key] for key in ("integrand", "sampler", "surrogate")}
        renamed = {"use_float32": stored["single"], "colour_assignments": stored["assignments"], "tape": tape}
        evaluators.append({"dict": unchanged | renamed | {"resampler": None, "helicity_sampler": None}})
    # Format 1 does not record which cuts the user set, so those at their default values count as defaults.
    default_cuts = [
        name
        for name, value in _HADRON_CUTS.items()
        if settings.get(f"cuts.{name}") == _encode_constant(value)
    ]
    return {
        **{key: entries[key] for key in ("settings", "subprocesses", "pdf", "calibrations", "seed")},
        "default_cuts": _encode_constant(tuple(default_cuts)),
        "evaluators": {"list": evaluators},
        "function_fingerprints": entries["checks"],
        "function_signatures": _encode_constant({}),
        "training_histories": entries["histories"],
    }


def read_document(directory: Path, kind: str) -> Document:
    """Read a format-1 archive of the `kind` "generator" or "surrogate" as a format-2 document."""
    pools = _read_pools(directory)
    tree = _convert_node(json.loads((directory / "contents.json").read_bytes()))
    return Document({"dict": _convert_generator(tree["dict"])} if kind == "generator" else tree, pools)


def _has_wrong_widths(subprocess: Subprocess) -> bool:
    """Both releases gave every W and Z propagator a width, and a real mass in its numerator."""
    scheme = assign_widths(subprocess.diagrams)
    lines = subprocess.diagrams.propagators
    return any(abs(line.pdg) == W for line in scheme.complex_numerator) or any(
        abs(line.pdg) in (W, Z) and line not in scheme.with_width for line in lines
    )


def _has_missing_diagrams(subprocess: Subprocess) -> bool:
    """Both releases omitted part of a four-boson vertex where a photon and another branch had no charged leg."""
    graph = subprocess.diagrams
    charged_mask = sum(1 << leg for leg, particle in enumerate(subprocess.particles) if particle.charge)
    triples = (parts for splittings in graph.lines.values() for _, parts in splittings if len(parts) == 3)
    pairs = (pair for parts in triples for pair in itertools.combinations(parts, 2))
    return any(PHOTON in (a.pdg, b.pdg) and not (a.mask | b.mask) & charged_mask for a, b in pairs)


def _has_wrong_flavour_groups(subprocess: Subprocess) -> bool:
    """Release 0.1.0 grouped flavours wrongly with a Higgs boson and four or more light quarks."""
    others = [each for each in subprocess.particles if each.pdg != HIGGS]
    is_higgs_and_jets = len(others) == len(subprocess.pdg) - 1 and all(each.role == "jet" for each in others)
    return is_higgs_and_jets and sum(each.spin == 2 for each in others) >= 4


def _has_wrong_channels(subprocess: Subprocess) -> bool:
    """Release 0.1.0 could undersample three or more colourless legs that come from one W, Z or Higgs boson."""
    final_legs = range(subprocess.incoming, len(subprocess.pdg))
    colourless_mask = sum(1 << leg for leg in final_legs if subprocess.particles[leg].colour == 1)
    return any(
        abs(line.pdg) in (W, Z, HIGGS) and line.mask.bit_count() > 2 and not line.mask & ~colourless_mask
        for line in subprocess.diagrams.propagators
    )


def list_faults(release: str, groups: Sequence[Subprocess], amplitudes_only: bool = False) -> list[str]:
    """Describe what `release` got wrong for these subprocesses. `amplitudes_only` omits faults of the sampling."""
    if release not in RELEASES:
        return []
    faults = {
        "widths that break gauge invariance": _has_wrong_widths,
        "missing diagrams": _has_missing_diagrams,
    }
    if release == "0.1.0":
        faults["flavours with different amplitudes in one subprocess"] = _has_wrong_flavour_groups
        if not amplitudes_only:
            faults["undersampled phase space"] = _has_wrong_channels
    return [description for description, applies in faults.items() if any(map(applies, groups))]


def list_sample_faults(info: RunInfo) -> list[str]:
    """Describe what was wrong with a sample's process in the release that generated it."""
    if info.version not in RELEASES or "process" not in (card := tomllib.loads(info.card)):
        return []
    return list_faults(info.version, subprocesses(card["process"]))
