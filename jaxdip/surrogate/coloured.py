"""The coloured-dipole model: the default surrogate times the fraction of |M|² in one colour assignment.

Along a colour ordering, the product of the eikonal antennae s_ac / (s_ab s_bc) reduces to the product of 1/s_ij over
its links, the pairs of legs that a colour line connects. The fraction is a sum over the orderings that the assignment
allows, with a learned coefficient for each link, plus a colour-independent term.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdip.amplitudes.colour_assignments import match_link_indices
from jaxdip.surrogate.factorised import FACTORISED_SPEC, compute_asymmetric_loss, compute_ordered_inputs
from jaxdip.surrogate.feature_layout import FeatureLayout
from jaxdip.surrogate.invariants import compute_invariants, gather_rows
from jaxdip.surrogate.spec import Constants, SurrogateInputs

_LOG_COLOUR_INDEPENDENT = (
    -2.0
)  # ln of the colour-independent term before training, relative to the mean ordering
_LOG_FORBIDDEN_LINK = (
    -200.0
)  # ln of the factor for a link between unequal colours, which underflows in float32
_MAX_OUTPUT = 6.0


def _compute_inputs(layout: FeatureLayout, points: Float[Array, "legs 6 n"]) -> SurrogateInputs:
    """Extend the default features by a flag for each link, and prepend ln of each ordering's weight to the basis."""
    momenta, links = points[:, :4], np.array(layout.links, int)
    features, basis = compute_ordered_inputs(layout, momenta)
    is_connected = gather_rows(match_link_indices(points[:, 4:]), links).astype(jnp.float32)
    right, left = np.divmod(links, layout.leg_count)
    # A link from a gluon to itself is a feature but occurs in no ordering, so any invariant can fill its row.
    link_invariants = compute_invariants(layout, momenta).get_pairs(right + (right == left), left)
    log_antennae = layout.orderings @ -jnp.log(link_invariants)
    log_antennae -= log_antennae.max(0, keepdims=True)
    log_antennae -= jnp.log(jnp.mean(jnp.exp(log_antennae), 0, keepdims=True))
    log_orderings = log_antennae + layout.orderings @ (_LOG_FORBIDDEN_LINK * (1 - is_connected))
    return SurrogateInputs(jnp.concatenate([features, is_connected]), (log_orderings, *basis))


def _count_outputs(layout: FeatureLayout) -> int:
    return FACTORISED_SPEC.count_outputs(layout) + 1 + len(layout.links)


def _predict_log_fraction(layout: FeatureLayout, log_orderings: Array, outputs: Array) -> Array:
    """`outputs` holds ln of the coefficient of the colour-independent term, then ln of that of each link."""
    outputs = jnp.clip(outputs, -_MAX_OUTPUT, _MAX_OUTPUT)
    colour_independent = jnp.exp(_LOG_COLOUR_INDEPENDENT + outputs[0])
    return jnp.log(colour_independent + jnp.sum(jnp.exp(log_orderings + layout.orderings @ outputs[1:]), 0))


def _fit_constants(
    layout: FeatureLayout, sample: SurrogateInputs, target: np.ndarray, min_target: float
) -> Constants:
    log_fraction = np.log(np.exp(_LOG_COLOUR_INDEPENDENT) + np.exp(np.asarray(sample.basis[0])).sum(0))
    summed_sample = sample._replace(basis=sample.basis[1:])
    return FACTORISED_SPEC.fit_constants(layout, summed_sample, target - log_fraction, min_target)


def _predict_log(
    layout: FeatureLayout, constants: Constants, inputs: SurrogateInputs, outputs: Array
) -> Array:
    summed_outputs, fraction_outputs = jnp.split(outputs, [FACTORISED_SPEC.count_outputs(layout)])
    log_summed = FACTORISED_SPEC.predict_log(
        layout, constants, inputs._replace(basis=inputs.basis[1:]), summed_outputs
    )
    return log_summed + _predict_log_fraction(layout, inputs.basis[0], fraction_outputs)


def _compute_loss(
    layout: FeatureLayout, constants: Constants, inputs: SurrogateInputs, outputs: Array, target: Array
) -> Array:
    return compute_asymmetric_loss(target - _predict_log(layout, constants, inputs, outputs))


COLOURED_SPEC = FACTORISED_SPEC._replace(
    compute_inputs=_compute_inputs,
    count_outputs=_count_outputs,
    fit_constants=_fit_constants,
    predict_log=_predict_log,
    compute_loss=_compute_loss,
)
