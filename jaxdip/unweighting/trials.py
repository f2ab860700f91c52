"""Draw trials from any sampler, and compute their weights with a function written in JAX or NumPy."""

import functools
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxdip.errors import SamplingError

BATCH_SIZE = 4096

# The points [dim, n], their discrete index [n] and their density [n]. These are the fields of `sampling.sampler.Draw`,
# which belongs to a higher layer.
type Trials = tuple[Any, Any, Any]
# Maps trials to their weights f / density.
type WeightFunction = Callable[[Any], Any]


@functools.partial(jax.jit, static_argnames="n")
def draw_batch(sampler: Any, key: PRNGKeyArray, counter: int | Array, n: int) -> Any:
    """Return batch `counter` of the stream `key`, with n points. Samplers of equal shape share the compiled program."""
    return sampler.sample(jax.random.fold_in(key, counter), n)


def build_weight_function(function: Callable, *, indexed: bool) -> WeightFunction:
    """Return the map from trials to `function(points) / density`, where the points have shape [n, dim].

    If `indexed`, the call is `function(points, index)`. A function that JAX can trace is compiled. Any other receives
    NumPy copies of the arrays, which it may modify.
    """

    def compute_weights(trials: Trials, xp: ModuleType) -> Any:
        u, index, density = (xp.array(array) for array in trials)
        values = xp.asarray(function(u.T, index) if indexed else function(u.T))
        if values.shape != density.shape or xp.iscomplexobj(values):
            raise SamplingError(
                f"The function must map points {u.T.shape} to real values {density.shape}, "
                f"but returned {values.dtype} {values.shape}."
            )
        return values.astype(xp.float64) / density

    compiled = jax.jit(functools.partial(compute_weights, xp=jnp))
    is_traceable = True

    def dispatch_weights(trials: Trials) -> Any:
        nonlocal is_traceable
        if is_traceable:
            try:
                return compiled(tuple(trials))
            except (TypeError, IndexError, AttributeError, ValueError):
                # NumPy code raises any of these on a tracer. A real error is raised again by the NumPy call below.
                is_traceable = False
        return compute_weights(trials, np)

    return dispatch_weights


def validate_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int, or raise SamplingError unless it is a whole number (such as 1e6) >= `minimum`."""
    try:
        count = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    except TypeError:
        count = minimum - 1
    if count < minimum:
        raise SamplingError(f"`{name}` must be a whole number of at least {minimum}, but is {value!r}.")
    return count


def compute_finite_magnitudes(weights: Any) -> np.ndarray:
    """Return |weights| in float64 with NaN and infinity replaced by 0, since training cannot use those."""
    return np.nan_to_num(np.abs(np.asarray(weights, np.float64)), nan=0.0, posinf=0.0)
