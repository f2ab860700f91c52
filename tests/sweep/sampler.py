"""RAMBO with VEGAS in NumPy: a phase-space sampler that shares no code with jaxdip and reads no diagram.

RAMBO's sequential form builds a final state from two-body decays in one fixed order of the legs. Here every set of
legs can split into any two subsets, so that each invariant mass, and each angle to a beam, is a coordinate of some
sequence. Every coordinate has a VEGAS grid, and the density is summed recursively over all sequences:

    dΦ(P) = dΦ₂(P; A, B) (m_A dm_A / π) (m_B dm_B / π) dΦ(A) dΦ(B),   dΦ₂ = |p| / (4π m_P) dt dφ / 2π

with t = (1 - cos θ) / 2. The first decay can have its pT as the coordinate instead of t. A set of legs is a bit mask.
"""

from collections import defaultdict

import numpy as np

from tests.sweep.cuts import compute_mass_squared, compute_pt
from tests.sweep.particles import MODEL

ADAPTATION_BIN_COUNT = 24
DEFENSIVE_FRACTION = 0.08  # of the initial distribution, which is mixed into every adapted one
BEAM_SIGNS = (1, -1)


def _compute_update(observed, expected, weights):
    """Return observed / expected for each bin, with one effective point added to both as a prior."""
    prior = weights @ weights / weights.sum()
    return (observed + prior) / (expected + prior)


class Choice:
    """An adaptive categorical distribution."""

    def __init__(self, size):
        self.probabilities = np.full(size, 1 / size)

    def sample(self, rng, count):
        return np.searchsorted(np.cumsum(self.probabilities)[:-1], rng.random(count))

    def adapt(self, weights, indices):
        size = len(self.probabilities)
        observed, expected = np.bincount(indices, weights, size), self.probabilities * weights.sum()
        adapted = self.probabilities * _compute_update(observed, expected, weights)
        self.probabilities = (1 - DEFENSIVE_FRACTION) * adapted / adapted.sum() + DEFENSIVE_FRACTION / size


class VegasGrid:
    """An adaptive piecewise-constant density, which each point can truncate at its own upper limit."""

    def __init__(self, edges, cumulative):
        self.edges = edges
        self.cumulative = self.initial = (cumulative - cumulative[0]) / (cumulative[-1] - cumulative[0])

    def compute_quantile(self, value):
        return np.interp(value, self.edges, self.cumulative)

    def sample(self, rng, max_quantile):
        """Return the values and their quantiles."""
        quantile = rng.random(len(max_quantile)) * max_quantile
        return np.interp(quantile, self.cumulative, self.edges), quantile

    def compute_density(self, value):
        return (np.diff(self.cumulative) / np.diff(self.edges))[np.searchsorted(self.edges[1:-1], value)]

    def adapt(self, weights, quantile, max_quantile):
        """Rescale bins of equal probability by the weight that they received."""
        bins = np.linspace(0, 1, ADAPTATION_BIN_COUNT + 1)
        observed = np.histogram(quantile, bins, weights=weights)[0]
        expected = np.diff(np.minimum(bins[:, None], max_quantile) @ (weights / max_quantile))
        centres = (self.cumulative[1:] + self.cumulative[:-1]) / 2
        update = np.interp(centres, (bins[1:] + bins[:-1]) / 2, _compute_update(observed, expected, weights))
        adapted = np.append(0, np.cumsum(np.diff(self.cumulative) * update))
        self.cumulative = (1 - DEFENSIVE_FRACTION) * adapted / adapted[-1] + DEFENSIVE_FRACTION * self.initial


def build_mass_grid(low, high):
    """The initial density is a sum of flat, logarithmic and Breit-Wigner terms, since any set may resonate."""
    resonances = [
        (MODEL.z_mass, MODEL.z_width, 0.1),
        (MODEL.w_mass, MODEL.w_width, 0.1),
        (MODEL.higgs_mass, MODEL.higgs_width, 0.03),
    ]
    span = high - low
    parts = [np.linspace(low, high, 60), low + span * np.geomspace(1e-9, 1, 120)]
    parts.append(high - span * np.geomspace(1e-9, 0.01, 30))  # where the remaining legs are soft
    parts += [
        mass + width * np.sinh(np.linspace(-1, 1, 30) * np.log(40 / width)) for mass, width, _ in resonances
    ]
    inner = np.unique(np.concatenate(parts).round(12))
    edges = np.array([low, *inner[(inner > low) & (inner < high)], high])
    fraction = (edges - low) / span
    cumulative = 0.3 * fraction + 0.08 * np.log(fraction + 3e-3) + 0.004 * np.log(fraction + 1e-9)
    cumulative -= 0.004 * np.log(1 - fraction + 1e-9)
    for mass, width, probability in resonances:
        cumulative += probability / np.pi * np.arctan(2 * (edges - mass) / width)
    return VegasGrid(edges, cumulative)


def build_angle_grid():
    """The initial density on [0, 1] is flat, with logarithmic peaks at both ends."""
    edges = np.array([0, *(1 / (1 + np.exp(-np.sinh(np.linspace(-3.8, 3.8, 101))))), 1])
    peaks = [np.log((edges + cutoff) / (1 - edges + cutoff)) for cutoff in (1e-3, 1e-10)]
    return VegasGrid(edges, edges + 0.03 * peaks[0] + 0.002 * peaks[1])


def _boost_from_rest(momentum, frame, frame_mass):
    """Boost `momentum` from the rest frame of `frame`."""
    energy = (frame * momentum).sum(0) / frame_mass
    return np.vstack([energy, momentum[1:] + frame[1:] * ((momentum[0] + energy) / (frame[0] + frame_mass))])


def _compute_decay(mass, first_mass, second_mass):
    """Return the first daughter's energy and momentum in the parent's rest frame."""
    kallen = (mass**2 - (first_mass + second_mass) ** 2) * (mass**2 - (first_mass - second_mass) ** 2)
    return (mass**2 + first_mass**2 - second_mass**2) / (2 * mass), np.sqrt(np.abs(kallen)) / (2 * mass)


def _sample_daughters(rng, parent, mass, daughter_masses, t, beam_sign):
    """Return both daughters' momenta, with the first at cos θ = 1 - 2t to a beam in the parent's rest frame."""
    beam = np.array([[1.0], [0], [0], [beam_sign]])
    axis = _boost_from_rest(beam, parent * np.array([[1], [-1], [-1], [-1]]), mass)[1:]
    axis /= np.sqrt((axis**2).sum(0))
    normal = rng.standard_normal(axis.shape)
    normal -= axis * (normal * axis).sum(0)
    direction = (1 - 2 * t) * axis + 2 * np.sqrt(t * (1 - t) / (normal**2).sum(0)) * normal
    momentum = _compute_decay(mass, *daughter_masses)[1]
    return [
        _boost_from_rest(
            np.vstack([np.sqrt(each**2 + momentum**2), sign * momentum * direction]), parent, mass
        )
        for each, sign in zip(daughter_masses, (1, -1), strict=True)
    ]


class RamboVegas:
    """Samples dx₁ dx₂ dΦₙ for proton beams, and dΦₙ at a fixed `total_energy` otherwise."""

    def __init__(self, masses, total_energy, hadronic, subprocess_count=1):
        self.leg_count, self.total_energy, self.hadronic = len(masses), total_energy, hadronic
        self.root = 2 ** len(masses) - 1
        self.min_mass = {
            mask: sum(mass for leg, mass in enumerate(masses) if mask >> leg & 1)
            for mask in range(1, self.root + 1)
        }
        # In ascending order, so that every set follows its subsets.
        self.composites = [mask for mask in self.min_mass if mask.bit_count() > 1]
        self.splittings = {
            mask: [
                (
                    first,
                    mask ^ first,
                    sign,
                    build_mass_grid(0.0, total_energy / 2)
                    if self._uses_pt(mask, sign)
                    else build_angle_grid(),
                )
                for first in range(1, mask)
                if first & mask == first < mask ^ first
                for sign in BEAM_SIGNS
            ]
            for mask in self.composites
        }
        self.choices = {mask: Choice(len(self.splittings[mask])) for mask in self.composites}
        self.mass_grids = {
            mask: build_mass_grid(self.min_mass[mask], total_energy) for mask in self.composites
        }
        self.rapidity_grid = VegasGrid(np.linspace(0, 1, 41), np.linspace(0, 1, 41))
        self.subprocess_choice = Choice(subprocess_count)
        self.draws = defaultdict(
            list
        )  # for each distribution, the indices and coordinates of the last sample

    def _uses_pt(self, mask, beam_sign):
        """Both beams give the same angle for the first decay, so the second one's grid is in pT."""
        return mask == self.root and beam_sign == BEAM_SIGNS[1]

    def _sample_grid(self, rng, grid, indices, limit=np.inf):
        max_quantile = np.broadcast_to(grid.compute_quantile(limit), indices.shape)
        value, quantile = grid.sample(rng, max_quantile)
        self.draws[grid].append((indices, quantile, max_quantile))
        return value

    def _sample_choice(self, rng, choice, indices):
        chosen = choice.sample(rng, len(indices))
        self.draws[choice].append((indices, chosen))
        return chosen

    def _sample_mass(self, rng, mask, indices, limit):
        if mask not in self.mass_grids:
            return np.full(len(indices), self.min_mass[mask])
        return self._sample_grid(rng, self.mass_grids[mask], indices, limit)

    def sample(self, rng, count):
        """Return final momenta [legs, 4, n] in the laboratory frame, x [2, n], and subprocess indices [n]."""
        self.draws.clear()
        all_indices = np.arange(count)
        total_mass, rapidity = np.full(count, self.total_energy), np.zeros(count)
        if self.hadronic:
            total_mass = self._sample_mass(rng, self.root, all_indices, np.inf)
            fraction = self._sample_grid(rng, self.rapidity_grid, all_indices)
            rapidity = (2 * fraction - 1) * np.log(self.total_energy / total_mass)
        total = total_mass * np.array([np.cosh(rapidity), 0 * rapidity, 0 * rapidity, np.sinh(rapidity)])
        pending = defaultdict(list, {self.root: [(all_indices, total, total_mass)]})
        for mask in reversed(self.composites):
            if not pending[mask]:
                continue
            columns = [np.concatenate(column, -1) for column in zip(*pending[mask], strict=True)]
            chosen = self._sample_choice(rng, self.choices[mask], columns[0])
            for index, (first, second, sign, angle_grid) in enumerate(self.splittings[mask]):
                selected = np.flatnonzero(chosen == index)
                indices, parent, mass = (column[..., selected] for column in columns)
                first_mass = self._sample_mass(rng, first, indices, mass - self.min_mass[second])
                masses = first_mass, self._sample_mass(rng, second, indices, mass - first_mass)
                if self._uses_pt(mask, sign):
                    momentum = _compute_decay(mass, *masses)[1]
                    sine = self._sample_grid(rng, angle_grid, indices, momentum) / momentum
                    t = (1 + rng.choice([-1, 1], len(sine)) * np.sqrt(np.abs(1 - sine**2))) / 2
                else:
                    t = self._sample_grid(rng, angle_grid, indices)
                daughters = _sample_daughters(rng, parent, mass, masses, t, sign)
                for part, momentum, part_mass in zip((first, second), daughters, masses, strict=True):
                    pending[part].append((indices, momentum, part_mass))
        momenta = np.empty((self.leg_count, 4, count))
        for leg in range(self.leg_count):
            for indices, momentum, _ in pending[1 << leg]:
                momenta[leg][:, indices] = momentum
        x = total_mass / self.total_energy * np.exp([rapidity, -rapidity])
        return momenta, x, self._sample_choice(rng, self.subprocess_choice, all_indices)

    def compute_density(self, momenta, x, subprocess_index):
        """Return the probability density with which `sample` produces these points."""
        sums = {1 << leg: momentum for leg, momentum in enumerate(momenta)}
        masses, mass_densities = dict(self.min_mass), {}
        densities = dict.fromkeys(sums, 1.0)

        def compute_mass_density(mask, limit):
            if mask not in mass_densities:
                return 1.0
            return mass_densities[mask] / self.mass_grids[mask].compute_quantile(limit)

        for mask in self.composites:
            sums[mask] = sums[mask & -mask] + sums[mask & mask - 1]
            mass = masses[mask] = np.sqrt(np.abs(compute_mass_squared(sums[mask])))
            mass_densities[mask] = self.mass_grids[mask].compute_density(mass) * np.pi / mass
            densities[mask] = 0.0
            for probability, (first, second, sign, angle_grid) in zip(
                self.choices[mask].probabilities, self.splittings[mask], strict=True
            ):
                if sign == BEAM_SIGNS[0]:  # the following splitting differs only in its beam
                    energy, momentum = _compute_decay(mass, masses[first], masses[second])
                    common = densities[first] * densities[second] * 4 * np.pi * mass / momentum
                    common *= compute_mass_density(first, mass - self.min_mass[second])
                    common *= compute_mass_density(second, mass - masses[first])
                fraction = (sums[first][0] - sign * sums[first][3]) / (sums[mask][0] - sign * sums[mask][3])
                t = (1 - (energy - fraction * mass) / momentum) / 2
                if self._uses_pt(mask, sign):
                    pt = compute_pt(sums[first])
                    t_density = angle_grid.compute_density(pt) / angle_grid.compute_quantile(momentum)
                    t_density *= momentum**2 * np.abs(1 - 2 * t) / pt
                else:
                    t_density = angle_grid.compute_density(t)
                densities[mask] += probability * common * t_density
        density = densities[self.root] * self.subprocess_choice.probabilities[subprocess_index]
        if not self.hadronic:
            return density
        # dx₁ dx₂ = 2m dm dy / S
        mass = masses[self.root]
        max_rapidity = np.log(self.total_energy / mass)
        fraction = (1 + np.log(x[0] / x[1]) / (2 * max_rapidity)) / 2
        density *= self.mass_grids[self.root].compute_density(mass) * self.total_energy**2 / (2 * mass)
        return density * self.rapidity_grid.compute_density(fraction) / (2 * max_rapidity)

    def adapt(self, weights):
        """Adapt every distribution to the non-negative `weights` of the last sample."""
        for distribution, draws in self.draws.items():
            indices, *coordinates = (np.concatenate(column) for column in zip(*draws, strict=True))
            selected = np.flatnonzero(weights[indices])
            if selected.size:
                distribution.adapt(weights[indices[selected]], *(each[selected] for each in coordinates))
