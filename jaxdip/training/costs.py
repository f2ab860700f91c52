"""The cost model: estimated times on one CPU core, in seconds.

Set-up makes its decisions from these constants and from operation counts, never from measured times, so that a seed
reproduces it.
"""

import math

from jaxdip.amplitudes.amplitude import Amplitude
from jaxdip.amplitudes.colour_sampling import SampledAmplitude
from jaxdip.integrands.evaluator import SubprocessEvaluator
from jaxdip.sampling.resampling import Resampler
from jaxdip.sampling.vegas import Vegas
from jaxdip.workers import is_cpu_backend

SURROGATE_STEP_SECONDS = 2e-3  # one optimiser step, also of the helicity network
SURROGATE_STARTUP_SECONDS = 4.0  # compilation, and the shortest training
RESAMPLER_STEP_SECONDS = 0.7e-3
RESAMPLER_STARTUP_SECONDS = 2.0
FLOW_TRAINING_POINT_SECONDS = 10e-6  # for each point that a flow is trained on
FLOW_STARTUP_SECONDS = 15.0
FLOAT32_COMPILE_SECONDS = 1.5  # compiling the tape executor for a second dtype
ACCELERATOR_SPEEDUP = 100  # the throughput of an accelerator, in CPU cores
_FLOW_DIMENSION_SECONDS = 0.12e-6  # what a flow adds to one trial, for each dimension
CANDIDATE_SECONDS = 0.2e-6  # for each candidate of a resampler
HELICITY_NETWORK_SECONDS = 2e-6
_CACHED_PRODUCT_COUNT = 2e6  # the size of a tape from which cache misses dominate its time
SUM_SHARING = 4.5  # the products of all helicities, evaluated one by one, over those of the summed tape


def get_resampler_widths() -> tuple[int, ...]:
    """Return the hidden widths of a resampler's network. On an accelerator, a wider one takes no longer."""
    return (48, 24, 24) if is_cpu_backend() else (128, 64, 32)


def estimate_flow_seconds(dim: int) -> float:
    """Return what a flow adds to one trial. On an accelerator, matrix products are cheap relative to the maps."""
    return _FLOW_DIMENSION_SECONDS * dim * (1 if is_cpu_backend() else 0.1)


def _estimate_operation_seconds(
    product_count: int | float, colour_operation_count: int | float, use_float32: bool
) -> float:
    product_seconds = 0.13e-9 * product_count * math.sqrt(1 + product_count / _CACHED_PRODUCT_COUNT)
    return 0.4e-6 + (product_seconds + 0.025e-9 * colour_operation_count) * (1 if use_float32 else 2.3)


def estimate_amplitude_seconds(amplitude: Amplitude | SampledAmplitude, use_float32: bool = True) -> float:
    """Return the time of one run of an amplitude's tape and colour sum, for one point."""
    return _estimate_operation_seconds(*amplitude.operation_counts, use_float32)


def estimate_summed_seconds(helicity_amplitude: Amplitude) -> float:
    """Return the time of the helicity sum in float32, without recording its tape."""
    factor = 2 ** len(helicity_amplitude.sampled_legs)
    product_count, colour_operation_count = helicity_amplitude.operation_counts
    return _estimate_operation_seconds(
        product_count * factor / SUM_SHARING, colour_operation_count * factor / 2, True
    )


def estimate_tape_seconds(evaluator: SubprocessEvaluator, use_float32: bool) -> float:
    """Return the time of the built-in amplitude for one point, with all its sampled helicities."""
    amplitude = evaluator.tape_amplitude if evaluator.assignments is None else evaluator.amplitude.sampled
    seconds, sampler = estimate_amplitude_seconds(amplitude, use_float32), evaluator.helicity_sampler
    return HELICITY_NETWORK_SECONDS + int(sampler.draw_count) * seconds if sampler else seconds


def estimate_exact_seconds(evaluator: SubprocessEvaluator) -> float:
    """Return the time of the exact |M|², built-in or external, for one point."""
    if evaluator.external:
        return float(evaluator.external.seconds)
    return estimate_tape_seconds(evaluator, evaluator.use_float32)


def estimate_surrogate_seconds(evaluator: SubprocessEvaluator) -> float:
    """Return the time of the surrogate for one point."""
    return 0.15e-6 * len(evaluator.amplitude.subprocess.pdg)


def estimate_trial_seconds(evaluator: SubprocessEvaluator) -> float:
    """Return the time of one trial, from sampling to the decision of stage 1."""
    sampler = evaluator.sampler
    sampling = 0.06e-6 * sampler.dim + (
        0 if isinstance(sampler, Vegas) else estimate_flow_seconds(sampler.dim)
    )
    if isinstance(evaluator.resampler, Resampler):
        sampling += evaluator.resampler.ratio * CANDIDATE_SECONDS
    amplitude = (
        estimate_exact_seconds(evaluator)
        if evaluator.surrogate is None
        else estimate_surrogate_seconds(evaluator)
    )
    return 0.3e-6 + sampling + amplitude


def estimate_event_seconds(
    evaluator: SubprocessEvaluator, efficiency_stage1: float, efficiency_stage2: float
) -> float:
    """Return the time of one unweighted event. `efficiency_stage1` counts the trials that fail the cuts too."""
    survivor_seconds = estimate_trial_seconds(evaluator) / max(efficiency_stage1, 1e-9)
    exact_seconds = 0.0 if evaluator.surrogate is None else estimate_exact_seconds(evaluator)
    return (survivor_seconds + exact_seconds) / max(efficiency_stage2, 1e-3)
