"""`compare_methods`: the efficiencies and the speed of several samplers and surrogates on one process."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

from jaxdip.api.sources import Options, Source, ensure_generator, resolve_seed, validate_event_count
from jaxdip.display import get_quantity_and_unit, render_table
from jaxdip.errors import CardError
from jaxdip.generation.run import Run
from jaxdip.studies.report import measure_event_times, measure_gain_factor
from jaxdip.training.generator import Generator
from jaxdip.workers import get_worker_count, is_cpu_backend

_BASELINE_NAME = "baseline"


class MethodRow(NamedTuple):
    """The measurements of one method. `MethodComparison` defines them."""

    cross_section: float
    error: float
    efficiency_stage1: float
    efficiency_stage2: float
    x_max: float
    gain_factor: float
    events_per_second: float


@dataclass(frozen=True, repr=False)
class MethodComparison:
    """The result of `compare_methods`. It prints as a table, also in a notebook.

    Attributes:
        rows: a named tuple for each method, by name, with these fields:
            `cross_section` and `error`, from its own calibration;
            `efficiency_stage1` (ε1), the fraction of the trials inside the cuts that survive stage 1;
            `efficiency_stage2` (ε2), the fraction of the survivors that become events;
            `x_max`, the maximum of stage 2, averaged over the subprocesses;
            `gain_factor` (f_eff), the speed-up over one-stage unweighting with the same sampler;
            `events_per_second`, without compilation. On a CPU, the time is summed over the cores.
        generators: the prepared generator of each method, by name.

    Example:
        >>> print(jaxdip.MethodComparison({}, {}))
        method  σ / pb  ε1  ε2  x_max  f_eff  events / s
    """

    rows: dict[str, MethodRow]
    generators: dict[str, Generator]

    def _format_cells(self) -> Sequence[tuple[str, ...]]:
        incoming = next((each.config.incoming for each in self.generators.values()), 2)
        header = (
            "method",
            " / ".join(get_quantity_and_unit(incoming)),
            "ε1",
            "ε2",
            "x_max",
            "f_eff",
            "events / s",
        )
        return [header] + [
            (
                name,
                f"{row.cross_section:.5g} ± {row.error:.2g}",
                f"{row.efficiency_stage1:.2%}",
                f"{row.efficiency_stage2:.1%}",
                f"{row.x_max:.3g}",
                f"{row.gain_factor:.3g}",
                f"{row.events_per_second:,.0f}",
            )
            for name, row in self.rows.items()
        ]

    def __repr__(self) -> str:
        table = self._format_cells()
        name_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        return "\n".join(
            "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]) for name, *cells in table
        )

    def _repr_html_(self) -> str:
        header, *rows = self._format_cells()
        return render_table("Samplers and surrogates", header, rows)


def _measure_total_gain(generator: Generator) -> float:
    """Return f_eff of the whole process: that of each subprocess, weighted by its time in two-stage unweighting."""
    if all(evaluator.surrogate is None for evaluator in generator.evaluators):
        return 1.0
    pairs = [
        pair for pair in zip(generator.evaluators, generator.calibrations, strict=True) if pair[1].unit_weight
    ]
    times = [pair[1].unit_weight * sum(measure_event_times(*pair).values()) for pair in pairs]
    return sum(each * measure_gain_factor(*pair) for each, pair in zip(times, pairs, strict=True)) / sum(
        times
    )


def _measure_method(generator: Generator, event_count: int, seed: int, worker_count: int) -> MethodRow:
    """Generate the same events twice, and time the second run, which compiles nothing."""
    read_clock = time.process_time if is_cpu_backend() else time.perf_counter
    for _ in range(2):
        run, start_time = Run(generator, event_count, seed, worker_count), read_clock()
        for _chunk in run.iter_chunks():
            pass
        seconds = read_clock() - start_time
    run.check_cross_section()
    summary = run.get_summary()
    return MethodRow(
        generator.cross_section,
        generator.error,
        summary["efficiency_stage1"],
        summary["efficiency_stage2"],
        summary["x_max"],
        _measure_total_gain(generator),
        event_count / seconds,
    )


def compare_methods(
    source: Source,
    methods: Mapping[str, Mapping[str, Any] | Generator],
    n: int | float = 50_000,
    **options: Unpack[Options],
) -> MethodComparison:
    """Generate events with each of several samplers and surrogates, and with the source's own as "baseline".

    Args:
        source: a process string, a run card (a TOML file or a dictionary), or a prepared generator or its directory.
        methods: by name, either {"sampler": ..., "surrogate": ...} with one or both keywords of `prepare`, which
            replace the source's own, or a generator that was prepared for the same physics.
        n: the number of events on which each method is measured.
        **options: the keywords of `generate`.

    Returns:
        One table of the cross section, ε1, ε2, x_max, f_eff and events a second, and each method's generator.

    Raises:
        CardError: an entry of `methods` is invalid or is named "baseline", or its generator has other physics.
        JaxdipError: any error that `generate` raises.

    Example:
        >>> comparison = jaxdip.compare_methods("u u~ > e- e+", {}, 100, seed=1)
        >>> comparison.rows["baseline"].efficiency_stage2
        1.0
        >>> methods = {"constant": {"surrogate": lambda momenta: jnp.ones(momenta.shape[-1])}}
        >>> print(jaxdip.compare_methods("u u~ > e- e+", methods))  # doctest: +SKIP
    """
    options, event_count = resolve_seed(options), validate_event_count(n)
    if not isinstance(methods, Mapping) or _BASELINE_NAME in methods:
        raise CardError(f"`methods` must be a dictionary by name, in which no name is {_BASELINE_NAME!r}.")
    for name, method in methods.items():
        has_keywords = isinstance(method, Mapping) and method.keys() <= {"sampler", "surrogate"}
        if not (has_keywords or isinstance(method, Generator)):
            raise CardError(
                f'The method {name!r} must be a Generator, or a dictionary with the keys "sampler" or "surrogate".'
            )
    baseline = ensure_generator(source, options, event_count)
    shared: Any = {key: value for key, value in options.items() if key in ("seed", "threads", "progress")}
    generators = {_BASELINE_NAME: baseline}
    for name, method in methods.items():
        generators[name] = (
            method
            if isinstance(method, Generator)
            else ensure_generator(baseline, shared | dict(method), event_count)
        )
        if generators[name].physics_fingerprint != baseline.physics_fingerprint:
            raise CardError(
                f"The generator {name!r} was prepared for other physics settings than the source."
            )
    seed, worker_count = options["seed"] or 0, get_worker_count(options.get("threads"))
    rows = {name: _measure_method(each, event_count, seed, worker_count) for name, each in generators.items()}
    return MethodComparison(rows, generators)
