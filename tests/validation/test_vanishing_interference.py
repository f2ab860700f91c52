"""An interference that is zero by colour."""

import pytest

import jaxdip
from jaxdip.errors import CardError


def test_interference_that_vanishes_by_colour_is_refused():
    with pytest.raises(CardError, match="is zero: its"):
        jaxdip.prepare("u c > u c QCD^2==2", 100, seed=1)
