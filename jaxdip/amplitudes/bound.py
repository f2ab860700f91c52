"""An amplitude at one parameter point and in one precision, as a pytree that compiled programs take."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxdip.amplitudes.helicities import HelicityTable, draw_index
from jaxdip.amplitudes.inputs import Externals, InputValues, LegLayout, compute_wavefunctions, flip_helicities
from jaxdip.amplitudes.kernel import Kernel, compute_m2_and_states
from jaxdip.compiling import compile_with_wide_vectors

UNIFORM_COUNT = 4  # the random numbers that select the helicities and the colour flow of one point


class HelicityDraws(NamedTuple):
    """The helicities of the sampled legs at which to evaluate each point. Σ weights × |M_h|² estimates |M|²."""

    flip_masks: Int[Any, "draws n"]  # see `flip_helicities`
    weights: Float[Any, "draws n"]  # the inverse of each draw's probability; 0 from `draw_count` on
    draw_count: Int[Any, ""]


class Evaluation(NamedTuple):
    """|M|² or its unbiased estimate, with helicities and a colour flow that follow their contributions to it."""

    m2: Float[Any, " n"]
    # The indices of the helicity configuration and of the colour flow, and the mask of the legs that are flipped.
    states: Int[Any, "3 n"]
    draw_m2: Float[Any, "draws n"] | None = None  # |M_h|² of each draw, without its weight


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BoundAmplitude:
    """The arrays of one tape. Amplitudes of equal shapes share compiled programs."""

    kernel: Kernel
    helicity_table: HelicityTable
    values: InputValues
    layout: LegLayout = field(metadata={"static": True})
    has_sampled_legs: bool = field(metadata={"static": True})

    @property
    def leg_count(self) -> int:
        return self.helicity_table.helicities.shape[1]

    def evaluate_states(
        self,
        momenta: Float[Any, "legs 4 n"],
        count: Any,
        alpha_s_ratio: Float[Any, " n"] | None,
        uniforms: Float[Any, "4 n"],
        draws: HelicityDraws | None = None,
    ) -> Evaluation:
        """Evaluate the first `count` points.

        Args:
            momenta: the points.
            count: the number of points that are not padding.
            alpha_s_ratio: as in `Amplitude.evaluate_batch`.
            uniforms: the random numbers that select the states. If they are negative, only |M|² is defined, but the
                compiled program is the same, so set-up and generation share it.
            draws: the helicities to evaluate. They are read only if the tape has sampled legs.
        """
        external = compute_wavefunctions(momenta, self.values.masses, self.layout)
        ratio = None if self.values.strong_powers is None else alpha_s_ratio
        arguments = self.kernel, self.helicity_table, external, self.values, count, ratio, uniforms
        return _evaluate_draws(*arguments, draws) if self.has_sampled_legs else _evaluate_sum(*arguments)


@compile_with_wide_vectors
def _evaluate_sum(*arguments: Any) -> Evaluation:
    m2, indices = compute_m2_and_states(*arguments)
    return Evaluation(m2, jnp.pad(indices, ((0, 1), (0, 0))))


@compile_with_wide_vectors
def _evaluate_draws(
    kernel: Kernel,
    table: HelicityTable,
    external: Externals,
    values: InputValues,
    count: Array,
    alpha_s_ratio: Array | None,
    uniforms: Array,
    draws: HelicityDraws,
) -> Evaluation:
    def evaluate_draw(draw: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        flipped = flip_helicities(external, jnp.size(values.masses), draws.flip_masks[draw])
        m2, indices = compute_m2_and_states(kernel, table, flipped, values, count, alpha_s_ratio, uniforms)
        return results[0].at[draw].set(m2), results[1].at[draw].set(indices)

    row_count, point_count = draws.weights.shape
    initial = jnp.zeros((row_count, point_count)), jnp.zeros((row_count, 2, point_count), jnp.int32)
    draw_m2, indices = jax.lax.fori_loop(jnp.int32(0), draws.draw_count, evaluate_draw, initial)
    terms = draws.weights * draw_m2
    states = jnp.concatenate([indices, draws.flip_masks[:, None]], 1)
    chosen = draw_index(terms, uniforms[-1])
    return Evaluation(sum(terms), jnp.take_along_axis(states, chosen[None, None], 0)[0], draw_m2)
