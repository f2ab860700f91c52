"""The scale and PDF variations that a run card requests, and their weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdip.config.parameters import Parameters
from jaxdip.config.run_config import RunConfig
from jaxdip.control_flow import StackedTrees, apply_to_entry, stack_trees
from jaxdip.errors import CardError
from jaxdip.formats.events import Variation
from jaxdip.generation.flavours import gather_pdf_values
from jaxdip.integrands.born import Trial
from jaxdip.physics.pdf.lhapdf import read_error_type
from jaxdip.physics.pdf.member import load_pdf

_SEVEN_POINTS = ((1.0, 1.0), (2.0, 1.0), (0.5, 1.0), (1.0, 2.0), (1.0, 0.5), (2.0, 2.0), (0.5, 0.5))
_SCALE_FACTORS = {False: (), True: _SEVEN_POINTS, "nine": (*_SEVEN_POINTS, (2.0, 0.5), (0.5, 2.0))}


def _build_scale_variations(config: RunConfig, nominal: Parameters) -> list[tuple[Variation, Parameters]]:
    pdf_id = config.pdf.lhapdf_id if config.hadronic else 0
    return [
        (
            Variation(f"MUR{mur}_MUF{muf}_PDF{pdf_id}", mur, muf, pdf_id),
            replace(nominal, scales=replace(nominal.scales, mur_factor=nominal.scales.mur_factor * mur)),
        )
        for mur, muf in _SCALE_FACTORS[config.card.variations.scales]
    ]


def _build_pdf_variations(config: RunConfig, nominal: Parameters) -> list[tuple[Variation, Parameters]]:
    requested = config.card.variations
    if not requested.pdf:
        return []
    if not config.hadronic:
        raise CardError("variations.pdf needs proton beams.")
    set_name = config.card.beams.pdf if requested.pdf is True else requested.pdf
    error_type, results = read_error_type(set_name), []
    for member in range(load_pdf(set_name).members):
        pdf = load_pdf(set_name, member)
        is_nominal = (pdf.lhapdf_id, member) == (config.pdf.lhapdf_id, config.pdf.member) and (
            pdf.lhapdf_id or pdf.checksum == config.pdf.checksum
        )
        # The scale variations already include the nominal member.
        if not (is_nominal and requested.scales):
            variation = Variation(
                f"MUR1.0_MUF1.0_PDF{pdf.lhapdf_id or f'member{member}'}",
                pdf_id=pdf.lhapdf_id,
                pdf_error_type=error_type,
                pdf_checksum=pdf.checksum[:16],
            )
            results.append((variation, replace(nominal, pdf=pdf.grid)))
    return results


def build_variations(config: RunConfig) -> list[tuple[Variation, Parameters]]:
    """Return the card's scale and PDF variations, each with the parameters at which its weight is evaluated.

    The names follow MadGraph's. In a set without an LHAPDF index, the member's index replaces the LHAPDF id.
    """
    nominal = config.parameters.drop_user_functions()
    return _build_scale_variations(config, nominal) + _build_pdf_variations(config, nominal)


class VariationTable(NamedTuple):
    """The scale and PDF variations of a run, as arrays. A coupling is one distinct α_s(μR) among them."""

    parameters: StackedTrees  # of each variation
    scale_factors: Float[Any, "variations 2"]  # of μR and μF
    coupling_indices: Int[Any, " variations"]
    coupling_variations: Int[Any, " couplings"]  # the first variation with each coupling


def build_variation_table(variations: Sequence[tuple[Variation, Parameters]]) -> VariationTable | None:
    """Return the table of a result of `build_variations`, or None if that is empty."""
    if not variations:
        return None
    keys = [
        (
            variation.mur,
            *(np.asarray(each).tobytes() for each in (grid.alpha_s_axis.knots, grid.alpha_s_values)),
        )
        for variation, grid in ((variation, parameters.pdf) for variation, parameters in variations)
    ]
    first_indices, coupling_indices = np.unique(list(map(keys.index, keys)), return_inverse=True)
    return VariationTable(
        stack_trees([parameters for _, parameters in variations]),
        np.array([(variation.mur, variation.muf) for variation, _ in variations]),
        coupling_indices,
        first_indices,
    )


@jax.jit
def compute_varied_couplings(table: VariationTable, mu_r: Float[Array, " n"]) -> Float[Array, "couplings n"]:
    """Return each coupling at the nominal scales `mu_r`, over the model's α_s."""

    def compute_ratio(index: Array) -> Array:
        scale = table.scale_factors[index, 0] * mu_r
        return apply_to_entry(lambda each: each.compute_alpha_s_ratio(scale), table.parameters, index)

    return jax.lax.map(compute_ratio, table.coupling_variations)


def compute_weight_ratios(
    table: VariationTable,
    trial: Trial,
    parton_rows: Int[Array, "2 n"],
    alpha_s_power: Array,
    coupling_ratios: Float[Array, "couplings n"] | None,
) -> Float[Array, "variations n"]:
    """Return each variation's weight over the nominal one, for the partons in `parton_rows`.

    If an amplitude mixes powers of α_s, `coupling_ratios` has the change of its |M|² beyond `alpha_s_power`.
    """
    factors = (compute_varied_couplings(table, trial.mu_r) / trial.alpha_s_ratio[None]) ** alpha_s_power
    factors = jax.lax.optimization_barrier(factors if coupling_ratios is None else factors * coupling_ratios)
    nominal = gather_pdf_values(trial.pdf_values, parton_rows)

    def compute_ratio(index: Array) -> Array:
        scale = table.scale_factors[index, 1] * trial.mu_f
        pdf_values = apply_to_entry(lambda each: each.evaluate_pdfs(trial.x, scale), table.parameters, index)
        first, second = gather_pdf_values(pdf_values, parton_rows) / nominal
        return first * second * factors[table.coupling_indices[index]]

    return jax.lax.map(compute_ratio, jnp.arange(len(table.scale_factors)))
