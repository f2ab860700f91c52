"""Consistency checks of one case. None of them needs a stored reference value."""

import itertools
import math
import random
from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import jaxdip
from tests.sweep.amplitudes import build_squared_amplitude, compute_polarised_amplitude
from tests.sweep.cuts import find_dilepton_pairs, scale_cuts
from tests.sweep.grammar import round_threshold
from tests.sweep.particles import (
    FLAVOURS_BY_KIND,
    GLUON,
    KINDS,
    NAMES,
    PHOTON,
    compute_charges,
    format_process,
)
from tests.sweep.reference import Estimate, ReferenceIntegrator

PRECISIONS = {2: 0.01, 3: 0.015, 4: 0.02, 5: 0.03}  # requested from jaxdip, by the number of final legs
MAX_PULL = 4.0
# A comparison is inconclusive if the reference has a larger relative error, that is under 1,000 effective points.
MAX_REFERENCE_ERROR = 0.032
RETRY_POINTS_PER_ITERATION = 100_000
MAX_WARD_RATIO = 1e-14  # of |M·k|² / E² to |M|²
MAX_FLAVOUR_DEVIATION = 1e-7
MAX_FLAVOURS_CHECKED = 24
LOOSENING_FACTORS = (1e-3, 1e-6)
# Of σ, between the two loosened cuts. A finite σ has a fraction of order LOOSENING_FACTORS[0] there, or less.
MAX_UNRESOLVED_FRACTION = 0.01
# Proton beams have default cuts, which zero removes. The other settings avoid compiling further programs.
BASE_SETTINGS = {
    "cuts.jet_pt": 0.0,
    "cuts.jet_dr": 0.0,
    "cuts.dilepton_mass": 0.0,
    "sampling.method": "vegas",
    "surrogate.model": "none",
    "amplitudes.precision": "double",
}


class Outcome(NamedTuple):
    check: str
    status: str  # "pass", "fail" or "inconclusive"
    detail: str


def _build_outcome(check, passed, detail):
    return Outcome(check, "pass" if passed else "fail", detail)


def compare_estimates(check, actual, expected):
    # The floor covers rounding where the integrand is constant.
    error = math.hypot(actual.error, expected.error, 1e-9 * expected.value)
    pull = (actual.value - expected.value) / error
    return _build_outcome(check, abs(pull) < MAX_PULL, f"{actual} vs {expected}, pull {pull:+.1f}")


def is_conclusive(reference):
    """This depends on the reference alone, so a discrepancy cannot make its own comparison inconclusive."""
    return reference.error < MAX_REFERENCE_ERROR * reference.value


def compare_with_reference(check, actual, reference):
    if not is_conclusive(reference):
        return Outcome(check, "inconclusive", f"{actual} vs {reference}")
    return compare_estimates(check, actual, reference)


class CaseChecker:
    """Each `check_*` method yields outcomes, and yields none where it does not apply to the case."""

    def __init__(self, case):
        self.case, self.rng = case, random.Random(case.seed)
        self.subprocesses = jaxdip.subprocesses(case.process)
        self.final_pdg = self.subprocesses[0].pdg[self.subprocesses[0].incoming :]
        self.run_count = 0

    def build_settings(self, cuts):
        beams = {} if self.case.energy is None else {"beams.energy": self.case.energy}
        return BASE_SETTINGS | beams | {f"cuts.{key}": value for key, value in cuts.items()}

    def find_refusal(self, cuts):
        """Return jaxdip's message if it refuses the process with these cuts, and None otherwise."""
        try:
            jaxdip.integrand(self.case.process, settings=self.build_settings(cuts))
        except (jaxdip.CardError, jaxdip.ProcessError) as error:
            return str(error)
        return None

    def compute_cross_section(self, cuts, cut_function=None):
        # An open window on the slicing variable lets all runs of a case share one compiled program.
        window = {self.slice_key: [1e-30, math.inf]} if self.slice_key else {}
        settings, seed = self.build_settings(window | cuts), self.case.seed + self.run_count
        self.run_count += 1
        result = jaxdip.cross_section(
            self.case.process,
            PRECISIONS[len(self.final_pdg)],
            settings=settings,
            cut=cut_function,
            seed=seed,
            threads=1,
        )
        return Estimate(result.value, result.error)

    @cached_property
    def slice_key(self):
        """A window cut on one quantity that varies between events, or None if the process has none."""
        kinds, keys = {KINDS[pdg] for pdg in self.final_pdg}, []
        hadronic = KINDS[self.subprocesses[0].pdg[0]] == "jet"
        if len(find_dilepton_pairs(self.final_pdg)) == 1 and (hadronic or len(self.final_pdg) > 2):
            keys.append("dilepton_mass")
        if hadronic or kinds - {"lepton", "neutrino"}:
            keys.append("ht")
        if "boson_pt" in self.case.cuts:
            keys.append("boson_pt")
        # A key that the case already has is preferred, as the whole family then shares it.
        return next((key for key in keys if key in self.case.cuts), keys[0] if keys else None)

    @cached_property
    def cross_section(self):
        return self.compute_cross_section(self.case.cuts)

    @cached_property
    def integrator(self):
        return ReferenceIntegrator(self.case)

    @cached_property
    def reference_sample(self):
        return self.integrator.integrate(self.case.cuts)

    @cached_property
    def test_momenta(self):
        """Points distributed like events. The sampler's extreme points would test rounding errors instead."""
        weights = np.abs(self.reference_sample.weights)
        indices = np.random.default_rng(self.case.seed).choice(len(weights), 32, p=weights / weights.sum())
        return self.reference_sample.momenta[..., indices]

    def compare_with_sample(self, check, actual, cuts, sample, select_points=lambda sample: True):
        """Compare with the reference `sample`, and after a discrepancy with a new, larger one for the same `cuts`.

        The reference can itself miss a narrow region and underestimate its error. An error of jaxdip persists in
        the second comparison, and the failure stands unless that comparison is conclusive and passes.
        """
        first = compare_with_reference(check, actual, sample.estimate_integral(select_points(sample)))
        if first.status != "fail":
            return first
        larger = ReferenceIntegrator(self.case).integrate(cuts, RETRY_POINTS_PER_ITERATION)
        second = compare_with_reference(check, actual, larger.estimate_integral(select_points(larger)))
        return _build_outcome(check, second.status == "pass", f"{second.detail} (retry after {first.detail})")

    def check_sampler(self):
        yield self.compare_with_sample("sampler", self.cross_section, self.case.cuts, self.reference_sample)

    def check_ward_identities(self):
        """Replace one photon's and one gluon's polarisation by its momentum, with the physical widths."""
        momenta = self.test_momenta
        for boson in (PHOTON, GLUON):
            legs = [
                (each, leg) for each in self.subprocesses for leg, pdg in enumerate(each.pdg) if pdg == boson
            ]
            if legs:
                subprocess, leg = self.rng.choice(legs)
                violation = compute_polarised_amplitude(
                    subprocess, leg, momenta, momenta[leg] / momenta[leg, :1]
                )
                ratio = np.median(violation / build_squared_amplitude(subprocess.name)(momenta))
                yield _build_outcome("ward", ratio < MAX_WARD_RATIO, f"{NAMES[boson]} {ratio:.0e}")

    def check_flavour_groups(self):
        """Grouped flavours must have the |M|² of their representative."""
        members = [(each, flavours) for each in self.subprocesses for flavours in each.flavours[1:]]
        if not members:
            return
        deviations = {}
        for subprocess, flavours in self.rng.sample(members, min(len(members), MAX_FLAVOURS_CHECKED)):
            name = format_process(flavours[: subprocess.incoming], flavours[subprocess.incoming :])
            actual, expected = (
                build_squared_amplitude(each)(self.test_momenta) for each in (name, subprocess.name)
            )
            deviations[name] = np.median(np.abs(actual / expected - 1))
        worst = max(deviations, key=deviations.get)
        passed = all(each < MAX_FLAVOUR_DEVIATION for each in deviations.values())
        yield _build_outcome("flavours", passed, f"{worst} {deviations[worst]:.0e}")

    def check_flavour_coverage(self):
        """The groups must hold each flavour assignment of the process's order in α_s exactly once."""
        words, incoming = self.case.process.replace(">", "").split(), self.subprocesses[0].incoming
        if not {"p", "j"} & set(words):
            return
        counts = Counter(
            (flavours[:incoming][::step], tuple(sorted(flavours[incoming:])))
            for each in self.subprocesses
            for flavours in each.flavours
            for step in (1, -1)[: 1 + each.mirrored]
        )
        slots = [
            FLAVOURS_BY_KIND["jet"] if word in ("p", "j") else [pdg]
            for word, pdg in zip(words, self.subprocesses[0].pdg, strict=True)
        ]
        finals = {tuple(sorted(each)) for each in itertools.product(*slots[incoming:])}
        final_charges = {final: compute_charges(final) for final in sorted(finals)}
        missing = []
        for initial in itertools.product(*slots[:incoming]):
            charges = compute_charges(initial)
            for final in (each for each in final_charges if final_charges[each] == charges):
                if (initial, final) not in counts and self._has_same_order(format_process(initial, final)):
                    missing.append(format_process(initial, final))
        wrong = missing + [format_process(*each) for each, count in counts.items() if count > 1]
        yield _build_outcome("coverage", not wrong, ", ".join(wrong[:3]) or f"{len(counts)} assignments")

    def _has_same_order(self, name):
        try:
            return jaxdip.subprocesses(name)[0].alpha_s_power == self.subprocesses[0].alpha_s_power
        except jaxdip.ProcessError:
            return False

    def check_slices(self):
        """Integrate two slices separately. Compare their sum with the total, and the upper with the reference."""
        sample, key, cuts = self.reference_sample, self.slice_key, self.case.cuts

        def compute_slice_variable(sample):
            final_state = self.integrator.build_final_state(sample.momenta)
            # The hardest pT does not depend on the order of identical legs.
            return final_state.compute_values(key)[0] if key else final_state.pt.max(0)

        values = compute_slice_variable(sample)
        quantile = self.rng.uniform(0.4, 0.85)
        boundary = np.quantile(values, quantile, weights=np.abs(sample.weights), method="inverted_cdf")
        for rounded in (round_threshold(boundary), float(f"{boundary:.4g}"), float(boundary)):
            if 0.1 < np.average(values > rounded, weights=sample.weights) < 0.9:
                break
        if key:
            low, high = cuts.get(key, [1e-30, math.inf])
            lower, upper = (
                self.compute_cross_section(cuts | {key: each}) for each in ([low, rounded], [rounded, high])
            )
        else:
            incoming = self.subprocesses[0].incoming

            def is_above(momenta):
                return jnp.hypot(momenta[:, incoming:, 1], momenta[:, incoming:, 2]).max(1) > rounded

            lower = self.compute_cross_section(cuts, lambda momenta: ~is_above(momenta))
            upper = self.compute_cross_section(cuts, is_above)
        outcome = compare_estimates("slices", lower + upper, self.cross_section)
        yield outcome._replace(detail=f"{key or 'pT'}={rounded:g} {outcome.detail}")
        yield self.compare_with_sample(
            "sampler/slice", upper, cuts, sample, lambda each: compute_slice_variable(each) > rounded
        )

    def find_optional_cuts(self):
        """Return a maximal set of keys that jaxdip allows to be removed together."""
        required = dict(self.case.cuts)
        for key in self.rng.sample(list(required), len(required)):
            remaining = {other: value for other, value in required.items() if other != key}
            if self.find_refusal(remaining) is None:
                required = remaining
        return [key for key in self.case.cuts if key not in required]

    def check_finiteness(self):
        """σ must converge as the optional cuts are loosened, both in jaxdip and in the reference."""
        if not (keys := self.find_optional_cuts()):
            return
        loose, loosest = (scale_cuts(self.case.cuts, keys, factor) for factor in LOOSENING_FACTORS)
        sample = self.integrator.integrate(loosest)
        total = sample.estimate_integral()
        is_resolved = self.integrator.build_final_state(sample.momenta).apply_cuts(loose)
        resolved = sample.estimate_integral(is_resolved)
        # Capping the weights gives a lower bound, whose error is small even if the integral diverges.
        max_weight = np.quantile(sample.weights, 0.99)
        unresolved = replace(sample, weights=np.minimum(sample.weights, max_weight)).estimate_integral(
            ~is_resolved
        )
        converges = unresolved.value - MAX_PULL * unresolved.error < MAX_UNRESOLVED_FRACTION * resolved.value
        status = "fail" if not converges else "pass" if is_conclusive(total) else "inconclusive"
        yield Outcome("finite/reference", status, f"{'+'.join(keys)} {unresolved} of {total}")
        if converges:
            limit = self.compute_cross_section(loosest)
            yield compare_estimates("finite", limit, self.compute_cross_section(loose))
            yield self.compare_with_sample("sampler/loose", limit, loosest, sample)

    @property
    def checks(self):
        return [
            self.check_ward_identities,
            self.check_flavour_groups,
            self.check_flavour_coverage,
            self.check_sampler,
            self.check_slices,
            self.check_finiteness,
        ]
