"""The public interface to one subprocess's multichannel phase space, with the batch axes first."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxdip.errors import CardError, SamplingError, format_suggestion
from jaxdip.models.model import Model
from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.standard_model import build_point
from jaxdip.phasespace.chains import ChainSpace
from jaxdip.phasespace.space import PhaseSpace, build_phase_spaces
from jaxdip.physics.cuts import Cuts, apply_cuts
from jaxdip.physics.kinematics import DEFAULT_BEAM_ENERGY
from jaxdip.processes.subprocesses import Subprocess, parse_subprocess, resolve_model

type Points = Float[ArrayLike, "... dim"]
type Momenta = Float[ArrayLike, "... legs 4"]
type Channel = ArrayLike  # integers that broadcast against the points
type WeightedMomenta = tuple[Float[Array, "... legs 4"], Float[Array, "..."]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Multichannel:
    """Invertible maps from the hypercube, with Σ_channel ∫ du weight F = ∫ dx₁ dx₂ dΦₙ F inside the cuts.

    Lepton beams and decays have no dx₁ dx₂. A channel index out of range gives NaN. This is a pytree whose leaves
    include `model` and `cuts`, so derivatives by them can be taken through `dataclasses.replace`.

    Attributes:
        space: the channel tables.
        model: the masses and widths that the maps depend on.
        cuts: the thresholds that the maps depend on.

    Example:
        >>> maps = jaxdip.multichannel("e+ e- > mu+ mu-", 45.0)
        >>> maps.dim, maps.channels
        (2, 1)
    """

    space: PhaseSpace | ChainSpace
    model: ParameterPoint
    cuts: Cuts

    @property
    def dim(self) -> int:
        """The dimension of the unit hypercube."""
        return self.space.dim

    @property
    def channels(self) -> int:
        """The number of channels."""
        return self.space.channels

    def __call__(self, u: Points, channel: Channel = 0) -> WeightedMomenta:
        """Map points of the hypercube to weighted momenta.

        Args:
            u: points `[..., dim]` of the unit hypercube.
            channel: channel indices, which broadcast against the points.

        Returns:
            The momenta `[..., legs, 4]`, and the Jacobian times the channel's fraction, or zero outside the cuts.

        Raises:
            SamplingError: if the array's last axes have the wrong size, or `channel` is not an integer.

        Example:
            >>> maps = jaxdip.multichannel("e+ e- > mu+ mu-", 45.0)
            >>> momenta, weight = maps(np.array([0.25, 0.75]))
            >>> round(8 * np.pi * float(weight), 4)
            1.0
        """
        return self._apply_batched(_compute_weighted_points, u, (self.dim,), channel)

    def map(self, u: Points, channel: Channel = 0) -> WeightedMomenta:
        """Apply one channel's map, without the cuts and the partition of unity.

        Args:
            u: points `[..., dim]` of the unit hypercube.
            channel: channel indices, which broadcast against the points.

        Returns:
            The momenta `[..., legs, 4]`, and the Jacobian dx₁ dx₂ dΦₙ / du.

        Raises:
            SamplingError: if the array's last axes have the wrong size, or `channel` is not an integer.

        Example:
            >>> maps = jaxdip.multichannel("e+ e- > mu+ mu-", 45.0)
            >>> momenta, jacobian = maps.map(np.array([0.25, 0.75]))
            >>> momenta.shape
            (4, 4)
        """
        return self._apply_batched(_map_forward, u, (self.dim,), channel)

    def inverse(self, momenta: Momenta, channel: Channel = 0) -> Float[Array, "... dim"]:
        """Invert one channel's map.

        Args:
            momenta: `[..., legs, 4]` in GeV, with the incoming legs first. They must pass the cuts.
            channel: channel indices, which broadcast against the points.

        Returns:
            The points `[..., dim]` that the channel maps to `momenta`.

        Raises:
            SamplingError: if the array's last axes have the wrong size, or `channel` is not an integer.

        Example:
            >>> maps = jaxdip.multichannel("e+ e- > mu+ mu-", 45.0)
            >>> momenta, jacobian = maps.map(np.array([0.25, 0.75]))
            >>> np.asarray(maps.inverse(momenta)).round(6).tolist()
            [0.25, 0.75]
        """
        return self._apply_batched(_map_inverse, momenta, (len(self.space.mass_indices), 4), channel)

    def share(self, momenta: Momenta, channel: Channel = 0) -> Float[Array, "..."]:
        """Evaluate the partition of unity.

        Args:
            momenta: `[..., legs, 4]` in GeV, with the incoming legs first. They must pass the cuts.
            channel: channel indices, which broadcast against the points.

        Returns:
            The channel's fraction at each point. The fractions of all channels sum to 1.

        Raises:
            SamplingError: if the array's last axes have the wrong size, or `channel` is not an integer.

        Example:
            >>> maps = jaxdip.multichannel("e+ e- > mu+ mu-", 45.0)
            >>> momenta, jacobian = maps.map(np.array([0.25, 0.75]))
            >>> float(maps.share(momenta))
            1.0
        """
        return self._apply_batched(_compute_fraction, momenta, (len(self.space.mass_indices), 4), channel)

    def density(self, momenta: Momenta, channel: Channel = 0) -> Float[Array, "..."]:
        """Evaluate one channel's probability density for uniform u.

        Args:
            momenta: `[..., legs, 4]` in GeV, with the incoming legs first. They must pass the cuts.
            channel: channel indices, which broadcast against the points.

        Returns:
            The density with respect to dx₁ dx₂ dΦₙ, which is the reciprocal of the Jacobian.

        Raises:
            SamplingError: if the array's last axes have the wrong size, or `channel` is not an integer.

        Example:
            >>> maps = jaxdip.multichannel("e+ e- > mu+ mu-", 45.0)
            >>> momenta, jacobian = maps.map(np.array([0.25, 0.75]))
            >>> round(float(maps.density(momenta) * jacobian), 6)
            1.0
        """
        return 1 / self.map(self.inverse(momenta, channel), channel)[1]

    def _apply_batched(
        self, function: Callable[..., Any], values: Any, point_shape: tuple[int, ...], channel: Channel
    ) -> Any:
        values, channel = jnp.asarray(values, float), jnp.asarray(channel)
        if values.shape[-len(point_shape) :] != point_shape:
            raise SamplingError(f"The shape must end in {list(point_shape)}, but is {list(values.shape)}.")
        if not jnp.issubdtype(channel.dtype, jnp.integer):
            raise SamplingError(
                f"A channel is an integer below {self.channels}, not of type {channel.dtype}."
            )
        return _evaluate_batch_last(function, len(point_shape), self, values, channel)


@partial(jax.jit, static_argnums=(0, 1))
def _evaluate_batch_last(
    function: Callable[..., Any], rank: int, maps: Multichannel, values: Array, channel: Array
) -> Any:
    batch, point_shape = jnp.broadcast_shapes(values.shape[:-rank], channel.shape), values.shape[-rank:]
    values = jnp.moveaxis(jnp.broadcast_to(values, batch + point_shape).reshape(-1, *point_shape), 0, -1)
    channel = jnp.broadcast_to(channel, batch).ravel()
    exists = (channel >= 0) & (channel < maps.channels)

    def move_batch_first(result: Array) -> Array:
        result = jnp.where(jnp.broadcast_to(exists, result.shape), result, jnp.nan)
        return jnp.moveaxis(result, -1, 0).reshape(batch + result.shape[:-1])

    return jax.tree.map(
        move_batch_first, function(maps, values, jnp.where(exists, channel, 0).astype(jnp.int32))
    )


def _compute_weighted_points(maps: Multichannel, u: Array, index: Array) -> tuple[Array, Array]:
    momenta, _, weight = maps.space(u, index, maps.model, maps.cuts)
    return momenta, jnp.where(apply_cuts(maps.cuts, maps.space.legs, momenta, maps.model), weight, 0.0)


def _map_forward(maps: Multichannel, u: Array, index: Array) -> tuple[Array, Array]:
    momenta, _, jacobian = maps.space.map_forward(u, index, maps.model, maps.cuts)
    return momenta, jacobian


def _map_inverse(maps: Multichannel, momenta: Array, index: Array) -> Array:
    return maps.space.map_inverse(momenta, index, maps.model, maps.cuts)


def _compute_fraction(maps: Multichannel, momenta: Array, index: Array) -> Array:
    return maps.space.compute_fraction(momenta, index, maps.model, maps.cuts)


def _parse_cuts(settings: Mapping[str, Any]) -> Cuts:
    known = [each.name for each in fields(Cuts) if each.default is None]
    values: dict[str, Any] = {}
    for name, value in settings.items():
        if name not in known:
            raise CardError(f"Unknown cut {name!r}.{format_suggestion(name, known)}")
        if value is not None:
            values[name] = jnp.asarray(value, float)
            is_window = name in ("dilepton_mass", "ht", "boson_pt")
            shape = (
                (2,) if is_window else (np.size(value) or 1,) if name == "jet_pt" and np.ndim(value) else ()
            )
            if values[name].shape != shape:
                raise CardError(
                    f"The cut {name} takes {'[low, high]' if is_window else 'a number'}, not {value!r}."
                )
    return Cuts(**values)


def multichannel(
    process: str | Subprocess,
    energy: float | None = None,
    cuts: Cuts | Mapping[str, Any] | None = None,
    model: Model | str | ParameterPoint | None = None,
    *,
    hadronic: bool | None = None,
) -> Multichannel:
    """Build the multichannel phase space of a subprocess from its propagators.

    Every method of the result works under `jit`, `vmap` and `grad`.

    Args:
        process: a string that names each particle, such as "g g > t t~ g".
        energy: the energy of each beam, in GeV: 6500 by default for hadron beams, and required for others. A decay
            ignores it.
        cuts: thresholds by their names in the run card, such as {"jet_pt": 20}. There are none by default.
        model: a model or its name, or a `StandardModel` with other masses and widths. By default, the Standard Model
            with five massless flavours. A `Subprocess` has its own model.
        hadronic: whether the incoming legs have momentum fractions. By default, quarks and gluons do.

    Returns:
        The maps, as a `Multichannel`.

    Raises:
        ProcessError: if `process` is invalid, is a sum over subprocesses, or has one final leg and no hadron beams.
        ModelError: if `model` cannot be loaded.
        CardError: if `energy` is missing or invalid, or a cut has an unknown name or a wrong shape.

    Example:
        >>> maps = jaxdip.multichannel("e+ e- > mu+ mu-", 45.0)
        >>> momenta, weight = maps(np.array([0.25, 0.75]))
        >>> momenta.shape
        (4, 4)
    """
    parameters = model if isinstance(model, ParameterPoint) else None
    named_model = model.model if isinstance(model, ParameterPoint) else resolve_model(model)
    subprocess = parse_subprocess(process, named_model) if isinstance(process, str) else process
    hadronic = subprocess.roles[0] == "jet" if hadronic is None else hadronic
    if energy is None and subprocess.incoming == 2 and not hadronic:
        raise CardError(f"The beams of {subprocess.name!r} have no default energy. Pass `energy`, in GeV.")
    energy = DEFAULT_BEAM_ENERGY if energy is None else energy
    if not 0 < energy < np.inf:
        raise CardError(f"The energy of a beam must be positive and finite, not {energy}.")
    cuts = cuts if isinstance(cuts, Cuts) else _parse_cuts(cuts or {})
    point = build_point(subprocess.model, parameters)
    (space,) = build_phase_spaces([subprocess], hadronic, energy, cuts, point, symmetric=False)
    return Multichannel(space, point, cuts)
