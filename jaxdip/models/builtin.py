"""The Standard Model in unitary gauge, and its extension by effective Higgs couplings to gluons and photons.

Parameters have MadGraph's names and SLHA codes. The covariant derivative is ∂ - igA, as in Peskin and Schroeder.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from jaxdip.models.model import (
    ZERO,
    Coupling,
    CouplingOrder,
    ExternalParameter,
    Model,
    Particle,
    Vertex,
    VertexTerm,
)
from jaxdip.models.particles import GLUON, HIGGS, LEPTONS, PHOTON, QUARKS, TOP, W, Z

PSEUDOSCALAR = 9000006
# For each block: (name, code, default). The defaults are those of `sm-full`.
_EXTERNALS = {
    "SMINPUTS": (("aEWM1", 1, 132.50698), ("Gf", 2, 1.16639e-5), ("aS", 3, 0.118)),
    "WOLFENSTEIN": (("lamWS", 1, 0.2253), ("AWS", 2, 0.808), ("rhoWS", 3, 0.132), ("etaWS", 4, 0.341)),
    "YUKAWA": (
        *(("ymc", 4, 1.27), ("ymb", 5, 4.2), ("ymt", 6, 164.5)),
        *(("yme", 11, 0.000511), ("ymm", 13, 0.10566), ("ymtau", 15, 1.777)),
    ),
    "MASS": (
        *(("MC", 4, 1.27), ("MB", 5, 4.7), ("MT", 6, 172.0), ("MZ", Z, 91.188), ("MH", HIGGS, 125.0)),
        *(("Me", 11, 0.000511), ("MM", 13, 0.10566), ("MTA", 15, 1.777)),
    ),
    "DECAY": (
        *(("WT", 6, 1.50833649), ("WTau", 15, 2.27e-12), ("WZ", Z, 2.44140351), ("WW", W, 2.04759951)),
        ("WH", HIGGS, 0.00638233934),
    ),
}
_DEFINITIONS = {
    "aEW": "1/aEWM1",
    "G": "(4*cmath.pi*aS)**0.5",
    "ee": "(4*cmath.pi*aEW)**0.5",
    "MW": "(MZ**2/2 + (MZ**4/4 - MZ**2*cmath.pi/(aEWM1*Gf*2**0.5))**0.5)**0.5",
    "cw": "MW/MZ",
    "sw2": "1 - cw**2",
    "sw": "sw2**0.5",
    "gw": "ee/sw",
    "vev": "2*MW/gw",
    # Wolfenstein's parametrisation, to order λ³.
    "CKM1x1": "1 - lamWS**2/2",
    "CKM1x2": "lamWS",
    "CKM1x3": "AWS*lamWS**3*complex(rhoWS, -etaWS)",
    "CKM2x1": "-lamWS",
    "CKM2x2": "1 - lamWS**2/2",
    "CKM2x3": "AWS*lamWS**2",
    "CKM3x1": "AWS*lamWS**3*complex(1 - rhoWS, -etaWS)",
    "CKM3x2": "-AWS*lamWS**2",
    "CKM3x3": "1",
}
# The one-loop form factors of the Higgs boson, expanded in the ratio of its mass to that of the particle in the loop.
_EFFECTIVE_DEFINITIONS = {
    "xt": "(MH/MT)**2",
    "xw": "(MH/MW)**2",
    "GH": "-G**2/(12*cmath.pi**2*vev)*(1 + 7*xt/120 + xt**2/168 + 13*xt**3/16800)",
    "Gphi": "-G**2/(8*cmath.pi**2*vev)*(1 + xt/12 + xt**2/90 + xt**3/560)",
    "AH": "47*ee**2/(72*cmath.pi**2*vev)*(1 - 14*xt/705 - 2*xt**2/987 + 33*xw/470 + 57*xw**2/6580"
    " + 87*xw**3/65800 + 41*xw**4/180950 + 5*xw**5/119756 + 213*xw**6/26346320)",
}
_YUKAWA_MASSES = {4: "ymc", 5: "ymb", TOP: "ymt", 11: "yme", 13: "ymm", 15: "ymtau"}

_VECTOR_CURRENT, _LEFT_CURRENT, _RIGHT_CURRENT = (
    "Gamma(3,2,1)",
    "Gamma(3,2,-1)*ProjM(-1,1)",
    "Gamma(3,2,-1)*ProjP(-1,1)",
)
_THREE_VECTORS = (
    "Metric(1,2)*(P(3,2) - P(3,1)) + Metric(2,3)*(P(1,3) - P(1,2)) + Metric(3,1)*(P(2,1) - P(2,3))"
)
_FOUR_VECTORS = "2*Metric(1,2)*Metric(3,4) - Metric(1,3)*Metric(2,4) - Metric(1,4)*Metric(2,3)"
_FIELD_STRENGTHS = "P(1,2)*P(2,1) - Metric(1,2)*P(-1,1)*P(-1,2)"


class _Rule(NamedTuple):
    """One term of a vertex. `coupling` lacks the factor i."""

    particles: tuple[int, ...]
    colour: str
    lorentz: str
    coupling: str
    orders: Mapping[str, int]


def _iter_particles() -> Iterator[Particle]:
    yield Particle(GLUON, "g", 3, 8, 0)
    yield Particle(PHOTON, "a", 3, 1, 0)
    yield Particle(Z, "z", 3, 1, 0, "MZ", "WZ")
    yield Particle(W, "w+", 3, 1, 1, "MW", "WW")
    yield Particle(-W, "w-", 3, 1, -1, "MW", "WW")
    yield Particle(HIGGS, "h", 1, 1, 0, "MH", "WH")
    masses, widths = {4: "MC", 5: "MB", TOP: "MT", 11: "Me", 13: "MM", 15: "MTA"}, {TOP: "WT", 15: "WTau"}
    names = ("d", "u", "s", "c", "b", "t", "e-", "ve", "mu-", "vm", "ta-", "vt")
    for pdg, name in zip(QUARKS + LEPTONS, names, strict=True):
        charge = ((2 / 3, -1 / 3) if pdg in QUARKS else (0, -1))[pdg % 2]
        colour, mass, width = 3 if pdg in QUARKS else 1, masses.get(pdg, ZERO), widths.get(pdg, ZERO)
        antiname = name.replace("-", "+") if "-" in name else name + "~"
        yield Particle(pdg, name, 2, colour, charge, mass, width)
        yield Particle(-pdg, antiname, 2, -3 if pdg in QUARKS else 1, -charge, mass, width)


def _iter_fermion_rules(particles: Mapping[int, Particle]) -> Iterator[_Rule]:
    qed = {"QED": 1}
    for pdg in QUARKS + LEPTONS:
        pair, charge = (-pdg, pdg), f"({round(3 * particles[pdg].charge)}/3)"
        colour, isospin = "Identity(1,2)" if pdg in QUARKS else "1", -0.5 if pdg % 2 else 0.5
        if pdg in QUARKS:
            yield _Rule((*pair, GLUON), "T(3,2,1)", _VECTOR_CURRENT, "G", {"QCD": 1})
        if particles[pdg].charge:
            yield _Rule((*pair, PHOTON), colour, _VECTOR_CURRENT, f"{charge}*ee", qed)
            yield _Rule((*pair, Z), colour, _RIGHT_CURRENT, f"-{charge}*sw2*gw/cw", qed)
        yield _Rule((*pair, Z), colour, _LEFT_CURRENT, f"({isospin} - {charge}*sw2)*gw/cw", qed)
        if pdg in _YUKAWA_MASSES:
            yield _Rule((*pair, HIGGS), colour, "Identity(2,1)", f"-{_YUKAWA_MASSES[pdg]}/vev", qed)
    doublets = [(pdg + 1, pdg, "1", "1") for pdg in LEPTONS[::2]] + [
        (2 * row, 2 * column - 1, "Identity(1,2)", f"CKM{row}x{column}")
        for row, column in itertools.product((1, 2, 3), repeat=2)
    ]
    for up, down, colour, mixing in doublets:
        yield _Rule((-down, up, -W), colour, _LEFT_CURRENT, f"{mixing}*gw/2**0.5", qed)
        yield _Rule((-up, down, W), colour, _LEFT_CURRENT, f"complexconjugate({mixing})*gw/2**0.5", qed)


def _iter_gluon_rules(scalars: tuple[int, ...], factor: str, orders: Mapping[str, int]) -> Iterator[_Rule]:
    """Yield the three- and four-gluon vertices of the operator -¼ `factor` G², multiplied by `scalars`."""
    legs = (GLUON, GLUON, GLUON, *scalars)
    yield _Rule(legs, "f(1,2,3)", _THREE_VECTORS, f"-complex(0,1)*G*{factor}", {**orders, "QCD": 1})
    for b, c, d in ((2, 3, 4), (3, 2, 4), (4, 2, 3)):
        lorentz = f"Metric(1,{d})*Metric({b},{c}) - Metric(1,{c})*Metric({b},{d})"
        yield _Rule(
            (GLUON, *legs), f"f(1,{b},-1)*f({c},{d},-1)", lorentz, f"G**2*{factor}", {**orders, "QCD": 2}
        )


def _iter_boson_rules() -> Iterator[_Rule]:
    yield from _iter_gluon_rules((), "1", {})
    cubic, quartic, mixing = {"QED": 1}, {"QED": 2}, {PHOTON: "sw", Z: "cw"}
    for neutral, factor in mixing.items():
        yield _Rule((-W, W, neutral), "1", _THREE_VECTORS, f"-gw*{factor}", cubic)
    for a, b in itertools.combinations_with_replacement(mixing, 2):
        yield _Rule((-W, W, a, b), "1", _FOUR_VECTORS, f"-gw**2*{mixing[a]}*{mixing[b]}", quartic)
    yield _Rule((-W, -W, W, W), "1", _FOUR_VECTORS, "gw**2", quartic)
    for pair, lorentz, coupling in (
        ((-W, W), "Metric(1,2)", "2*MW**2"),
        ((Z, Z), "Metric(1,2)", "2*MZ**2"),
        ((HIGGS, HIGGS), "1", "-3*MH**2"),
    ):
        yield _Rule((*pair, HIGGS), "1", lorentz, f"{coupling}/vev", cubic)
        yield _Rule((*pair, HIGGS, HIGGS), "1", lorentz, f"{coupling}/vev**2", quartic)


def _iter_effective_rules() -> Iterator[_Rule]:
    """Yield the vertices of -¼ h (GH G² + AH F²), and of the pseudoscalar's coupling to G times its dual."""
    yield _Rule((PHOTON, PHOTON, HIGGS), "1", _FIELD_STRENGTHS, "-AH", {"HIW": 1})
    yield _Rule((GLUON, GLUON, HIGGS), "Identity(1,2)", _FIELD_STRENGTHS, "-GH", {"HIG": 1})
    yield from _iter_gluon_rules((HIGGS,), "GH", {"HIG": 1})
    two_gluons, three_gluons = "Epsilon(1,2,-1,-2)*P(-1,1)*P(-2,2)", "Epsilon(1,2,3,-1)*P(-1,4)"
    yield _Rule((GLUON, GLUON, PSEUDOSCALAR), "Identity(1,2)", two_gluons, "-Gphi", {"HIG": 1})
    legs, orders = (GLUON, GLUON, GLUON, PSEUDOSCALAR), {"HIG": 1, "QCD": 1}
    yield _Rule(legs, "f(1,2,3)", three_gluons, "-complex(0,1)*G*Gphi", orders)


def _add_rules(model: Model, rules: Sequence[_Rule]) -> Model:
    """Return `model` with these rules. Each coupling is named by its expression."""
    terms: dict[tuple[int, ...], list[VertexTerm]] = {}
    for rule in rules:
        terms.setdefault(rule.particles, []).append(VertexTerm(rule.colour, rule.lorentz, rule.coupling))
    couplings = {rule.coupling: Coupling(f"complex(0,1)*({rule.coupling})", rule.orders) for rule in rules}
    vertices = (Vertex(particles, tuple(each)) for particles, each in terms.items())
    return replace(model, vertices=(*model.vertices, *vertices), couplings={**model.couplings, **couplings})


@cache
def build_standard_model() -> Model:
    """Return the unrestricted Standard Model, with CKM mixing and the masses of c, b, t and the charged leptons."""
    particles = {particle.pdg: particle for particle in _iter_particles()}
    externals = {
        name: ExternalParameter(default, block, (code,))
        for block, entries in _EXTERNALS.items()
        for name, code, default in entries
    }
    orders = {"QCD": CouplingOrder(1), "QED": CouplingOrder(2)}
    model = Model("sm-full", particles, (), {}, orders, externals, _DEFINITIONS)
    return _add_rules(model, [*_iter_fermion_rules(particles), *_iter_boson_rules()])


@cache
def build_effective_higgs_model() -> Model:
    """Return the unrestricted `heft`: the Standard Model with effective couplings of h and of the pseudoscalar h1."""
    base, effective = build_standard_model(), CouplingOrder(2, 1)
    extended = replace(
        base,
        name="heft-full",
        particles={**base.particles, PSEUDOSCALAR: Particle(PSEUDOSCALAR, "h1", 1, 1, 0, "MP", "WH1")},
        orders={**base.orders, "HIG": effective, "HIW": effective},
        externals={
            **base.externals,
            "MP": ExternalParameter(125.0001, "MASS", (PSEUDOSCALAR,)),
            "WH1": ExternalParameter(0.00638233934, "DECAY", (PSEUDOSCALAR,)),
        },
        definitions={**base.definitions, **_EFFECTIVE_DEFINITIONS},
    )
    return _add_rules(extended, list(_iter_effective_rules()))
