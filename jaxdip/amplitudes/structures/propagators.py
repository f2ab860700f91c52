"""Custom propagators, which a model gives as a numerator and a denominator in UFO's syntax."""

import ast
import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from jaxdip.amplitudes.structures.lorentz import SIGNATURES, compile_lorentz
from jaxdip.amplitudes.structures.polynomials import expand_structure
from jaxdip.amplitudes.structures.vertex import Constant, Rule
from jaxdip.errors import ModelError
from jaxdip.models.expressions import parse_expression
from jaxdip.models.model import Particle

_MAX_POLES = 4


class CustomPropagator(NamedTuple):
    """The current is the sum of `rules`, applied to the source, over the product of (p² - pole) for all `poles`."""

    rules: tuple[Rule, ...]
    poles: tuple[str, ...]


def _list_factors(node: ast.expr) -> list[str]:
    match node:
        case ast.BinOp(left, ast.Mult(), right):
            if len(factors := _list_factors(left) + _list_factors(right)) == 2 and "P(" in ast.unparse(node):
                indices = [index for each in factors for index in re.findall(r"P\(([^,]*),", each)]
                if len(indices) == 2 and all(each.startswith("P(") for each in factors):
                    return [ast.unparse(node)]  # the two halves of p²
            return factors
        case ast.BinOp(left, ast.Pow(), ast.Constant(value=int() as power)) if not isinstance(left, ast.Call):
            return _list_factors(left) * min(power, _MAX_POLES + 1)
    return [ast.unparse(node)]


def _factorise_denominator(text: str) -> tuple[str, list[str]]:
    """Return expressions c and [pole] for which the denominator is c Π (p² - pole)."""
    prefactors, poles = ["1"], []
    for factor in _list_factors(parse_expression(text)):
        terms: dict[int, list[str]] = defaultdict(list)
        for coefficient, scalars, tensors in expand_structure(factor, {"P": SIGNATURES["P"]}):
            terms[len(tensors)].append("*".join(f"({each})" for each in (coefficient, *scalars)))
        if terms.keys() - {0, 2}:
            raise ModelError("its denominator is not a product of factors that are linear in p²")
        constant, slope = (" + ".join(terms[count]) for count in (0, 2))
        prefactors.append(f"({slope or constant})")
        if slope:
            poles.append(f"-({constant or 0})/({slope})")
    if len(poles) > _MAX_POLES:
        raise ModelError(f"its denominator has more than {_MAX_POLES} poles")
    return "*".join(prefactors), poles


@lru_cache(maxsize=256)
def compile_propagator(particle: Particle, width: str) -> CustomPropagator:
    """Return the custom propagator of `particle`, with the expression `width` as its width, or raise ModelError."""
    assert particle.propagator is not None
    substitutions = {r"Mass\(\s*id\s*\)": particle.mass, r"Width\(\s*id\s*\)": width, r"\bid\b": "1"}
    texts = []
    for text in particle.propagator:
        for pattern, replacement in substitutions.items():
            text = re.sub(pattern, f"({replacement})", text)
        texts.append(text)
    try:
        prefactor, poles = _factorise_denominator(texts[1])
        terms = compile_lorentz(texts[0], (particle.spin,) * 2, int(particle.pdg < 0), False)
    except ModelError as error:
        raise ModelError(
            f"The process needs the propagator of {particle.name!r}, which is not supported: {str(error).rstrip('.')}."
        ) from None
    dimension = 2 * len(poles) - (1 if particle.spin == 2 else 2)
    # As in MadGraph, the propagator is i times the given ratio. The vertices lack another factor i.
    rules = (
        Rule(
            term.contractions,
            (),
            -value,
            Constant(
                "*".join(f"({each})" for each in (f"1/({prefactor})", *term.scalars)),
                dimension - term.momentum_count,
            ),
        )
        for term, value in terms.items()
    )
    return CustomPropagator(tuple(rules), tuple(poles))
