"""Validate a block of events and apply a format's layout function to it, in one compiled program."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdip.formats.blocks.arrays import Array
from jaxdip.formats.blocks.validation import find_failed_check, raise_failed_check
from jaxdip.formats.events import Events, RunInfo

CPU_BLOCK_SIZE = 4096


def get_block_size() -> int:
    """Return the number of events in each block of a large file but the last.

    It is fixed for each kind of device, so that a file's bytes do not depend on the sizes of the written chunks.
    """
    return CPU_BLOCK_SIZE if jax.default_backend() == "cpu" else 65_536


class BlockContext(NamedTuple):
    """The index in the file of a block's first event, and whether the file is large enough to repay compilation."""

    first_index: int = 0
    use_xla: bool = False


STANDALONE = BlockContext()  # of a block that is a whole file


class BlockProgram:
    """Calls `layout(events, *arrays, **options)`, which must accept both NumPy and JAX arrays.

    In XLA it runs on the default device. The last block of a file is then padded with copies of its last event, so
    that one shape is compiled; the caller drops their part of the result.

    The `info` that `layout` sees has no seed, card or cross sections, so that runs share the compiled program.
    """

    def __init__(self, layout: Callable[..., Any], info: RunInfo) -> None:
        estimate: dict[str, Any] = {"cross_section": 0.0, "error": 0.0}
        texts: dict[str, Any] = dict.fromkeys(("card", "slha", "generator", "selection_id"), "")
        processes = tuple(process._replace(**estimate) for process in info.processes)
        self._layout = layout
        self._info = replace(info, seed=0, unit_weight=0.0, processes=processes, **estimate, **texts)

    def __call__(self, events: Events, use_xla: bool, *arrays: Array, **options: Hashable) -> Any:
        """Return the result of `layout` as NumPy arrays, or raise InvalidEventError."""
        events = replace(events, info=self._info)
        if not use_xla:
            raise_failed_check(find_failed_check(events))
            return self._layout(events, *arrays, **options)
        if len(events) < get_block_size():
            events = events[np.minimum(np.arange(get_block_size()), len(events) - 1)]
        outputs = _run_compiled(self._layout, tuple(options.items()), events, arrays)
        check_index, result = jax.tree.map(np.asarray, outputs)  # faster than `jax.device_get`
        raise_failed_check(check_index)
        return result


@partial(jax.jit, static_argnums=(0, 1))
def _run_compiled(
    layout: Callable[..., Any],
    options: tuple[tuple[str, Hashable], ...],
    events: Events,
    arrays: tuple[Array, ...],
) -> tuple[Array, Any]:
    return find_failed_check(events), layout(events, *arrays, **dict(options))
