"""MCNN: a map of the hypercube by one fully connected network (arXiv:1810.11509), and its checks (arXiv:2009.07819).

The map need not be a bijection. In a fold it is many-to-one, and the density from its Jacobian is wrong. A hole is a
region that it never or hardly ever reaches. Either would bias an integral.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxdip.errors import SamplingError
from jaxdip.sampling.network import Network
from jaxdip.sampling.options import McnnOptions
from jaxdip.sampling.sampler import clip_to_interior, multiply_rows
from jaxdip.sampling.vegas import Vegas
from jaxdip.sampling.warped import WarpedSampler, draw_with_latents
from jaxdip.unweighting.random_numbers import create_numpy_rng
from jaxdip.unweighting.trials import BATCH_SIZE, WeightFunction, compute_finite_magnitudes, draw_batch

# The largest fraction of ∫|f| that may lie in holes.
_MAX_UNCOVERED_FRACTION = 1e-3
# A point lies in a hole if its weight under the map exceeds this multiple of the mean weight.
_HOLE_WEIGHT_RATIO = 1e3
_MAX_NEWTON_STEPS = 100
# Training runs in float32, and can drop the few points that converge slowly.
_MAX_TRAINING_NEWTON_STEPS = 6


def apply_soft_clip(x: Array, sharpness: float) -> Array:
    """Return log((1 + e^{px}) / (1 + e^{p(x-1)})) / p for p = `sharpness`: close to x in (0, 1), and never outside."""
    return (jax.nn.softplus(sharpness * x) - jax.nn.softplus(sharpness * (x - 1))) / sharpness


def _invert_soft_clip(y: Array, sharpness: float) -> Array:
    return jnp.log(jnp.expm1(sharpness * y) / -jnp.expm1(sharpness * (y - 1))) / sharpness


def _compute_clip_slope(x: Array, sharpness: float) -> Array:
    """Return the derivative of `apply_soft_clip`, up to a constant factor."""
    return jax.nn.sigmoid(sharpness * x) * jax.nn.sigmoid(sharpness * (1 - x))


def smooth_cut(value: Any, cut: ArrayLike, power: int = 8) -> Any:
    """Return a continuous replacement for the step function θ(value - cut), for use in `McnnOptions.smoothed`.

    Args:
        value: The observable, as a NumPy or JAX array.
        cut: Its lower limit, which must be positive.
        power: The exponent of the suppression below the cut.

    Returns:
        1 above the cut, (value / cut)^power below it, and 0 where `value` is negative.

    Example:
        >>> from jaxdip.sampling.mcnn import smooth_cut
        >>> smooth_cut(np.array([10.0, 20.0, 30.0]), 20.0, power=2).tolist()
        [0.25, 1.0, 1.0]
    """
    return (value / cut).clip(0, 1) ** power


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class McnnMap:
    """The map z → r = soft_clip(t + network(z)), where t is defined by z = soft_clip(t).

    The map of the papers lacks the skip connection t. With it, training starts from the identity, and the faces of the
    hypercube map to themselves, so the map is surjective. It can still fold, or leave a region with negligible density.
    """

    network: Network
    sharpness: float = field(metadata={"static": True})

    def map_forward(self, z: Float[Array, "dim n"], one_hot: Array) -> tuple[Array, Array]:
        """Return the images r of the uniform points `z`, and 1 / |det ∂r/∂z|, which is the density outside folds."""
        t = _invert_soft_clip(z, self.sharpness)
        image, jacobian = self._shift_with_jacobian(t, one_hot)
        return apply_soft_clip(image, self.sharpness), self._compute_inverse_determinant(t, image, jacobian)

    def compute_density(
        self, r: Float[Array, "dim n"], one_hot: Array, z_guess: Array | None = None
    ) -> Array:
        """Return the density at `r` by Newton's method from `z_guess`, or 0 where that finds no preimage."""
        image = _invert_soft_clip(r, self.sharpness)
        guess = image if z_guess is None else _invert_soft_clip(clip_to_interior(z_guess), self.sharpness)
        constant_map: McnnMap = lax.stop_gradient(self)
        t, inverse_jacobian, converged = constant_map._find_preimage(
            *lax.stop_gradient((guess, image)), one_hot
        )
        # One differentiable Newton step gives the implicit derivative of the preimage by the network's parameters.
        t = t - _apply_matrices(inverse_jacobian, self._shift_points(t, one_hot) - image)
        density = self._compute_inverse_determinant(t, image, self._shift_with_jacobian(t, one_hot)[1])
        return jnp.where(converged, density, 0)

    def detect_folds(self, z: Float[Array, "dim n"], one_hot: Array) -> Array:
        """Return whether the map reverses orientation at `z`, or Newton's method finds a second preimage of r(z)."""
        image, jacobian = self._shift_with_jacobian(_invert_soft_clip(z, self.sharpness), one_hot)
        preimage, _, converged = self._find_preimage(image, image, one_hot)
        is_distinct = jnp.abs(apply_soft_clip(preimage, self.sharpness) - z).max(0) > 1e-4
        return (jnp.linalg.det(jacobian) <= 0) | (converged & is_distinct)

    def _shift_points(self, t: Array, one_hot: Array) -> Array:
        """Return t + network(z), the image before soft clipping."""
        return t + self.network(4 * apply_soft_clip(t, self.sharpness) - 2, one_hot, jnp.tanh)

    def _shift_with_jacobian(
        self, t: Array, one_hot: Array
    ) -> tuple[Float[Array, "dim n"], Float[Array, "n dim dim"]]:
        image, jvp = jax.linearize(lambda t: self._shift_points(t, one_hot), t)
        basis = jnp.broadcast_to(jnp.eye(len(t), dtype=t.dtype)[..., None], (len(t), *t.shape))
        return image, jax.vmap(jvp)(basis).transpose(2, 1, 0)

    def _compute_inverse_determinant(self, t: Array, image: Array, jacobian: Array) -> Array:
        """Return 1 / |det ∂r/∂z|, given the `jacobian` ∂image/∂t."""
        slopes = _compute_clip_slope(t, self.sharpness) / _compute_clip_slope(image, self.sharpness)
        return multiply_rows(slopes) / jnp.abs(jnp.linalg.det(jacobian))

    def _find_preimage(self, guess: Array, image: Array, one_hot: Array) -> tuple[Array, Array, Array]:
        """Solve for t by damped Newton steps. Return t, the inverse Jacobian at t, and whether each point converged."""
        tolerance = jnp.finfo(image.dtype).eps ** 0.5
        max_steps = _MAX_NEWTON_STEPS if image.dtype == jnp.float64 else _MAX_TRAINING_NEWTON_STEPS

        def take_newton_step(state: tuple) -> tuple:
            step_count, t, residual, inverse_jacobian, damping = state
            candidate = t - damping[None] * _apply_matrices(
                inverse_jacobian, jnp.nan_to_num(residual, posinf=0)
            )
            candidate_image, jacobian = self._shift_with_jacobian(candidate, one_hot)
            improved = jnp.square(candidate_image - image).sum(0) < jnp.square(residual).sum(0)
            return (
                step_count + 1,
                jnp.where(improved[None], candidate, t),
                jnp.where(improved[None], candidate_image - image, residual),
                jnp.where(improved[:, None, None], jnp.linalg.inv(jacobian), inverse_jacobian),
                jnp.where(improved, jnp.minimum(2 * damping, 1), damping / 4),
            )

        def should_continue(state: tuple) -> Array:
            step_count, _, residual, _, _ = state
            return (step_count < max_steps) & (jnp.abs(residual).max() > tolerance)

        # With an infinite residual and a zero inverse Jacobian, the first step only evaluates the map at `guess`.
        dim, n = image.shape
        initial = (
            jnp.full_like(image, jnp.inf),
            jnp.zeros((n, dim, dim), image.dtype),
            jnp.ones(n, image.dtype),
        )
        _, t, residual, inverse_jacobian, _ = lax.while_loop(
            should_continue, take_newton_step, (0, guess, *initial)
        )
        converged = jnp.abs(residual).max(0) <= tolerance
        return t, jnp.where(converged[:, None, None], inverse_jacobian, 0), converged


def _apply_matrices(
    matrices: Float[Array, "n dim dim"], vectors: Float[Array, "dim n"]
) -> Float[Array, "dim n"]:
    return (matrices * vectors.T[:, None]).sum(-1).T


def create_identity_mcnn(base: Vegas, key: PRNGKeyArray, options: McnnOptions) -> WarpedSampler:
    """Return an untrained MCNN sampler, whose density equals that of `base`."""
    network = Network.create_with_zero_output(
        create_numpy_rng(key), (base.dim, *options.hidden, base.dim), base.indices
    )
    return WarpedSampler.from_base(base, McnnMap(network, float(options.sharpness)))


class BijectionChecks(NamedTuple):
    """How far an MCNN map is from a bijection. This is the type of `Integral.checks`.

    Attributes:
        folded: The fraction of the map's points that lie in a fold.
        uncovered: The fraction of ∫|f| that lies in holes.
    """

    folded: float
    uncovered: float

    @property
    def passed(self) -> bool:
        """Whether no point lies in a fold, and holes contain less than 0.1% of ∫|f|."""
        return self.folded == 0 and self.uncovered < _MAX_UNCOVERED_FRACTION

    def raise_if_failed(self) -> None:
        """Raise SamplingError unless the checks passed."""
        if not self.passed:
            raise SamplingError(
                f"The MCNN map is not a bijection: {self.folded:.2%} of its points lie in folds, and it "
                f'misses {self.uncovered:.2%} of the integral. Use sampler="flow", or a lower learning rate.'
            )


@jax.jit
def _detect_folds(sampler: WarpedSampler, z: Array, index: Array) -> Array:
    assert isinstance(sampler.warp, McnnMap)
    return sampler.warp.detect_folds(z, sampler.encode_index(index))


_compute_density = jax.jit(WarpedSampler.density)


def check_bijection(
    sampler: WarpedSampler, compute_weights: WeightFunction, key: PRNGKeyArray, batch_count: int = 8
) -> BijectionChecks:
    """Search for folds among the map's own points, and for holes among those of its grid, which has full support."""
    map_key, base_key = jax.random.split(key)
    fold_count, weight_batches, ratio_batches = 0, [], []
    for counter in range(batch_count):
        map_draw, z, _, _ = draw_with_latents(sampler, map_key, counter)
        fold_count += int(np.count_nonzero(_detect_folds(sampler, z, map_draw.index)))
        base_draw = draw_batch(sampler.base, base_key, counter, BATCH_SIZE)
        weight_batches.append(compute_finite_magnitudes(compute_weights(base_draw)))
        map_density = _compute_density(sampler, base_draw.u, base_draw.index)
        ratio_batches.append(np.nan_to_num(map_density / base_draw.density))
    # Under the map, a point of the grid would have the weight w / density_ratio.
    w, density_ratio = np.concatenate(weight_batches), np.concatenate(ratio_batches)
    uncovered = w[w > _HOLE_WEIGHT_RATIO * w.mean() * density_ratio].sum() / w.sum() if w.any() else 0.0
    return BijectionChecks(fold_count / (batch_count * BATCH_SIZE), float(uncovered))


def train_mcnn(
    base: Vegas, compute_weights: WeightFunction, key: PRNGKeyArray, point_count: int
) -> WarpedSampler:
    """Train MCNN with the arguments of `train_flow`. Raise SamplingError if the trained map is not a bijection."""
    from jaxdip.sampling.training import train_warp  # deferred, as importing optax is slow

    network_key, training_key, check_key = jax.random.split(key, 3)
    options = McnnOptions()
    initial = create_identity_mcnn(base, network_key, options)
    trained = train_warp(initial, compute_weights, training_key, point_count, options)
    check_bijection(trained, compute_weights, check_key).raise_if_failed()
    return trained
