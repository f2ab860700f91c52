"""Lines and values as MadGraph's cards write them."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxdip.errors import CardError, ModelError
from jaxdip.models.source_files import read_text

MAX_CHARACTER_COUNT = 1 << 20
MAX_LINE_COUNT = 5000

_NUMBER = re.compile(r"([+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[ed][+-]?[0-9]++)?)([km]?)")
_MULTIPLIERS = {"": 1.0, "k": 1e3, "m": 1e6}
_BOOLEANS = {
    **dict.fromkeys(("t", "true", "1", "on", "yes"), True),
    **dict.fromkeys(("f", "false", "0", "off", "no"), False),
}


class Assignment(NamedTuple):
    """The text of a value, with the lower-case name that it is assigned to, and its file and line."""

    name: str
    text: str
    location: str


def iter_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the location and the text of each line, without its "#" comment and with single spaces."""
    try:
        text = read_text(path)
    except ModelError as error:
        raise CardError(str(error)) from None
    if len(text) > MAX_CHARACTER_COUNT or text.count("\n") > MAX_LINE_COUNT:
        raise CardError(
            f"{path} exceeds the limits of a card: {MAX_LINE_COUNT} lines and {MAX_CHARACTER_COUNT} characters."
        )
    if "\0" in text:
        raise CardError(f"{path} is not a text file in UTF-8.")
    for number, line in enumerate(text.split("\n"), 1):
        yield f"{path}, line {number}", " ".join(line.partition("#")[0].split())


def normalise_text(text: str) -> str:
    """Return `text` in lower case, without the quotes around it."""
    return text.strip(" '\"").lower()


def parse_number(text: str) -> float:
    """Return the value of a finite number such as "1d3", "6.5k" or "13000/2", or raise ValueError."""
    value = 1.0
    parts = ["*", *re.split(r"([*/])", normalise_text(text))]
    for operator, operand in zip(parts[::2], parts[1::2], strict=True):
        if not (match := _NUMBER.fullmatch(operand.strip())):
            raise ValueError("a number")
        factor = float(match[1].replace("d", "e")) * _MULTIPLIERS[match[2]]
        value = value * factor if operator == "*" else value / (factor or math.nan)
    if not math.isfinite(value):
        raise ValueError("a finite number")
    return value


def parse_integer(text: str) -> int:
    if not (value := parse_number(text)).is_integer():
        raise ValueError("an integer")
    return int(value)


def parse_boolean(text: str) -> bool:
    if (word := normalise_text(text).strip(".")) not in _BOOLEANS:
        raise ValueError("True or False")
    return _BOOLEANS[word]


def parse_integer_list(text: str) -> tuple[int, ...]:
    return tuple(map(parse_integer, re.findall(r"[^\s,\[\]]+", text)))


def parse_pdg_table(text: str) -> dict[str, str]:
    """Return the entries of a table such as "{6: 100, 'default': False}", whose other keys are PDG numbers."""
    entries = (entry.partition(":") for entry in text.strip("{} ").split(",") if entry.strip())
    table = {normalise_text(key): value for key, _, value in entries}
    if not all(re.fullmatch(r"default|[1-9][0-9]{0,9}", key) for key in table):
        raise ValueError("a table by positive PDG numbers, such as {6: 100}")
    return table


def build_value_error(assignment: Assignment, expected: object) -> CardError:
    """Return the error for a value that is not `expected`, such as "a number"."""
    name, text, location = assignment
    if normalise_text(text).startswith("scan"):
        return CardError(f"{location}: {name} is a scan, but a card has one value. Convert each point.")
    return CardError(f"{location}: the value of {name} must be {expected}, not {text[:60]!r}.")
