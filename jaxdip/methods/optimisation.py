"""The training loop for a user's sampler or surrogate that has the attribute `training_steps`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx
from jax import Array

from jaxdip.errors import SamplingError
from jaxdip.formats.training import TrainingData
from jaxdip.methods.adapters import trace_user_code
from jaxdip.unweighting.random_numbers import create_numpy_rng
from jaxdip.unweighting.trials import compute_finite_magnitudes

_BATCH_SIZE, _BLOCK_STEPS = 512, 50  # a block is one call of the compiled program
_DEFAULT_LEARNING_RATE = 3e-3

# (the user's object, a minibatch) → the mean loss
type Loss = Callable[[Any, TrainingData], Array]


def compute_sampler_loss(sampler: Any, batch: Any) -> Array:
    """Return the negative log-likelihood of the minibatch."""
    return -jnp.mean(jnp.log(sampler.density(batch.hypercube_points.T, batch.channel_indices)))


def compute_surrogate_loss(surrogate: Any, batch: Any) -> Array:
    """Return the variance of ln(prediction / |M|²), which does not depend on the normalisation."""
    return jnp.var(jnp.log(jnp.abs(surrogate(batch.momenta.transpose(1, 2, 0)) / batch.m2)))


def _split_parameters(method: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Return the trainable parameters of `method`, and a function that builds a copy of it from new ones."""
    if isinstance(method, nnx.Module):
        graph, parameters, *other_states = nnx.split(method, nnx.Param, ...)
        return parameters, lambda new: nnx.merge(graph, new, *other_states, copy=True)
    if isinstance(method, linen.Module):
        module, variables = method.unbind()
        return variables.get("params", {}), lambda new: module.bind({**variables, "params": new})
    leaves, structure = jax.tree.flatten(method)
    parameters_by_index = {
        index: leaf
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating)
    }
    return parameters_by_index, lambda new: jax.tree.unflatten(
        structure, [new.get(*pair) for pair in enumerate(leaves)]
    )


def train_method(method: Any, data: TrainingData, default_loss: Loss, step_count: int, key: Array) -> Any:
    """Return a copy of `method` after `step_count` steps of Adam, on minibatches drawn in proportion to |weight|.

    Its own `compute_loss(key, batch)` replaces `default_loss`, and its `learning_rate` the default peak rate.
    """
    description = f"The training of {type(method).__name__}"
    with trace_user_code(description):
        parameters, build_method = _split_parameters(method)
    if not jax.tree.leaves(parameters):
        raise SamplingError(
            f"{type(method).__name__} has training_steps but no parameters. It must be a Flax NNX module, a bound "
            "Linen module, or a pytree with floating-point arrays."
        )
    peak_rate = getattr(method, "learning_rate", _DEFAULT_LEARNING_RATE)
    if not (isinstance(peak_rate, int | float) and 0 < peak_rate < math.inf):
        raise SamplingError(f"`learning_rate` must be a positive number, but is {peak_rate!r}.")
    optimiser = optax.chain(
        optax.zero_nans(),
        optax.clip_by_global_norm(1.0),
        optax.adam(optax.cosine_decay_schedule(peak_rate, step_count)),
    )

    def compute_loss(parameters: Any, step_key: Array, batch: TrainingData) -> Array:
        current = build_method(parameters)
        return (
            current.compute_loss(step_key, batch)
            if hasattr(current, "compute_loss")
            else default_loss(current, batch)
        )

    def take_step(carry: Any, inputs: tuple[Array, TrainingData]) -> tuple[Any, Array]:
        (parameters, state), (step, batch) = carry, inputs
        loss, gradient = jax.value_and_grad(compute_loss)(
            parameters, jax.random.fold_in(loss_key, step), batch
        )
        updates, state = optimiser.update(gradient, state)
        # The schedule's rate is 0 from `step_count` on, so the surplus steps of the last block change nothing.
        return (optax.apply_updates(parameters, updates), state), loss

    run_block = jax.jit(lambda carry, inputs: jax.lax.scan(take_step, carry, inputs))
    (batch_key, loss_key), carry = jax.random.split(key), (parameters, optimiser.init(parameters))
    rng, cumulative = create_numpy_rng(batch_key), np.cumsum(compute_finite_magnitudes(data.weights))
    columns = data._replace(weights=np.sign(np.asarray(data.weights)), pdg=None, trial_count=None)
    for start in range(0, step_count, _BLOCK_STEPS):
        rows = np.searchsorted(
            cumulative[:-1], rng.random((_BLOCK_STEPS, _BATCH_SIZE)) * cumulative[-1], "right"
        )
        batches = TrainingData(*(None if column is None else column[rows] for column in columns))  # type: ignore[arg-type]
        with trace_user_code(description):
            carry, losses = run_block(carry, (start + np.arange(_BLOCK_STEPS), batches))
        if not np.isfinite(losses).any():
            raise SamplingError(
                f"{description} has a NaN or infinite loss in {_BLOCK_STEPS} consecutive steps."
            )
    return build_method(carry[0])
