"""Fitting a surrogate to another generator's momenta and |M|², and estimating that generator's speed-up."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxdip.errors import CardError, FileError
from jaxdip.formats.training import TrainingData, read_training_data, validate_training_data
from jaxdip.models.standard_model import ParameterValues, build_point
from jaxdip.processes.subprocesses import Subprocess, parse_subprocess
from jaxdip.random_keys import derive_key, draw_seed
from jaxdip.surrogate.safety_margin import estimate_stage2_efficiency
from jaxdip.surrogate.spec import Checkpoint
from jaxdip.surrogate.surrogate import NeuralSurrogate
from jaxdip.surrogate.training import evaluate_surrogate, train_surrogate
from jaxdip.unweighting.maxima import WeightStatistics, compute_gain_factor
from jaxdip.unweighting.random_numbers import create_numpy_rng

_MIN_POINTS = 100  # in each of the training and test sets
_TEST_FRACTION = 0.25


@dataclass(frozen=True)
class Fit:
    """A fitted surrogate, with its metrics on test points that were used in neither training nor selection.

    Attributes:
        subprocess: The subprocess whose |M|² was learned.
        surrogate: A function from momenta [legs, 4, n] to the predicted |M|² [n].
        history: The checkpoints of the selected training run.
        seed: The seed that reproduces the fit.
        training_points: The number of points for training and validation.
        test_points: The number of test points.
        x_max: The reduced maximum of x = exact / surrogate.
        points_above_x_max: The number of test points with x > x_max. A reliable x_max needs tens of them.
        efficiency_stage2: ε2 = ⟨x⟩ / x_max.
        efficiency_full: ⟨w⟩ / w_max with the exact |M|², or None if the data has no weights.
        efficiency_stage1: ⟨w⟩ / w_max with the surrogate, or None if the data has no weights.
    """

    subprocess: Subprocess
    surrogate: NeuralSurrogate
    history: list[Checkpoint]
    seed: int
    training_points: int
    test_points: int
    x_max: float
    points_above_x_max: int
    efficiency_stage2: float
    efficiency_full: float | None
    efficiency_stage1: float | None

    def gain_factor(
        self,
        *,
        t_exact: float | int,
        t_phase_space: float | int,
        t_surrogate: float | int,
        efficiency: float | int | None = None,
    ) -> float:
        """Estimate the speed-up of two-stage over one-stage unweighting.

        Args:
            t_exact: The time for one exact |M|². The three times may have any common unit.
            t_phase_space: The time for one phase-space point.
            t_surrogate: The time for one surrogate prediction.
            efficiency: The generator's one-stage unweighting efficiency. It replaces `efficiency_full` and
                `efficiency_stage1`, and is required if the data has no weights.

        Returns:
            The effective gain factor f_eff (arXiv:2301.13562, equation 13).

        Raises:
            CardError: A time or `efficiency` is out of range, or a required `efficiency` is missing.
        """
        efficiency_full, efficiency_stage1 = (
            (self.efficiency_full, self.efficiency_stage1) if efficiency is None else (efficiency,) * 2
        )
        if efficiency_full is None or efficiency_stage1 is None:
            raise CardError("The data has no weights, so f_eff needs the generator's unweighting efficiency.")
        if efficiency is not None and not 0 < efficiency <= 1:
            raise CardError(f"The unweighting efficiency must be in (0, 1], but is {efficiency}.")
        if not (0 < t_exact < math.inf and 0 <= t_phase_space < math.inf and 0 <= t_surrogate < math.inf):
            raise CardError(
                "The times must be finite and not negative, and t_exact must be positive, but "
                f"{t_exact=}, {t_phase_space=} and {t_surrogate=}."
            )
        return compute_gain_factor(
            t_exact=float(t_exact),
            t_phase_space=float(t_phase_space),
            t_surrogate=float(t_surrogate),
            efficiency_full=float(efficiency_full),
            efficiency_stage1=float(efficiency_stage1),
            efficiency_stage2=self.efficiency_stage2,
        )


def fit_surrogate(
    process: str | Subprocess,
    data: str | Path | TrainingData,
    *,
    steps: int = 20_000,
    kind: str = "default",
    replicas: int = 1,
    model: ParameterValues = None,
    seed: int | None = None,
) -> Fit:
    """Train on three quarters of `data`, and test on the remainder.

    `data` is a file or arrays in the format of `jaxdip.formats.training`. The options are those of `train_surrogate`.
    Where `m2` is negative, the surrogate learns its absolute value.
    """
    subprocess = parse_subprocess(process) if isinstance(process, str) else process
    model = build_point(subprocess.model, model)
    seed = draw_seed() if seed is None else seed
    momenta, m2, signed_weights, *_ = validate_training_data(
        read_training_data(data) if isinstance(data, str | Path) else data, subprocess, model
    )
    m2 = np.abs(m2)
    weights = np.ones(len(m2)) if signed_weights is None else np.abs(signed_weights)
    usable_indices = np.flatnonzero((m2 > 0) & (weights > 0))
    shuffled = create_numpy_rng(derive_key(seed, "fit split")).permutation(usable_indices)
    test_indices, training_indices = np.split(shuffled, [round(_TEST_FRACTION * len(shuffled))])
    if min(len(test_indices), len(training_indices)) < _MIN_POINTS:
        raise FileError(
            f"There are {len(training_indices)} training and {len(test_indices)} test points with non-zero m2 and "
            f"weight, but each set needs {_MIN_POINTS}."
        )
    surrogate, history = train_surrogate(
        subprocess,
        model,
        momenta[training_indices].transpose(1, 2, 0),
        m2[training_indices],
        weights[training_indices],
        derive_key(seed, "fit"),
        steps=steps,
        kind=kind,
        replicas=replicas,
    )
    x = m2[test_indices] / evaluate_surrogate(surrogate, momenta[test_indices].transpose(1, 2, 0))
    test_weights = weights[test_indices]
    x_max, efficiency_stage2 = estimate_stage2_efficiency(x, test_weights)
    has_weights = signed_weights is not None
    return Fit(
        subprocess=subprocess,
        surrogate=surrogate,
        history=history,
        seed=seed,
        training_points=len(training_indices),
        test_points=len(test_indices),
        x_max=x_max,
        points_above_x_max=int(np.sum(x > x_max)),
        efficiency_stage2=efficiency_stage2,
        efficiency_full=WeightStatistics().add_batch(test_weights).efficiency if has_weights else None,
        efficiency_stage1=WeightStatistics().add_batch(test_weights / x).efficiency if has_weights else None,
    )
