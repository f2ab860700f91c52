"""Choose and build the phase-space maps of the subprocesses of a process."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxdip.errors import ProcessError
from jaxdip.models.parameters import ParameterPoint
from jaxdip.phasespace.chains import ChainSpace, list_map_stages
from jaxdip.phasespace.channels.clusters import ClusterChannels, build_cluster_channels
from jaxdip.phasespace.channels.trees import DecayChannels, build_decay_channels, find_resonant_legs
from jaxdip.phasespace.stable import PhaseSpace as PhaseSpace
from jaxdip.phasespace.stable import PhaseSpacePoint as PhaseSpacePoint
from jaxdip.phasespace.tables import pad_tables
from jaxdip.physics.cuts import Cuts, LegClasses, classify_legs
from jaxdip.processes.subprocesses import Subprocess

MAX_CLUSTERINGS, MAX_CHANNELS = 24, 72
_MAX_BREIT_WIGNER_CUTOFF = 1e30  # replaces an infinite value, so that derivatives stay finite


def _build_tables(
    subprocess: Subprocess,
    legs: LegClasses,
    hadronic: bool,
    cuts: Cuts,
    model: ParameterPoint,
    symmetric: bool,
    is_single_system: bool,
) -> tuple[ClusterChannels | None, DecayChannels | None]:
    if is_single_system:
        legs = replace(legs, colourless=tuple(legs.list_final()))
    decaying = legs.colourless if hadronic else legs.list_final()
    decay_part = cluster_part = None
    if len(decaying) > 1:
        decay_part = build_decay_channels(
            subprocess,
            decaying,
            model,
            free_mass=hadronic,
            has_ladders=is_single_system or not hadronic,
            symmetric=symmetric,
        )
    if hadronic:
        max_channels = min(MAX_CLUSTERINGS, MAX_CHANNELS // (len(decay_part.first) if decay_part else 1))
        cluster_part = build_cluster_channels(
            subprocess, legs, model, max_channels=max_channels, cuts=cuts, symmetric=symmetric
        )
    return cluster_part, decay_part


def _find_resonant_system(subprocesses: Sequence[Subprocess], model: ParameterPoint) -> set[int]:
    """Return the products of the resonances with a coloured product, and the legs that are identical to one."""
    system = set[int]().union(*(find_resonant_legs(each, model) for each in subprocesses))
    previous_size = 0
    while len(system) > previous_size:
        previous_size = len(system)
        for ids in (each.identical_leg_ids for each in subprocesses):
            system |= {leg for leg, label in enumerate(ids) if label in {ids[k] for k in system}}
    return system


def _is_electroweak_scattering(subprocess: Subprocess) -> bool:
    """Whether `subprocess` has no strong vertex, and three or more final legs, at least one of them coloured."""
    final = subprocess.particles[subprocess.incoming :]
    return (
        len(final) > 2
        and any(each.colour != 1 for each in final)
        and subprocess.diagrams.strong_powers == {0}
    )


def _build_stable_spaces(
    subprocesses: Sequence[Subprocess],
    hadronic: bool,
    energy: float,
    cuts: Cuts,
    model: ParameterPoint,
    symmetric: bool,
) -> list[PhaseSpace]:
    """Return spaces of equal structure and shapes, for subprocesses without decay chains."""
    hadronic = hadronic and subprocesses[0].incoming == 2
    indices = np.array([list(map(each.model.get_mass_index, each.pdg)) for each in subprocesses], np.int32)
    shared_indices = tuple(np.where((indices == indices[0]).all(0), indices[0], -1).tolist())
    # Only the clusters' maps follow the strong poles, and a cut on the pT of the colourless legs.
    is_single_system = (
        hadronic and cuts.boson_pt is None and all(map(_is_electroweak_scattering, subprocesses))
    )

    def build_spaces(all_legs: list[LegClasses], cuts: Cuts) -> list[PhaseSpace]:
        tables = pad_tables(
            [
                _build_tables(*each, hadronic, cuts, model, symmetric, is_single_system)
                for each in zip(subprocesses, all_legs, strict=True)
            ]
        )
        beam_energy, has_own_masses = np.asarray(energy or 0.0, float), -1 in shared_indices
        return [
            PhaseSpace(beam_energy, legs, *parts, shared_indices, symmetric, own if has_own_masses else None)
            for legs, parts, own in zip(all_legs, tables, indices, strict=True)
        ]

    spaces = build_spaces(list(map(classify_legs, subprocesses)), cuts)
    if not hadronic or is_single_system or not (system := _find_resonant_system(subprocesses, model)):
        return spaces
    extended = [
        replace(each.legs, colourless=tuple(sorted({*each.legs.colourless, *system}))) for each in spaces
    ]
    resonant_spaces = build_spaces(extended, replace(cuts, boson_pt=None))
    return [replace(space, resonant=each) for space, each in zip(spaces, resonant_spaces, strict=True)]


def _build_chain_spaces(
    chains: Sequence[Subprocess],
    hadronic: bool,
    energy: float,
    cuts: Cuts,
    model: ParameterPoint,
    symmetric: bool,
) -> list[ChainSpace]:
    """Return spaces of equal structure and shapes, for chains whose stages have the same kinds of legs."""
    columns: list[list[PhaseSpace]] = []
    omits_azimuth = symmetric
    for stages in zip(*(list_map_stages(chain, model) for chain in chains), strict=True):
        distinct = list(dict.fromkeys(stages))
        built = _build_stable_spaces(distinct, hadronic, energy, cuts, model, symmetric)
        spaces = dict(zip(distinct, built, strict=True))
        columns.append([replace(spaces[stage], symmetric=omits_azimuth) for stage in stages])
        # Only the first stage that has an azimuth may omit it. The channels of every stage use its identical legs.
        omits_azimuth &= len(built[0].legs.list_final()) == 1
    return [
        ChainSpace(
            classify_legs(chain),
            spaces,
            np.array(list(map(chain.model.get_mass_index, chain.pdg)), np.int32),
            np.array(
                [chain.model.get_mass_index(stage.pdg[0]) for stage, _ in chain.list_stages()[1:]], np.int32
            ),
            np.asarray(min(chain.breit_wigner_cutoff, _MAX_BREIT_WIGNER_CUTOFF), float),
            tuple(masks for _, masks in chain.list_stages()),
        )
        for chain, spaces in zip(chains, zip(*columns, strict=True), strict=True)
    ]


def describe_stages(subprocess: Subprocess) -> tuple[object, ...]:
    """Return a key that is equal for chains whose spaces share a pytree structure. Without a chain it is empty."""
    return tuple(
        (masks, stage.roles, tuple(particle.colour == 1 for particle in stage.particles[stage.incoming :]))
        for stage, masks in (subprocess.list_stages() if subprocess.production else ())
    )


def build_phase_spaces(
    subprocesses: Sequence[Subprocess],
    hadronic: bool,
    energy: float,
    cuts: Cuts,
    model: ParameterPoint,
    *,
    symmetric: bool = True,
) -> list[PhaseSpace | ChainSpace]:
    """Return a phase space for each subprocess of one process.

    Those with equal `describe_stages` have the same pytree structure and shapes.

    `energy` is that of each beam in GeV, and a decay ignores it. Here `cuts` and `model` only guide the selection of
    channels: the maps use the values that are passed to each call.
    """
    groups = defaultdict(list)
    for index, subprocess in enumerate(subprocesses):
        if len(subprocess.pdg) == subprocess.incoming + 1 and not (hadronic and subprocess.incoming == 2):
            raise ProcessError(f"{subprocess.name!r} has a single final particle, which needs hadron beams.")
        groups[describe_stages(subprocess)].append(index)
    spaces: dict[int, PhaseSpace | ChainSpace] = {}
    for stages, indices in groups.items():
        build_spaces = _build_chain_spaces if stages else _build_stable_spaces
        built = build_spaces([subprocesses[k] for k in indices], hadronic, energy, cuts, model, symmetric)
        spaces.update(zip(indices, built, strict=True))
    return [spaces[index] for index in range(len(subprocesses))]
