"""The sweep on one random process, and each of its checks on a planted bias. The full sweep is in tests/validation."""

import copy
import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

from tests.sweep import checks
from tests.sweep.checks import CaseChecker, compare_with_reference
from tests.sweep.grammar import iter_cases
from tests.sweep.reference import Estimate
from tests.sweep.runner import SEED
from tests.sweep.sampler import RamboVegas


@pytest.fixture(scope="module")
def shared_checker():
    """The first five-leg case with lepton beams, a photon, a flavour sum and an optional cut, for all checks."""
    cases = iter_cases(
        SEED, lambda initial, final: initial[0] == "lepton" and final == ("photon", "jet", "jet")
    )
    checker = CaseChecker(next(case for case in cases if "j" in case.process and "photon_eta" in case.cuts))
    assert checker.cross_section.value > 0 and checker.reference_sample.weights.size
    return checker


@pytest.fixture
def checker(shared_checker):
    """A copy that keeps the cached results, so that no test depends on those before it."""
    checker = copy.copy(shared_checker)
    checker.rng, checker.integrator = copy.deepcopy(checker.rng), copy.copy(checker.integrator)
    checker.integrator.sampler = copy.deepcopy(checker.integrator.sampler)
    checker.integrator.rng = copy.deepcopy(checker.integrator.rng)
    return checker


def collect_statuses(outcomes):
    return {outcome.check: outcome.status for outcome in outcomes}


def test_random_process_passes_every_check(checker):
    outcomes = [outcome for check in checker.checks for outcome in check()]
    assert all(outcome.status == "pass" for outcome in outcomes), outcomes
    assert set(collect_statuses(outcomes)) == {
        *("ward", "flavours", "coverage", "slices", "finite", "finite/reference"),
        *("sampler", "sampler/slice", "sampler/loose"),
    }


def test_ward_check_detects_a_small_violation(checker, monkeypatch):
    compute_amplitude, offset = checks.compute_polarised_amplitude, np.array([[0], [1e-5], [0], [0]])
    monkeypatch.setattr(
        checks,
        "compute_polarised_amplitude",
        lambda subprocess, leg, momenta, vectors: compute_amplitude(
            subprocess, leg, momenta, vectors + offset
        ),
    )
    assert collect_statuses(checker.check_ward_identities()) == {"ward": "fail"}


def test_finiteness_check_detects_a_missing_refusal(checker):
    checker.find_optional_cuts = lambda: [
        key for key in checker.case.cuts if key in ("photon_pt", "boson_pt")
    ]
    assert collect_statuses(checker.check_finiteness()) == {"finite/reference": "fail"}


def test_flavour_checks_detect_wrong_groups(checker):
    groups = checker.subprocesses
    checker.subprocesses = [replace(groups[0], flavours=tuple(group.pdg for group in groups))]
    assert collect_statuses(checker.check_flavour_groups()) == {"flavours": "fail"}
    for wrong_groups in (groups[1:], groups + groups[:1]):
        checker.subprocesses = wrong_groups
        assert collect_statuses(checker.check_flavour_coverage()) == {"coverage": "fail"}


def test_imprecise_reference_is_inconclusive():
    assert compare_with_reference("sampler", Estimate(1.0, 0.01), Estimate(1.0, 0.1)).status == "inconclusive"


@pytest.mark.parametrize("hadronic", [False, True])
def test_reference_sampler_reproduces_the_massless_volume(hadronic):
    """Φ₄ = s² / (24576 π⁵), and ∫ dx₁ dx₂ (x₁ x₂)² = 1/9. The grids are first adapted to an unrelated function."""
    sampler, rng, energy = RamboVegas([0.0] * 4, 300.0, hadronic), np.random.default_rng(1), 300.0
    for _ in range(2):
        momenta, _, _ = points = sampler.sample(rng, 5000)
        with np.errstate(divide="ignore", invalid="ignore"):
            sampler.adapt(np.nan_to_num(momenta[0, 0] / sampler.compute_density(*points)))
    with np.errstate(divide="ignore", invalid="ignore"):
        weights = np.nan_to_num(1 / sampler.compute_density(*sampler.sample(rng, 100_000)))
    expected = energy**4 / (24576 * math.pi**5) / (9 if hadronic else 1)
    error = weights.std() / math.sqrt(weights.size)
    assert abs(weights.mean() - expected) < 4 * error < 0.04 * expected


def test_grammar_is_reproducible_and_yields_distinct_processes():
    first, second = (list(itertools.islice(iter_cases(SEED), 8)) for _ in range(2))
    assert first == second
    assert len({case.process for case in first}) == 8
