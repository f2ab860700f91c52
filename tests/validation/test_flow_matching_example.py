from pathlib import Path

import numpy as np

from examples import flow_matching
from tests.comparisons import compute_shape_p_value


def test_flow_matching_is_unbiased_and_beats_the_grid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    comparison, samples = flow_matching.main()
    baseline, flow = comparison.rows.values()
    assert abs(flow.cross_section - baseline.cross_section) < 4 * np.hypot(flow.error, baseline.error)
    columns = [column for data in samples.values() for column in (data.momenta[:, 4, 0], data.weights)]
    assert compute_shape_p_value(*columns) > 1e-4
    # The untrained flow equals the grid, so a larger effective sample size for each trial is due to the training.
    grid_size, flow_size = (
        data.weights.sum() ** 2 / np.square(data.weights).sum() / data.trial_count
        for data in samples.values()
    )
    assert flow_size > 1.1 * grid_size
    assert Path("flow_matching.png").is_file()
