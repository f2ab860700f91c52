"""Helpers of the benchmarks: reference cards, CPU affinity, timers and Markdown tables."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax

import jaxdip

CARD_DIRECTORY = Path(__file__).resolve().parents[1] / "tests" / "data" / "cards"
# The subprocesses of arXiv:2301.13562.
PAPER_CARDS = ("uux_ttxgddx", "gg_emepggddx", "gg_ttxggg", "ug_ttxgggu", "gg_emepgggddx")
_JET_CUTS = {"jet_pt": 30.0, "jet_y": 5.0, "jet_dr": 0.4}
_Z_CUTS = _JET_CUTS | {"dilepton_mass": [66.0, 116.0]}
LARGE_CARDS: dict[str, dict[str, Any]] = {
    "pp_ttxjjjj": {"process": "p p > t t~ j j j j", "cuts": _JET_CUTS},
    "pp_emepjjjjj": {"process": "p p > e- e+ j j j j j", "cuts": _Z_CUTS},
    "gg_emepggggddx": {"process": "g g > e- e+ g g g g d d~", "cuts": _Z_CUTS},
}


def resolve_source(name: str) -> str | Path | dict[str, Any]:
    """Return the reference card or large card `name`, or `name` itself if there is no such card."""
    return card if (card := CARD_DIRECTORY / f"{name}.toml").is_file() else LARGE_CARDS.get(name, name)


def pin_process() -> int:
    """Restrict this process and its children to one core, and return its index. Call it before JAX starts."""
    core = min(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {core})
    return core


def measure_time[Result](
    function: Callable[[], Result], clock: Callable[[], float] = time.process_time
) -> tuple[Result, float]:
    """Return the result of `function`, and the seconds on `clock` until its arrays were ready."""
    start = clock()
    result = jax.block_until_ready(function())
    return result, clock() - start


def prepare_card(
    card: str, prepared: Path | None, event_count: float = 1e6, clock: Callable[[], float] = time.process_time
) -> tuple["jaxdip.Generator", str]:
    """Return the generator of `card`, stored under `prepared` if given, and its set-up time unless it was stored."""
    directory = prepared and prepared / card
    if directory and directory.is_dir():
        return jaxdip.prepare(directory), ""
    generator, seconds = measure_time(
        lambda: jaxdip.prepare(resolve_source(card), event_count, output=directory, seed=1), clock
    )
    return generator, f"{seconds:.0f}"


def measure_best_time(
    function: Callable[[], Any], repeat_count: int = 5, clock: Callable[[], float] = time.process_time
) -> float:
    """Return the shortest time of `repeat_count` calls of `function`, in seconds."""
    return min(measure_time(function, clock)[1] for _ in range(repeat_count))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a Markdown table, each row as soon as `rows` yields it."""
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("|", " | ".join(row), "|", flush=True)
