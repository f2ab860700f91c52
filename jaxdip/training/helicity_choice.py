"""Decide for which subprocesses the exact stage samples helicities instead of summing them."""

from dataclasses import replace

from jaxdip.amplitudes.amplitude import Amplitude, list_sampled_legs
from jaxdip.config.card import Card
from jaxdip.errors import CardError
from jaxdip.integrands.evaluator import SubprocessEvaluator
from jaxdip.surrogate.helicities.sampler import HelicitySampler
from jaxdip.training import costs

_MIN_SAMPLED_LEGS = 3  # with fewer, the summed tape shares so many currents that it is as fast
_MIN_LARGE_LEG_COUNT, _MIN_LARGE_SECONDS = 8, 400e-6  # of a subprocess whose summed tape is never recorded
_INITIAL_DRAW_COUNT = 4
_TYPICAL_EFFICIENCIES = {1: 0.6, 2: 0.75}  # the factor in ε2 for each number of draws


def _can_sample_helicities(evaluator: SubprocessEvaluator, card: Card) -> bool:
    subprocess, requested = evaluator.amplitude.subprocess, card.amplitudes.helicities
    is_supported = evaluator.is_traceable and card.surrogate.model in ("auto", "default")
    if requested == "sampled" and not is_supported:
        raise CardError(
            'amplitudes.helicities = "sampled" needs the built-in amplitudes with summed colours, and the default '
            "surrogate model."
        )
    # An interference term is not a sum of positive shares, and a decay chain or a polarised leg has no surrogate.
    if (
        any(each.squared for each in subprocess.constraints)
        or subprocess.production
        or subprocess.polarisations
    ):
        return False
    min_leg_count = 1 if requested == "sampled" else _MIN_SAMPLED_LEGS
    return is_supported and requested != "summed" and len(list_sampled_legs(subprocess)) >= min_leg_count


def start_helicity_sampling(evaluator: SubprocessEvaluator) -> SubprocessEvaluator:
    """Return the evaluator with the tape of one helicity and a uniform sampler, and without the summed tape."""
    subprocess = evaluator.amplitude.subprocess
    legs = list_sampled_legs(subprocess)
    return replace(
        evaluator,
        amplitude=Amplitude(subprocess),
        helicity_amplitude=Amplitude(subprocess, sampled_legs=legs),
        helicity_sampler=HelicitySampler.create_uniform(legs).replace_draw_count(_INITIAL_DRAW_COUNT),
    )


def record_initial_tape(evaluator: SubprocessEvaluator, card: Card) -> SubprocessEvaluator:
    """Return the evaluator with a recorded tape: of one helicity if that is requested, or if the sum is too slow."""
    if _can_sample_helicities(evaluator, card):
        sampled = start_helicity_sampling(evaluator)
        if card.amplitudes.helicities == "sampled" or (
            len(evaluator.amplitude.subprocess.pdg) >= _MIN_LARGE_LEG_COUNT
            and costs.estimate_summed_seconds(sampled.tape_amplitude) > _MIN_LARGE_SECONDS
        ):
            evaluator = sampled
    _ = evaluator.tape_amplitude.recorded
    return evaluator


def should_sample_helicities(
    evaluator: SubprocessEvaluator, card: Card, survivor_count: float, survivor_seconds: float
) -> bool:
    """Whether sampled helicities would save more time than their training takes.

    Each rejection in stage 2 also wastes `survivor_seconds`, the time of the trials behind one survivor.
    """
    if evaluator.helicity_sampler or not _can_sample_helicities(evaluator, card):
        return False
    summed_seconds = costs.estimate_exact_seconds(evaluator)
    draw_seconds = (
        summed_seconds * costs.SUM_SHARING / 2 ** len(list_sampled_legs(evaluator.amplitude.subprocess))
    )
    sampled_seconds = min(
        (survivor_seconds + costs.HELICITY_NETWORK_SECONDS + count * draw_seconds) / efficiency
        for count, efficiency in _TYPICAL_EFFICIENCIES.items()
    )
    return (
        survivor_count * (survivor_seconds + summed_seconds - sampled_seconds)
        > 4 * costs.SURROGATE_STARTUP_SECONDS
    )
