"""An interpreter for the commands of a proc card. It executes none of them."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from jaxdip.config.madgraph.multiparticles import (
    Multiparticles,
    ProcessLine,
    adapt_multiparticles,
    define_multiparticle,
    parse_line,
)
from jaxdip.config.madgraph.syntax import MAX_LINE_COUNT, Assignment, iter_lines, normalise_text
from jaxdip.errors import CardError, JaxdipError, format_suggestion
from jaxdip.models.loader import load_model
from jaxdip.models.model import Model
from jaxdip.models.restrictions import BUILTIN_RESTRICTIONS
from jaxdip.processes.subprocesses import MAX_PROCESS_LINES

_MAX_HYPHEN_COUNT = 255  # the length of the longest file name
_COMMANDS = ("import", "define", "generate", "add", "set", "output", "launch")
_INERT_COMMANDS = ("check", "convert", "display", "done", "help", "history", "install", "open", "save", "0")
_LAUNCH_SWITCHES = (
    "shower",
    "detector",
    "analysis",
    "reweight",
    "pythia",
    "pythia8",
    "pgs",
    "delphes",
    "rivet",
)
_OFF = ("off", "false", "none")
_NLO_SWITCH = re.compile(r"(order ?=? ?nlo|fixed_order ?=? ?on)")
# Options of the MadGraph program that cannot change a leading-order sample.
_INERT_OPTION = re.compile(
    r"""group_subprocesses|loop_\w+|max_\w+_for_channel|low_mem_\w+|nlo_mixed_expansion|stdout_level|auto_\w*update
    |auto_convert_model|automatic_html_opening|run_mode|nb_core|notification_center|cluster_\w+|timeout|olp
    |\w+_path|\w+_compiler\w*|web_browser|eps_viewer|text_editor|lhapdf\w*|fastjet|emela|golem|samurai|ninja|collier
    |pineappl|applgrid|amcfast|pjfry|output_dependencies|crash_on_error|acknowledged_v3\.1_syntax
    |include_lepton_initiated_processes""",
    re.VERBOSE,
)
# For each option: the spellings of its default, and what replaces any other value.
_REPLACED_OPTIONS = {
    "gauge": (("unitary",), "amplitudes are in unitary gauge"),
    "complex_mass_scheme": (("false", "f"), "the widths are fixed, and the couplings use real masses"),
    "zerowidth_tchannel": (("true", "t"), "jaxdip's width scheme decides which propagators have a width"),
}
# For each option: the spellings of its default, and how to proceed from any other value.
_REFUSED_OPTIONS = {
    "ignore_six_quark_processes": (("false", "f"), "Remove the line to keep every subprocess."),
    "default_unset_couplings": (("99",), "Write each coupling order in the process lines."),
}
_MADSPIN_MESSAGE = (
    "MadSpin is not supported. Write its decays in the process, as in 'p p > t t~, t > b l+ vl, t~ > b~ j j', "
    "which keeps the spin correlations."
)


@dataclass
class ProcCard:
    """The state after the commands of a proc card.

    Attributes:
        model: the model, whose name is valid from any directory.
        multiparticles: the multiparticles in effect.
        lines: the process lines.
        assignments: the `set` commands for the run card and the param card. A name is the first word after `set`.
        card_paths: the paths that a launch block gives for "run_card" and "param_card".
        notes: a message for each command that is replaced or skipped.
        completed: which of "output" and "launch" the process lines have passed.
    """

    model: Model
    multiparticles: Multiparticles
    lines: list[ProcessLine] = field(default_factory=list)
    assignments: list[Assignment] = field(default_factory=list)
    card_paths: dict[str, Path] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    completed: set[str] = field(default_factory=set)


def _iter_commands(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the location and the text of each command. A backslash continues a line, and ";" separates commands."""
    start, pending, command_count = "", "", 0
    for location, line in [*iter_lines(path), ("", "")]:
        start, pending = start or location, pending + line
        if pending.endswith("\\"):
            pending = pending[:-1] + " " * (pending[-2:-1] != " ")
            continue
        commands = [pending] if pending.startswith("!") else pending.split(";")
        for command in filter(None, map(str.strip, commands)):
            if (command_count := command_count + 1) > MAX_LINE_COUNT:
                raise CardError(f"{path} has more than {MAX_LINE_COUNT} commands.")
            yield start, command
        start, pending = "", ""


def _resolve_model_name(name: str, directory: Path) -> str:
    """Return a built-in model's name in lower case, the absolute path of a model's directory, or else `name`."""
    base, _, restriction = name.lower().partition("-")
    if (restriction or "default") in BUILTIN_RESTRICTIONS.get(base, ()):
        return name.lower()
    for path in ((root / name).absolute() for root in (directory, Path())):
        parts = path.name.split("-")  # the name may end in a restriction
        stems = ("-".join(parts[:count]) for count in range(1, len(parts[:_MAX_HYPHEN_COUNT]) + 1))
        if any(map(os.path.isfile, (path.parent / stem / "particles.py" for stem in stems))):
            return str(path)
    return name


def _discard_lines(card: ProcCard, location: str) -> None:
    if card.lines and card.completed:
        raise CardError("A second process starts here. Put each sample in a proc card of its own.")
    if card.lines:
        card.notes.append(f"{location}: as in MadGraph, this command discards the earlier process lines.")
    card.lines, card.completed = [], set()


def _import_model(card: ProcCard, arguments: list[str], directory: Path, location: str) -> None:
    # The model's own particle names are always accepted, so options such as -modelname change nothing.
    match [word for word in arguments if not word.startswith("-")]:
        case [kind, name] if kind.lower() == "model":
            pass
        case [name] if name.lower() != "model":
            pass
        case _:
            raise CardError("Only `import model NAME`, with a built-in or UFO model, is supported.")
    _discard_lines(card, location)
    card.model = load_model(_resolve_model_name(name.strip("'\""), directory))
    card.multiparticles = adapt_multiparticles(card.multiparticles, card.model)


def _add_process(card: ProcCard, arguments: list[str]) -> None:
    if "--diagram_filter" in map(str.lower, arguments):
        raise CardError("--diagram_filter runs Python code, and is not supported. Use /, $, $$ or > X >.")
    if card.completed:
        raise CardError("A process line follows `output`. Put each sample in a proc card of its own.")
    if len(card.lines) >= MAX_PROCESS_LINES:
        raise CardError(f"A process has at most {MAX_PROCESS_LINES} lines.")
    text = " ".join(word for word in arguments if not word.startswith("--")).rstrip(", ")
    if "[" in text:
        raise CardError(
            f"{text[:200]!r} is an NLO or loop-induced process, and jaxdip has only tree amplitudes. Remove the "
            "brackets, such as [QCD], for the leading order. The model heft has the Higgs boson's coupling to gluons."
        )
    if "," not in text:  # without a decay chain, orders and filters may follow the tag
        text = re.sub(r"(@ ?[0-9]+) (.+)", r"\2 \1", text)
    card.lines.append(parse_line(text, card.multiparticles, card.model))


def apply_set_command(card: ProcCard, arguments: str, location: str) -> None:
    """Apply the text after `set`: an option of the program, or a value of the run card or the param card."""
    name, _, text = " ".join(arguments.replace("=", " ").split()).partition(" ")
    name, value = name.lower(), normalise_text(text.removesuffix("--no_save"))
    if name in _REFUSED_OPTIONS:
        defaults, advice = _REFUSED_OPTIONS[name]
        if value not in defaults:
            raise CardError(f"{name} = {text[:60]} changes the sample, and is not supported. {advice}")
    elif name in _REPLACED_OPTIONS:
        defaults, replacement = _REPLACED_OPTIONS[name]
        if value not in defaults:
            card.notes.append(f"{name} = {text[:60]} is replaced: {replacement}.")
    elif name in ("madspin_card", "spinmode"):
        raise CardError(_MADSPIN_MESSAGE)
    elif not _INERT_OPTION.fullmatch(name):
        card.assignments.append(Assignment(name, text, location))


def _apply_launch_line(card: ProcCard, command: str, directory: Path, location: str) -> None:
    """Apply a switch such as "shower=Pythia8", or the path of a card."""
    name, _, value = " ".join(command.lower().replace("=", " ").split()).partition(" ")
    file_name = "" if value else Path(name).name
    if name in (*_LAUNCH_SWITCHES, "madspin") and value in _OFF:
        return
    if name in ("madspin", "decay") or "madspin" in file_name:
        raise CardError(_MADSPIN_MESSAGE)
    if name == "compute_widths":
        raise CardError("Write compute_widths as one line for each particle, such as `set width 6 auto`.")
    if _NLO_SWITCH.fullmatch(command.lower()):
        raise CardError("NLO runs are not supported. Remove the line for the leading order.")
    kind = next((kind for kind in ("run_card", "param_card") if kind in file_name), None)
    if kind:
        card.card_paths[kind] = directory / command
    elif name.isdecimal() and "launch" in card.completed:
        raise CardError(
            f"The meaning of the menu entry {name[:20]} depends on MadGraph's installation. Remove it, or name the "
            "switch, as in shower=Pythia8."
        )
    elif name in _LAUNCH_SWITCHES or re.search(
        r"(pythia|delphes|pgs|analysis|rivet|reweight).*card", file_name
    ):
        card.notes.append(f"{command[:80]!r} is skipped: it acts on the events after their generation.")
    else:
        advice = " The name of a card's file must contain run_card or param_card." * ("." in file_name)
        raise CardError(f"Unknown command {command[:80]!r}.{advice or format_suggestion(name, _COMMANDS)}")


def _apply_command(card: ProcCard, command: str, directory: Path, location: str) -> None:
    typed_name, *arguments = command.split()
    match name := typed_name.lower():
        case "import":
            _import_model(card, arguments, directory, location)
        case "define":
            label, _, members = " ".join(" ".join(arguments).replace("=", " ", 1).split()).partition(" ")
            card.multiparticles = define_multiparticle(card.multiparticles, card.model, label, members)
        case "generate":
            _discard_lines(card, location)
            _add_process(card, arguments)
        case "add":
            if [word.lower() for word in arguments[:1]] != ["process"]:
                raise CardError("Only `add process` is supported. To combine models, import the merged UFO.")
            _add_process(card, arguments[1:])
        case "set":
            apply_set_command(card, " ".join(arguments), location)
        case "launch" if name in card.completed:
            raise CardError("A second run starts here. Put each run in a proc card of its own.")
        case "output" | "launch":
            card.completed.add(name)
        case _ if name == "shell" or name.startswith("!"):
            card.notes.append(f"{location}: the shell command {command[:80]!r} is not run.")
        case _ if name not in _INERT_COMMANDS:
            _apply_launch_line(card, command, directory, location)


def apply_commands(card: ProcCard, path: Path) -> None:
    """Update `card` with the commands of a file. An error names the line."""
    for location, command in _iter_commands(path):
        if command.lower() in ("quit", "exit"):
            return
        try:
            _apply_command(card, command, path.parent, location)
        except JaxdipError as error:
            raise type(error)(f"{location}: {error}") from None


def read_proc_card(path: Path) -> ProcCard:
    """Return the state after a proc card. As in MadGraph, the model is sm until another is imported."""
    model = load_model("sm")
    card = ProcCard(model, adapt_multiparticles({}, model))
    apply_commands(card, path)
    if not card.lines:
        raise CardError(f"{path} has no process. A proc card needs a line such as `generate p p > t t~`.")
    return card
