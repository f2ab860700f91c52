"""Split a Les Houches file into its head, blocks of events and its tail, and insert weights into that text.

The text is decoded as Latin-1, so that encoding it again gives the same bytes.
"""

import html
import re
from collections.abc import Iterator, Sequence
from io import BufferedIOBase

import numpy as np
from jaxtyping import Float

from jaxdip.formats.metadata import MAX_RECORD_BYTES, READ_BYTES, escape_control_characters, iter_text_chunks

ENCODING = "latin-1"
EVENT_PATTERN = re.compile(r"(<event(?:\s[^>]*)?>)(.*?)</event>", re.DOTALL)
_ROOT_PATTERN = re.compile(r"<LesHouchesEvents\b[^>]*>")
# Text in which a tag is not markup. `re.sub` of this pattern with `_blank_match` keeps all offsets.
_UNPARSED_PATTERN = re.compile(r"<!--.*?-->|<!\[CDATA\[.*?\]\]>", re.DOTALL)


def _blank_match(match: re.Match[str]) -> str:
    return " " * len(match[0])


def find_element(text: str, tag: str) -> slice | None:
    """Return the span of the content of the last element `tag` in `text`, which need not be well-formed XML."""
    markup = _UNPARSED_PATTERN.sub(_blank_match, text)
    end = markup.rfind(f"</{tag}>")
    openings = list(re.finditer(rf"<{tag}(?:\s[^>]*)?>", markup[: max(end, 0)]))
    return slice(openings[-1].end(), end) if openings else None


def read_head(file: BufferedIOBase) -> str:
    """Return the text up to and including `</init>`, and leave `file` at the position after it."""
    text = file.read(READ_BYTES // 32).decode(ENCODING)
    if not _ROOT_PATTERN.search(text):
        raise ValueError("jaxdip did not write it, and it is not a Les Houches file")
    while not (span := find_element(text, "init")):
        if len(text) > MAX_RECORD_BYTES or not (data := file.read(len(text))):
            raise ValueError("jaxdip did not write it, and it has no <init> block")
        text += data.decode(ENCODING)
    file.seek(length := span.stop + len("</init>"))
    return text[:length]


def iter_blocks(file: BufferedIOBase) -> Iterator[str]:
    """Yield the text after the head, in pieces that hold whole events. The last piece is the tail, and holds none."""
    for chunk in iter_text_chunks(file, b"</event>"):
        yield (text := chunk.decode(ENCODING))
    if "</LesHouchesEvents>" not in text or EVENT_PATTERN.search(text + "</event>"):
        raise ValueError("it is incomplete")


def _escape_name(name: str) -> str:
    return html.escape(name).encode("ascii", "xmlcharrefreplace").decode()


def format_weight_group(group_name: str, names: Sequence[str]) -> str:
    """Return a `<weightgroup>` whose weights have their names as ids."""
    weights = "".join(f'<weight id="{name}"> {name} </weight>\n' for name in map(_escape_name, names))
    return f'<weightgroup name="{group_name}">\n{weights}</weightgroup>\n' if names else ""


def _append_to_element(text: str, tag: str, content: str) -> str | None:
    span = find_element(text, tag)
    return span and text[: span.stop] + content + text[span.stop :]


def declare_weights(head: str, groups: str) -> str:
    """Return `head` with the weight `groups` at the end of `<initrwgt>`, as version 3.0, which has weights.

    Control characters, such as the terminal colours in MadGraph's banner, are escaped, because XML forbids them.
    """
    head = re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", lambda match: escape_control_characters(match[0]), head)
    root, init = _ROOT_PATTERN.search(head), find_element(head, "init")
    assert root and init
    block, init_start = f"<initrwgt>\n{groups}</initrwgt>\n", head.rindex("<init", 0, init.start)
    head = (
        _append_to_element(head, "initrwgt", groups)
        or _append_to_element(head, "header", block)
        or f"{head[:init_start]}<header>\n{block}</header>\n{head[init_start:]}"
    )
    return head.replace(root[0], re.sub(r"""(version\s*=\s*["'])[12]\.0""", r"\g<1>3.0", root[0]), 1)


def insert_weights(block: str, names: Sequence[str], weights: Float[np.ndarray, "n names"]) -> str:
    """Return `block` with a row of `weights` at the end of each event's `<rwgt>`."""
    template = "".join(f'<wgt id="{_escape_name(name).replace("%", "%%")}">%.10e</wgt>\n' for name in names)
    rows = iter(weights.tolist())

    def extend_event(match: re.Match[str]) -> str:
        before, closing_tag, after = match[2].rpartition("</rwgt>")
        lines = template % tuple(next(rows))
        body = before + lines + closing_tag + after if closing_tag else f"{after}<rwgt>\n{lines}</rwgt>\n"
        return f"{match[1]}{body}</event>"

    return EVENT_PATTERN.sub(extend_event, block)
