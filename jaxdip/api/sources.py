"""Turn any source (a process string, a run card or a stored generator) into a prepared generator."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

from jaxdip.config import user_functions as functions
from jaxdip.config.card import CardSource, build_card, flatten_table, read_card
from jaxdip.config.parameters import MomentumFunction
from jaxdip.config.run_config import RunConfig, resolve_config
from jaxdip.errors import CardError
from jaxdip.generation.variations import build_variations
from jaxdip.methods.selection import Providers, assign_providers
from jaxdip.methods.substitution import substitute_methods
from jaxdip.random_keys import draw_seed
from jaxdip.reweighting.model_variations import ModelVariations
from jaxdip.sampling.sampler import Sampler
from jaxdip.storage import generators as storage
from jaxdip.storage.checkpoint import Checkpoints
from jaxdip.surrogate.surrogate import Surrogate
from jaxdip.training.generator import Generator
from jaxdip.training.setup import DEFAULT_PRECISION, set_up
from jaxdip.unweighting.trials import validate_count
from jaxdip.workers import broadcast_from_first_process, get_worker_count

MAX_EVENTS = 10**12
type Source = CardSource | Generator


class Options(TypedDict, total=False):
    """The keywords that all entry points share."""

    seed: int | None  # by default a random seed is drawn and recorded
    settings: Mapping[str, Any] | None  # overrides card values, such as {"cuts.jet_pt": 30}
    cut: (
        MomentumFunction | None
    )  # JAX function, momenta [n, legs, 4] → bool [n], applied after the card's cuts
    scale: MomentumFunction | None  # JAX function, momenta [n, legs, 4] → GeV [n], replaces scales.mu
    amplitudes: functions.Amplitudes  # a function, or one for each subprocess by name
    sampler: Providers[Sampler]  # an object or a factory, or one for each subprocess by name
    surrogate: Providers[Surrogate]  # likewise
    threads: int | None  # at most this many workers
    progress: bool  # show progress bars on stderr


def resolve_seed(options: Options) -> Options:
    """Validate the keywords, and return them with a seed."""
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"Unexpected keyword argument {name!r}.")
    seed = options.get("seed")
    seed = broadcast_from_first_process(draw_seed()) if seed is None else validate_count("seed", seed, 0)
    return options | {"seed": seed}  # type: ignore[return-value]


def validate_event_count(n: float) -> int:
    """Return `n` as an int, or raise unless it is an integer from 1 to `MAX_EVENTS`."""
    if (count := validate_count("n", n)) > MAX_EVENTS:
        raise CardError(f"One run makes at most {MAX_EVENTS:g} events, not {n:g}.")
    return count


def _apply_overrides(generator: Generator, settings: Mapping[str, Any] | None) -> Generator:
    """Apply `settings` to a prepared generator. Only variations may change, since they need no set-up."""
    stored = generator.config.card.to_settings()
    card = build_card(stored | dict(flatten_table(settings or {})))
    for key, value in card.to_settings().items():
        if value != stored.get(key) and not key.startswith("variations."):
            raise CardError(f"{key} cannot be changed in a prepared generator. Prepare a new one.")
    return replace(generator, config=replace(generator.config, card=card))


def open_source(source: Source, options: Options) -> Generator | RunConfig:
    """Return a prepared generator, or for any other source its validated configuration."""
    cut, scale, amplitudes = options.get("cut"), options.get("scale"), options.get("amplitudes")
    if isinstance(source, Generator):
        if cut or scale or amplitudes:
            externals = functions.assign_amplitudes(amplitudes, source.config.subprocesses)
            given = functions.collect_functions(cut, scale, externals, source.config.subprocesses)
            functions.verify_fingerprints(
                [check for check in source.function_fingerprints if check.name in given], given
            )
        return _apply_overrides(source, options.get("settings"))
    if not isinstance(source, Mapping) and os.path.isdir(source):  # noqa: PTH112 (never raises)
        stored = storage.load_generator(Path(source), cut, scale, amplitudes)
        return storage.drop_faulty_generator(Path(source), _apply_overrides(stored, options.get("settings")))
    return resolve_config(read_card(source, options.get("settings")), cut, scale)


def ensure_generator(
    source: Source,
    options: Options,
    events: float,
    precision: float = DEFAULT_PRECISION,
    checkpoints: Checkpoints | None = None,
) -> Generator:
    """Return the source's generator, with any user's sampler and surrogate.

    Its set-up, or its calibration with those methods, is for this many `events` and this `precision`.
    """
    opened, amplitudes = open_source(source, options), options.get("amplitudes")
    subprocesses = (opened.config if isinstance(opened, Generator) else opened).subprocesses
    samplers, surrogates = (
        assign_providers(keyword, options.get(keyword), subprocesses) for keyword in ("sampler", "surrogate")
    )
    keywords: dict[str, Any] = {
        "event_count": events,
        "precision": precision,
        "seed": options["seed"] or 0,
        "worker_count": get_worker_count(options.get("threads")),
        "show_progress": options.get("progress", False),
    }
    has_choices = bool(samplers or surrogates)
    if isinstance(opened, Generator):
        generator = replace(opened, setup_seconds=0.0) if has_choices else opened
    else:
        # Invalid variations are refused before the set-up starts.
        build_variations(opened)
        ModelVariations(opened, bool(amplitudes))
        generator = set_up(
            opened, amplitudes, checkpoints=checkpoints, measures_maxima=not has_choices, **keywords
        )
    return substitute_methods(generator, samplers, surrogates, **keywords) if has_choices else generator
