"""The two stages of unweighting (arXiv:2301.13562, Algorithm 1), for both `unweight` and the event generator.

Stage 1 accepts a trial with probability |s| / w_max, where s is its weight from the surrogate. The survivors are
compacted into full batches, on which the caller evaluates the exact weight w. Stage 2 accepts a survivor with
probability |x| / x_max, where x = w / |s|. An event's weight is the product of the two stages' factors, and has the
sign of w. Without a surrogate s = w, so that x = ±1 and stage 2 only restores the sign.

Each kernel takes a key and a tuple of counters to fold into it. Folding inside the compiled kernel saves a dispatch.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxdip.errors import SamplingError
from jaxdip.unweighting.kernels import compact_batches, compute_acceptance_factors

type Counters = tuple[int | Array, ...]


class TrialBatch(NamedTuple):
    """The input of stage 1."""

    points: Any  # a pytree of arrays with the trials on the last axis, which is passed on to the survivors
    weights: Float[Any, " n"]  # s
    cut_mask: Any  # [n], non-zero where the trial passes the cuts
    key: PRNGKeyArray
    counters: Counters


class SurvivorBatch(NamedTuple):
    """The trials that stage 1 accepted, in their original order."""

    points: Any
    factors: Float[Any, " n"]  # max(1, |s| / w_max)
    # Up to and including each survivor: all trials, those that pass the cuts, and those with NaN or infinite s.
    running_counts: Int[Any, "3 n"]


@jax.jit
def accept_stage1(
    key: PRNGKeyArray, counters: Counters, weights: Float[Array, " n"], w_max: ArrayLike
) -> Float[Array, " n"]:
    """Return the stage-1 factors: 0 where a trial is rejected, and else max(1, |s| / w_max)."""
    return compute_acceptance_factors(
        functools.reduce(jax.random.fold_in, counters, key), jnp.abs(weights), w_max
    )


@jax.jit
def accept_stage2(
    key: PRNGKeyArray,
    counters: Counters,
    exact: Float[Array, " n"],
    estimate: Float[Array, " n"],
    x_max: ArrayLike,
) -> Float[Array, " n"]:
    """Return the stage-2 factors for x = exact / |estimate|: 0 where rejected, else sign(x) max(1, |x| / x_max)."""
    return compute_acceptance_factors(
        functools.reduce(jax.random.fold_in, counters, key), exact / jnp.abs(estimate), x_max
    )


@jax.jit
def _accumulate_counts(
    totals: Int[Array, "3 1"], cut_mask: Array, weights: Float[Array, " n"]
) -> tuple[Int[Array, "3 n"], Int[Array, "3 1"]]:
    """Return the running counts of a batch, starting from `totals`, and the new totals."""
    passed_counts = jnp.cumsum(cut_mask != 0, dtype=jnp.int32)
    non_finite_counts = jnp.cumsum(~jnp.isfinite(weights), dtype=jnp.int32)
    running_counts = totals + jnp.stack([jnp.arange(1, len(weights) + 1), passed_counts, non_finite_counts])
    return running_counts, running_counts[:, -1:]


class Stage1:
    """Stage 1 for one stream of trials.

    Args:
        w_max: The maximum of |s|.
        batch_size: The number of survivors in each output batch.
        max_rejections: Raise SamplingError after this many consecutive rejected trials. An endless stream needs
            this limit. It is off by default, as checking it waits for the device.

    Attributes:
        total_counts: The three counts of `SurvivorBatch.running_counts` for all trials so far, shape [3, 1].
    """

    def __init__(self, w_max: float | int, batch_size: int, max_rejections: int | None = None) -> None:
        self._w_max, self._batch_size, self._max_rejections = float(w_max), batch_size, max_rejections
        self.total_counts: Any = np.zeros((3, 1), int)

    def iter_survivors(self, batches: Iterable[TrialBatch]) -> Iterator[tuple[SurvivorBatch, int]]:
        """Yield (survivors, count). The count is `batch_size`, except for the last batch, which is padded."""
        return compact_batches(self._accept_batches(batches), self._batch_size)

    def _accept_batches(self, batches: Iterable[TrialBatch]) -> Iterator[tuple[SurvivorBatch, Array]]:
        rejection_count = 0
        for batch in batches:
            factors = accept_stage1(batch.key, batch.counters, batch.weights, self._w_max)
            counts, self.total_counts = _accumulate_counts(self.total_counts, batch.cut_mask, batch.weights)
            if self._max_rejections is not None:
                rejection_count = 0 if np.asarray(factors).any() else rejection_count + len(factors)
                if rejection_count >= self._max_rejections:
                    raise SamplingError(
                        f"Stage 1 rejected {rejection_count} consecutive trials with w_max = {self._w_max:g}. "
                        "Lower w_max, or train the sampler."
                    )
            yield SurvivorBatch(batch.points, factors, counts), factors
