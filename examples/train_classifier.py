"""Train a Flax classifier on events that never leave the device: did a quark pair produce the Z boson and its jet?"""

import itertools

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxdip

GLUON, JET = 21, 4


def compute_features(momenta: jax.Array) -> jax.Array:
    """Return ln pT and the pseudorapidity of each final particle, in the hemisphere of the lepton pair."""
    _, x, y, z = jnp.moveaxis(momenta[:, 2:], -1, 0)
    pt, hemisphere = jnp.hypot(x, y), jnp.sign(z[:, :2].sum(1, keepdims=True))
    return jnp.concatenate([jnp.log(pt / 40), hemisphere * jnp.arcsinh(z / pt) / 2], 1).astype(jnp.float32)


@nnx.jit
def take_step(
    model: nnx.Module, optimiser: nnx.Optimizer, batch: jaxdip.Events
) -> tuple[jax.Array, jax.Array]:
    """Train on one batch. Return the weighted cross entropy before the step, and that of the best constant."""
    labels = batch.pdg[:, JET] == GLUON

    def compute_loss(logits: jax.Array) -> jax.Array:
        return jnp.average(optax.sigmoid_binary_cross_entropy(logits, labels), weights=batch.weights)

    loss, gradient = nnx.value_and_grad(
        lambda model: compute_loss(model(compute_features(batch.momenta))[:, 0])
    )(model)
    optimiser.update(model, gradient)
    constant = jax.scipy.special.logit(jnp.average(labels, weights=batch.weights))
    return loss, compute_loss(jnp.full(labels.shape, constant))


def main(source: str | jaxdip.Generator = "p p > e- e+ j", step_count: int = 300) -> tuple[float, float]:
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(6, 32, rngs=rngs),
        nnx.silu,
        nnx.Linear(32, 32, rngs=rngs),
        nnx.silu,
        nnx.Linear(32, 1, rngs=rngs),
    )
    optimiser = nnx.Optimizer(model, optax.adam(optax.linear_schedule(0.02, 0.0, step_count)), wrt=nnx.Param)
    batches = itertools.islice(jaxdip.iter_events(source, batch_size=4096, seed=1), step_count)
    # Every batch is new, so the training loss is also a validation loss.
    losses = [take_step(model, optimiser, batch) for batch in batches]
    loss, baseline = jnp.array(losses[-step_count // 4 :]).mean(0).tolist()
    print(f"cross entropy {loss:.3f}, against {baseline:.3f} without the momenta")
    return loss, baseline


if __name__ == "__main__":
    main()
