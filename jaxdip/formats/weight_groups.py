"""The `<initrwgt>` block of a Les Houches file: the group, id and label of each variation weight.

CMS's NanoAOD producer (GenWeightsTableProducer.cc) finds weights with regular expressions, which fix the group
names, the numeric ids, the start of each label and the attributes that each kind of weight may have. Attributes are
written in alphabetical order, so that an XML library that sorts them changes nothing.
"""

import re
from typing import Literal, NamedTuple

from jaxdip.formats.events import RunInfo, Variation

type VariationKind = Literal["scale", "pdf", "model", "polynomial"]
POLYNOMIAL_PREFIX = "polynomial:"  # of the name of each term of a weight polynomial

# (μR, μF) factors of the ids 1001 to 1009. Pythia names these weights by their id alone, in this order.
_SCALE_IDS = {
    factors: 1001 + index
    for index, factors in enumerate((mur, muf) for mur in (1.0, 2.0, 0.5) for muf in (1.0, 2.0, 0.5))
}
_FIRST_FREE_IDS: dict[VariationKind, int] = {"scale": 1010, "pdf": 2001, "model": 3001, "polynomial": 4001}
_CENTRAL_SCALE_NAME = re.compile(r"MUR1\.0_MUF1\.0_PDF(member)?\d+")


class Weight(NamedTuple):
    """One `<weight>` element. `column` is its index in `Events.variations`."""

    column: int
    id: int
    attributes: dict[str, float]
    label: str


class WeightGroup(NamedTuple):
    """One `<weightgroup>` element. `combine` says how its weights combine into an uncertainty."""

    name: str
    combine: str
    weights: list[Weight]


def _classify_variation(variation: Variation, info: RunInfo) -> VariationKind:
    if variation.name.startswith(POLYNOMIAL_PREFIX):
        return "polynomial"
    if (variation.mur, variation.muf) != (1, 1):
        return "scale"
    if variation.name == f"MUR1.0_MUF1.0_PDF{info.pdf_id}":
        # The nominal point is the centre of the scale envelope, if there is one.
        return "scale" if any((other.mur, other.muf) != (1, 1) for other in info.variations) else "pdf"
    is_pdf_member = variation.pdf_id not in (0, info.pdf_id) or _CENTRAL_SCALE_NAME.fullmatch(variation.name)
    return "pdf" if is_pdf_member else "model"


def _describe_variation(
    variation: Variation, kind: VariationKind, pdf_id: int
) -> tuple[dict[str, float], str]:
    """Return the attributes and the label. Each label ends with the variation's name, which makes it unique."""
    if kind == "scale":
        attributes = {"MUF": variation.muf, "MUR": variation.mur} | ({"PDF": pdf_id} if pdf_id else {})
        return attributes, f"muR={variation.mur} muF={variation.muf} {variation.name}"
    if kind == "pdf" and variation.pdf_id:
        return {}, f"PDF={variation.pdf_id} {variation.name}"
    return {}, variation.name


def build_weight_groups(info: RunInfo) -> list[WeightGroup]:
    """Return the groups of `info.variations`: scales, PDF members, model points and polynomial terms, in that order."""
    kinds = [_classify_variation(variation, info) for variation in info.variations]
    weights: dict[VariationKind, list[Weight]] = {}
    standard_ids, next_id = dict(_SCALE_IDS), 0
    for kind, first_id in _FIRST_FREE_IDS.items():
        weights[kind], next_id = [], max(next_id, first_id)
        for column, variation in enumerate(info.variations):
            if kinds[column] != kind:
                continue
            weight_id = standard_ids.pop((variation.mur, variation.muf), None) if kind == "scale" else None
            if weight_id is None:
                weight_id, next_id = next_id, next_id + 1
            description = _describe_variation(variation, kind, variation.pdf_id or info.pdf_id)
            weights[kind].append(Weight(column, weight_id, *description))

    # NanoAOD takes the first group for the scale group whatever its name, so that one is written even if empty.
    groups = [WeightGroup("scale_variation", "envelope", weights["scale"])] if info.variations else []
    if weights["pdf"]:
        error_type = info.variations[weights["pdf"][0].column].pdf_error_type
        groups.append(WeightGroup("PDF_variation", error_type or "none", weights["pdf"]))
    if weights["model"]:
        # NanoAOD reads parameter weights from a group that has `combine` only under these names.
        only_widths = all(re.fullmatch(r"(\w+_width=[^,]+,?)+", weight.label) for weight in weights["model"])
        groups.append(
            WeightGroup("width_variation" if only_widths else "mass_variation", "none", weights["model"])
        )
    if weights["polynomial"]:
        groups.append(WeightGroup("weight_polynomial", "none", weights["polynomial"]))
    return groups
