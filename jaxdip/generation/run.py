"""One run of a prepared generator: its stream of events, its statistics, and its consistency check."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Generator as Stream
from contextlib import closing
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxdip.errors import SamplingError
from jaxdip.formats.blocks.program import get_block_size
from jaxdip.formats.events import FUNCTION_COMMENT_PREFIX, Events, ProcessInfo, RunInfo
from jaxdip.formats.merge import HEAVY_TAIL_THRESHOLD
from jaxdip.generation import stream
from jaxdip.generation.event_builder import Records, create_event_builder
from jaxdip.generation.statistics import RunStatistics
from jaxdip.generation.variations import build_variation_table, build_variations
from jaxdip.generation.work_units import Planner
from jaxdip.integrands.signatures import compute_function_signatures
from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.slha import format_param_card
from jaxdip.reweighting.model_variations import ModelVariations
from jaxdip.training.calibration import Calibration
from jaxdip.training.generator import Generator, label_estimate
from jaxdip.version import __version__
from jaxdip.workers import get_process_index

_MAX_PULL = 6.0
_MIN_EVENTS_FOR_CHECK = 100  # with fewer, the run's estimate is too far from Gaussian
_WEIGHTED_MAXIMUM_FACTOR = 1e-30
# The electromagnetic coupling in terms of each parameter that UFO models conventionally have for it.
_ALPHA_QED_EXPRESSIONS = {"aEWM1": "1 / aEWM1", "aEW": "aEW", "ee": "ee**2 / (4 * cmath.pi)"}


def _compute_alpha_qed(point: ParameterPoint) -> float:
    """Return the model's electromagnetic coupling, or 0 if it has no parameter for it."""
    for name, expression in _ALPHA_QED_EXPRESSIONS.items():
        if name in point.model.externals or name in point.model.definitions:
            return float(point.evaluate_expression(expression).real)
    return 0.0


def _format_point(point: ParameterPoint) -> str:
    return format_param_card(point.model, {name: float(value) for name, value in point.values.items()})


def _disable_unweighting(calibration: Calibration) -> Calibration:
    """Shrink both maxima, so that every trial inside the cuts is an overweight and keeps its full weight."""
    weight_max = calibration.weight_max * _WEIGHTED_MAXIMUM_FACTOR
    x_max = calibration.x_max * _WEIGHTED_MAXIMUM_FACTOR
    return calibration._replace(
        weight_max=weight_max,
        x_max=x_max,
        unit_weight=weight_max * x_max * calibration.cut_efficiency,
        efficiency_stage1=calibration.cut_efficiency,
        efficiency_stage2=1.0,
    )


def _sum_processes(generator: Generator) -> tuple[ProcessInfo, ...]:
    """Return the cross section of each process number, in ascending order of the numbers."""
    members = defaultdict(list)
    for subprocess, calibration in zip(generator.config.subprocesses, generator.calibrations, strict=True):
        members[subprocess.process_id].append(
            (calibration.cross_section, calibration.error, len(subprocess.pdg))
        )
    columns = {number: zip(*rows, strict=True) for number, rows in sorted(members.items())}
    return tuple(
        ProcessInfo(number, math.fsum(values), math.hypot(*errors), max(leg_counts))
        for number, (values, errors, leg_counts) in columns.items()
    )


class Run:
    """`iter_chunks` yields the events, and `get_summary` describes those yielded so far.

    Attributes:
        info: what event files record before the first event.
        requested_count: the number of events to generate, which may be infinite.
    """

    def __init__(
        self,
        generator: Generator,
        requested_count: int | float,
        seed: int,
        worker_count: int,
        weighted: bool = False,
    ) -> None:
        self._generator, self._worker_count, self._weighted = generator, worker_count, weighted
        self.requested_count = requested_count
        self._calibrations = [
            _disable_unweighting(calibration) if weighted else calibration
            for calibration in generator.calibrations
        ]
        config, varied_parameters = generator.config, build_variations(generator.config)
        externals = [evaluator.external for evaluator in generator.evaluators]
        self._model_variations = ModelVariations(config, any(externals))
        comments = "".join(
            f"{FUNCTION_COMMENT_PREFIX}{fingerprint.name}\n"
            for fingerprint in generator.function_fingerprints
        )
        info = RunInfo(
            *config.beams,
            pdf_id=config.pdf.lhapdf_id if config.hadronic else 0,
            incoming=config.incoming,
            cross_section=generator.cross_section,
            error=generator.error,
            unit_weight=math.fsum(calibration.unit_weight for calibration in self._calibrations),
            alpha_qed=_compute_alpha_qed(config.model),
            card=config.card.to_toml() + comments,
            slha=_format_point(config.model) if config.card.model.name else "",
            processes=_sum_processes(generator),
            has_decay_chains=any(subprocess.production for subprocess in config.subprocesses),
            seed=seed,
            version=__version__,
            physics=generator.physics_fingerprint,
            generator=generator.identity,
            variations=tuple(variation for variation, _ in varied_parameters),
            # A generator in format 1 has no stored signatures.
            function_signatures=generator.function_signatures
            or compute_function_signatures(config, externals),
        )
        self._builder = create_event_builder(
            config, generator.evaluators, build_variation_table(varied_parameters), info.unit_weight
        )
        self._info_without_models = info
        self.info = replace(
            info, variations=info.variations + self._model_variations.describe_weights(info.pdf_id)
        )
        self._start_time, self._statistics = time.perf_counter(), RunStatistics()

    @property
    def event_count(self) -> int:
        """The number of events that `iter_chunks` has yielded."""
        return self._statistics.event_count

    def _iter_records(self, chunk_size: int, allow_short_chunks: bool) -> Stream[stream.Chunk]:
        evaluators = self._generator.evaluators
        return stream.iter_chunks(
            Planner(evaluators, self._calibrations, self.info.seed),
            stream.BlockGenerator(evaluators, self._builder, self.requested_count),
            self.requested_count,
            chunk_size,
            self._worker_count,
            allow_short_chunks=allow_short_chunks,
        )

    def _build_events(self, records: Records, common_masses: Any) -> Events:
        arrays = {name: value for name, value in records._asdict().items() if name not in ("time", "factors")}
        if records.masses is None:
            arrays["masses"] = common_masses
        return Events(info=self._info_without_models, **arrays)

    def iter_chunks(self) -> Stream[Events]:
        """Yield the events in chunks on the host, in an order that does not depend on the number of workers."""
        with closing(self._iter_records(get_block_size(), True)) as chunks:
            for records, count, blocks in chunks:
                records = jax.tree.map(lambda array, count=count: np.asarray(array)[:count], records)
                self._statistics.add_blocks(blocks)
                self._statistics.add_events(
                    records.weights / self.info.unit_weight, records.factors, records.time[-1]
                )
                events = self._build_events(records, self._builder.subprocesses.masses[0])
                yield self._model_variations.append_weights(events)

    def iter_device_batches(self, batch_size: int) -> Stream[Events]:
        """Yield the same events in batches on the device. They are not counted in the summary."""
        masses = jax.device_put(self._builder.subprocesses.masses[0])
        has_model_weights = self.info != self._info_without_models
        with closing(self._iter_records(batch_size, False)) as chunks:
            for chunk in chunks:
                events = self._build_events(chunk.records, masses)
                if has_model_weights:  # they are computed on the host
                    events = jax.device_put(self._model_variations.append_weights(jax.device_get(events)))
                yield events

    def _estimate_cross_section(self) -> tuple[float, float]:
        """Return the cross section and its error from this run's trials, independently of set-up's estimate."""
        total_maximum = math.fsum(
            calibration.weight_max * calibration.x_max
            for calibration in self._calibrations
            if calibration.unit_weight
        )
        weight_sum, squared_sum = self._statistics.weight_sums[:2].tolist()
        trial_count = self._statistics.compute_counts()["trials"]
        deviation = math.sqrt(max(squared_sum - weight_sum**2 / trial_count, 0))
        return total_maximum * weight_sum / trial_count, total_maximum * deviation / trial_count

    def check_cross_section(self) -> None:
        """Raise SamplingError if the run's cross section is more than 6 standard errors from set-up's."""
        (value, error), expected = self._estimate_cross_section(), self.info.cross_section
        # A short run may contain no rejection or overweight, and then underestimates its own error.
        error = max(error, abs(expected) * max(error / (abs(value) or 1), 5 / self.event_count))
        max_difference = _MAX_PULL * math.hypot(error, self.info.error)
        if self.event_count >= _MIN_EVENTS_FOR_CHECK and abs(value - expected) > max_difference:
            raise SamplingError(
                f"The run's own result, {value:.6g} ± {error:.2g}, contradicts set-up's, {expected:.6g} ± "
                f"{self.info.error:.2g}. Prepare the generator again, for more events."
            )

    def get_summary(self) -> dict[str, Any]:
        """Return the statistics that the trailer of an event file records."""
        info, counts, calibrations = (
            self.info,
            self._statistics.compute_counts(),
            self._generator.calibrations,
        )
        weight_sum, squared_sum, abs_sum, *overweight_sums = self._statistics.weight_sums.tolist()
        overweight_fractions = [0.0 if self._weighted else total / abs_sum for total in overweight_sums]
        x_max = np.average(
            [calibration.x_max for calibration in calibrations],
            weights=[calibration.unit_weight for calibration in calibrations],
        )
        return {
            **label_estimate(info.incoming, info.cross_section, info.error),
            **label_estimate(info.incoming, *self._estimate_cross_section(), prefix="run_"),
            "events": self.event_count,
            "effective_events": weight_sum**2 / squared_sum,
            "trials": counts["trials"],
            "exact_evaluations": counts["exact_evaluations"],
            "efficiency_stage1": counts["survivors"] / counts["passed"],
            "efficiency_stage2": self.event_count / counts["survivors"],
            "x_max": float(x_max),
            "overweight_share": overweight_fractions[0],
            "overweight_share_stage1": overweight_fractions[1],
            "overweight_share_stage2": overweight_fractions[2],
            "heavy_tail": overweight_fractions[0] > HEAVY_TAIL_THRESHOLD,
            "negative_fraction": max(0.0, (1 - weight_sum / abs_sum) / 2),
            "non_finite": counts["non_finite"],
            "sum_weights": weight_sum,
            "sum_squared_weights": squared_sum,
            "seed": info.seed,
            "process_index": get_process_index(),
        }

    def describe_settings_and_times(self) -> dict[str, Any]:
        """Return the summary's physics settings and wall times.

        They are not in the trailer, so that equal runs give identical files. The header has the resolved card.
        """
        return {
            **self._generator.describe_physics(),
            "setup_seconds": self._generator.setup_seconds,
            "generate_seconds": time.perf_counter() - self._start_time,
        }
