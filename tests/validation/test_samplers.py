"""Error estimates of every sampler: over 50 seeds, each with its own training, the pulls are standard normal."""

import math

import jax.numpy as jnp
import numpy as np
import pytest

from jaxdip.sampling.integrate import integrate
from jaxdip.sampling.options import FlowOptions, McnnOptions, VegasOptions

SEED_COUNT = 50
VEGAS_OPTIONS = VegasOptions(bins=64, points=50_000)
SHORT_TRAINING = {"hidden": (16,), "points": 50_000, "vegas": VEGAS_OPTIONS}


def evaluate_two_gaussians(u):
    """Two Gaussians of opposite sign, centred on the diagonal."""
    first, second = (jnp.exp(-jnp.square((u - centre) / 0.2).sum(1)) for centre in (1 / 3, 2 / 3))
    return first - 0.5 * second


EXACT_INTEGRAL = 0.5 * (0.1 * math.sqrt(math.pi) * (math.erf(1 / 0.6) + math.erf(2 / 0.6))) ** 2


def is_standard_normal(pulls):
    return (
        abs(pulls.mean()) < 4 / SEED_COUNT**0.5
        and abs(pulls.std(ddof=1) - 1) < 4 / (2 * SEED_COUNT - 2) ** 0.5
    )


@pytest.mark.parametrize(
    "options",
    [VEGAS_OPTIONS, FlowOptions(bins=4, defensive=8, **SHORT_TRAINING), McnnOptions(**SHORT_TRAINING)],
    ids=["vegas", "flow", "mcnn"],
)
def test_pulls_have_unit_width(options):
    results = [
        integrate(evaluate_two_gaussians, dim=2, sampler=options, seed=seed, precision=0.05)
        for seed in range(SEED_COUNT)
    ]
    values, errors = np.array([(result.value, result.error) for result in results]).T
    pulls = (values - EXACT_INTEGRAL) / errors
    print(f"mean {pulls.mean():.2f}, width {pulls.std(ddof=1):.2f}")
    assert is_standard_normal(pulls)
    # The test detects a bias of 2%, and errors that are 3 times too small.
    assert not is_standard_normal((1.02 * values - EXACT_INTEGRAL) / errors)
    assert not is_standard_normal(3 * pulls)
