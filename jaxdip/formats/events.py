"""The in-memory event record: a struct of arrays that users receive and that every writer takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxdip.display import get_quantity_and_unit, render_events
from jaxdip.errors import JaxdipError, import_extra
from jaxdip.formats.selection import Selection, combine_selections

PROTON = 2212
UNKNOWN_HELICITY = 9  # as in the Les Houches accord
MOMENTUM_FIELDS = ("E", "px", "py", "pz")  # the names that the library vector gives to the components
# `RunInfo.card` has one comment line, with this prefix, for each user function.
FUNCTION_COMMENT_PREFIX = "# A user's function: "
SIGNATURE_TOLERANCE = 1e-6  # of `RunInfo.function_signatures`, for equal functions


@dataclass(frozen=True)
class Variation:
    """The description of one alternative weight.

    Attributes:
        name: a name that is unique within a sample.
        mur: the factor on the renormalisation scale.
        muf: the factor on the factorisation scale.
        pdf_id: the LHAPDF id of the PDF member; 0 if there is none, or the set has no index.
        pdf_error_type: for a PDF variation, the set's `ErrorType`, such as "replicas". Empty if unknown.
        pdf_checksum: for a PDF variation, the first digits of the member's checksum. Empty if unknown.
    """

    name: str
    mur: float = 1.0
    muf: float = 1.0
    pdf_id: int = 0
    # Files of format 1 lack these two, and must compare equal to files that have them.
    pdf_error_type: str = field(default="", compare=False)
    pdf_checksum: str = field(default="", compare=False)


class ProcessInfo(NamedTuple):
    """The process lines that have one process number: their cross section, its error, and their largest leg count."""

    id: int
    cross_section: float
    error: float
    leg_count: int


@dataclass(frozen=True)
class RunInfo:
    """The settings and the cross section of a run, which are known before its first event.

    Attributes:
        beams: PDG ids of the +z and -z beams; (pdg, 0) for a decay.
        energies: their energies in GeV.
        pdf_id: LHAPDF id of the PDF member; 0 if there is none, or it is unknown.
        incoming: 2 for a collision, 1 for a decay.
        cross_section: the generator's integrated cross section in pb, or a decay's width in GeV.
        error: its standard error.
        unit_weight: the absolute weight of an event that is not overweight.
        alpha_qed: the electromagnetic coupling.
        card: the resolved run card, as TOML.
        seed: the seed of the run.
        version: the release of jaxdip.
        physics: a hash of the physics settings. Only files that agree on it can be merged.
        generator: a hash of the prepared generator. Files with the same hash have fully correlated errors.
        variations: one entry for each column of `Events.variations`.
        function_signatures: a number of order 1 for each user-supplied cut, scale or amplitude, by name. Equal
            functions have signatures that agree within 1e-6.
        selection_id: in a file of events that a boolean mask selected, a hash of those events; else empty.
        slha: the parameter card of a named model, with the quantum numbers of its new particles; else empty.
        processes: `id`, `cross_section`, `error` and `leg_count` for each process number. Empty in files of format 1.
        has_decay_chains: whether a process line has a decay chain.
    """

    beams: tuple[int, int]
    energies: tuple[float, float]
    pdf_id: int
    incoming: int
    cross_section: float
    error: float
    unit_weight: float
    alpha_qed: float
    card: str
    seed: int
    version: str
    physics: str
    generator: str
    variations: tuple[Variation, ...] = ()
    function_signatures: dict[str, float] = field(default_factory=dict)
    selection_id: str = ""
    slha: str = field(default="", repr=False)
    processes: tuple[ProcessInfo, ...] = ()
    has_decay_chains: bool = False

    @property
    def has_proton_beams(self) -> bool:
        """Whether the incoming legs are partons of protons."""
        return PROTON in map(abs, self.beams)


@dataclass(frozen=True)
class _StaticFields:
    """The fields of `Events` that are not pytree leaves. `info` and `summary` hold dictionaries, which have no hash."""

    info: RunInfo = field(hash=False)
    summary: dict[str, Any] = field(hash=False)
    selection: Selection | None


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False, repr=False)
class Events:
    """A sample of events. The incoming legs come first, +z before -z.

    If the process lines differ in multiplicity, the shorter events end in legs whose `pdg` and other values are 0.

    `events[mask]` selects a region of phase space, and has that region's `cross_section` and `error`. A slice or an
    index array takes a subsample, and keeps them.

    The arrays are NumPy or JAX arrays, and are the leaves of a JAX pytree. `info`, `summary` and `selection` are
    static, so a jitted function compiles once for all samples that have equal shapes and agree on those three.

    Attributes:
        momenta: [n, legs, 4], as (E, px, py, pz) in GeV.
        weights: [n], the nominal weights, which can be negative or exceed the unit weight. Before any mask, their
            mean estimates the cross section.
        pdg: [n, legs], the PDG ids.
        colours: [n, legs, 2], the Les Houches colour and anticolour tags; 0 for none.
        masses: [legs], in GeV; or [n, legs] if the subprocesses differ in their masses.
        mu_r: [n], the renormalisation scale in GeV.
        mu_f: [n], the factorisation scale in GeV.
        alpha_s: [n], the strong coupling at `mu_r`.
        resonances: [n, slots], the PDG ids of the intermediate particles, which may be nested; 0 in an unused slot.
        daughters: [n, slots], for each resonance a bit mask of the legs that descend from it.
        variations: [n, variations], the absolute alternative weights that `info.variations` describes.
        info: the settings and the cross section of the whole run.
        summary: the statistics of the run; empty for a subset or a concatenation.
        pdf_values: [n, 2], x·f(x, `mu_f`) of the incoming partons. None without proton beams, or if unknown.
        selection: the record of the boolean masks that selected these events; None if there were none.
        helicities: [n, legs], as -1, 0 or 1 in the partonic centre-of-mass frame; 9 if unknown.
        process_ids: [n], the number of each event's process line.

    Example:
        >>> events = jaxdip.generate("u u~ > e- e+", 100, seed=1)
        >>> events.momenta.shape
        (100, 4, 4)
        >>> forward = events.momenta[:, 2, 3] > 0
        >>> round((events[forward].cross_section + events[~forward].cross_section) / events.cross_section, 6)
        1.0
    """

    momenta: Float[np.ndarray, "n legs 4"]
    weights: Float[np.ndarray, " n"]
    pdg: Int[np.ndarray, "n legs"]
    colours: Int[np.ndarray, "n legs 2"]
    masses: Float[np.ndarray, "*n legs"]
    mu_r: Float[np.ndarray, " n"]
    mu_f: Float[np.ndarray, " n"]
    alpha_s: Float[np.ndarray, " n"]
    resonances: Int[np.ndarray, "n resonances"]
    daughters: Int[np.ndarray, "n resonances"]
    variations: Float[np.ndarray, "n variations"]
    info: RunInfo
    summary: dict[str, Any] = field(default_factory=dict)
    pdf_values: Float[np.ndarray, "n 2"] | None = None
    selection: Selection | None = None
    helicities: Int[np.ndarray, "n legs"] = field(default_factory=lambda: np.zeros((0, 0), int))
    process_ids: Int[np.ndarray, " n"] = field(default_factory=lambda: np.zeros(0, int))

    def __post_init__(self) -> None:
        if not self.helicities.size:
            object.__setattr__(self, "helicities", UNKNOWN_HELICITY * (self.pdg != 0))
        if not self.process_ids.size:
            xp = self.weights.__array_namespace__()
            process_ids = xp.full_like(self.weights, list_processes(self.info)[0].id, dtype=int)
            object.__setattr__(self, "process_ids", process_ids)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], _StaticFields]:
        """Return the arrays with their names, and the static fields."""
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _ARRAY_FIELDS]
        return leaves, _StaticFields(self.info, self.summary, self.selection)

    @classmethod
    def tree_unflatten(cls, static: _StaticFields, leaves: Sequence[Any]) -> Events:
        """Rebuild a sample without `__post_init__`, because JAX also passes leaves that are not arrays."""
        events = object.__new__(cls)
        vars(events).update(zip(_ARRAY_FIELDS, leaves, strict=True), **vars(static))
        return events

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, index: Any) -> Events:
        """Return a subset of the events, with unchanged weights and an empty summary.

        A boolean mask selects a region of phase space, so the result has that region's cross section. An integer,
        a slice or an index array takes a subsample, which has the same cross section as these events.
        """
        selection = self.selection
        if not isinstance(index, slice):
            index = self._normalise_index(index)
            if index.dtype == bool and not index.all():
                tested = Selection.from_mask(np.asarray(self.momenta), self.weights, index)
                selection = tested if selection is None else selection.apply_mask(tested)
        arrays = {name: getattr(self, name)[index] for name in _list_per_event_fields(self)}
        pdf_values = None if self.pdf_values is None else self.pdf_values[index]
        return replace(self, summary={}, pdf_values=pdf_values, selection=selection, **arrays)

    def _normalise_index(self, index: Any) -> np.ndarray:
        """Return `index` as a one-dimensional NumPy array of integers or of one boolean for each event."""
        # `np.nonzero` returns its index array in a tuple.
        array = np.atleast_1d(index[0] if isinstance(index, tuple) and len(index) == 1 else index)
        if array.ndim > 1 or (array.dtype == bool and len(array) != len(self)):
            raise IndexError(
                f"An index or mask of shape {list(array.shape)} does not fit {len(self)} events."
            )
        # JAX would clamp an index that is out of range.
        if array.dtype.kind in "iu" and (invalid := array[(array < -len(self)) | (array >= len(self))]).size:
            raise IndexError(f"The index {invalid[0]} is out of range for {len(self)} events.")
        return array if array.size else array.astype(int)

    def __repr__(self) -> str:
        _, unit = get_quantity_and_unit(self.info.incoming)
        size = f"{len(self)} events of {self.pdg.shape[1]} legs"
        return f"Events({size}, {self.cross_section:.6g} ± {self.error:.2g} {unit})"

    def _repr_html_(self) -> str:
        return render_events(self)

    def to_awkward(self) -> Any:
        """Return the events as an Awkward Array, whose momenta have the behaviours of the library vector.

        Returns:
            One record for each event. `particles` lists the legs and `resonances` the intermediate particles, both
            without padding. The weights are unchanged, and `attrs` has `cross_section` and `error`.
            docs/reference/analysis.md lists the fields.

        Raises:
            MissingExtraError: awkward or vector is not installed.

        Example:
            >>> particles = jaxdip.generate("u u~ > e- e+", 100, seed=1).to_awkward().particles
            >>> leptons = particles[abs(particles.pdg) == 11]
            >>> bool(np.min((leptons[:, 0] + leptons[:, 1]).mass) > 66)
            True
        """
        return _build_awkward_array(jax.tree.map(np.asarray, self))

    @staticmethod
    def concatenate(chunks: Sequence[Events]) -> Events:
        """Join samples of one run, or of runs with the same settings, in order.

        Selections from the same events add up, so `events[mask]` and `events[~mask]` give the whole sample.
        Selections from different events are taken to apply the same cut, and are pooled.

        Args:
            chunks: the samples. The result has the `info` of the first, and an empty summary.

        Returns:
            All their events, as NumPy arrays.

        Raises:
            JaxdipError: there are no samples, they differ in physics settings or variations, or they were read
                from the files of different selections.

        Example:
            >>> events = jaxdip.generate("u u~ > e- e+", 100, seed=1)
            >>> forward = events.momenta[:, 2, 3] > 0
            >>> joined = jaxdip.Events.concatenate([events[forward], events[~forward]])
            >>> len(joined), joined.cross_section == events.cross_section
            (100, True)
        """
        if not chunks:
            raise JaxdipError("There are no events to concatenate.")
        for name in ("physics", "variations", "selection_id"):
            if any(getattr(chunk.info, name) != getattr(chunks[0].info, name) for chunk in chunks):
                raise JaxdipError(f"Cannot concatenate samples that differ in info.{name}.")
        chunks = [jax.tree.map(np.asarray, chunk) for chunk in chunks]
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(chunk, name) for chunk in chunks])
            for name in _list_per_event_fields(chunks[0])
        }
        if any(chunk.pdf_values is not None for chunk in chunks):
            arrays["pdf_values"] = np.concatenate([get_pdf_values(chunk) for chunk in chunks])
        selection = None
        if any(chunk.selection for chunk in chunks):
            selection = combine_selections(
                [
                    chunk.selection
                    or Selection.from_mask(chunk.momenta, chunk.weights, np.ones(len(chunk), bool))
                    for chunk in chunks
                ]
            )
        return replace(chunks[0], summary={}, selection=selection, **arrays)

    @property
    def cross_section(self) -> float:
        """The cross section in pb, or a decay's width in GeV: that of the run, or of the region that masks selected."""
        return self._estimate_cross_section()[0]

    @property
    def error(self) -> float:
        """The standard error of `cross_section`. For a selection it includes the binomial error."""
        return self._estimate_cross_section()[1]

    def _estimate_cross_section(self) -> tuple[float, float]:
        run_estimate = self.info.cross_section, self.info.error
        return self.selection.estimate_cross_section(*run_estimate)[:2] if self.selection else run_estimate

    @property
    def effective_events(self) -> float:
        """Kish's effective sample size, (Σw)² / Σw²."""
        squared_weight_sum = np.sum(self.weights**2)
        return float(np.sum(self.weights) ** 2 / squared_weight_sum) if squared_weight_sum else 0.0


def list_processes(info: RunInfo) -> tuple[ProcessInfo, ...]:
    """Return the processes that a file header lists. A single one has the cross section of the whole sample."""
    if len(info.processes) > 1:
        return info.processes
    (process,) = info.processes or (ProcessInfo(1, 0.0, 0.0, 0),)
    return (process._replace(cross_section=info.cross_section, error=info.error),)


def get_pdf_values(events: Events) -> Float[np.ndarray, "n 2"]:
    """Return `events.pdf_values`, or zeros, which mean "unknown" in event files."""
    return np.zeros((len(events), 2)) if events.pdf_values is None else events.pdf_values


def compute_momentum_fractions(events: Events) -> Float[np.ndarray, "n 2"]:
    """Return the momentum fractions x of the two massless incoming partons."""
    return events.momenta[:, :2, 0] / np.array([events.info.energies])


def get_shower_scale(events: Events) -> Float[np.ndarray, " n"]:
    """Return the scale at which a parton shower starts, in GeV.

    Pythia's LHEH5 reader takes it from the column of μR, so the other formats give μR as well.
    """
    return events.mu_r


def summarise_sample(info: RunInfo, event_count: int, effective_events: float) -> dict[str, Any]:
    """Return the summary entries of a sample that is not the direct output of one run."""
    keys = ("cross_section_pb", "error_pb") if info.incoming == 2 else ("width_gev", "error_gev")
    estimate = dict(zip(keys, (info.cross_section, info.error), strict=True))
    return estimate | {"events": event_count, "effective_events": effective_events}


def normalise_selection(events: Events) -> Events:
    """Return a selection as a sample of its own, whose `info`, summary and mean weight give its cross section."""
    if events.selection is None:
        return events
    estimate = events.selection.estimate_cross_section(events.info.cross_section, events.info.error)
    parts = (events[events.process_ids == process.id] for process in events.info.processes)
    info = replace(
        events.info,
        processes=tuple(
            process._replace(cross_section=part.cross_section, error=part.error)
            for process, part in zip(events.info.processes, parts, strict=True)
        ),
        cross_section=estimate.cross_section,
        error=estimate.error,
        unit_weight=estimate.weight_factor * events.info.unit_weight,
        selection_id=events.selection.compute_id(),
    )
    return replace(
        events,
        weights=estimate.weight_factor * events.weights,
        variations=estimate.weight_factor * events.variations,
        info=info,
        summary=events.summary | summarise_sample(info, len(events), events.effective_events),
        selection=None,
    )


def _build_awkward_array(events: Events) -> Any:
    awkward = import_extra("awkward", extra="analysis")
    behavior = import_extra("vector.backends.awkward", extra="analysis").behavior

    def build_momenta(momenta: np.ndarray, pdg: np.ndarray, **fields: np.ndarray) -> Any:
        """Return a list of records for each event, without the entries whose `pdg` is 0."""
        columns = dict(zip(MOMENTUM_FIELDS, np.moveaxis(momenta, -1, 0), strict=True), pdg=pdg, **fields)
        is_used = pdg != 0
        records = {name: np.broadcast_to(column, pdg.shape)[is_used] for name, column in columns.items()}
        return awkward.unflatten(awkward.zip(records, with_name="Momentum4D"), is_used.sum(1))

    legs = np.arange(events.pdg.shape[1])
    columns = {
        "weight": events.weights.astype(float),
        "process_id": events.process_ids.astype(int),
        "mu_r": events.mu_r.astype(float),
        "mu_f": events.mu_f.astype(float),
        "alpha_s": events.alpha_s.astype(float),
        "particles": build_momenta(
            events.momenta.astype(float),
            events.pdg.astype(int),
            status=np.where(legs < events.info.incoming, -1, 1),
            generated_mass=events.masses.astype(float),
            helicity=events.helicities.astype(int),
            colour=events.colours[..., 0].astype(int),
            anticolour=events.colours[..., 1].astype(int),
        ),
        "resonances": build_momenta(
            (events.daughters[..., None] >> legs & 1) @ events.momenta.astype(float),
            events.resonances.astype(int),
            daughters=events.daughters.astype(int),
        ),
    }
    if events.pdf_values is not None:
        columns["xf1"], columns["xf2"] = events.pdf_values.T.astype(float, order="C")
    if names := [variation.name for variation in events.info.variations]:
        weights = events.variations.T.astype(float, order="C")
        columns["variations"] = awkward.zip(dict(zip(names, weights, strict=True)))
    attributes = {"cross_section": events.cross_section, "error": events.error}
    return awkward.zip(columns, depth_limit=1, behavior=behavior, attrs=attributes)


def _list_per_event_fields(events: Events) -> tuple[str, ...]:
    return (*_PER_EVENT_FIELDS, "masses") if events.masses.ndim == 2 else _PER_EVENT_FIELDS


_PER_EVENT_FIELDS = (
    "momenta",
    "weights",
    "pdg",
    "colours",
    "mu_r",
    "mu_f",
    "alpha_s",
    "resonances",
    "daughters",
    "variations",
    "helicities",
    "process_ids",
)
_ARRAY_FIELDS = (*_PER_EVENT_FIELDS, "masses", "pdf_values")
