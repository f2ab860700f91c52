"""A sample's weights as a pure function of the model's parameters, the scale factors and the PDF."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxdip.amplitudes.amplitude import Amplitude
from jaxdip.control_flow import is_traced
from jaxdip.errors import CardError
from jaxdip.formats.events import Events, compute_momentum_fractions
from jaxdip.integrands.evaluator import get_exact_batch_size
from jaxdip.models.parameters import Parameter, ParameterPoint
from jaxdip.models.particles import GLUON
from jaxdip.models.standard_model import ParameterValues
from jaxdip.physics.pdf.grid import Grid
from jaxdip.physics.pdf.member import load_pdf
from jaxdip.reweighting.matching import (
    Points,
    compute_m2,
    compute_weight_factors,
    evaluate_m2,
    match_events,
    sum_subprocesses,
)
from jaxdip.reweighting.points import build_traced_point
from jaxdip.reweighting.source import EventSource, read_event_source


@partial(jax.jit, static_argnums=0)
def _map_m2(amplitude: Amplitude, points: Points, point: ParameterPoint) -> Array:
    """Return `compute_m2` batch by batch. Reverse mode recomputes each batch, which bounds its memory."""
    event_count = len(points.assignment)
    batch_count = -(-event_count // get_exact_batch_size())

    def split_batches(column: Array) -> Array:
        padded = jnp.pad(column, [(0, 0)] * (column.ndim - 1) + [(0, -event_count % batch_count)], "edge")
        return jnp.moveaxis(padded.reshape(*column.shape[:-1], batch_count, -1), -2, 0)

    evaluate = jax.checkpoint(partial(compute_m2, amplitude, point=point))
    return jax.lax.map(evaluate, jax.tree.map(split_batches, points)).ravel()[:event_count]


class WeightFunction:
    """The function that `build_weight_function` returns."""

    def __init__(self, events: Events, source: EventSource) -> None:
        if is_traced(events):
            raise CardError(
                "The events' flavours select their amplitudes, so the events cannot be traced arguments."
            )
        self._events, self._source = jax.tree.map(np.asarray, events), source
        self._grids: dict[int, Grid] = {}
        with jax.ensure_compile_time_eval():
            self._parts = match_events(self._events, source)
            evaluate = partial(evaluate_m2, model_points=[source.nominal])
            nominal_m2 = sum_subprocesses(self._parts, (len(events), 1), evaluate)[:, 0]
        self._weight_factors = compute_weight_factors(self._events, nominal_m2)

    def _load_grid(self, member: int) -> Grid:
        if member not in self._grids:
            with jax.ensure_compile_time_eval():
                pdf = load_pdf(self._source.card.beams.pdf, member)
            pdf_id = self._events.info.pdf_id
            if member == self._source.card.beams.pdf_member and pdf_id not in (0, pdf.lhapdf_id):
                raise CardError(
                    f"The events have the PDF {pdf_id}, not {pdf.lhapdf_id}. Set beams.pdf to it."
                )
            self._grids[member] = pdf.grid
        return self._grids[member]

    def _shift_grid(self, nominal: Grid, shifts: Mapping[int, Parameter]) -> Grid:
        """Return the nominal grid plus each shift times the difference between that member's grid and it."""
        values, alpha_s = nominal.values, nominal.alpha_s_values
        for member, shift in shifts.items():
            grid = self._load_grid(member)
            values = values + shift * (grid.values - nominal.values)
            alpha_s = alpha_s + shift * (grid.alpha_s_values - nominal.alpha_s_values)
        return replace(nominal, values=values, alpha_s_values=alpha_s)

    def _compute_luminosity(self, grid: Grid, muf_factor: Parameter) -> Array:
        events = self._events
        partons = np.where(
            events.pdg[:, :2] == GLUON, GLUON, events.pdg[:, :2] * np.sign([events.info.beams])
        )
        return grid.xfx(partons, compute_momentum_fractions(events), muf_factor * events.mu_f[:, None]).prod(
            1
        )

    def _vary_nuisances(
        self, mur_factor: Parameter, muf_factor: Parameter, pdf_shifts: Mapping[int, Parameter]
    ) -> tuple[Array, Any]:
        """Return each event's α_s and parton luminosity, over their nominal values."""
        events, nominal = self._events, self._load_grid(self._source.card.beams.pdf_member)
        if pdf_shifts and not events.info.has_proton_beams:
            raise CardError("pdf_shifts needs proton beams.")
        grid = self._shift_grid(nominal, pdf_shifts)
        coupling_ratio = grid.alpha_s(mur_factor * events.mu_r) / nominal.alpha_s(events.mu_r)
        if not events.info.has_proton_beams:
            return coupling_ratio, 1.0
        return coupling_ratio, self._compute_luminosity(grid, muf_factor) / self._compute_luminosity(
            nominal, 1.0
        )

    def __call__(
        self,
        parameters: ParameterValues = None,
        *,
        mur_factor: Parameter = 1.0,
        muf_factor: Parameter = 1.0,
        pdf_shifts: Mapping[int, Parameter] | None = None,
    ) -> Float[Array, " n"]:
        point, m2 = build_traced_point(self._source, parameters), jnp.zeros(len(self._events))
        coupling_ratio, luminosity_ratio, factors = jnp.ones_like(m2), 1.0, (mur_factor, muf_factor)
        for factor in factors:
            if np.ndim(factor) or not (is_traced(factor) or 0 < float(factor) < np.inf):
                raise CardError(f"A scale factor must be one positive number, not {factor}.")
        if pdf_shifts or is_traced(factors) or list(map(float, factors)) != [1, 1]:
            coupling_ratio, luminosity_ratio = self._vary_nuisances(*factors, pdf_shifts or {})
        for amplitude, indices, points in self._parts:
            varied = points._replace(alpha_s_ratio=points.alpha_s_ratio * coupling_ratio[indices])
            m2 = m2.at[indices].add(_map_m2(amplitude, varied, point))
        return m2 * self._weight_factors * luminosity_ratio


def build_weight_function(events: Events) -> WeightFunction:
    """Return the events' weights as a pure function, for `jax.jit`, `jax.vmap`, `jax.grad` and `jax.hessian`.

    Args:
        events: a sample that was generated with the built-in amplitudes, or one from `assign_process`.

    Returns:
        A function `(parameters=None, *, mur_factor=1, muf_factor=1, pdf_shifts=None) -> weights [n]`. `parameters`
        is a model point as in `reweight`. The factors multiply each event's μR and μF. `pdf_shifts` maps members k
        of the sample's PDF set to numbers ν_k, and gives the PDF f + Σ ν_k (f_k - f), and α_s likewise. The function
        raises CardError for the same points as `reweight`.

    Raises:
        CardError: the events come from an external amplitude, or do not fit the process on their card.
        ModelError: the events' model cannot be loaded, or has changed since they were generated.

    Example:
        >>> events = jaxdip.generate("u u~ > e- e+", 100, seed=1)
        >>> compute_weights = jaxdip.build_weight_function(events)
        >>> slope = jax.grad(lambda width: compute_weights({"z_width": width}).mean())(3.0)
        >>> bool(slope < 0)
        True
    """
    return WeightFunction(events, read_event_source(events.info))
