"""A whole process as one pure, differentiable function of the unit hypercube."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxdip.amplitudes.amplitude import Amplitude
from jaxdip.amplitudes.decay_widths import resolve_point
from jaxdip.config.card import CardSource, read_card
from jaxdip.config.parameters import MomentumFunction, Parameters
from jaxdip.config.run_config import RunConfig, resolve_config
from jaxdip.errors import SamplingError
from jaxdip.integrands.born import Integrand, Trial, build_integrands, check_single_family
from jaxdip.integrands.weights import count_parton_pairs
from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.standard_model import ParameterValues
from jaxdip.processes.subprocesses import Subprocess


def stack_trees[Tree](trees: Sequence[Tree]) -> Tree:
    """Stack pytrees of equal structure along a new leading axis."""
    return jax.tree.map(lambda *leaves: jnp.asarray(np.stack(leaves)), *trees)


def index_tree[Tree](stack: Tree, index: ArrayLike) -> Tree:
    """Return one pytree of a stack. `index` may be traced."""
    return jax.tree.map(lambda leaf: leaf[index], stack)


def apply_flavour_factors(stack: Integrand, groups: Sequence[Subprocess], point: ParameterPoint) -> Integrand:
    """Return the stacked integrands of `groups`, with the ratios between their flavour assignments at `point`."""
    if not any(group.flavour_factors for group in groups):
        return stack
    return replace(stack, pair_counts=jnp.stack([count_parton_pairs(group, point) for group in groups]))


def compute_full_weight(
    trial: Trial, amplitudes: Sequence[Amplitude], subprocess_index: ArrayLike, model: ParameterPoint
) -> Array:
    """Return the weights of `trial` multiplied by the |M|² of subprocess `subprocess_index`."""
    inside = trial.weight != 0
    # Outside the cuts |M|² may be infinite, which would make the gradient NaN even with zero weight.
    placeholder = lax.stop_gradient(trial.momenta[..., jnp.argmax(inside), None])
    momenta = jnp.where(inside[None, None], trial.momenta, placeholder)
    branches = [amplitude.evaluate_batch for amplitude in amplitudes]
    branches.append(lambda *_: jnp.zeros(inside.shape))
    return trial.weight * lax.switch(
        jnp.where(inside.any(), subprocess_index, len(amplitudes)),
        branches,
        momenta,
        model,
        trial.alpha_s_ratio,
    )


class HypercubeIntegrand:
    """A callable that maps points of the unit hypercube to momenta and weights. `integrand` creates it.

    The mean weight over the hypercube is the cross section in pb, or the width of a decay in GeV. The last coordinate
    sets the azimuth about the beam axis, and the one before it selects a subprocess and a phase-space channel.

    Attributes:
        dim: the dimension of the hypercube.
        subprocesses: the subprocesses that it sums over.

    Example:
        >>> jaxdip.integrand("u u~ > e- e+").subprocesses[0].name
        'u u~ > e- e+'
    """

    def __init__(self, config: RunConfig) -> None:
        check_single_family(config.subprocesses, "jaxdip.integrand")
        integrands = build_integrands(config)
        self.subprocesses, self.dim = config.subprocesses, integrands[0].space.dim + 2
        choices = np.argwhere([integrand.space.active for integrand in integrands])
        amplitudes = [Amplitude(group) for group in config.subprocesses]
        self._parameters, self._nominal = config.parameters, config.model
        self._evaluate_points = jax.jit(
            partial(_evaluate_points, stack_trees(integrands), amplitudes, choices)
        )

    def __call__(
        self, u: ArrayLike | Sequence[Any], model: ParameterValues = None
    ) -> tuple[Float[Array, "*batch legs 4"], Float[Array, "*batch"]]:
        """Evaluate the integrand.

        Args:
            u: points of the unit hypercube, with any leading axes.
            model: a dictionary of changes to the card's model parameters, or a `StandardModel` that replaces them.

        Returns:
            The momenta in GeV, and the weights, which are zero outside the cuts.

        Raises:
            SamplingError: the last axis of `u` does not have length `dim`.
            ModelError: `model` has a name that is not a free parameter.
        """
        u = jnp.asarray(u, float)
        if u.shape[-1:] != (self.dim,):
            raise SamplingError(f"The points must have the shape [..., {self.dim}], not {list(u.shape)}.")
        parameters = self._parameters
        if model is not None:
            parameters = replace(
                parameters, model=resolve_point(self.subprocesses[0].model, model, self._nominal)
            )
        momenta, weight = self._evaluate_points(u.reshape(-1, self.dim).T, parameters)
        return momenta.reshape(*u.shape[:-1], -1, 4), weight.reshape(u.shape[:-1])


def _evaluate_points(
    integrands: Integrand,
    amplitudes: Sequence[Amplitude],
    choices: np.ndarray,
    u: Array,
    parameters: Parameters,
) -> tuple[Array, Array]:
    """`choices` lists the (subprocess index, channel) pairs, among which u[-2] selects uniformly."""
    chosen_subprocess, channel = jnp.asarray(choices)[
        jnp.minimum(u[-2] * len(choices), len(choices) - 1).astype(int)
    ].T
    integrands = apply_flavour_factors(integrands, [each.subprocess for each in amplitudes], parameters.model)

    def add_subprocess(
        sums: tuple[Array, Array], subprocess_index: Array
    ) -> tuple[tuple[Array, Array], None]:
        integrand, selected = index_tree(integrands, subprocess_index), chosen_subprocess == subprocess_index
        trial = integrand(u[:-2], jnp.where(selected, channel, 0).astype(jnp.int32), u[-1], parameters)
        weight = compute_full_weight(
            trial._replace(weight=trial.weight * selected), amplitudes, subprocess_index, parameters.model
        )
        momenta = jnp.where(selected[:, None, None], integrand.orient_momenta(trial.momenta, u[-1]), sums[0])
        return (momenta, sums[1] + weight * len(choices)), None

    initial_sums = jnp.zeros((u.shape[1], integrands.identical_leg_ids.shape[1], 4)), jnp.zeros(u.shape[1])
    return lax.scan(add_subprocess, initial_sums, jnp.arange(len(amplitudes)))[0]


def integrand(
    source: CardSource,
    *,
    settings: Mapping[str, Any] | None = None,
    cut: MomentumFunction | None = None,
    scale: MomentumFunction | None = None,
) -> HypercubeIntegrand:
    """Return the integrand of a process as a function of the unit hypercube, for use with your own sampler.

    It uses the untrained phase-space maps, and works under `jax.jit`, `jax.vmap` and `jax.grad`.

    Args:
        source: a process string, or a run card as a TOML file or a dictionary.
        settings: overrides of card values, such as {"cuts.jet_pt": 30}.
        cut: a JAX function of momenta [n, legs, 4] that is positive or true for the events to keep.
        scale: a JAX function of momenta [n, legs, 4] that returns the central scale in GeV.

    Returns:
        A callable `f(u, model=None)` that maps u [..., f.dim] to momenta [..., legs, 4] and weights [...].

    Raises:
        ProcessError: the process is malformed or not supported, or its lines differ in their kinds of legs.
        CardError: a setting is invalid, or the cuts leave the cross section infinite.

    Example:
        >>> f = jaxdip.integrand("u u~ > e- e+")
        >>> momenta, weights = jax.eval_shape(f, jnp.full((5, f.dim), 0.5))
        >>> momenta.shape, weights.shape
        ((5, 4, 4), (5,))
    """
    return HypercubeIntegrand(resolve_config(read_card(source, settings), cut, scale))
