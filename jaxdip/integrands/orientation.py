"""Randomise what the phase-space maps fix by symmetry: the azimuth, the order of identical particles, and the beams."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxdip.processes.subprocesses import Subprocess
from jaxdip.tape.ir import hash_uint64


def find_identical_legs(subprocess: Subprocess) -> Int[np.ndarray, " legs"]:
    """Return, for each final leg, the index of the first identical final leg. An incoming leg has its own index."""
    return np.array(subprocess.identical_leg_ids)


def orient_event(
    momenta: Float[Array, "legs 4 n"],
    uniform: Float[Array, " n"],
    identical_leg_ids: Int[Array | np.ndarray, "legs #n"],
    mirrored: Bool[Array | np.ndarray, " #n"],
) -> tuple[Float[Array, "legs 4 n"], Int[Array, "legs n"]]:
    """Return the oriented momenta, and the index of the input leg that each output leg came from.

    Args:
        momenta: in the leg order of the amplitude.
        uniform: random numbers in (0, 1). They give the azimuth, and hashes of their bits give the discrete choices.
        identical_leg_ids: legs with equal ids are permuted at random.
        mirrored: where true, the beams are exchanged with probability 1/2.
    """
    legs = jnp.arange(len(momenta), dtype=jnp.int32)[:, None]
    bits = jax.lax.bitcast_convert_type(uniform, jnp.uint64)[None]
    sort_keys = hash_uint64(hash_uint64(bits) + legs.astype(jnp.uint64))
    sort_keys = jax.lax.optimization_barrier(sort_keys)
    # Explicit sums over the legs are faster than XLA's reductions.
    identical = identical_leg_ids[:, None] == identical_leg_ids[None]
    others = range(len(momenta))
    original_rank = sum((identical[k] & (legs > k)).astype(jnp.int32) for k in others)
    random_rank = jax.lax.optimization_barrier(
        sum((identical[k] & (sort_keys > sort_keys[k][None])).astype(jnp.int32) for k in others)
    )
    source = sum(
        k * (identical[k] & (original_rank == random_rank[k][None])).astype(jnp.int32) for k in others
    )
    swap_beams = mirrored & (sort_keys[0] >> 63 == 1)
    source = jax.lax.optimization_barrier(jnp.where(swap_beams[None] & (legs < 2), 1 - legs, source))

    e, x, y, z = jnp.take_along_axis(momenta, source[:, None], 0).swapaxes(0, 1)
    cos, sin = jax.lax.optimization_barrier(
        (jnp.cos(2 * jnp.pi * uniform)[None], jnp.sin(2 * jnp.pi * uniform)[None])
    )
    # The beams are exchanged by a rotation of π about the x axis. A reflection would flip parity-odd terms of |M|².
    sign = jnp.where(swap_beams, -1.0, 1.0)[None]
    return jnp.stack([e, cos * x - sin * y, sign * (sin * x + cos * y), sign * z], 1), source
