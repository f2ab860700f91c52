"""What a change of each model parameter does to the phase-space points at fixed random numbers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdip.errors import CardError
from jaxdip.integrands.hypercube import index_tree
from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.standard_model import PARAMETER_NAMES
from jaxdip.physics.cuts import apply_cuts
from jaxdip.reweighting.points import get_parameter
from jaxdip.studies.derivative_rules import InputEffect
from jaxdip.studies.estimators.batches import FamilyBatches, list_vetoed_particles
from jaxdip.studies.estimators.inputs import CardValues, resolve_model

# Relative steps of the central differences. Each is about 1% of the range over which a resonance changes shape.
_WIDTH_STEP, _MASS_AND_COUPLING_STEP = 5e-3, 2e-4
_PROBE_SHIFT = -0.01  # the relative change of one model parameter that shows whether it moves the points


def _shift_parameters(card: CardValues, names: Sequence[str]) -> dict[str, float]:
    """Return a value near the card's for each of these parameters."""
    values = {name: float(get_parameter(card.model, name)) for name in names}
    return {name: value + _PROBE_SHIFT * (value or 1) for name, value in values.items()}


def check_fixed_momenta(card: CardValues, names: Sequence[str], feature: str) -> None:
    """Raise CardError, which names `feature`, if a parameter in `names` moves an external mass or a mass window."""
    nominal = card.model
    windows = {each.pdg for group in card.subprocesses for each in group.resonances}
    windows.update(*map(list_vetoed_particles, card.subprocesses))
    externals = {pdg for group in card.subprocesses for row in group.flavours for pdg in row}

    def list_values(point: ParameterPoint, pdg: int) -> list[float]:
        return [float(point.mass(pdg)), *([float(point.width(pdg))] if pdg in windows else [])]

    with jax.ensure_compile_time_eval():
        for name, value in _shift_parameters(card, names).items():
            point = resolve_model(nominal, {name: value})
            for pdg in sorted(windows | externals, reverse=True):
                if not np.allclose(list_values(point, pdg), list_values(nominal, pdg), rtol=1e-12, atol=0):
                    quantity = "the mass window of" if pdg in windows else "the mass of the external"
                    raise CardError(
                        f"{name} moves {quantity} {nominal.model.get_particle(pdg).name}, but {feature} differentiates "
                        "at fixed momenta. Pass a dictionary of the parameters that move no mass."
                    )


def _probe_batch(
    card: CardValues, family: FamilyBatches, names: Sequence[str], values: np.ndarray, batch_index: Array
) -> Array:
    """Return [parameters, 2] booleans: whether a point moves, and whether a point crosses the card's cuts."""
    batch = family.sample_batch(batch_index)
    integrand = index_tree(family.integrands, batch.subprocess_index)

    def map_points(row: Array) -> tuple[Array, Array, Array]:
        model = resolve_model(card.model, dict(zip(names, row, strict=True)))
        momenta, _, jacobian = integrand.map_points(
            batch.draw.u, batch.draw.index, replace(card.parameters, model=model)
        )
        return momenta, jacobian != 0, apply_cuts(card.cuts, integrand.legs, momenta, model)

    momenta, is_physical, is_inside = lax.map(map_points, jnp.asarray(values))
    changes = jnp.stack([jnp.any(momenta[1:] != momenta[:1], (1, 2)), is_inside[1:] != is_inside[:1]], 1)
    return jnp.any(changes & (is_physical[1:] & is_physical[:1])[:, None], -1)


def measure_model_effects(
    card: CardValues, families: Sequence[FamilyBatches], names: tuple[str, ...]
) -> dict[str, InputEffect]:
    """Return the effect of each model parameter in `names`. The only boundaries here are the card's cuts."""
    # Row 0 has the card's model, and row k + 1 has parameter k shifted.
    values = np.where(
        np.eye(len(names) + 1, len(names), -1),
        list(_shift_parameters(card, names).values()),
        [float(get_parameter(card.model, name)) for name in names],
    )

    def probe_batches() -> list[Array]:
        return [
            lax.map(partial(_probe_batch, card, each, names, values), jnp.arange(each.batch_counts.sum()))
            for each in families
        ]

    # This runs while a derivative is being traced. A function compiled ahead of time still gives concrete values.
    effects = np.concatenate(jax.jit(probe_batches).lower().compile()()).any(0)
    widths = {particle.width for particle in card.model.model.particles.values()}
    return {
        name: InputEffect(
            moves,
            crosses,
            _WIDTH_STEP if PARAMETER_NAMES.get(name, name) in widths else _MASS_AND_COUPLING_STEP,
        )
        for name, (moves, crosses) in zip(names, effects.tolist(), strict=True)
    }
