"""Print the summary of a command, as a table or as JSON."""

import json
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

# A row is printed if the summary has a value for every key of its template.
_RESULT_ROWS = {
    "cross section": "{cross_section_pb:.6g} ± {error_pb:.2g} pb",
    "width": "{width_gev:.6g} ± {error_gev:.2g} GeV",
    "cross section of this run": "{run_cross_section_pb:.6g} ± {run_error_pb:.2g} pb",
    "width of this run": "{run_width_gev:.6g} ± {run_error_gev:.2g} GeV",
    "subprocesses": "{subprocesses}, {surrogates} with a surrogate",
    "events": "{events:,} ({effective_events:,.0f} effective)",
    "trials": "{trials:,}, with {exact_evaluations:,} exact amplitudes",
    "points": "{training_points:,} for training, {test_points:,} for the test",
    "stage-1 efficiency": "{efficiency_stage1:.2%}",
    "stage-2 efficiency": "{efficiency_stage2:.1%}, at x_max = {x_max:.3g}",
    "gain factor": "{gain_factor:.3g}",
    "overweight share": "{overweight_share:.2%}",
    "seed": "{seed}",
    "set-up": "{setup_seconds:.1f} s",
    "generation": "{generate_seconds:.1f} s",
    "output": "{output}",
}


def _format_value(value: Any) -> str:
    """Format a card value as it would be written in TOML. The summary has None for an infinite limit."""
    if isinstance(value, list):
        return _format_value(value[0]) if len(value) == 1 else f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, str | bool):
        return value if isinstance(value, str) else str(value).lower()
    return "inf" if value is None else f"{value:.10g}"


def _label_first_row(label: str, texts: Iterable[str]) -> Iterator[tuple[str, str]]:
    return (("" if index else label, text) for index, text in enumerate(texts))


def _iter_model_rows(values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "model", values["model"]
    if values["param_card"] is not None:
        yield "parameter card", values["param_card"]
    yield from _label_first_row(
        "parameters",
        (f"{name} = {_format_value(value)}" for name, value in values["model_parameters"].items()),
    )
    yield from _label_first_row(
        "Yukawa couplings",
        (
            f"{name}: on, with a mass of {_format_value(mass)} GeV (the particle stays massless)"
            for name, mass in values["yukawa_masses_gev"].items()
        ),
    )
    yield "coupling orders", " ".join(values["coupling_orders"]) or "all"
    yield from _label_first_row("width warnings", values["width_warnings"])


def _iter_physics_rows(values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    beams, energy, scale = " ".join(values["beams"]), values["beam_energy_gev"], values["scale"]
    yield "process", values["process"]
    yield from _iter_model_rows(values)
    if energy is None:
        yield "beams", f"none ({beams} decays at rest)"
    elif isinstance(energy, list):
        yield (
            "beams",
            f"{beams}, {_format_value(energy)} GeV (√s = {_format_value(2 * math.sqrt(math.prod(energy)))} GeV)",
        )
    else:
        yield "beams", f"{beams}, {_format_value(energy)} GeV each (√s = {_format_value(2 * energy)} GeV)"
    if "beam_polarisation" in values:
        yield "polarisation", _format_value(values["beam_polarisation"])
    yield "PDF", "none" if values["pdf"] is None else f"{values['pdf']}, member {values['pdf_member']}"
    central_scale = scale if isinstance(scale, str) else f"{_format_value(scale)} GeV"
    factors = ", ".join(
        f"{key} = {_format_value(values[key])}"
        for key in ("mur", "muf", "mur_factor", "muf_factor")
        if key in values
    )
    yield "scale", f"{central_scale}, {factors}"
    cuts = [
        f"{name} = {_format_value(threshold)}" + (" (default)" if name in values["default_cuts"] else "")
        for name, threshold in values["cuts"].items()
    ]
    if "cut" in values["user_functions"]:
        cuts.append("user function")
    yield from _label_first_row("cuts", cuts or ["none"])
    if values["user_functions"]:
        yield "user functions", ", ".join(values["user_functions"])


def _iter_rows(values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if "beams" in values:
        yield from _iter_physics_rows(values)
    present = {key: value for key, value in values.items() if value is not None}
    for label, template in _RESULT_ROWS.items():
        try:
            yield label, template.format(**present)
        except KeyError:
            continue


def _escape_unprintable(text: str) -> str:
    """Escape the control characters and undecodable bytes that a file name can contain."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_summary(values: dict[str, Any], as_json: bool) -> None:
    """Print the summary `values` to stdout, and any warnings about the weights to stderr."""
    if values.get("heavy_tail"):
        print(
            "jaxdip: warning: the weights have a heavy tail. The sample is unbiased as long as its weights are used.",
            file=sys.stderr,
        )
    if values.get("non_finite"):
        print(f"jaxdip: warning: {values['non_finite']} weights were NaN or infinite.", file=sys.stderr)
    if as_json:
        print(json.dumps(values))
        return
    # Plain text has no markup and no line wrapping, so that names and paths appear exactly as the user wrote them.
    rows = list(_iter_rows(values))
    label_width = max((len(label) for label, _ in rows), default=0)
    print("\n".join(f" {label:<{label_width}}  {_escape_unprintable(text)}" for label, text in rows))
