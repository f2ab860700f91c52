"""Independent PRNG keys, one for each combination of seed, label and counters."""

import hashlib
import operator
import secrets
from typing import SupportsIndex

import jax
import numpy as np

from jaxdip.errors import CardError


def draw_seed() -> int:
    """Return a random seed from the operating system. It has 53 bits, which any JSON parser reads exactly."""
    return secrets.randbits(53)


def derive_key(seed: SupportsIndex, label: str, *counters: SupportsIndex) -> jax.Array:
    """Return a key that is independent of those with another `seed`, `label` or `counters`.

    The arguments are hashed, so consecutive seeds are uncorrelated and a seed may have any size. Changing a
    caller's `label` changes the events of every seeded run.
    """
    return wrap_key_data(derive_key_data(seed, label, *counters))


def wrap_key_data(key_data: np.ndarray | jax.Array) -> jax.Array:
    """Return the key of a result of `derive_key_data`."""
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")  # type: ignore[arg-type]


def derive_key_data(seed: SupportsIndex, label: str, *counters: SupportsIndex) -> np.ndarray:
    """Return the two words of `derive_key`, without a call to JAX."""
    if operator.index(seed) < 0:
        raise CardError(f"The seed must not be negative, but is {seed}.")
    message = " ".join(map(str, (seed, label, *counters)))
    return np.frombuffer(hashlib.blake2b(message.encode(), digest_size=8).digest(), "<u4")
