"""The squared matrix element of one subprocess."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxdip.amplitudes.amplitude_tape import AmplitudeTape
from jaxdip.amplitudes.bound import BoundAmplitude
from jaxdip.amplitudes.colour_sampling import SampledAmplitude
from jaxdip.amplitudes.decay_widths import resolve_point
from jaxdip.amplitudes.helicities import HelicityTable
from jaxdip.amplitudes.inputs import (
    InputValues,
    LegLayout,
    build_leg_layout,
    compute_externals,
    compute_input_rows,
)
from jaxdip.amplitudes.kernel import (
    Kernel,
    compute_m2,
    compute_normalisation,
    map_colour_sums,
)
from jaxdip.amplitudes.recursion import record_amplitude
from jaxdip.compiling import LastCallCache, compile_with_wide_vectors
from jaxdip.errors import ProcessError
from jaxdip.models.model import Model
from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.standard_model import ParameterValues
from jaxdip.processes.subprocesses import Subprocess, parse_subprocess, resolve_model
from jaxdip.tape import executor
from jaxdip.tape.autodiff import PointwiseFunction
from jaxdip.tape.ir import transpose_tape
from jaxdip.tape.scheduler import Program, schedule_tape


class Amplitude:
    """|M|² in MadGraph's conventions, as a pure function of momenta [..., legs, 4] in GeV and of parameters.

    It is summed over final and averaged over initial colours and helicities, and holds the identical-particle
    factor. Momenta must be on shell and conserved.

    With `sampled_legs`, it is only the term of that sum with one helicity of those legs, which
    `BoundAmplitude.evaluate_states` selects for each point.
    """

    def __init__(
        self,
        subprocess: Subprocess,
        recorded: AmplitudeTape | None = None,
        sampled_legs: tuple[int, ...] = (),
    ) -> None:
        self.subprocess, self.sampled_legs, self._recorded = subprocess, sampled_legs, recorded
        self._kernels: dict[tuple[type, Any], Kernel] = {}
        self._input_values = LastCallCache[ParameterPoint, InputValues](
            lambda model: self.recorded.input_table.evaluate_expressions(subprocess, model)
        )
        self._get_helicity_table = LastCallCache[HelicityTable, HelicityTable](lambda table: table)
        self._colour_sum = PointwiseFunction(
            lambda rows: map_colour_sums(self.get_kernel(), None, rows),
            lambda rows: map_colour_sums(self.get_kernel(), self._adjoint, rows),
        )

    @property
    def recorded(self) -> AmplitudeTape:
        """The tape, which is recorded on first use."""
        if self._recorded is None:
            self._recorded = record_amplitude(self.subprocess, sampled_legs=self.sampled_legs)
        return self._recorded

    @cached_property
    def _leg_layout(self) -> LegLayout:
        return build_leg_layout(self.subprocess)

    @property
    def alpha_s_power(self) -> int:
        return self.recorded.alpha_s_power

    @property
    def mixes_alpha_s_powers(self) -> bool:
        """Whether |M|² depends on α_s other than by the factor α_s**`alpha_s_power`."""
        return bool(self.recorded.input_table.strong_powers.any())

    @property
    def is_indefinite(self) -> bool:
        """Whether |M|² can be negative, because a constraint on squared orders drops some products of diagrams."""
        return len(self.recorded.order_matrix) > 1

    @property
    def operation_counts(self) -> tuple[int, int]:
        """The number of multiplications for one point: on the tape, and in the colour sum."""
        tape = self.recorded.tape
        return tape.terms.target.size, len(self.recorded.colour_matrix_sqrt) * tape.outputs.row.size

    def get_kernel(self, dtype: type = np.float64) -> Kernel:
        """Return the scheduled tape in this precision, cached on the current default device."""
        key, recorded, subprocess = (dtype, jax.config.jax_default_device), self.recorded, self.subprocess
        if key not in self._kernels:
            initial = list(zip(subprocess.particles, subprocess.helicities, strict=True))[
                : subprocess.incoming
            ]
            states = math.prod(
                abs(each.colour) * (len(helicities) or each.helicity_count) for each, helicities in initial
            )
            kernel = Kernel(
                schedule_tape(recorded.tape, executor.choose_lane_count(recorded.tape), dtype),
                recorded.colour_matrix_sqrt.astype(dtype),
                recorded.order_matrix.astype(dtype),
                recorded.is_leading_flow,
                np.array(1 / (states * subprocess.symmetry_factor)),
                np.array(float(recorded.alpha_s_power)),
            )
            with jax.ensure_compile_time_eval():
                self._kernels[key] = jax.device_put(kernel)
        return self._kernels[key]

    @cached_property
    def sampled(self) -> SampledAmplitude:
        """The same amplitude for explicit colour assignments."""
        return SampledAmplitude(self.subprocess, self.get_kernel)

    @cached_property
    def _adjoint(self) -> Program:
        with jax.ensure_compile_time_eval():
            return jax.device_put(
                schedule_tape(
                    transpose_tape(self.recorded.tape), executor.get_layout().lane_count, np.float64
                )
            )

    def get_input_values(self, model: ParameterPoint) -> InputValues:
        """Return the tape's couplings, masses and poles at a parameter point."""
        return self._input_values(model)

    def release_kernels(self) -> None:
        """Free the scheduled tapes. `get_kernel` rebuilds those that are needed again."""
        self._kernels.clear()

    def bind_parameters(self, model: ParameterPoint, dtype: type = np.float64) -> BoundAmplitude:
        """Return the arrays that evaluate this amplitude at a parameter point, and draw its states."""
        return BoundAmplitude(
            self.get_kernel(dtype),
            self._get_helicity_table(self.recorded.helicity_table),
            self.get_input_values(model),
            self._leg_layout,
            bool(self.sampled_legs),
        )

    def evaluate_points(
        self,
        momenta: Float[ArrayLike, "legs 4 n"],
        model: ParameterPoint,
        count: int,
        dtype: type = np.float64,
        alpha_s_ratio: Float[ArrayLike, " n"] | None = None,
    ) -> Float[Array, " n"]:
        """Return `evaluate_batch` for the first `count` points, in any precision. It is not differentiable."""
        values, ratio = self.get_input_values(model), alpha_s_ratio if self.mixes_alpha_s_powers else None
        external = compute_externals(self.subprocess, momenta, values)
        return compute_m2(self.get_kernel(dtype), external, values, count, ratio)

    def evaluate_batch(
        self,
        momenta: Float[Array, "legs 4 n"],
        model: ParameterPoint,
        alpha_s_ratio: Float[Array, " n"] | None = None,
    ) -> Float[Array, " n"]:
        """Return the differentiable |M|² in float64, for momenta with the batch as the last axis.

        With `alpha_s_ratio`, it is |M|² at that multiple of the model's α_s, over `alpha_s_ratio**alpha_s_power`. The
        ratio has no effect unless the amplitude mixes powers of α_s.
        """
        values = self.recorded.input_table.evaluate_expressions(self.subprocess, model)
        external = compute_externals(self.subprocess, momenta, values)
        rows = compute_input_rows(external, values, alpha_s_ratio)
        return self._colour_sum(rows) * compute_normalisation(self.get_kernel(), external, values)

    @cached_property
    def _compiled(self) -> Callable[[Array, ParameterPoint], Array]:
        def evaluate_chunks(momenta: Array, model: ParameterPoint) -> Array:
            # Chunks keep the input rows in the cache, and bound the memory for many points.
            points = momenta.reshape(-1, *momenta.shape[-2:])
            chunk_count = -(-len(points) // executor.get_layout().batch_size)
            padded = jnp.pad(points, ((0, -len(points) % chunk_count), (0, 0), (0, 0)), "edge")
            stacked = padded.reshape(chunk_count, -1, *points.shape[1:])
            values = jax.lax.map(
                lambda chunk: self.evaluate_batch(jnp.moveaxis(chunk, 0, -1), model), stacked
            )
            return values.ravel()[: len(points)].reshape(momenta.shape[:-2])

        return compile_with_wide_vectors(evaluate_chunks)

    def __call__(self, momenta: ArrayLike, model: ParameterValues = None) -> Float[Array, "..."]:
        momenta, point = jnp.asarray(momenta, float), resolve_point(self.subprocess.model, model)
        name, legs = self.subprocess.name, len(self.subprocess.pdg)
        if momenta.shape[-2:] != (legs, 4):
            raise ProcessError(
                f"{name!r} needs momenta of shape [..., {legs}, 4], not {list(momenta.shape)}."
            )
        return self._compiled(momenta, point) if momenta.size else momenta[..., 0, 0]


def list_sampled_legs(subprocess: Subprocess) -> tuple[int, ...]:
    """Return the legs whose helicities can be sampled: the unpolarised massless vector bosons."""
    legs = enumerate(zip(subprocess.particles, subprocess.helicities, strict=True))
    return tuple(
        leg for leg, (particle, fixed) in legs if particle.spin == 3 and not (particle.massive or fixed)
    )


@lru_cache(maxsize=16)
def _build_amplitude(process: str, model: Model | None, keep_widths: bool) -> Amplitude:
    subprocess = replace(parse_subprocess(process, model), breit_wigner_cutoff=0.0)  # no mass window
    return Amplitude(subprocess, record_amplitude(subprocess, keep_widths=keep_widths))


def matrix_element(process: str, model: Model | str | None = None, *, keep_widths: bool = False) -> Amplitude:
    """Build the exact tree-level squared matrix element of one subprocess.

    Args:
        process: a process string without multiparticles, such as "g g > t t~ g" or "g g > t t~ NP^2==1".
        model: a model or its name. By default, the Standard Model with five massless flavours.
        keep_widths: give every propagator its width, as MadGraph's standalone code does. This breaks gauge
            invariance, and serves only to compare with that code.

    Returns:
        A function `(momenta [..., legs, 4], model=None) -> |M|² [...]` in MadGraph's conventions. Its `model` is
        a dictionary with any subset of `Model.parameters`, or for the default model a `StandardModel`. The function
        works under `jax.jit`, `jax.vmap` and `jax.grad`.

    Raises:
        ProcessError: `process` is malformed, impossible, beyond the limits, or a sum over subprocesses.
        ModelError: `model` cannot be loaded, or the process needs a part of it that is not supported.

    Example:
        >>> momenta = 50.0 * np.array([[1, 0, 0, 1], [1, 0, 0, -1], [1, 1, 0, 0], [1, -1, 0, 0]])
        >>> round(float(jaxdip.matrix_element("u u~ > d d~")(momenta)), 4)
        0.4886
        >>> me = jaxdip.matrix_element("u s~ > e+ ve", "sm-ckm")
        >>> round(float(me(momenta, {"lamWS": 0.2}) / me(momenta, {"lamWS": 0.1})), 6)
        4.0
    """
    return _build_amplitude(process, resolve_model(model), keep_widths)
