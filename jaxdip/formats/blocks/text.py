"""Join fixed-width columns into the text of a block of events, without the rows that an event does not use."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt32

from jaxdip.formats.blocks.arrays import Array, get_namespace, scatter_rows
from jaxdip.formats.blocks.fixed_width import Words


class Segment(NamedTuple):
    """Consecutive rows of each event's text, such as its particle lines. All rows have the same width."""

    words: UInt32[Array, "n rows width"]
    is_used: Bool[Array, "n rows"]


class Text(NamedTuple):
    """A buffer of fixed size that starts with the text of n events, and the index at which each event ends."""

    words: UInt32[Array, " size"]
    ends: Int[Array, " n"]

    def get_bytes(self, start: int, stop: int) -> memoryview:
        """Return the text of the events in `range(start, stop)` without a copy. The fields must be NumPy arrays."""
        first_word, end_word = (self.ends[index - 1] if index else 0 for index in (start, stop))
        return self.words[first_word:end_word].view(np.uint8).data


def join_columns(columns: Sequence[Words], shape: tuple[int, ...]) -> Words:
    """Concatenate text along the last axis, after broadcasting the leading axes of each column to `shape`."""
    xp = get_namespace(*columns)
    return xp.concatenate([xp.broadcast_to(column, (*shape, column.shape[-1])) for column in columns], -1)


def build_common_segment(columns: Sequence[Words], event_count: int) -> Segment:
    """Return a segment of one row that every event uses. Each column is [event_count, words] or [words]."""
    words = join_columns(columns, (event_count,))
    return Segment(words[:, None], get_namespace(words).ones((event_count, 1), bool))


def join_segments(segments: Sequence[Segment], uses_all_rows: bool = False) -> Text:
    """Return the used rows of all segments, event by event. It is faster if the caller knows that all are used."""
    xp = get_namespace(*(segment.words for segment in segments))
    if uses_all_rows:
        table = xp.concatenate([words.reshape(len(words), -1) for words, _ in segments], 1)
        return Text(table.ravel(), table.shape[1] * xp.arange(1, len(table) + 1))
    size = sum(segment.words.size for segment in segments)
    index_type = np.int32 if size < 2**31 else np.int64
    widths = xp.concatenate([is_used.astype(index_type) * words.shape[-1] for words, is_used in segments], 1)
    ends = xp.cumsum(widths.ravel(), dtype=index_type).reshape(widths.shape)
    offsets = ends - widths
    buffer, first_row = xp.zeros(size, np.uint32), 0
    for words, is_used in segments:
        buffer = scatter_rows(buffer, offsets[:, first_row : first_row + words.shape[1]], words, is_used)
        first_row += words.shape[1]
    return Text(buffer, ends[:, -1])
