"""The run card: its schema, and its parser for a process string, a TOML file or a dictionary."""

from __future__ import annotations

import math
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from jaxdip.config.madgraph.names import suggest_card_key
from jaxdip.errors import CardError, format_suggestion
from jaxdip.models.standard_model import PARAMETER_NAMES, StandardModel
from jaxdip.physics.kinematics import DEFAULT_BEAM_ENERGY
from jaxdip.physics.pdf.member import DEFAULT_PDF
from jaxdip.physics.ranges import OBSERVABLES, parse_range
from jaxdip.physics.scales import KINDS
from jaxdip.processes.subprocess import DEFAULT_BREIT_WIGNER_CUTOFF

MAX_CARD_BYTES = 1 << 20
_PARAMETER_PREFIX = "model.parameters."  # the rest of such a key is a name that the model chooses
type CardSource = str | os.PathLike[str] | Mapping[str, Any]


def _validate_window(window: list[float]) -> list[float]:
    if not window[0] < window[1]:
        raise ValueError("the window [low, high] is empty")
    return window


def _validate_descending(values: list[float]) -> list[float]:
    if values != sorted(values, reverse=True):
        raise ValueError("the thresholds must be in descending order, from the hardest jet down")
    return values


def _to_list(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


def _join_strings(separator: str, value: Any) -> Any:
    """Return a list of strings as one string, and any other value unchanged."""
    is_list = isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)
    return separator.join(value) if is_list else value


def _parse_names(value: Any) -> Any:
    """Return a list. A string holds names that commas or white space separate."""
    return value.replace(",", " ").split() if isinstance(value, str) else value and _to_list(value)


def _parse_window(value: Any) -> Any:
    """Return [low, high]. A scalar is a lower limit."""
    return list(value) if isinstance(value, list | tuple) else [value, math.inf]


def _normalise_text(value: Any) -> Any:
    """Return a string in lower case without whitespace, and any other value unchanged."""
    return "".join(value.lower().split()) if isinstance(value, str) else value


def _parse_scale(value: Any) -> Any:
    names = {name.lower(): name for name in KINDS if name != "fixed"} | {"sqrt(shat)": "sqrt(s)"}
    if isinstance(value, str) and _normalise_text(value) in names:
        return names[_normalise_text(value)]
    if isinstance(value, bool | str) or not isinstance(value, int | float) or not 1 <= value < math.inf:
        raise ValueError(
            'a scale is "HT/2", "sqrt(s)", "sum(ET)", "sum(mT)", "sum(mT)/2" or a number of at least 1 GeV'
        )
    return value


def _parse_energy(value: Any) -> Any:
    """Return one energy if both beams have it, and otherwise a list of two."""
    energies = _to_list(value)
    is_valid = all(
        type(each) is not bool and isinstance(each, int | float) and 0 < each <= 1e6 for each in energies
    )
    if not is_valid or len(energies) != 1 + isinstance(value, list | tuple):
        raise ValueError(
            "expected an energy greater than 0 and less than or equal to 1000000 GeV, or a list of two"
        )
    return energies[0] if energies[0] == energies[-1] else energies


def _parse_pdf(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _parse_parameter(value: Any) -> Any:
    if _normalise_text(value) == "auto":
        return "auto"
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e308:
        raise ValueError('a parameter is a finite number, or "auto" for a width')
    return value


def _parse_scale_variation(value: Any) -> bool | str:
    if not isinstance(value, bool) and _normalise_text(value) != "nine":
        raise ValueError('expected false, true (seven points) or "nine"')
    return _normalise_text(value)


Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Threshold = Annotated[float, Field(ge=0, allow_inf_nan=False)]
RapidityLimit = Annotated[float, Field(gt=0)]
Window = Annotated[
    list[Annotated[float, Field(ge=0)]],
    Field(min_length=2, max_length=2),
    BeforeValidator(_parse_window),
    AfterValidator(_validate_window),
]
RankedThresholds = Annotated[
    list[Threshold], Field(min_length=1), BeforeValidator(_to_list), AfterValidator(_validate_descending)
]
ParameterValue = Annotated[float | Literal["auto"], BeforeValidator(_parse_parameter)]
NormalisedText = BeforeValidator(_normalise_text)
FixedScale = Annotated[float, Field(ge=1, allow_inf_nan=False)]
Ranges = dict[str, Window] | None  # by particle classes, such as "jet_lepton"
type Pair[Item] = Annotated[list[Item], Field(min_length=2, max_length=2), BeforeValidator(_to_list)]


class Section(BaseModel):
    """A table of the card. Its field names are the keys that users write, so they must never be renamed."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class BeamsSection(Section):
    energy: Annotated[float | list[float], BeforeValidator(_parse_energy)] = DEFAULT_BEAM_ENERGY
    pdf: Annotated[str, BeforeValidator(_parse_pdf)] = DEFAULT_PDF
    pdf_member: Annotated[int, Field(ge=0)] = 0
    particles: Pair[Annotated[Literal["p", "p~"], NormalisedText]] | None = None
    polarisation: Pair[Annotated[float, Field(ge=-1, le=1)]] | None = None

    @property
    def energies(self) -> tuple[float, float]:
        """The energies of the beams along +z and -z in the laboratory."""
        listed = _to_list(self.energy)
        return listed[0], listed[-1]

    @property
    def cm_energy(self) -> float:
        """The energy of each beam in their centre-of-mass frame."""
        return math.sqrt(math.prod(self.energy)) if isinstance(self.energy, list) else self.energy

    @property
    def antiprotons(self) -> tuple[bool, ...]:
        return tuple(name == "p~" for name in self.particles or ("p", "p"))


class ModelSection(Section):
    name: str | None = None
    param_card: str | None = None
    parameters: dict[str, ParameterValue] = {}
    # The remaining keys are the parameters of the default model.
    top_mass: Positive = float(StandardModel.top_mass)
    z_mass: Positive = float(StandardModel.z_mass)
    z_width: Positive = float(StandardModel.z_width)
    w_width: Positive = float(StandardModel.w_width)
    higgs_mass: Positive = float(StandardModel.higgs_mass)
    higgs_width: Positive = float(StandardModel.higgs_width)
    alpha_s: Positive = float(StandardModel.alpha_s)
    alpha_inverse: Positive = float(StandardModel.alpha_inverse)
    fermi_constant: Positive = float(StandardModel.fermi_constant)
    top_width: Positive = float(StandardModel.top_width)
    bottom_yukawa_mass: Threshold = float(StandardModel.bottom_yukawa_mass)
    tau_yukawa_mass: Threshold = float(StandardModel.tau_yukawa_mass)


class CutsSection(Section):
    jet_pt: RankedThresholds | None = None
    jet_y: RapidityLimit | None = None
    jet_dr: Threshold | None = None
    jet_kt: Threshold | None = None
    jet_kt_radius: Positive | None = None
    durham_y: Threshold | None = None
    lepton_pt: Threshold | None = None
    lepton_eta: RapidityLimit | None = None
    missing_pt: Threshold | None = None
    dilepton_mass: Window | None = None
    ht: Window | None = None
    boson_pt: Window | None = None
    photon_pt: Threshold | None = None
    photon_eta: RapidityLimit | None = None
    photon_dr: Threshold | None = None
    bwcutoff: Positive = DEFAULT_BREIT_WIGNER_CUTOFF
    cut_decays: bool = False
    max_jet_flavour: Annotated[int, Field(ge=0, le=5)] = 5
    isolation_radius: Annotated[float, Field(gt=0, le=math.pi)] | None = None
    isolation_epsilon: Positive | None = None
    isolation_exponent: Threshold | None = None
    isolation_em: bool | None = None
    isolation_pt: Threshold | None = None
    pt: Ranges = None
    energy: Ranges = None
    abs_rapidity: Ranges = None
    dr: Ranges = None
    mass: Ranges = None
    pair_pt: Ranges = None
    delta_rapidity: Ranges = None
    opposite_rapidity: Ranges = None
    total_mass: Ranges = None
    total_pt: Ranges = None
    sum_pt: Ranges = None


class ScalesSection(Section):
    mu: Annotated[float | str, BeforeValidator(_parse_scale)] = "HT/2"
    mur_factor: Positive = 1.0
    muf_factor: Positive = 1.0
    mur: FixedScale | None = None
    muf: FixedScale | None = None


class VariationsSection(Section):
    scales: Annotated[bool | str, BeforeValidator(_parse_scale_variation)] = False
    pdf: bool | str = False  # true for the members of beams.pdf, or the name of another set
    models: list[dict[str, ParameterValue]] = []  # each entry overrides some parameters of the model
    polynomial: Annotated[list[str] | None, BeforeValidator(_parse_names)] = None
    truncate: bool | None = None


class SamplingSection(Section):
    method: Annotated[Literal["auto", "vegas", "flow", "mcnn"], NormalisedText] = "auto"


class SurrogateSection(Section):
    model: Annotated[Literal["auto", "default", "paper", "paper-weight", "naive", "none"], NormalisedText] = (
        "auto"
    )
    replicas: Annotated[int, Field(ge=1, le=100)] = 1


class AmplitudesSection(Section):
    precision: Annotated[Literal["auto", "double"], NormalisedText] = "auto"
    colour: Annotated[Literal["summed", "sampled"], NormalisedText] = "summed"
    helicities: Annotated[Literal["auto", "summed", "sampled"], NormalisedText] = "auto"


class UnweightingSection(Section):
    overweight_share: Annotated[float, Field(ge=0, le=0.5)] = 1e-3


class Card(Section):
    """A validated run card. docs/reference/card.md describes each key."""

    process: Annotated[str, BeforeValidator(partial(_join_strings, "; "))]
    define: dict[str, Annotated[str, BeforeValidator(partial(_join_strings, " "))]] = {}
    beams: BeamsSection = BeamsSection()
    model: ModelSection = ModelSection()
    cuts: CutsSection = CutsSection()
    scales: ScalesSection = ScalesSection()
    variations: VariationsSection = VariationsSection()
    sampling: SamplingSection = SamplingSection()
    surrogate: SurrogateSection = SurrogateSection()
    amplitudes: AmplitudesSection = AmplitudesSection()
    unweighting: UnweightingSection = UnweightingSection()

    def _dump_table(self) -> dict[str, Any]:
        unused = {"parameters"} if not self.model.parameters else set()
        if self.model.name is not None:
            unused |= PARAMETER_NAMES.keys() - self.model.model_fields_set
        return self.model_dump(
            exclude_none=True, exclude={"model": unused, **({} if self.define else {"define": True})}
        )

    def to_settings(self) -> dict[str, Any]:
        """Return every value that is not None, indexed by its dotted key, such as "cuts.jet_pt"."""
        return dict(flatten_table(self._dump_table()))

    def to_toml(self) -> str:
        """Return a TOML document that `read_card` parses to an equal card."""
        return tomli_w.dumps(self._dump_table())


_CARD_KEYS = ["process"] + [
    f"{section}.{key}"
    for section, field in Card.model_fields.items()
    for key in getattr(field.default, "__dict__", ())
    if section != "cuts" or key not in OBSERVABLES
]


def flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for the leaves of nested tables. NumPy and JAX values become Python values."""
    for name, value in table.items():
        typed = prefix + "".join(str(name).split())
        key = typed.lower()
        if key.startswith(_PARAMETER_PREFIX):
            key = _PARAMETER_PREFIX + typed[len(_PARAMETER_PREFIX) :]
        if isinstance(value, Mapping):
            yield from flatten_table(value, key + ".")
        else:
            yield key, value.tolist() if hasattr(value, "tolist") else value


def _suggest_key(key: str) -> str:
    section, _, name = key.rpartition(".")
    if section == "cuts" and name in OBSERVABLES:
        return " It needs particle classes, as in cuts.pt.jet or cuts.mass.jet_jet."
    # A correct name in the wrong section is a better suggestion than the nearest spelling.
    same_name = next((known for known in _CARD_KEYS if known.split(".")[-1] == name), None)
    if not same_name and (equivalent := suggest_card_key(name)):
        return f" MadGraph's {name} is {equivalent!r} here."
    return format_suggestion(same_name or key, _CARD_KEYS)


def build_card(settings: Mapping[str, Any]) -> Card:
    """Return the card with these dotted keys, or raise CardError for the first unknown key or invalid value."""
    table: dict[str, Any] = {}
    parameters: dict[str, Any] = {}
    for key, value in settings.items():
        if key.startswith(_PARAMETER_PREFIX):
            parameters[key.removeprefix(_PARAMETER_PREFIX)] = value
            continue
        if key.startswith("define."):
            table.setdefault("define", {})[key.removeprefix("define.")] = value
            continue
        if key.startswith("cuts.") and key.count(".") == 2:
            _, observable, classes = key.split(".")
            parse_range(f"{observable}.{classes}")
            if value is not None:
                table.setdefault("cuts", {}).setdefault(observable, {})[classes] = value
            continue
        if key not in _CARD_KEYS:
            raise CardError(f"Unknown card key {key!r}.{_suggest_key(key)}")
        section, _, name = key.rpartition(".")
        (table.setdefault(section, {}) if section else table)[name] = value
    if parameters:
        table.setdefault("model", {})["parameters"] = parameters
    try:
        return Card.model_validate(table)
    except ValidationError as error:
        details = error.errors()[0]
        location = details["loc"][: 3 if ".".join(map(str, details["loc"][:3])) in settings else 2]
        key, cause = ".".join(map(str, location)), details["msg"].removeprefix("Value error, ")
        assignment = f" = {settings[key]!r}" if key in settings else ""
        raise CardError(f"Bad card value {key}{assignment}: {cause[0].lower()}{cause[1:]}.") from None


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse assignments such as "cuts.jet_pt=30". A value that is not valid TOML is a string."""
    settings = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise CardError(
                f"A setting must have the form KEY=VALUE, such as cuts.jet_pt=30, not {assignment!r}."
            )
        try:
            settings[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            settings[key] = text.strip()
    return settings


def _read_table(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CARD_BYTES + 1)
        if len(content) > MAX_CARD_BYTES:
            raise CardError(f"{path} exceeds the size limit of a run card ({MAX_CARD_BYTES} bytes).")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise CardError(
            f"{str(path)!r} is not a process (it has no '>'), and cannot be read as a run card: {error.strerror}."
        ) from None
    except (ValueError, RecursionError) as error:
        raise CardError(f"{path} is not a TOML file in UTF-8: {error}.") from None


def _resolve_model_paths(table: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return `table` with absolute paths for the model directory and the parameter card that lie beside the card."""
    resolved = {}
    for key, value in flatten_table(table):
        if key in ("model.name", "model.param_card") and isinstance(value, str):
            paths = (directory / value, directory / value.rpartition("-")[0] / "vertices.py")
            if any(map(os.path.exists, paths)):
                resolved[key] = str((directory / value).absolute())
    return resolved


def read_card(source: CardSource, settings: Mapping[str, Any] | None = None) -> Card:
    """Return the card of a process string, a TOML file or a dictionary. `settings` override its values."""
    resolved_paths = {}
    if isinstance(source, Mapping):
        table = source
    elif isinstance(source, str) and (">" in source or "→" in source) and not source.endswith(".toml"):
        table = {"process": source}
    else:
        table = _read_table(Path(source))
        resolved_paths = _resolve_model_paths(table, Path(source).parent)
    card_values = {}
    for key, value in flatten_table(table):
        if key in card_values:
            raise CardError(f"The card sets {key!r} twice.")
        card_values[key] = value
    return build_card(card_values | resolved_paths | dict(flatten_table(settings or {})))
