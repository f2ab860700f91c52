"""Put the rounded momenta of another program's events on the mass shells of a model."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

_NEWTON_STEP_COUNT = 8
type Vectors = Float[np.ndarray, "... 4 n"]


def compute_mass(momentum: Vectors) -> np.ndarray:
    """Return the invariant mass, or 0 where rounding makes its square negative."""
    return np.sqrt(np.maximum(momentum[..., 0, :] ** 2 - np.sum(momentum[..., 1:, :] ** 2, -2), 0))


def _boost_momenta(momenta: Vectors, frame: Vectors, direction: int) -> Vectors:
    """Boost out of the rest frame of `frame` if `direction` is 1, and into it if `direction` is -1."""
    mass, spatial = compute_mass(frame), direction * frame[1:]
    energy = (frame[0] * momenta[:, 0] + np.sum(spatial * momenta[:, 1:], 1)) / mass
    shift = (momenta[:, 0] + energy) / (frame[0] + mass)
    return np.concatenate([energy[:, None], momenta[:, 1:] + shift[:, None] * spatial], 1)


def _rescale_products(products: Vectors, masses: np.ndarray, total: Vectors) -> Vectors:
    """Return momenta with these `masses` and the sum `total`. Their directions in the rest frame do not change."""
    spatial = _boost_momenta(products, products.sum(0), -1)[:, 1:]
    squares, scale, total_mass = np.sum(spatial**2, 1), np.ones(total.shape[1]), compute_mass(total)
    for _ in range(_NEWTON_STEP_COUNT):
        energies = np.sqrt(masses**2 + scale**2 * squares)
        scale -= (energies.sum(0) - total_mass) / (scale * np.sum(squares / energies, 0))
    energies = np.sqrt(masses**2 + scale**2 * squares)
    return _boost_momenta(np.concatenate([energies[:, None], scale * spatial], 1), total, 1)


def project_momenta(
    momenta: Vectors, masses: Sequence[float], incoming_count: int, resonance_masks: Sequence[int]
) -> Vectors:
    """Return conserved momenta with the legs' `masses`. The total and each resonance keep their invariant masses."""
    result = momenta.copy()

    def project_system(mask: int, total: Vectors) -> None:
        legs = [leg for leg in range(len(momenta)) if mask >> leg & 1]
        if len(legs) == 1:
            result[legs[0]] = total
            return
        children: list[int] = []
        for child in (*sorted(resonance_masks, reverse=True), *(1 << leg for leg in legs)):
            if child != mask and not child & (~mask | sum(children)):
                children.append(child)
        products = np.array([sum(momenta[leg] for leg in legs if child >> leg & 1) for child in children])
        child_masses = compute_mass(products)
        for index, child in enumerate(children):
            if child.bit_count() == 1:
                child_masses[index] = masses[child.bit_length() - 1]
        for child, momentum in zip(children, _rescale_products(products, child_masses, total), strict=True):
            project_system(child, momentum)

    total = momenta[incoming_count:].sum(0)
    if incoming_count == 1:
        total *= masses[0] / compute_mass(total)
    with np.errstate(all="ignore"):  # below threshold, the result is NaN
        project_system(2**incoming_count - 1, total)
        project_system(2 ** len(momenta) - 2**incoming_count, total)
    return result
