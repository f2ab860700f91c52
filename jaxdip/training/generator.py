"""The result of set-up: a generator that is ready to produce events."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, field
from typing import Any

from jaxdip.config.description import describe_config
from jaxdip.config.run_config import RunConfig
from jaxdip.config.user_functions import FunctionFingerprint, match_subprocesses
from jaxdip.display import render_generator
from jaxdip.errors import CardError
from jaxdip.formats.training import TrainingData
from jaxdip.integrands.evaluator import SubprocessEvaluator
from jaxdip.integrands.subprocess_integrand import SubprocessIntegrand
from jaxdip.training.calibration import Calibration


def label_estimate(incoming: int, value: float, error: float, prefix: str = "") -> dict[str, float]:
    """Return the summary entries of a cross section (2 incoming legs) or a decay width (1)."""
    value_key, error_key = ("cross_section_pb", "error_pb") if incoming == 2 else ("width_gev", "error_gev")
    return {prefix + value_key: value, prefix + error_key: error}


def _format_calibration(calibration: Calibration) -> str:
    """Return the text that `Generator.identity` hashes. Event files hold that hash, so the text must never change."""
    values = {
        "cross_section": calibration.cross_section,
        "error": calibration.error,
        "weight_max": calibration.weight_max,
        "x_max": calibration.x_max,
        "accepted": calibration.unit_weight,
        "efficiency_stage1": calibration.efficiency_stage1,
        "efficiency_stage2": calibration.efficiency_stage2,
        "efficiency_full": calibration.efficiency_full,
        "passing": calibration.cut_efficiency,
        "trials": calibration.trials,
        "non_finite": calibration.non_finite,
    }
    return "Calibration(" + ", ".join(f"{key}={value!r}" for key, value in values.items()) + ")"


@dataclass(frozen=True, repr=False)
class Generator:
    """A prepared generator: trained samplers and surrogates, their unweighting maxima, and the cross section.

    `prepare` creates it. Pass it to `generate` as the source, any number of times.

    Attributes:
        cross_section: in pb; for a decay, the width in GeV.
        error: the standard error of `cross_section`.
        config: the resolved run card, with its subprocesses, PDF and the user's cut and scale.
        evaluators: the sampler, surrogate and amplitude of each subprocess.
        calibrations: the cross section, maxima and efficiencies of each subprocess.
        function_fingerprints: values of the user's functions, with which a stored generator verifies them.
        seed: the seed of the set-up.
        training_histories: the checkpoints of each surrogate's training.
        setup_seconds: the wall time of the set-up, or of loading a stored generator.
        training_point_counts: the size of each surrogate's training set, or 0. It is not stored with the generator.
        function_signatures: one number for each user function, which event files record for `merge`.

    Example:
        >>> generator = jaxdip.prepare("u u~ > e- e+", 100, seed=1)
        >>> generator.error < 0.0025 * generator.cross_section
        True
    """

    config: RunConfig
    evaluators: tuple[SubprocessEvaluator, ...]
    calibrations: tuple[Calibration, ...]
    function_fingerprints: tuple[FunctionFingerprint, ...]
    seed: int
    training_histories: tuple[tuple[Any, ...], ...]
    setup_seconds: float = 0.0
    training_point_counts: tuple[int, ...] = field(default=(), compare=False)
    function_signatures: dict[str, float] = field(default_factory=dict)

    @property
    def cross_section(self) -> float:
        """The cross section in pb; for a decay, the width in GeV."""
        return math.fsum(calibration.cross_section for calibration in self.calibrations)

    @property
    def error(self) -> float:
        """The standard error of `cross_section`."""
        return math.hypot(*(calibration.error for calibration in self.calibrations))

    @property
    def physics_fingerprint(self) -> str:
        """A hash of the physics settings and the names of the user's functions. `merge` requires equal values."""
        return self.config.compute_fingerprint(
            *(fingerprint.name for fingerprint in self.function_fingerprints)
        )

    @property
    def identity(self) -> str:
        """A hash of the set-up. The errors of `cross_section` are fully correlated between equal identities."""
        entries = ", ".join(map(_format_calibration, self.calibrations))
        trailing_comma = "," if len(self.calibrations) == 1 else ""
        return hashlib.sha256(
            f"('{self.physics_fingerprint}', ({entries}{trailing_comma}))".encode()
        ).hexdigest()[:16]

    def get_integrand(self, subprocess: str | None = None) -> SubprocessIntegrand:
        """Return one subprocess's integrand, with its trained sampler and surrogate as baselines.

        Args:
            subprocess: its name, such as "u g > e- e+ u". It is required if there are several.

        Returns:
            The integrand, which also samples training data.

        Raises:
            CardError: `subprocess` does not name exactly one subprocess.

        Example:
            >>> integrand = jaxdip.prepare("u u~ > e- e+", 100, seed=1).get_integrand()
            >>> integrand.name, isinstance(integrand.sampler, jaxdip.Sampler)
            ('u u~ > e- e+', True)
        """
        groups = self.config.subprocesses
        indices = list(range(len(groups)) if subprocess is None else match_subprocesses(subprocess, groups))
        if len(indices) > 1:
            names = ", ".join(repr(groups[index].name) for index in indices)
            raise CardError(f"`subprocess` must name exactly one of {names}.")
        return SubprocessIntegrand(self.evaluators[indices[0]])

    def describe_physics(self) -> dict[str, Any]:
        """Return the part of `summary` that states the physics settings.

        Returns:
            The process, beams, PDF, scales, active cuts and names of the user's functions, as JSON values.

        Example:
            >>> jaxdip.prepare("u u~ > e- e+", 100, seed=1).describe_physics()["cuts"]
            {'dilepton_mass': [66.0, None]}
        """
        return describe_config(self.config) | {
            "user_functions": [fingerprint.name for fingerprint in self.function_fingerprints]
        }

    def summary(self) -> dict[str, Any]:
        """Return what `jaxdip prepare --json` prints.

        Returns:
            The physics settings, the cross section and statistics of the set-up. docs/reference/commands.md lists
            the keys.

        Example:
            >>> summary = jaxdip.prepare("u u~ > e- e+", 100, seed=1).summary()
            >>> summary["beams"], summary["beam_energy_gev"], summary["subprocesses"]
            (['p', 'p'], 6500.0, 1)
        """
        return {
            **self.describe_physics(),
            **label_estimate(self.config.incoming, self.cross_section, self.error),
            "subprocesses": len(self.evaluators),
            "surrogates": sum(evaluator.surrogate is not None for evaluator in self.evaluators),
            "non_finite": sum(calibration.non_finite for calibration in self.calibrations),
            "seed": self.seed,
            "setup_seconds": self.setup_seconds,
        }

    def __repr__(self) -> str:
        unit = "pb" if self.config.incoming == 2 else "GeV"
        return f"Generator({self.config.card.process!r}, {self.cross_section:.6g} ± {self.error:.2g} {unit})"

    def _repr_html_(self) -> str:
        return render_generator(self)


def select_training_set(generator: Generator, point_count: int | None = None) -> TrainingData:
    """Return `point_count` training points of the subprocess with the largest cross section.

    By default, the subprocess is the largest whose surrogate set-up trained, and the count that of its training set.
    """
    point_counts = {index: count for index, count in enumerate(generator.training_point_counts) if count}
    if point_count:
        point_counts = dict.fromkeys(range(len(generator.evaluators)), point_count)
    if not point_counts:
        raise CardError(
            "This set-up trained no surrogate, so it has no training set. Give a number of training points, or set "
            'surrogate.model="default".'
        )
    largest = max(point_counts, key=lambda index: abs(generator.calibrations[index].cross_section))
    integrand = SubprocessIntegrand(generator.evaluators[largest])
    return integrand.sample_training_data(point_counts[largest], seed=generator.seed)
