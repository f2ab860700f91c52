"""Training schedules: minibatch sampling, optimiser, learning rate, early stopping and checkpoint selection."""

from __future__ import annotations

import math

import numpy as np
import optax

from jaxdip.surrogate.soap import scale_by_soap
from jaxdip.surrogate.spec import Checkpoint

BATCH_SIZE = 512  # points in one optimiser step
BLOCK_STEPS = 8  # optimiser steps in one call of the compiled program
_PEAK_LEARNING_RATE = 0.015  # for up to 2,000 steps; longer runs use a lower one
_WEIGHT_DECAY_EPOCHS = (
    12  # the time constant of weight decay, which is thus stronger for a smaller training set
)


def resample_systematically(
    priorities: np.ndarray, sample_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return about `sample_count` indices in random order, each as often as its priority asks, up to rounding."""
    cumulative = np.cumsum(priorities, dtype=float)
    edges = np.floor(cumulative * (sample_count / cumulative[-1]) + rng.random()).astype(int)
    return rng.permutation(np.repeat(np.arange(len(edges), dtype=np.int32), np.diff(edges, prepend=0)))


class AnnealedSchedule:
    """The default: SOAP with a linear warm-up and decay, oversampling of underpredicted points, and selection by ε2."""

    optimiser = scale_by_soap()
    validation_fraction = 1 / 8
    max_validation_points = 12 * BATCH_SIZE * BLOCK_STEPS

    def __init__(self, steps: int, weights: np.ndarray) -> None:
        self.steps, self._priority = steps, np.sqrt(weights / weights.mean() + 0.01)
        self._peak_rate = _PEAK_LEARNING_RATE * min(1.0, (2000 / steps) ** 0.25)
        self.weight_decay = min(1.0, BATCH_SIZE / (_WEIGHT_DECAY_EPOCHS * len(weights) * self._peak_rate))

    def sample_indices(self, step: int, residuals: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the indices of the points to train on from `step` until the next checkpoint.

        `residuals` holds the latest ln(exact/surrogate) of each training point.
        """
        priority = self._priority
        if step >= self.steps / 2:  # earlier residuals are those of an untrained network
            priority = priority * (1 + 0.5 * np.clip(residuals / (residuals.std() + 1e-6), 0, 5.5) ** 2)
        sample_count = math.ceil(min(self.steps / 12, 2000) / BLOCK_STEPS) * BLOCK_STEPS * BATCH_SIZE
        return resample_systematically(priority, sample_count, rng)

    def get_learning_rates(self, step: np.ndarray) -> np.ndarray:
        return self._peak_rate * np.minimum((step + 1) / (8 + 0.03 * self.steps), 1) * (1 - step / self.steps)

    def get_score(self, checkpoint: Checkpoint) -> float:
        """Return the metric that checkpoint selection maximises."""
        return checkpoint.efficiency

    def should_stop(self, history: list[Checkpoint]) -> bool:
        return False


class PlateauSchedule:
    """The schedule of arXiv:2301.13562, section 2.1: Adam, rate reduction on a plateau, and early stopping.

    The paper does not state the reduction factor. The value here, 10, is the default of Keras, which the paper used.
    """

    optimiser = optax.scale_by_adam(eps=1e-7)
    validation_fraction = 1 / 5
    max_validation_points = 200_000
    weight_decay = 0.0

    def __init__(self, steps: int, weights: np.ndarray) -> None:
        self.steps, self._learning_rate = steps, 1e-3

    def sample_indices(self, step: int, residuals: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return one epoch: every training point once, in random order."""
        return rng.permutation(len(residuals))

    def get_learning_rates(self, step: np.ndarray) -> np.ndarray:
        return np.full(step.shape, self._learning_rate)

    def get_score(self, checkpoint: Checkpoint) -> float:
        """Return the metric that checkpoint selection maximises."""
        return -checkpoint.validation_loss

    def should_stop(self, history: list[Checkpoint]) -> bool:
        """Return True 60 epochs after the lowest validation loss, and reduce the learning rate 30 epochs after it."""
        epochs_since_best = int(np.argmin([checkpoint.validation_loss for checkpoint in reversed(history)]))
        if epochs_since_best == 30:
            self._learning_rate /= 10
        return epochs_since_best >= 60
