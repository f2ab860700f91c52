"""The example with a sampler and a surrogate of the user."""

from pathlib import Path

import numpy as np
import pytest

import jaxdip
from examples import own_sampler
from tests.test_examples import parse_numbers


def test_own_sampler(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    value, error = own_sampler.main()
    expected = jaxdip.cross_section(
        "e+ e- > u u~ g", settings={"beams.energy": 45.594, "cuts.durham_y": 0.02}, seed=1
    )
    assert abs(value - expected.value) < 4 * np.hypot(error, expected.error) < 0.1 * value
    assert parse_numbers(capsys.readouterr().out)[:2] == pytest.approx([value, error], abs=0.5)
    assert Path("own_sampler.png").is_file()
