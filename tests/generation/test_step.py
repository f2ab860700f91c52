"""The generation step as one compiled program, its buffers, and the stream of batches on the device."""

import itertools
import math
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxdip
from jaxdip.generation import event_pool, step, stream
from jaxdip.generation.work_units import get_block_capacity
from jaxdip.integrands.evaluator import get_trial_batch_size


def test_device_batches_are_the_events_of_generate_and_a_block_is_one_call(z_jet, monkeypatch):
    calls, insertions = [], []
    compiled, insert_events = step.generate_compiled_block, event_pool.insert_events
    monkeypatch.setattr(step, "generate_compiled_block", lambda *args: calls.append(args) or compiled(*args))
    monkeypatch.setattr(
        event_pool, "insert_events", lambda *args: insertions.append(0) or insert_events(*args)
    )
    batches = list(itertools.islice(jaxdip.iter_events(z_jet, batch_size=4096, seed=3, threads=1), 8))
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(batches))
    assert {len(batch) for batch in batches} == {4096}

    batch_counts = [plan.units.batch_count[: plan.unit_count].sum() for _, plan, _ in calls]
    assert len(insertions) == len(calls) and min(batch_counts) >= 4
    assert "callback" not in str(jax.make_jaxpr(compiled)(*calls[0]))

    expected = jaxdip.generate(z_jet, 8 * 4096, seed=3)  # so short a run goes kernel by kernel
    assert len(calls) == len(batch_counts)
    actual = jaxdip.Events.concatenate(jax.device_get(batches))
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(*pair)


def test_overfull_block_is_repeated_and_loses_no_event(z_jet, monkeypatch):
    capacities, generate_block = set(), step.generate_block
    monkeypatch.setattr(
        step, "generate_block", lambda *args: capacities.add(args[2]) or generate_block(*args)
    )
    underestimated = [
        each._replace(efficiency_stage1=each.efficiency_stage1 / 3) for each in z_jet.calibrations
    ]
    monkeypatch.setattr("jaxdip.generation.work_units._MAX_SECONDS", math.inf)
    events = jaxdip.generate(replace(z_jet, calibrations=tuple(underestimated)), 50_000, seed=1, threads=1)
    assert max(capacities) > get_block_capacity()
    assert np.unique(events.momenta[:, 0, 0]).size == len(events) > get_trial_batch_size()
    value, error = (
        events.summary["run_cross_section_pb"],
        np.hypot(events.summary["run_error_pb"], z_jet.error),
    )
    assert abs(value - z_jet.cross_section) < 4 * error < abs(0.95 * value - z_jet.cross_section)


def test_long_runs_of_built_in_amplitudes_are_compiled(z_jet):
    external = replace(z_jet.evaluators[0], external=jaxdip.ExternalAmplitude(lambda p: p[:, 0, 0]))
    assert stream.should_compile_step(z_jet.evaluators, math.inf)
    assert not stream.should_compile_step([external], math.inf)


@pytest.mark.parametrize("batch_size", [0, 2.5, 10**9])
def test_invalid_batch_size_is_refused_before_set_up(batch_size):
    with pytest.raises(jaxdip.JaxdipError, match="batch_size"):
        jaxdip.iter_events("p p > t t~ j j j j", batch_size)
