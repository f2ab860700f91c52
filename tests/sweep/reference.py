"""The reference cross section. It takes |M|², the flavour groups and the PDF from jaxdip, and nothing else."""

from dataclasses import dataclass
from functools import cache

import numpy as np

import jaxdip
from tests.sweep.amplitudes import build_squared_amplitude, map_padded
from tests.sweep.cuts import FinalState
from tests.sweep.particles import GLUON, KINDS, MASSES, MODEL
from tests.sweep.sampler import RamboVegas

PICOBARN_PER_INVERSE_GEV2 = 0.3893793721e9
POINTS_PER_ITERATION = 10_000
TARGET_PRECISION = 0.012
MAX_ITERATIONS = 30
MAX_TRAINING_ROUNDS = 3
load_default_pdf = cache(jaxdip.load_pdf)


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float

    def __add__(self, other):
        return Estimate(self.value + other.value, float(np.hypot(self.error, other.error)))

    def __str__(self):
        return f"{self.value:.4g}±{self.error:.2g}"


@dataclass(frozen=True)
class WeightedSample:
    """The points with a non-zero weight, out of `trial_count` trials."""

    momenta: np.ndarray  # [legs, 4, n], with the incoming legs first
    subprocess_index: np.ndarray
    weights: np.ndarray
    trial_count: int

    def estimate_integral(self, mask=True):
        weights = self.weights * mask / self.trial_count
        variance = weights @ weights - weights.sum() ** 2 / self.trial_count
        return Estimate(float(weights.sum()), float(np.sqrt(max(variance, 0))))


class ReferenceIntegrator:
    """Integrates one process with `RamboVegas`. The grids persist between calls with different cuts."""

    def __init__(self, case):
        self.subprocesses = jaxdip.subprocesses(case.process)
        self.squared_amplitudes = [build_squared_amplitude(each.name) for each in self.subprocesses]
        first = self.subprocesses[0]
        self.incoming, self.hadronic = first.incoming, KINDS[first.pdg[0]] == "jet"
        self.final_pdg = first.pdg[self.incoming :]
        masses = [MASSES[KINDS[pdg]] for pdg in first.pdg]
        self.total_energy = masses[0] if case.energy is None else 2 * case.energy
        self.sampler = RamboVegas(
            masses[self.incoming :], self.total_energy, self.hadronic, len(self.subprocesses)
        )
        self.rng = np.random.default_rng(case.seed)

    def build_final_state(self, momenta):
        """The grammar's subprocesses differ only in their partons, so they have the same cuts."""
        return FinalState(self.final_pdg, momenta[-len(self.final_pdg) :])

    def _compute_hadronic_factor(self, momenta, x, subprocess_index):
        """Return the parton luminosity times the running of α_s, both at the default scale HT/2."""
        pdf, scale = load_default_pdf(), self.build_final_state(momenta).ht / 2
        first, second = (map_padded(lambda _, x, q: pdf.partons(x, q) / x[None], each, scale) for each in x)
        alpha_s_ratio = map_padded(lambda _, q: pdf.alpha_s(q), scale) / MODEL.alpha_s
        factor = np.zeros(len(scale))
        for index, subprocess in enumerate(self.subprocesses):
            points = np.flatnonzero(subprocess_index == index)
            rows = [[5 if pdg == GLUON else 5 + pdg for pdg in each[:2]] for each in subprocess.flavours]
            luminosity = sum(first[a, points] * second[b, points] for a, b in rows)
            # The cuts are symmetric in z, so exchanging the beams gives an equal contribution.
            factor[points] = (
                luminosity * (1 + subprocess.mirrored) * alpha_s_ratio[points] ** subprocess.alpha_s_power
            )
        return factor

    def _add_beams(self, final, x):
        if self.incoming == 1:
            beams = np.array([1.0, 0, 0, 0])[None, :, None] * x[:1, None] * self.total_energy
        else:
            beams = np.array([[1.0, 0, 0, 1], [1, 0, 0, -1]])[..., None] * x[:, None] * self.total_energy / 2
        return np.concatenate([beams, final])

    @np.errstate(all="ignore")  # points on the boundary of phase space divide by zero, and get no weight
    def sample_points(self, cuts, count, *, adapt=False):
        final, x, subprocess_index = self.sampler.sample(self.rng, count)
        passed = np.flatnonzero(
            self.build_final_state(final).apply_cuts(cuts) & np.isfinite(final).all((0, 1))
        )
        final, x, subprocess_index = final[..., passed], x[:, passed], subprocess_index[passed]
        momenta = self._add_beams(final, x)
        weights = 1 / self.sampler.compute_density(final, x, subprocess_index)
        if self.incoming == 1:
            weights /= 2 * self.total_energy
        else:
            weights *= PICOBARN_PER_INVERSE_GEV2 / (2 * x[0] * x[1] * self.total_energy**2)
        if self.hadronic and passed.size:
            weights *= self._compute_hadronic_factor(momenta, x, subprocess_index)
        else:
            weights *= np.array([len(each.flavours) for each in self.subprocesses])[subprocess_index]
        for index in np.unique(subprocess_index):
            points = subprocess_index == index
            weights[points] *= self.squared_amplitudes[index](momenta[..., points])
        weights[~np.isfinite(weights)] = 0
        if adapt:
            all_weights = np.zeros(count)
            all_weights[passed] = np.abs(weights)
            self.sampler.adapt(all_weights)
        kept = weights != 0
        return WeightedSample(momenta[..., kept], subprocess_index[kept], weights[kept], count)

    def integrate(self, cuts, point_count=POINTS_PER_ITERATION):
        """Train the grids, then return a sample drawn with the grids frozen. `point_count` is per iteration."""
        # A pilot run fixes the sample size, because stopping at a small error would favour low estimates.
        for _ in range(MAX_TRAINING_ROUNDS):
            for _ in range(4 * (len(self.final_pdg) - 1)):
                self.sample_points(cuts, point_count // 2, adapt=True)
            pilot = self.sample_points(cuts, point_count, adapt=True).estimate_integral()
            iterations = (pilot.error / (TARGET_PRECISION * pilot.value)) ** 2 if pilot.value else np.inf
            if iterations < MAX_ITERATIONS / 2:
                break
        samples = [
            self.sample_points(cuts, point_count)
            for _ in range(int(np.clip(1.5 * iterations, 3, MAX_ITERATIONS)))
        ]
        columns = zip(*((each.momenta, each.subprocess_index, each.weights) for each in samples), strict=True)
        return WeightedSample(*(np.concatenate(each, -1) for each in columns), len(samples) * point_count)
