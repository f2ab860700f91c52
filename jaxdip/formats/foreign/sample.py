"""Read all events of another program's Les Houches file, or copy the file with more weights."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from io import BufferedIOBase
from typing import Any

import numpy as np

from jaxdip.formats.events import Events, ProcessInfo, summarise_sample
from jaxdip.formats.foreign import blocks
from jaxdip.formats.foreign.parser import Parser

_MEAN_IS_CROSS_SECTION = 4  # the absolute value of IDWTUP for which the weights are in pb


class ForeignFile:
    """An open file, whose events can be iterated once.

    Attributes:
        parser: the parser of its events.
    """

    def __init__(self, file: BufferedIOBase) -> None:
        self._head, remaining = blocks.read_head(file), blocks.iter_blocks(file)
        first_block = next(remaining)
        self.parser, self._blocks = Parser(self._head, first_block), itertools.chain([first_block], remaining)

    def read_events(self) -> Events:
        """Return all events, with weights whose mean estimates the cross section."""
        chunks = [each for each in map(self.parser.parse_block, self._blocks) if each is not None]
        leg_count = max(each.pdg.shape[1] for each in chunks)
        slot_count = max(each.resonances.shape[1] for each in chunks)
        events = Events.concatenate([_pad_events(each, leg_count, slot_count) for each in chunks])
        if (events.masses == events.masses[:1]).all():
            events = replace(events, masses=events.masses[0])
        events = _normalise_weights(events, self.parser.strategy)
        info = replace(events.info, processes=_describe_processes(events))
        return replace(
            events, info=info, summary=summarise_sample(info, len(events), events.effective_events)
        )

    def iter_reweighted_text(
        self, names: Sequence[str], compute_weights: Callable[[Events], np.ndarray]
    ) -> Iterator[bytes]:
        """Yield the file's bytes, with the weights [n, names] that `compute_weights` returns for each block."""
        groups = self.parser.missing_declarations + blocks.format_weight_group("jaxdip_reweighting", names)
        yield blocks.declare_weights(self._head, groups).encode(blocks.ENCODING)
        for block in self._blocks:
            if (events := self.parser.parse_block(block)) is not None:
                block = blocks.insert_weights(block, names, compute_weights(events))
            yield block.encode(blocks.ENCODING)


def _pad_events(events: Events, leg_count: int, slot_count: int) -> Events:
    sizes = dict.fromkeys(("momenta", "pdg", "colours", "masses", "helicities"), leg_count)
    arrays: dict[str, Any] = {}
    for name, size in (sizes | {"resonances": slot_count, "daughters": slot_count}).items():
        array = getattr(events, name)
        arrays[name] = np.pad(array, [(0, 0), (0, size - array.shape[1]), (0, 0)][: array.ndim])
    return replace(events, **arrays)


def _normalise_weights(events: Events, strategy: int) -> Events:
    """Rescale weights that are not in pb, or whose sum is the cross section. Estimate a missing cross section."""
    info, mean, factor = events.info, float(events.weights.mean()), 1.0
    if info.cross_section == 0 or all(each.cross_section == -1 for each in info.processes):
        info = replace(info, cross_section=mean, error=float(events.weights.std() / np.sqrt(len(events))))
    elif mean and abs(strategy) != _MEAN_IS_CROSS_SECTION:
        factor = info.cross_section / mean
    elif abs(len(events) * mean / info.cross_section - 1) < 0.1:
        factor = len(events)
    info = replace(info, unit_weight=abs(factor) * float(np.median(np.abs(events.weights))))
    return replace(events, weights=factor * events.weights, variations=factor * events.variations, info=info)


def _describe_processes(events: Events) -> tuple[ProcessInfo, ...]:
    """Return the declared processes with their leg counts, and those that only the events have."""
    processes, leg_counts = {each.id: each for each in events.info.processes}, (events.pdg != 0).sum(1)
    for number in np.unique(events.process_ids).tolist():
        declared = processes.get(number, ProcessInfo(number, 0.0, 0.0, 0))
        processes[number] = declared._replace(leg_count=int(leg_counts[events.process_ids == number].max()))
    return tuple(processes.values())
