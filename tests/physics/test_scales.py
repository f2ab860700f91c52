import numpy as np
import pytest

from jaxdip.errors import CardError
from jaxdip.physics.scales import Scales
from tests.phasespace.test_rambo import quick_jit
from tests.physics.test_cuts import LEGS, compute_mass, compute_reference_ht, draw_momenta


@pytest.mark.parametrize(
    ("kind", "central"),
    [
        ("fixed", lambda p: 91.0),
        ("HT/2", lambda p: compute_reference_ht(p) / 2),
        ("sqrt(s)", lambda p: compute_mass(p[2:].sum(0))),
    ],
)
def test_each_scale_agrees_with_its_numpy_reference(kind, central):
    momenta = draw_momenta(20)
    expected = np.array([central(event) for event in np.moveaxis(momenta, -1, 0)])
    mu_r, mu_f = quick_jit(Scales.__call__)(Scales(kind, 91.0, 2.0, 0.5), momenta, LEGS)
    np.testing.assert_allclose([mu_r, mu_f], [2 * expected, expected / 2], rtol=1e-10)


def test_bad_scales_are_named():
    with pytest.raises(CardError, match="Did you mean 'HT/2'"):
        Scales("ht/2")(draw_momenta(1), LEGS)
    with pytest.raises(CardError, match="needs its value"):
        Scales("fixed")(draw_momenta(1), LEGS)
