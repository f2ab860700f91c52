"""One-dimensional densities. `map_from_unit` maps a uniform u to t and dt/du, and `map_to_unit` maps t to u."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

# A density that falls as 1/t² is truncated at this multiple of its scale, which omits a fraction of 1/TAIL_CUTOFF.
TAIL_CUTOFF = 1e12
_EDGE_FRACTION = (
    0.03  # the largest part of the unit interval that `AlignedDensity` maps beyond each of its cuts
)


class TwoPoleDensity(NamedTuple):
    """The density 1/((t + a)(t + b)) on [low, high]. It is flat in ln t between a and b, and falls as 1/t² above."""

    low: Array | float
    high: Array | float
    a: Array
    b: Array

    def _compute_gap_and_norm(self) -> tuple[Array, Array]:
        gap = self.b - self.a
        gap = jnp.where(jnp.abs(gap) < 1e-6 * self.b, 1e-6 * self.b, gap)
        return gap, self._integrate_to(self.high, gap)

    def _integrate_to(self, t: Array | float, gap: Array) -> Array:
        return jnp.log1p(gap * (t - self.low) / ((self.low + self.a) * (t + self.a + gap)))

    def map_from_unit(self, u: Array) -> tuple[Array, Array]:
        gap, norm = self._compute_gap_and_norm()
        ratio = jnp.expm1(u * norm) * (self.low + self.a) / gap
        t = jnp.minimum((self.low + (self.a + gap) * ratio) / jnp.maximum(1 - ratio, 1e-16), self.high)
        return t, norm / gap * (t + self.a) * (t + self.a + gap)

    def map_to_unit(self, t: Array | float) -> Array:
        gap, norm = self._compute_gap_and_norm()
        return self._integrate_to(t, gap) / norm


class AlignedDensity(NamedTuple):
    """A density composed with a piecewise-linear map of u, which keeps t = `low` and t = `high` at fixed u.

    These two values are cuts that hold approximately. Their u is near the ends of the unit interval and the same for
    most points, so a VEGAS grid can learn that the integrand is small beyond them.
    """

    density: TwoPoleDensity
    low: Array
    high: Array | None = None

    def _compute_knots(self) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        """Return the two values of u, and the underlying density's quantiles at `low` and `high`."""
        low = jnp.clip(self.density.map_to_unit(self.low), 0.0, 0.98)
        high = (
            jnp.ones_like(low)
            if self.high is None
            else jnp.clip(self.density.map_to_unit(self.high), low + 0.01, 1.0)
        )
        return (jnp.minimum(low, _EDGE_FRACTION), jnp.maximum(high, 1 - _EDGE_FRACTION)), (low, high)

    @staticmethod
    def _map_piecewise(
        u: Array, source: tuple[Array, Array], target: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        def find_segment(knots: tuple[Array, Array]) -> tuple[Array, Array]:
            start = jnp.where(u < source[0], 0.0, jnp.where(u > source[1], knots[1], knots[0]))
            return start, jnp.where(u < source[0], knots[0], jnp.where(u > source[1], 1.0, knots[1])) - start

        (start, width), (target_start, target_width) = find_segment(source), find_segment(target)
        slope = jnp.where(width > 0, target_width, 1.0) / jnp.where(width > 0, width, 1.0)
        return target_start + slope * (u - start), slope

    def map_from_unit(self, u: Array) -> tuple[Array, Array]:
        u, stretch = self._map_piecewise(u, *self._compute_knots())
        t, slope = self.density.map_from_unit(u)
        return t, slope * stretch

    def map_to_unit(self, t: Array) -> Array:
        return self._map_piecewise(self.density.map_to_unit(t), *self._compute_knots()[::-1])[0]


class ResonanceDensity(NamedTuple):
    """A continuous density in s on [low, high]: a power law below `transition`, and a Breit-Wigner above it."""

    low: Array
    high: Array
    power_law_pole: Array  # s₀ < `low` in the power law 1/(s - s₀)
    transition: Array
    pole: Array  # M²
    width: Array  # MΓ

    def _compute_pieces(self) -> tuple[Array, Array, Array, Array, Array]:
        """Return the transition, the power law's coefficient, the Breit-Wigner's first angle, and both areas."""
        transition = jnp.clip(self.transition, self.low, self.high)
        height = (
            (transition - self.power_law_pole) * self.width / ((transition - self.pole) ** 2 + self.width**2)
        )
        start = jnp.arctan((transition - self.pole) / self.width)
        area_below = height * jnp.log((transition - self.power_law_pole) / (self.low - self.power_law_pole))
        return transition, height, start, area_below, jnp.arctan((self.high - self.pole) / self.width) - start

    def map_from_unit(self, u: Array) -> tuple[Array, Array]:
        _, height, start, area_below, area_above = self._compute_pieces()
        area = u * (area_below + area_above)
        increment = (self.low - self.power_law_pole) * jnp.expm1(jnp.minimum(area, area_below) / height)
        angle = start + jnp.maximum(area - area_below, 0.0)
        tangent = jnp.sin(angle) / jnp.cos(angle)
        on_peak = (area >= area_below) & (area_above > 0)
        s = jnp.where(on_peak, self.pole + self.width * tangent, self.low + increment)
        slope = jnp.where(on_peak, self.width * (1 + tangent**2), (s - self.power_law_pole) / height)
        return jnp.clip(s, self.low, self.high), slope * (area_below + area_above)

    def map_to_unit(self, s: Array) -> Array:
        transition, height, start, area_below, area_above = self._compute_pieces()
        area = height * jnp.log(
            jnp.maximum(jnp.minimum(s, transition) - self.power_law_pole, 1e-300)
            / (self.low - self.power_law_pole)
        )
        area += jnp.arctan((jnp.maximum(s, transition) - self.pole) / self.width) - start
        return area / (area_below + area_above)
