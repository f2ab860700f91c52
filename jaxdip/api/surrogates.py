"""The entry points `fit` and `export`, which provide surrogates for other programs."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import tomli_w

from jaxdip.api.sources import ensure_generator, resolve_seed
from jaxdip.atomic_output import check_output_path, write_atomically
from jaxdip.config.card import Card, CardSource, build_card, read_card
from jaxdip.config.model_settings import build_card_point, load_card_model
from jaxdip.config.model_validation import validate_model
from jaxdip.config.user_functions import check_flavour_factor
from jaxdip.errors import CardError, FileError, import_extra
from jaxdip.formats.training import TrainingData
from jaxdip.formats.writer import FilePath
from jaxdip.models.standard_model import StandardModel
from jaxdip.processes.subprocesses import Subprocess, parse_subprocess
from jaxdip.storage import archive, format_1
from jaxdip.storage import generators as storage
from jaxdip.surrogate.export import onnx, savedmodel
from jaxdip.surrogate.fit import Fit, fit_surrogate
from jaxdip.surrogate.surrogate import GuardedSurrogate, NeuralSurrogate
from jaxdip.training.generator import Generator
from jaxdip.training.trainer import SubprocessTrainer

type Timings = tuple[float, float, float]  # for one point: the exact |M|², the phase space, and the surrogate
_REPEATED_SETUP_EVENTS = 1_000_000


def fit(
    source: CardSource,
    data: FilePath | TrainingData,
    *,
    steps: int = 20_000,
    settings: Mapping[str, Any] | None = None,
    seed: int | None = None,
    output: FilePath | None = None,
    force: bool = False,
) -> Fit:
    """Train a surrogate on your own momenta and |M|², and test it on a held-out quarter of the points.

    Args:
        source: one subprocess, or a run card that names one. Only the card's [model] and [surrogate] are used.
        data: a .npz or .h5 file, or its arrays. docs/method/surrogate.md describes the layout.
        steps: the number of optimiser steps.
        settings: overrides of card values, such as {"surrogate.replicas": 3}.
        seed: without one, a new seed is drawn and recorded.
        output: a directory in which to store the surrogate, for `export`.
        force: replace `output` if it exists.

    Returns:
        The surrogate, with its `x_max` and its unweighting efficiencies on the test points.

    Raises:
        ProcessError: `source` does not name exactly one subprocess.
        CardError: a setting is invalid, or the model's parameters are inconsistent.
        FileError: `data` cannot be read or is inconsistent, or `output` exists.

    Example:
        >>> result = jaxdip.fit("u u~ > e- e+ g", "points.npz", output="surrogate")  # doctest: +SKIP

        The card is validated before the data are read:

        >>> jaxdip.fit("u u~ > e- e+ g", "points.npz", settings={"model.z_mass": 150})  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        jaxdip.errors.CardError: The process has a Z propagator, ... Set model.z_width, ...
    """
    card = read_card(source, settings)
    kind = card.surrogate.model.replace("auto", "default")
    if kind == "none":
        raise CardError('With surrogate.model = "none" there is nothing to fit.')
    subprocess = parse_subprocess(card.process, load_card_model(card.model))
    if isinstance(model := build_card_point(card.model, subprocess.model), StandardModel):
        validate_model(model, [subprocess], card.model.model_fields_set)
    if output is not None:
        archive.check_target(Path(output), force)
    data = data if isinstance(data, TrainingData) else Path(data)
    result = fit_surrogate(
        subprocess, data, steps=steps, kind=kind, replicas=card.surrogate.replicas, model=model, seed=seed
    )
    if output is not None:
        archive.write_archive(
            Path(output), "surrogate", {"settings": card.to_settings(), "fit": result}, force, card.to_toml()
        )
    return result


def check_timings(timings: Timings | None, efficiency: float | None) -> None:
    """Raise CardError unless the inputs of the gain factor are valid."""
    if timings and not (timings[0] > 0 and all(0 <= seconds < math.inf for seconds in timings)):
        raise CardError("The times must be finite and not negative, and that of the exact |M|² positive.")
    if efficiency is not None and not 0 < efficiency <= 1:
        raise CardError(f"The unweighting efficiency must be in (0, 1], but is {efficiency}.")


def summarise_fit(result: Fit, timings: Timings | None, efficiency: float | None) -> dict[str, Any]:
    """Return the summary of `jaxdip fit`. With the user's `timings`, it includes the gain factor."""
    summary: dict[str, Any] = {
        "training_points": result.training_points,
        "test_points": result.test_points,
        "x_max": result.x_max,
        "points_above_x_max": result.points_above_x_max,
        "efficiency_stage1": result.efficiency_stage1,
        "efficiency_stage2": result.efficiency_stage2,
        "seed": result.seed,
    }
    if timings:
        t_exact, t_phase_space, t_surrogate = timings
        summary["gain_factor"] = result.gain_factor(
            t_exact=t_exact, t_phase_space=t_phase_space, t_surrogate=t_surrogate, efficiency=efficiency
        )
    return summary


def _find_subprocess(groups: tuple[Subprocess, ...], name: str | None) -> int:
    """Return the index of the subprocess `name`, which may be None if there is only one."""
    if name is None and len(groups) == 1:
        return 0
    requested_pdg = None if name is None else parse_subprocess(name, groups[0].model).pdg
    if sum(requested_pdg in group.flavours for group in groups) > 1:
        raise CardError(f"Several process lines have the flavours of {name!r}. Prepare one of them alone.")
    for index, group in enumerate(groups):
        if requested_pdg in group.flavours:
            check_flavour_factor(group, group.flavours.index(requested_pdg), str(name))
            return index
    names = ", ".join(repr(group.name) for group in groups)
    raise CardError(f"Name one subprocess with --subprocess, with its legs in this order: {names}.")


def _ensure_surrogate(generator: Generator, index: int) -> tuple[NeuralSurrogate, float]:
    """Return the surrogate and x_max of subprocess `index`.

    A new surrogate is trained if set-up did not need one, or if set-up's includes a part of the running of α_s.
    """
    evaluator = generator.evaluators[index]
    if isinstance(surrogate := evaluator.surrogate, GuardedSurrogate):
        raise CardError(
            "A user's surrogate cannot be exported. Export a generator that was prepared without it."
        )
    if surrogate is not None:
        is_exportable = evaluator.assignments is None and not surrogate.spec.learns_event_weight
        if not (is_exportable and evaluator.amplitude.mixes_alpha_s_powers):
            return surrogate, generator.calibrations[index].x_max
        evaluator = replace(evaluator, surrogate=None)
    if not generator.calibrations[index].unit_weight:
        raise CardError(
            f"{evaluator.amplitude.subprocess.name!r} has no surrogate, because all its weights are zero."
        )
    trainer = SubprocessTrainer(evaluator, generator.config, generator.seed, index)
    trainer.measure_weights(20_000)
    for point_count, step_count in ((20_000, 500), (200_000, 6000)):
        trainer.collect_training_data(point_count, 4 * point_count, fix_alpha_s=True)
        trainer.train_surrogate(step_count)
    assert isinstance(trainer.evaluator.surrogate, NeuralSurrogate)
    return trainer.evaluator.surrogate, max(
        trainer.history, key=lambda checkpoint: checkpoint.efficiency
    ).x_max


def _load_generator(directory: Path) -> Generator:
    """Load a generator without its user functions. Repeat the set-up if its release computed a wrong |M|²."""
    generator = storage.load_generator(directory, with_functions=False)
    release = archive.read_index(directory).release
    if format_1.list_faults(release, generator.config.subprocesses, amplitudes_only=True):
        return ensure_generator(directory, resolve_seed({}), _REPEATED_SETUP_EVENTS)
    return generator


def _select_surrogate(
    source: FilePath | Generator, name: str | None
) -> tuple[Card, Subprocess, NeuralSurrogate, float]:
    """Return the card, the subprocess `name`, its surrogate and its x_max."""
    if not isinstance(source, Generator):
        if archive.read_index(Path(source)).kind == "surrogate":
            stored = archive.read_archive(Path(source), "surrogate")
            result = stored["fit"]
            _find_subprocess((result.subprocess,), name)
            return build_card(stored["settings"]), result.subprocess, result.surrogate, result.x_max
        source = _load_generator(Path(source))
    index = _find_subprocess(source.config.subprocesses, name)
    if source.evaluators[index].amplitude.mixes_alpha_s_powers and source.function_fingerprints:
        raise CardError(
            "This subprocess mixes powers of α_s, so its export needs a new training, which cannot use a user's cut "
            "or scale. Write the training data with `prepare`, and export the result of `fit`."
        )
    if source.evaluators[index].surrogate is None and source.function_fingerprints:
        raise CardError('This subprocess has no surrogate. Prepare it with surrogate.model="default".')
    return source.config.card, source.config.subprocesses[index], *_ensure_surrogate(source, index)


def export(
    source: FilePath | Generator, output: FilePath, *, subprocess: str | None = None, force: bool = False
) -> str:
    """Write a surrogate as one ONNX or TensorFlow graph from momenta to |M|².

    If set-up did not train a surrogate for the subprocess, one is trained first.

    Args:
        source: a generator, or a directory that `prepare` or `fit` wrote.
        output: a path that ends in .onnx, or in .savedmodel for TensorFlow.
        subprocess: the subprocess to export, such as "g g > t t~ g". It is required if there are several.
        force: replace `output` if it exists.

    Returns:
        The name of the exported subprocess, whose leg order is that of the graph's input.

    Raises:
        FileError: `source` cannot be read, or `output` exists or has another suffix.
        CardError: `subprocess` is missing or unknown, or its surrogate does not predict the colour-summed |M|².
        MissingExtraError: the package for this format is not installed.

    Example:
        >>> generator = jaxdip.prepare("u u~ > e- e+", 100, seed=1)
        >>> jaxdip.export(generator, "surrogate.onnx")  # doctest: +SKIP
        'u u~ > e- e+'
        >>> jaxdip.export(generator, "surrogate.pt")  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        jaxdip.errors.FileError: The name of an exported surrogate must end in .onnx or .savedmodel, ...
    """
    output = Path(output)
    suffix = output.suffix.lower()
    if suffix not in (".onnx", ".savedmodel"):
        raise FileError(
            f"The name of an exported surrogate must end in .onnx or .savedmodel, unlike {output}."
        )
    import_extra("onnx" if suffix == ".onnx" else "tensorflow", extra=suffix.removeprefix("."))
    check_output_path(output, force)
    card, group, surrogate, x_max = _select_surrogate(source, subprocess)
    if surrogate.spec.learns_event_weight or surrogate.layout.has_sampled_colours:
        raise CardError(
            "Only a surrogate of the colour-summed |M|² can be exported, and this one predicts the whole weight or "
            "the |M|² of sampled colours."
        )
    point = build_card_point(card.model, group.model)
    parameters = asdict(point) if isinstance(point, StandardModel) else group.model.parameters
    metadata = {
        "process": group.name,
        "pdg": json.dumps(group.pdg),
        "flavours": json.dumps(group.flavours),
        "flavour_factors": json.dumps(group.compute_flavour_factors(point).tolist()),
        "coupling_orders": " ".join(map(str, group.constraints)),
        "model_name": group.model.name,
        "model": json.dumps(parameters),
        "cuts": tomli_w.dumps(card.cuts.model_dump(exclude_none=True)),
        "card": card.to_toml(),
        "x_max": repr(x_max),
    }
    with write_atomically(output, force) as temporary_path:
        if suffix == ".onnx":
            onnx.export(surrogate, temporary_path, metadata)
        else:
            savedmodel.export(surrogate, temporary_path, metadata)
    return group.name
