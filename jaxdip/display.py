"""HTML for notebooks and for the report. All text is escaped.

`Events` and `Generator` import this module, so it reads their attributes without importing them.
"""

import tomllib
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import numpy as np

_MAX_EVENT_ROWS, _MAX_SUBPROCESS_ROWS, _MAX_VARIATION_NAMES = 5, 10, 5


def _escape_text(text: str) -> str:
    """Escape `text` for HTML. Notebooks would typeset the text between two `$` of a process string as mathematics."""
    return escape(text).replace("$", "<span>$</span>")


def render_table(caption: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return an HTML table. An empty `header` gives no header row."""

    def render_row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{_escape_text(cell)}</{tag}>" for cell in cells) + "</tr>"

    head = f"<thead>{render_row('th', header)}</thead>" if header else ""
    body = "".join(render_row("td", row) for row in rows)
    return f"<table><caption>{_escape_text(caption)}</caption>{head}<tbody>{body}</tbody></table>"


def get_quantity_and_unit(incoming: int) -> tuple[str, str]:
    """Return the symbol and unit of a cross section (2 incoming legs) or of a decay width (1)."""
    return ("σ", "pb") if incoming == 2 else ("Γ", "GeV")


def format_estimate(incoming: int, value: float, error: float) -> str:
    """Return a cross section or a decay width with its symbol, error and unit."""
    symbol, unit = get_quantity_and_unit(incoming)
    return f"{symbol} = {value:.6g} ± {error:.2g} {unit}"


def _format_process(card: str) -> str:
    """Return the process lines of a run card's text, or "" if it has none. An event file may hold any text."""
    try:
        process = tomllib.loads(card).get("process", "")
    except tomllib.TOMLDecodeError:
        return ""
    return "; ".join(map(str, process)) if isinstance(process, list) else str(process)


def render_events(events: Any) -> str:
    """Return the properties and the first rows of an `Events`. Of device arrays, only those rows are copied."""
    info, first = events.info, events[:_MAX_EVENT_ROWS]
    names = [variation.name for variation in info.variations]
    if len(names) > _MAX_VARIATION_NAMES:
        names[_MAX_VARIATION_NAMES:] = [f"and {len(names) - _MAX_VARIATION_NAMES} more"]
    properties = {
        "process": _format_process(info.card),
        "events": f"{len(events):,}" + (", selected by a mask" if events.selection else ""),
        "effective events": f"{events.effective_events:,.0f}",
        "total": format_estimate(info.incoming, events.cross_section, events.error),
        "variation weights": ", ".join(names),
        "seed": str(info.seed),
    }

    def format_legs(pdg: np.ndarray) -> str:
        ids = [str(each) for each in pdg if each]
        return " ".join([*ids[: info.incoming], "→", *ids[info.incoming :]])

    columns = map(np.asarray, (first.pdg, first.weights, first.mu_r, first.mu_f))
    rows = [
        (str(index), format_legs(pdg), *(f"{value:.5g}" for value in values))
        for index, (pdg, *values) in enumerate(zip(*columns, strict=True))
    ]
    header = "index", "PDG ids", f"weight / {get_quantity_and_unit(info.incoming)[1]}", "μR / GeV", "μF / GeV"
    return render_table("Events", (), [row for row in properties.items() if row[1]]) + render_table(
        f"The first {len(rows)} of {len(events):,}", header, rows
    )


def render_subprocesses(generator: Any, max_rows: int | None = None) -> str:
    """Return a table of a `Generator`'s subprocesses, by descending |σ|, with their unweighting efficiencies."""
    symbol, unit = get_quantity_and_unit(generator.config.incoming)
    pairs = sorted(
        zip(generator.evaluators, generator.calibrations, strict=True),
        key=lambda pair: -abs(pair[1].cross_section),
    )
    rows = [
        (
            evaluator.amplitude.subprocess.name,
            f"{each.cross_section:.5g} ± {each.error:.2g}",
            f"{each.efficiency_stage1 / (each.cut_efficiency or 1):.2%}",
            *((f"{each.efficiency_stage2:.1%}", f"{each.x_max:.4g}") if evaluator.surrogate else ("–", "–")),
            "float32" if evaluator.use_float32 else "float64",
        )
        for evaluator, each in pairs[:max_rows]
    ]
    caption = (
        "Subprocesses" if len(rows) == len(pairs) else f"The {len(rows)} largest of {len(pairs)} subprocesses"
    )
    return render_table(
        f"{caption}. ε₁ and ε₂ are the efficiencies of the two unweighting stages, and x_max is the maximum of "
        "stage 2. Without a surrogate there is only stage 1.",
        ("subprocess", f"{symbol} / {unit}", "ε₁", "ε₂", "x_max", "precision of |M|²"),
        rows,
    )


def render_generator(generator: Any) -> str:
    """Return the settings and the largest subprocesses of a `Generator`."""
    settings = generator.describe_physics()

    def format_setting(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{key} = {format_setting(each)}" for key, each in value.items())
        if isinstance(value, list):
            return "[" + ", ".join(map(format_setting, value)) + "]"
        return "none" if value is None else str(value)

    rows = [(key, format_setting(value)) for key, value in settings.items() if value]
    rows.append(
        ("total", format_estimate(generator.config.incoming, generator.cross_section, generator.error))
    )
    return render_table("Generator", (), rows) + render_subprocesses(generator, _MAX_SUBPROCESS_ROWS)
