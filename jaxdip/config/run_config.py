"""Resolve a run card into subprocesses and parameters, and validate them before any expensive work."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxdip.config.card import Card, build_card
from jaxdip.config.fingerprint import describe_flavours
from jaxdip.config.model_settings import build_card_point, load_card_model
from jaxdip.config.model_validation import validate_model as validate_model
from jaxdip.config.parameters import MomentumFunction, Parameters
from jaxdip.errors import CardError, ProcessError
from jaxdip.formats.events import PROTON
from jaxdip.models.parameters import ParameterPoint
from jaxdip.models.particles import BOTTOM, GLUON
from jaxdip.models.standard_model import StandardModel
from jaxdip.physics.cuts import Cuts
from jaxdip.physics.feasibility import find_rejecting_cut
from jaxdip.physics.flavour_groups import split_beam_helicities, split_by_cuts, split_mirror_images
from jaxdip.physics.pdf.member import Pdf, load_pdf
from jaxdip.physics.ranges import OBSERVABLES
from jaxdip.physics.scales import Scales
from jaxdip.physics.singularities import build_host_bounds, check_finite
from jaxdip.processes.subprocesses import Subprocess, expand_process

_MIN_SCALE = 1.0  # GeV
_DEFAULT_HADRON_CUTS = {"cuts.jet_pt": [20.0], "cuts.jet_dr": 0.4, "cuts.dilepton_mass": [66.0, math.inf]}
_CUT_OPTIONS = (
    "cut_decays",
    "max_jet_flavour",
    "isolation_em",
    "isolation_exponent",
)  # for which 0 is a value
_DISABLED_THRESHOLDS = (0, math.inf, [0], [0, math.inf])
_PHYSICS_SECTIONS = ("beams.", "model.", "cuts.", "scales.")
# Event files hold the fingerprint, so this set must never change. A physics key that is not in it is hashed
# only if its value differs from the default. Adding a key to the card then leaves older files mergeable.
_ALWAYS_HASHED_KEYS = frozenset(
    {
        *("beams.energy", "beams.pdf", "beams.pdf_member"),
        *("model.top_mass", "model.z_mass", "model.z_width", "model.w_width", "model.higgs_mass"),
        *("model.higgs_width", "model.alpha_s", "model.alpha_inverse", "model.fermi_constant"),
        *("cuts.jet_pt", "cuts.jet_dr", "cuts.dilepton_mass"),
        *("scales.mu", "scales.mur_factor", "scales.muf_factor"),
    }
)


@dataclass(frozen=True)
class RunConfig:
    """A validated card, with the objects that it refers to.

    Attributes:
        card: the card, with every default filled in.
        subprocesses: the subprocesses of `card.process`.
        pdf: the PDF member. Without proton beams it gives only the evolution of α_s.
        cut: the user's cut, applied in addition to the card's.
        scale: the user's central scale, which replaces `scales.mu`.
        default_cuts: the keys of the [cuts] section that have a value although the user set none, such as "jet_pt".
    """

    card: Card
    subprocesses: tuple[Subprocess, ...]
    pdf: Pdf
    cut: MomentumFunction | None = None
    scale: MomentumFunction | None = None
    default_cuts: tuple[str, ...] = ()

    @property
    def incoming(self) -> int:
        """The number of incoming legs: 2 for a collision, 1 for a decay."""
        return self.subprocesses[0].incoming

    @property
    def hadronic(self) -> bool:
        """Whether the beams are protons."""
        return _is_hadronic(self.subprocesses[0])

    @property
    def model(self) -> ParameterPoint:
        """The model's parameter point."""
        return build_card_point(self.card.model, self.subprocesses[0].model)

    @property
    def cuts(self) -> Cuts:
        """The card's cuts, without those whose threshold is 0 or infinite and therefore rejects nothing."""
        return _build_cuts(self.card)

    @property
    def parameters(self) -> Parameters:
        """The physics settings as a pytree on the default device."""
        section, (first_energy, second_energy) = self.card.scales, self.card.beams.energies
        kind, mu = (section.mu, None) if isinstance(section.mu, str) else ("fixed", section.mu)
        scales = Scales(kind, mu, section.mur_factor, section.muf_factor, section.mur, section.muf)
        beams = self.card.beams.antiprotons, math.log(first_energy / second_energy) / 2
        parameters = Parameters(
            self.model, self.cuts, scales, self.pdf.grid, self.hadronic, self.cut, self.scale, *beams
        )
        return jax.device_put(parameters)

    @property
    def beams(self) -> tuple[tuple[int, int], tuple[float, float]]:
        """The PDG numbers of the two beams, and their energies in GeV. For a decay the second beam is 0."""
        pdg, beams = self.subprocesses[0].pdg, self.card.beams
        if self.incoming == 1:
            return (pdg[0], 0), (float(self.model.mass(pdg[0])), 0.0)
        first, second = (
            (-PROTON if each else PROTON for each in beams.antiprotons) if self.hadronic else pdg[:2]
        )
        return (first, second), beams.energies

    def compute_fingerprint(self, *extra_values: Any) -> str:
        """Return a hash of the flavours, the physics settings, the PDF's grid and the repr of `extra_values`.

        It does not depend on how the card was written, nor on the choice of sampler or surrogate.
        """
        defaults = type(self.card)(process=self.card.process).to_settings() | _DEFAULT_HADRON_CUTS
        settings = {
            key: value
            for key, value in self.card.to_settings().items()
            if key in _ALWAYS_HASHED_KEYS
            or (key.startswith(_PHYSICS_SECTIONS) and value != defaults.get(key))
        }
        settings["beams.pdf"] = self.pdf.checksum
        flavours, conditions = describe_flavours(self.card, self.subprocesses)
        if self.card.model.name is not None:
            settings = {key: value for key, value in settings.items() if not key.startswith("model.")}
        settings |= conditions
        return hashlib.sha256(repr((flavours, sorted(settings.items()), extra_values)).encode()).hexdigest()[
            :16
        ]


def _build_cuts(card: Card) -> Cuts:
    values: dict[str, Any] = {"ranges": {}}
    for name, value in card.cuts:
        if name in OBSERVABLES:
            values["ranges"] |= {
                f"{name}.{classes}": np.array(window)
                for classes, window in (value or {}).items()
                if window != [0, math.inf] or name == "opposite_rapidity"
            }
        elif (
            name != "bwcutoff"
            and value is not None
            and (name in _CUT_OPTIONS or value not in _DISABLED_THRESHOLDS)
        ):
            values[name] = np.array(value) if isinstance(value, list) else value
    for name in ("isolation_epsilon", "isolation_exponent", "isolation_em"):
        if name in values and "isolation_radius" not in values:
            raise CardError(f"cuts.{name} has no effect without cuts.isolation_radius.")
    return Cuts(**values)


def _split_by_beams(card: Card, group: Subprocess) -> list[Subprocess]:
    """Return the parts of `group` that the beams weight differently, or raise CardError for a key they cannot have."""
    beams, is_hadronic = card.beams, _is_hadronic(group)
    has_unequal_energies, is_collision = beams.energy != beams.cm_energy, group.incoming == 2
    if beams.particles and not is_hadronic:
        raise CardError(f"beams.particles needs incoming quarks or gluons, unlike {group.name!r}.")
    is_massless_collision = is_collision and not any(each.massive for each in group.particles[:2])
    if has_unequal_energies and not (is_hadronic or is_massless_collision):
        raise CardError(
            f"Unequal values of beams.energy need protons or massless leptons, unlike {group.name!r}."
        )
    if beams.polarisation and any(beams.polarisation):
        if is_hadronic or not is_collision:
            raise CardError(f"beams.polarisation needs lepton beams, unlike {group.name!r}.")
        return list(split_beam_helicities(group, beams.polarisation))
    return split_mirror_images(group) if has_unequal_energies or len(set(beams.antiprotons)) > 1 else [group]


def _drop_rejected(card: Card, cuts: Cuts, groups: list[Subprocess]) -> list[Subprocess]:
    """Return `groups` without those that a cut rejects for their legs alone, unless that leaves none."""
    if not cuts.ranges and cuts.boson_pt is None:
        return groups
    point, energy = build_card_point(card.model, groups[0].model), card.beams.cm_energy
    bounds = (build_host_bounds(group, cuts, point, energy, _is_hadronic(group)) for group in groups)
    return [
        group for group, each in zip(groups, bounds, strict=True) if not find_rejecting_cut(each)
    ] or groups


def _is_hadronic(subprocess: Subprocess) -> bool:
    return subprocess.incoming == 2 and all(abs(pdg) <= BOTTOM or pdg == GLUON for pdg in subprocess.pdg[:2])


def _validate_beams(card: Card, groups: tuple[Subprocess, ...]) -> None:
    first, process = groups[0], card.process
    initial_roles = first.roles[: first.incoming]
    if len({_is_hadronic(group) for group in groups}) > 1:
        raise ProcessError(f"All subprocesses must have the same beams, unlike those of {process!r}.")
    if first.incoming == 1 and len({group.pdg[0] for group in groups}) > 1 and ";" in process:
        raise ProcessError(f"All process lines must decay the same particle, unlike those of {process!r}.")
    if first.incoming == 1 and not first.particles[0].massive:
        raise ProcessError(f"{process!r} is impossible: a massless particle does not decay.")
    if first.incoming == 1 or _is_hadronic(first):
        return
    if initial_roles != ("lepton", "lepton"):
        raise ProcessError(
            f"The beams of {process!r} are not supported: use two protons or two charged leptons."
        )
    if len({row[:2] for group in groups for row in group.flavours}) > 1:
        raise ProcessError(f"Each lepton beam is one particle, such as e+, but {process!r} has several.")
    if "energy" not in card.beams.model_fields_set:
        raise CardError(
            f"{process!r} has lepton beams, which have no default energy. Set beams.energy to the energy of "
            "each beam in GeV."
        )


def _validate_fixed_scale(config: RunConfig) -> None:
    """Refuse a factor that moves a fixed scale to where α_s and the PDFs are only extrapolated."""
    scales = config.card.scales
    for name, fixed, factor in (
        ("mur", scales.mur, scales.mur_factor),
        ("muf", scales.muf, scales.muf_factor),
    ):
        mu = fixed or (None if config.scale else scales.mu)
        if config.hadronic and isinstance(mu, int | float) and factor * mu < _MIN_SCALE:
            raise CardError(
                f"scales.{name if fixed else 'mu'} × scales.{name}_factor is {factor * mu:g} GeV, "
                f"but must be at least {_MIN_SCALE:g} GeV."
            )


def _validate_function_shape(name: str, function: MomentumFunction | None, leg_count: int) -> None:
    if function is None:
        return
    try:
        # No process has 11 legs, so a function that indexes the wrong axis cannot return the expected shape.
        shape = jax.eval_shape(function, jax.ShapeDtypeStruct((11, leg_count, 4), float)).shape
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise CardError(
            f"`{name}` must be a JAX function of momenta [n, {leg_count}, 4], but failed: {cause}"
        ) from error
    if shape != (11,):
        raise CardError(f"`{name}` must map momenta [11, {leg_count}, 4] to shape [11], not {list(shape)}.")


def expand_card_process(card: Card, merge_proportional: bool = True) -> tuple[Subprocess, ...]:
    """Return the subprocesses of a card. Unless `merge_proportional`, no flavour factor depends on a parameter."""
    groups = expand_process(
        card.process, load_card_model(card.model), merge_proportional, tuple(card.define.items())
    )
    cuts = _build_cuts(card)
    parts = [
        replace(each, breit_wigner_cutoff=card.cuts.bwcutoff)
        for group in groups
        for part in split_by_cuts(group, cuts, card.cuts.dilepton_mass is None)
        for each in _split_by_beams(card, part)
    ]
    return tuple(_drop_rejected(card, cuts, parts))


def resolve_config(
    card: Card,
    cut: MomentumFunction | None = None,
    scale: MomentumFunction | None = None,
    on_cut_error: Callable[[CardError], None] | None = None,
) -> RunConfig:
    """Expand the process, fill in the default cuts, load the PDF, and validate the result.

    Args:
        card: the card as the user wrote it. Some checks depend on which of its keys were set explicitly.
        cut: the user's cut.
        scale: the user's central scale.
        on_cut_error: receives each error about an infinite or zero cross section, in place of raising it.

    Raises:
        ProcessError: the process or its beams are not supported.
        CardError: a setting is missing or inconsistent, or the cuts leave the cross section infinite or zero.
        PdfError: the PDF cannot be loaded.
    """
    groups = expand_card_process(card)
    for group in groups if card.amplitudes.colour == "sampled" else ():
        if all(each.colour == 1 for each in group.particles):
            raise CardError(f'{group.name!r} has no coloured leg, so amplitudes.colour cannot be "sampled".')
    if (cut or scale) and len({len(group.pdg) for group in groups}) > 1:
        raise CardError(
            "`cut` and `scale` take momenta [n, legs, 4], so they need process lines of one multiplicity. "
            "Generate each multiplicity separately."
        )
    _validate_beams(card, groups)
    if isinstance(point := build_card_point(card.model, groups[0].model), StandardModel):
        validate_model(point, groups, card.model.model_fields_set)
    default_cuts: tuple[str, ...] = ()
    if _is_hadronic(groups[0]):
        settings = card.to_settings()
        default_cuts = tuple(key.removeprefix("cuts.") for key in _DEFAULT_HADRON_CUTS if key not in settings)
        card = build_card(_DEFAULT_HADRON_CUTS | settings)
    pdf = load_pdf(card.beams.pdf, card.beams.pdf_member)
    if card.beams.pdf.strip().isdecimal():
        beams = card.beams.model_copy(update={"pdf": pdf.name, "pdf_member": pdf.member})
        card = card.model_copy(update={"beams": beams})
    config = RunConfig(card, groups, pdf, cut, scale, default_cuts)
    cuts, point = config.cuts, config.model
    for group in groups:
        try:
            check_finite(group, cuts, point, card.beams.cm_energy, config.hadronic)
        except CardError as error:
            if on_cut_error is None:
                raise
            on_cut_error(error)
    _validate_fixed_scale(config)
    _validate_function_shape("cut", cut, len(groups[0].pdg))
    _validate_function_shape("scale", scale, len(groups[0].pdg))
    return config
