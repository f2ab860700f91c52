"""Save and load prepared generators."""

import time
import warnings
from dataclasses import replace
from pathlib import Path

import jax

from jaxdip.config import user_functions as functions
from jaxdip.config.card import build_card
from jaxdip.config.parameters import MomentumFunction
from jaxdip.config.run_config import RunConfig
from jaxdip.integrands.evaluator import SubprocessEvaluator
from jaxdip.integrands.signatures import verify_signatures
from jaxdip.physics.singularities import check_finite
from jaxdip.processes.subprocesses import subprocesses
from jaxdip.storage import archive, format_1
from jaxdip.storage.trained_state import collect_trained_state, restore_trained_state
from jaxdip.training.generator import Generator


def save_generator(generator: Generator, directory: Path, force: bool) -> None:
    """Store a generator. Of the user's functions, only fingerprints are stored."""
    config = generator.config
    contents = {
        "settings": config.card.to_settings(),
        "default_cuts": config.default_cuts,
        "subprocesses": config.subprocesses,
        "pdf": config.pdf,
        "evaluators": [
            {"integrand": each.integrand, "tape": each.tape_amplitude.recorded, **collect_trained_state(each)}
            for each in generator.evaluators
        ],
        "calibrations": generator.calibrations,
        "function_fingerprints": generator.function_fingerprints,
        "function_signatures": generator.function_signatures,
        "seed": generator.seed,
        "training_histories": generator.training_histories,
    }
    archive.write_archive(directory, "generator", contents, force, config.card.to_toml())


def load_generator(
    directory: Path,
    cut: MomentumFunction | None = None,
    scale: MomentumFunction | None = None,
    amplitudes: functions.Amplitudes = None,
    with_functions: bool = True,
) -> Generator:
    """Load a generator, and verify that `cut`, `scale` and `amplitudes` are those that it was prepared with.

    With `with_functions=False` they are not verified, and the generator may be inspected but not run.
    """
    start_time = time.perf_counter()
    stored = archive.read_archive(directory, "generator")
    groups = stored["subprocesses"]
    config = RunConfig(
        build_card(stored["settings"]), groups, stored["pdf"], cut, scale, stored["default_cuts"]
    )
    externals, parameters = functions.assign_amplitudes(amplitudes, groups), config.parameters
    integrands = jax.device_put([entry["integrand"] for entry in stored["evaluators"]])
    if with_functions:
        functions.verify_fingerprints(
            stored["function_fingerprints"], functions.collect_functions(cut, scale, externals, groups)
        )
        verify_signatures(stored["function_signatures"], config, integrands)
    evaluators = tuple(
        SubprocessEvaluator(
            integrand=integrand,
            parameters=parameters,
            external=external,
            **restore_trained_state(entry, group),
        )
        for group, integrand, entry, external in zip(
            groups, integrands, stored["evaluators"], externals, strict=True
        )
    )
    return Generator(
        config,
        evaluators,
        calibrations=stored["calibrations"],
        function_fingerprints=stored["function_fingerprints"],
        seed=stored["seed"],
        training_histories=stored["training_histories"],
        setup_seconds=time.perf_counter() - start_time,
        function_signatures=stored["function_signatures"],
    )


def drop_faulty_generator(directory: Path, generator: Generator) -> Generator | RunConfig:
    """Return the generator loaded from `directory`, or its configuration to set up again if its release was faulty.

    Raises:
        CardError: the generator's release accepted cuts that leave its cross section infinite.
    """
    release, config = archive.read_index(directory).release, generator.config
    if release in format_1.RELEASES:
        for group in config.subprocesses:
            check_finite(group, config.cuts, config.model, config.card.beams.cm_energy, config.hadronic)
    if not (faults := format_1.list_faults(release, config.subprocesses)):
        return generator
    warnings.warn(
        f"jaxdip {release} prepared {directory} with {' and '.join(faults)}, so it is set up again. "
        "Run `jaxdip prepare OLD -o NEW` to do that once, and generate its earlier samples again.",
        RuntimeWarning,
        stacklevel=2,
    )
    return replace(config, subprocesses=subprocesses(config.card.process))
