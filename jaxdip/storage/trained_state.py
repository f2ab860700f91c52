"""The trained part of a subprocess evaluator, which generators and checkpoints both store."""

from typing import Any

import jax

from jaxdip.amplitudes.amplitude import Amplitude, list_sampled_legs
from jaxdip.amplitudes.amplitude_tape import align_inputs
from jaxdip.integrands.evaluator import SubprocessEvaluator
from jaxdip.processes.subprocesses import Subprocess


def collect_trained_state(evaluator: SubprocessEvaluator) -> dict[str, Any]:
    """Return what training changes in an evaluator, by stored key."""
    return {
        "sampler": evaluator.sampler,
        "resampler": evaluator.resampler,
        "surrogate": evaluator.surrogate,
        "helicity_sampler": evaluator.helicity_sampler,
        "use_float32": evaluator.use_float32,
        "colour_assignments": evaluator.assignments,
    }


def restore_trained_state(stored: dict[str, Any], subprocess: Subprocess) -> dict[str, Any]:
    """Invert `collect_trained_state`: return keyword arguments of `SubprocessEvaluator`, with arrays on the device.

    `stored` may also hold the "tape" of `SubprocessEvaluator.tape_amplitude`. Otherwise it is recorded on first use.
    """
    arrays = {name: stored[name] for name in ("sampler", "resampler", "surrogate", "helicity_sampler")}
    tape = stored.get("tape") and align_inputs(stored["tape"])
    amplitudes = {"amplitude": Amplitude(subprocess, tape), "helicity_amplitude": None}
    if stored["helicity_sampler"]:
        sampled = Amplitude(subprocess, tape, list_sampled_legs(subprocess))
        amplitudes = {"amplitude": Amplitude(subprocess), "helicity_amplitude": sampled}
    state = jax.device_put(arrays | {"assignments": stored["colour_assignments"]})
    return state | amplitudes | {"use_float32": stored["use_float32"]}
