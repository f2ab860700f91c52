"""The default model, which has five massless quark flavours and no CKM mixing, and its parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import jax

from jaxdip.errors import ModelError
from jaxdip.models.builtin import build_standard_model
from jaxdip.models.model import DEFAULT_ALPHA_S, Model
from jaxdip.models.parameters import ModelPoint, Parameter, ParameterPoint
from jaxdip.models.particles import BOTTOM, TAU, W

type ParameterValues = ParameterPoint | Mapping[str, Parameter] | None

DEFAULT_MODEL_NAME = "default"
# The built-in model's name for each field of `StandardModel`.
PARAMETER_NAMES = {
    "top_mass": "MT",
    "z_mass": "MZ",
    "z_width": "WZ",
    "w_width": "WW",
    "higgs_mass": "MH",
    "higgs_width": "WH",
    "alpha_s": "aS",
    "alpha_inverse": "aEWM1",
    "fermi_constant": "Gf",
    "top_width": "WT",
    "bottom_yukawa_mass": "ymb",
    "tau_yukawa_mass": "ymtau",
}
OPTIONAL_YUKAWAS = {BOTTOM: "ymb", TAU: "ymtau"}
_ZERO_PARAMETERS = (
    "lamWS",
    "AWS",
    "rhoWS",
    "etaWS",
    "ymc",
    "yme",
    "ymm",
    "MC",
    "MB",
    "Me",
    "MM",
    "MTA",
    "WTau",
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StandardModel(ParameterPoint):
    """The parameters of the default model as a pytree, in GeV where they have a dimension.

    The electroweak inputs are `z_mass`, `alpha_inverse` and `fermi_constant`. The W mass and the weak mixing
    angle follow from them at tree level. Every fermion except the top quark is massless.

    Attributes:
        top_mass: the top quark's mass.
        z_mass: the Z boson's mass.
        z_width: the Z boson's width.
        w_width: the W boson's width.
        higgs_mass: the Higgs boson's mass.
        higgs_width: the Higgs boson's width.
        alpha_s: the strong coupling.
        alpha_inverse: the inverse of the electromagnetic coupling.
        fermi_constant: G_F, in GeV⁻².
        top_width: the top quark's width, in processes where it can resonate.
        bottom_yukawa_mass: the mass in the b quark's Yukawa coupling, in processes that name a b quark.
        tau_yukawa_mass: the mass in the τ lepton's Yukawa coupling, in processes that name a τ lepton.

    Example:
        >>> round(float(jaxdip.StandardModel(top_mass=172.5).w_mass), 3)
        80.419
    """

    top_mass: Parameter = 173.4
    z_mass: Parameter = 91.188
    z_width: Parameter = 2.441404
    w_width: Parameter = 2.0476
    higgs_mass: Parameter = 125.0
    higgs_width: Parameter = 0.00407
    alpha_s: Parameter = DEFAULT_ALPHA_S
    alpha_inverse: Parameter = 132.507
    fermi_constant: Parameter = 1.16639e-5
    top_width: Parameter = 1.5
    bottom_yukawa_mass: Parameter = 3.1
    tau_yukawa_mass: Parameter = 1.777

    @property
    def model(self) -> Model:
        """The default model, with the Yukawa couplings of b and τ."""
        return build_default_model(frozenset(OPTIONAL_YUKAWAS))

    @property
    def values(self) -> dict[str, Parameter]:
        """The parameters by the model's own names, which are MadGraph's."""
        return {name: getattr(self, attribute) for attribute, name in PARAMETER_NAMES.items()}

    @property
    def w_mass(self) -> Parameter:
        """The W mass in GeV, from the tree-level relation between the electroweak inputs."""
        return self.mass(W)


@cache
def build_default_model(yukawas: frozenset[int] = frozenset()) -> Model:
    """Return the default model. Of the b and τ Yukawa couplings, it has those whose PDG numbers are in `yukawas`."""
    unused = [name for pdg, name in OPTIONAL_YUKAWAS.items() if pdg not in yukawas]
    model = build_standard_model().replace_defaults(
        {name: float(v) for name, v in StandardModel().values.items()}
    )
    fixed = model.fix_parameters({"ymt": "MT", **dict.fromkeys((*_ZERO_PARAMETERS, *unused), "0")})
    return replace(fixed, name=DEFAULT_MODEL_NAME)


def is_default_model(model: Model) -> bool:
    """Whether `model` is the one that applies where the user names none."""
    return model.name == DEFAULT_MODEL_NAME and "ymt" in model.definitions


def build_point(model: Model, parameters: ParameterValues = None) -> ParameterPoint:
    """Return the point of `model` with these parameters, or raise ModelError if they are not its free parameters.

    The default model takes the field names of `StandardModel` as well as MadGraph's names.
    """
    if isinstance(parameters, ParameterPoint):
        if is_default_model(model) != isinstance(parameters, StandardModel):
            raise ModelError(
                f"The parameters belong to the model {parameters.model.name!r}, but the process is in {model.name!r}. "
                "Pass a dictionary of that model's parameters."
            )
        return parameters
    if not isinstance(parameters, Mapping | None):
        raise ModelError(
            f"Parameters are a dictionary or a StandardModel, not a {type(parameters).__name__}."
        )
    values = dict(parameters or {})
    if not is_default_model(model):
        model.check_parameter_names(values)
        return ModelPoint(model, values)
    attributes = {name: attribute for attribute, name in PARAMETER_NAMES.items()}
    StandardModel().model.check_parameter_names(name for name in values if name not in PARAMETER_NAMES)
    return StandardModel(**{attributes.get(name, name): value for name, value in values.items()})
