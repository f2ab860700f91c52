"""User-defined amplitudes."""

from collections.abc import Callable
from dataclasses import dataclass
from threading import Lock
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxdip.errors import SamplingError

_MAX_BATCH_SIZE = 1024
_CALL_LOCK = Lock()


@dataclass(frozen=True)
class ExternalAmplitude:
    """A batched function, momenta [n, legs, 4] → |M|² [n], in JAX or NumPy.

    It follows the conventions of `matrix_element`, at the model's α_s, and need not be thread-safe.

    Attributes:
        function: called with a float64 NumPy array whose length is a power of two.
        seconds: the approximate time for one point. A larger value reduces the number of training evaluations.
        order: for each of the function's legs, its index in the subprocess. `prepare` sets it.

    Example:
        >>> amplitude = jaxdip.ExternalAmplitude(lambda momenta: momenta[:, 0, 0] ** -2, seconds=1e-6)
        >>> amplitude.function(np.full((1, 4, 4), 10.0))
        array([0.01])
    """

    function: Callable[[Any], Any]
    seconds: float = 1e-3
    order: tuple[int, ...] | None = None

    def evaluate_batch(self, momenta: Float[np.ndarray, "legs 4 n"]) -> Float[np.ndarray, " n"]:
        """Return |M|² for momenta in the subprocess's leg order, or raise SamplingError for an invalid result."""
        points = momenta[list(self.order or range(len(momenta)))].transpose(2, 0, 1)
        values = [np.zeros(0)]
        while len(points):
            # Splitting into powers of two needs no padding, and gives a jitted function few shapes to compile.
            size = min(1 << len(points).bit_length() - 1, _MAX_BATCH_SIZE)
            batch, points = points[:size].copy(), points[size:]
            with _CALL_LOCK:
                result = np.asarray(self.function(batch))
            if result.shape != (size,) or result.dtype.kind not in "fiu":
                raise SamplingError(
                    f"An amplitude must map momenta {list(batch.shape)} to {size} real numbers, "
                    f"but returned {result.dtype} {list(result.shape)}."
                )
            values.append(result)
        return np.concatenate(values)
