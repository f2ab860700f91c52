"""Born amplitudes with the colour and spin correlations that dipole subtraction needs."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxdip.amplitudes.amplitude import Amplitude
from jaxdip.amplitudes.inputs import (
    POLARISATIONS,
    Externals,
    compute_externals,
    get_leg_row,
    list_polarised_resonances,
    to_centre_of_mass,
)
from jaxdip.amplitudes.kernel import compute_m2
from jaxdip.amplitudes.recursion import record_amplitude
from jaxdip.models.parameters import ParameterPoint
from jaxdip.processes.subprocesses import Subprocess

_CASIMIR = {1: 0.0, 3: 4 / 3, 8: 3.0}


def compute_colour_correlation(subprocess: Subprocess, emitter: int, spectator: int) -> float:
    """Return -T_spectator·T_emitter / T_emitter² for up to three partons (hep-ph/9605323, appendix A)."""
    casimirs = [_CASIMIR[abs(particle.colour)] for particle in subprocess.particles]
    assert sum(map(bool, casimirs)) <= 3
    return (2 * (casimirs[emitter] + casimirs[spectator]) - sum(casimirs)) / (2 * casimirs[emitter])


@partial(jax.jit, static_argnames="incoming")
def _replace_polarisation(
    external: Externals, momenta: Array, vector: Array, leg: int, incoming: int
) -> Externals:
    (e, x, y, z), unit = to_centre_of_mass(jnp.concatenate([momenta, vector[None]]), incoming)
    rows = get_leg_row(leg, POLARISATIONS, len(momenta)) + len(momenta) * jnp.arange(4)
    components = jnp.stack([each[-1] * unit for each in (e + z, e - z, x, y)])
    return external._replace(rows=external.rows.at[rows].set(components))


class PolarisedAmplitude:
    """|M_μ v^μ|² for one gluon or photon. Its sum over two orthonormal transverse vectors v is |M|²."""

    def __init__(self, subprocess: Subprocess, leg: int) -> None:
        assert not list_polarised_resonances(subprocess)
        self._amplitude, self._leg = Amplitude(subprocess, record_amplitude(subprocess, polarised=leg)), leg

    def __call__(
        self,
        momenta: Float[Array, "legs 4 n"],
        vector: Float[Array, "4 n"],
        model: ParameterPoint,
        count: int,
    ) -> Float[Array, " n"]:
        """Evaluate the first `count` points, with `vector` as the polarisation."""
        amplitude = self._amplitude
        values = amplitude.get_input_values(model)
        external = compute_externals(amplitude.subprocess, momenta, values)
        external = _replace_polarisation(external, momenta, vector, self._leg, amplitude.subprocess.incoming)
        return compute_m2(amplitude.get_kernel(), external, values, count)
