"""Normalising flows on top of a VEGAS grid."""

import jax
from jaxtyping import PRNGKeyArray

from jaxdip.sampling.coupling import CouplingStack
from jaxdip.sampling.options import FlowOptions
from jaxdip.sampling.vegas import Vegas
from jaxdip.sampling.warped import WarpedSampler
from jaxdip.unweighting.random_numbers import create_numpy_rng
from jaxdip.unweighting.trials import WeightFunction

# The event generator's flow. Its integrands have many dimensions and heavy tails, and the cost of sampling matters.
GENERATOR_FLOW_OPTIONS = FlowOptions(bins=8, layers=4, defensive=8, rate=3e-3, replay=32)


def create_identity_flow(base: Vegas, key: PRNGKeyArray, options: FlowOptions) -> WarpedSampler:
    """Return an untrained flow, whose density equals that of `base`."""
    coupling = CouplingStack.create_identity(
        create_numpy_rng(key),
        base.dim,
        base.indices,
        transform=options.transform,
        bin_count=options.bins,
        hidden_widths=options.hidden,
        layer_count=options.layers,
    )
    return WarpedSampler.from_base(base, coupling, options.defensive)


def train_flow(
    base: Vegas,
    compute_weights: WeightFunction,
    key: PRNGKeyArray,
    point_count: int,
    options: FlowOptions = GENERATOR_FLOW_OPTIONS,
) -> Vegas | WarpedSampler:
    """Return a flow trained on top of `base`, or `base` itself if that is more efficient on independent points.

    Args:
        base: A trained grid, which is not modified.
        compute_weights: Maps a `Draw` of 4096 points to f / density, of either sign.
        key: The source of all random numbers.
        point_count: The approximate number of weights to compute.
        options: The flow's architecture and training.
    """
    from jaxdip.sampling.training import train_warp  # deferred, as importing optax is slow

    network_key, training_key = jax.random.split(key)
    initial = create_identity_flow(base, network_key, options)
    trained = train_warp(initial, compute_weights, training_key, point_count, options)
    return base if trained is initial else trained
