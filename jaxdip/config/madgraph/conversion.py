"""The card for a set of MadGraph's cards. Every active setting is converted, named in a note, or refused."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from jaxdip.config.madgraph.beams import convert_beams, convert_scales
from jaxdip.config.madgraph.cuts import convert_cuts
from jaxdip.config.madgraph.multiparticles import build_define_table
from jaxdip.config.madgraph.parameters import convert_parameters, is_model_assignment
from jaxdip.config.madgraph.proc_card import ProcCard, apply_commands, apply_set_command, read_proc_card
from jaxdip.config.madgraph.run_card import (
    DEFAULTS,
    RunCard,
    build_defaults,
    build_run_card,
    classify_beams,
    expand_shortcut,
    is_run_parameter,
    read_run_card,
)
from jaxdip.config.madgraph.syntax import Assignment
from jaxdip.errors import CardError, format_suggestion
from jaxdip.models.model import Model
from jaxdip.models.parameters import ModelPoint
from jaxdip.processes.spec import ProcessSpec

# For each parameter: the values that disable it, and why any other is refused.
_REFUSED_PARAMETERS = {
    "bias_module": (("none", ""), "biases the sample. Set it to None, and generate slices of a cut instead"),
    "custom_fcts": (("", "[]", "none"), "is Fortran code. Remove it, and pass `cut` or `scale` in Python"),
    "boost_event": (("false", "f", ".false."), "boosts the events. Remove it for the laboratory frame"),
}
# For each parameter: what replaces any value other than the default.
_REPLACED_PARAMETERS = {
    "event_norm": "the mean weight is the cross section",
    "lhe_version": "LHE files have version 3.0",
    "time_of_flight": "events have no lifetimes",
    "small_width_treatment": "widths are used as they are",
    "fixed_couplings": "only the strong coupling runs",
    "fixed_extra_scale": "only the strong coupling runs",
    "mue_ref_fixed": "only the strong coupling runs",
    "mue_over_ref": "only the strong coupling runs",
}
# The other files of a gridpack, by the suffix that replaces "proc_card.dat", and what to do with each.
_GRIDPACK_FILES = {
    "run_card.dat": "pass it with --run-card",
    "param_card.dat": "pass it with --param-card",
    "customizecards.dat": "pass it with --customize-card",
    "madspin_card.dat": "its particles stay undecayed, unless the process has their decay chains",
    "reweight_card.dat": "variations.models gives weights for other model points",
    "cuts.f": "its cuts are missing, unless they are added to the card or passed as `cut` in Python",
}


@dataclass(frozen=True)
class Conversion:
    """A converted card.

    Attributes:
        table: the card, as nested tables.
        notes: one printable line for each setting that is replaced or skipped.
        event_count: the run card's `nevents`.
        seed: the run card's `iseed`. 0 stands for a random seed.
    """

    table: Mapping[str, Any]
    notes: tuple[str, ...]
    event_count: int
    seed: int

    def to_toml(self) -> str:
        """Return the card as a TOML document that starts with the notes as comments."""
        comments = "".join(f"# {line}\n" for line in ("Converted from MadGraph's cards.", *self.notes))
        return f"{comments}\n{tomli_w.dumps(self.table)}"


def _nest_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return {"a": {"b": 1}} for {"a.b": 1}."""
    table: dict[str, Any] = {}
    for key, value in values.items():
        parent, _, name = key.rpartition(".")
        (table.setdefault(parent, {}) if parent else table)[name] = value
    return table


def _split_assignments(card: ProcCard) -> tuple[list[Assignment], list[Assignment]]:
    """Return the `set` commands for the model, and the others, which are for the run card."""
    for_model, for_run = [], []
    for assignment in card.assignments:
        if assignment.name == "run_card":
            name, _, text = assignment.text.partition(" ")
            for_run += expand_shortcut(Assignment(name.lower(), text, assignment.location))
        elif not is_model_assignment(assignment, card.model):
            for_run += expand_shortcut(assignment)
        elif assignment.name in DEFAULTS:
            raise CardError(
                f"{assignment.location}: {assignment.name} is in both the run card and the model. Write "
                "`set run_card` or `set param_card` before it."
            )
        else:
            for_model.append(assignment)
    return for_model, for_run


def _count_final_legs(spec: ProcessSpec) -> int:
    """Return the number of legs after the decays. If a particle has several decays, the longest counts."""
    return sum(
        max((_count_final_legs(each) for each in spec.decays if set(each.beams[0]) & set(slot)), default=1)
        for slot in spec.outgoing
    )


def _has_massive_polarised_leg(spec: ProcessSpec, model: Model) -> bool:
    legs = zip(spec.beams + spec.outgoing, spec.polarisations, strict=True)
    polarised = (pdg for slot, helicities in legs if helicities for pdg in slot)
    return any(model.get_particle(pdg).massive for pdg in polarised) or any(
        _has_massive_polarised_leg(decay, model) for decay in spec.decays
    )


def _refuse_unsupported(run: RunCard, specs: Sequence[ProcessSpec], model: Model) -> None:
    for name, (disabled_values, reason) in _REFUSED_PARAMETERS.items():
        if run[name] not in disabled_values:
            raise CardError(f"{name} = {run[name][:60]!r} is not supported: it {reason}.")
    for spec in specs:
        initial = set(range(1, len(spec.beams) + 1))
        final = set(range(len(initial) + 1, len(initial) + _count_final_legs(spec) + 1))
        is_partonic_frame = set(run["me_frame"]) in ({1, 2}, initial, final)
        if not is_partonic_frame and _has_massive_polarised_leg(spec, model):
            raise CardError(
                f"me_frame = {list(run['me_frame'])} defines the polarisations in a frame that is not supported. "
                "Add --set me_frame=1,2 for the partonic centre-of-mass frame, which gives another sample."
            )


def _iter_replacement_notes(run: RunCard, assignments: Iterable[Assignment]) -> Iterator[str]:
    for name, replacement in _REPLACED_PARAMETERS.items():
        if run[name] != DEFAULTS[name]:
            yield f"{name} = {str(run[name])[:60]} is replaced: {replacement}."
    if run["use_syst"]:
        yield (
            'use_syst adds no weights here. For scale and PDF weights, set variations.scales = "nine" and '
            "variations.pdf = true."
        )
    for name, text, location in assignments:
        if not is_run_parameter(name):
            suggestion = format_suggestion(name[:60], DEFAULTS)
            yield f"{location}: the unknown parameter {name[:60]} = {text[:60]} has no effect.{suggestion}"


def _iter_unread_file_notes(proc_card: Path, read_paths: Mapping[str, Path | None]) -> Iterator[str]:
    prefix, is_gridpack_name, _ = proc_card.name.rpartition("proc_card")
    for suffix, advice in _GRIDPACK_FILES.items() if is_gridpack_name else ():
        if read_paths.get(suffix) is None and (proc_card.parent / (prefix + suffix)).is_file():
            yield f"{prefix}{suffix} lies beside the proc card, and is not read: {advice}."


def _compute_collision_energy(
    run: RunCard, spec: ProcessSpec, model: Model, values: Mapping[str, Any]
) -> float:
    """Return √s, or the mass of the decaying particle."""
    if len(spec.beams) == 2:
        return 2 * math.sqrt(run["ebeam1"] * run["ebeam2"])
    point = ModelPoint(model, {name: value for name, value in values.items() if isinstance(value, float)})
    return max(float(point.mass(pdg)) for pdg in spec.beams[0]) or math.inf


def _escape_unprintable(text: str) -> str:
    return text if text.isprintable() else text.encode("unicode_escape").decode()


def convert_cards(
    proc_card: Path,
    run_card: Path | None = None,
    param_card: Path | None = None,
    customize_card: Path | None = None,
    overrides: Iterable[str] = (),
) -> Conversion:
    """Return the card that means what MadGraph's cards do.

    Args:
        proc_card: the commands that define the process. Its `set` commands override the two cards.
        run_card: the run card, which replaces one that the launch block names.
        param_card: the SLHA card, which replaces one that the launch block names.
        customize_card: further commands, which follow the proc card's.
        overrides: assignments by MadGraph's names, such as "ickkw=0", which override everything else.

    Raises:
        CardError: a card is malformed, or has a setting that jaxdip cannot reproduce.
        ProcessError: a process line or a multiparticle is invalid.
        ModelError: the model or the param card cannot be loaded.
    """
    commands = read_proc_card(proc_card)
    if customize_card is not None:
        apply_commands(commands, customize_card)
    for override in overrides:
        if "=" not in override:
            raise CardError(f"--set needs NAME=VALUE, such as ickkw=0, not {override!r}.")
        apply_set_command(commands, override, "--set")
    run_card = run_card or commands.card_paths.get("run_card")
    param_card = param_card or commands.card_paths.get("param_card")
    model, specs = commands.model, [line.spec for line in commands.lines]
    beam_kind = classify_beams(specs)

    model_assignments, set_assignments = _split_assignments(commands)
    file_assignments, file_notes = ([], []) if run_card is None else read_run_card(run_card)
    assignments = file_assignments + set_assignments
    run = build_run_card(
        build_defaults(specs, model, run_card is not None),
        (each for each in assignments if each.name in DEFAULTS),
    )
    _refuse_unsupported(run, specs, model)

    lines, definitions = build_define_table(commands.lines, model)
    parameters, model_notes = convert_parameters(model, param_card, model_assignments, beam_kind == "hadron")
    beams, beam_notes = convert_beams(run, beam_kind)
    scales, scale_notes = convert_scales(run, beam_kind)
    cuts, cut_notes = convert_cuts(run, specs, _compute_collision_energy(run, specs[0], model, parameters))
    table = {
        "process": lines if len(lines) > 1 else lines[0],
        "define": definitions,
        "model": {"name": model.name} | ({"parameters": parameters} if parameters else {}),
        "beams": beams,
        "scales": scales,
        "cuts": _nest_keys(cuts),
    }
    read_paths = {
        "run_card.dat": run_card,
        "param_card.dat": param_card,
        "customizecards.dat": customize_card,
    }
    notes = [*beam_notes, *scale_notes, *cut_notes, *model_notes, *commands.notes, *file_notes]
    notes += [*_iter_replacement_notes(run, assignments), *_iter_unread_file_notes(proc_card, read_paths)]
    return Conversion(
        {name: section for name, section in table.items() if section},
        tuple(map(_escape_unprintable, notes)),
        run["nevents"],
        run["iseed"],
    )
