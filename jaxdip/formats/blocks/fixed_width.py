"""Vectorised conversion of numbers to fixed-width text.

Text is stored as 32-bit words of four ASCII characters, so formatting an array takes a few table lookups.
Every formatted number starts with a space. With `single_space`, the rest of its padding is a plus sign or zeros.
"""

from fractions import Fraction
from functools import cache

import numpy as np
from jaxtyping import Float, Int, UInt32

from jaxdip.formats.blocks.arrays import Array, get_namespace, prevent_fusion

type Words = UInt32[Array, "..."]

_SHORT_INTEGERS = range(-99, 1000)
_EXPONENTS = range(-99, 100)
_SCALES = np.array([float(f"1e{12 - exponent}") for exponent in _EXPONENTS])
# The smallest magnitude that has the next exponent, after rounding to 13 digits.
_THRESHOLDS = np.array([float(f"9.9999999999995e{exponent}") for exponent in _EXPONENTS])
_HIGH_BITS = -(2**27)  # masks a float64 to 26 significant bits, so that the product of two is exact


def encode_text(text: str, pad_index: int = 0) -> Words:
    """Return ASCII text as words. Spaces at `pad_index` pad it to a multiple of four characters."""
    padded = text[:pad_index] + " " * (-len(text) % 4) + text[pad_index:]
    return np.frombuffer(padded.encode("ascii"), np.uint32)


@cache
def _build_table(template: str, domain: range) -> Words:
    return encode_text("".join(map(template.__mod__, domain)))


def _look_up(table: np.ndarray, indices: Array) -> Array:
    return get_namespace(indices).take(table, indices, mode="clip")


def format_word(template: str, values: Int[Array, "*n"], domain: range = range(100)) -> UInt32[Array, "*n 1"]:
    """Return `template % value`, which must have four characters for every value in `domain`."""
    return _look_up(_build_table(template, domain), values - domain.start)[..., None]


def format_digits(values: Int[Array, "*n"], word_count: int) -> tuple[Int[Array, "*n"], list[Words]]:
    """Split the last `4 * word_count` digits off non-negative `values`. Return the rest, and a column for each word."""
    rest, columns = values.astype(np.uint64), []  # unsigned integers divide faster
    for _ in range(word_count):
        quotient = rest // 10_000
        columns.append(format_word("%04d", (rest - 10_000 * quotient).astype(np.int64), range(10_000)))
        rest = quotient
    return rest.astype(np.int64), columns[::-1]


def are_short(*arrays: Int[np.ndarray, "..."]) -> bool:
    """Return whether each value of `arrays` fits in one word after a space."""
    extremes = (int(extreme(initial=0)) for array in arrays for extreme in (array.min, array.max))
    return all(extreme in _SHORT_INTEGERS for extreme in extremes)


def format_integers(
    values: Int[Array, "*n"], is_short: bool = True, *, single_space: bool = False
) -> UInt32[Array, "*n words"]:
    """Format like "%4d" if `is_short`, for values that pass `are_short`, and else like "%12d"."""
    if is_short:
        return format_word(" %03d" if single_space else "%4d", values, _SHORT_INTEGERS)
    xp, column = get_namespace(values), values.reshape(-1, 1).astype(np.int64)
    powers = 10 ** np.arange(11, -1, -1)[None]
    magnitude = abs(column)
    # The columns whose power of ten is at most `extent` hold digits, and the one before them holds the sign.
    extent = 10**9 if single_space else xp.maximum(magnitude, 1)
    sign = xp.where(column < 0, ord("-"), ord("0" if single_space else " "))
    padding = xp.where(powers // 10 <= extent, sign, ord(" "))
    characters = xp.where(powers <= extent, ord("0") + magnitude // powers % 10, padding)
    return characters.astype(np.uint8).view(np.uint32).reshape(*values.shape, 3)


@cache
def _split_scales() -> tuple[np.ndarray, np.ndarray]:
    """Return the high bits of `_SCALES`, and their differences from the exact powers of ten."""
    high = (_SCALES.view(np.int64) & _HIGH_BITS).view(float)
    exact = (Fraction(10) ** (12 - exponent) for exponent in _EXPONENTS)
    return high, np.array([float(power - Fraction(part)) for power, part in zip(exact, high, strict=True)])


def _round_to_17_digits(magnitude: Array, exponent_index: Array) -> Array:
    """Return the 17-digit mantissa as an integer. The scaling has about 75 bits, from sums of exact products."""
    xp = get_namespace(magnitude)
    scale_high, scale_low = (_look_up(table, exponent_index) for table in _split_scales())
    high = (magnitude.view(np.int64) & _HIGH_BITS).view(np.float64)
    integer_part = xp.floor(high * scale_high)
    remainder = (high * scale_high - integer_part) + ((magnitude - high) * scale_high + magnitude * scale_low)
    return integer_part.astype(np.int64) * 10_000 + xp.rint(remainder * 1e4).astype(np.int64)


def format_floats(
    values: Float[Array, "*n"], *, is_lossless: bool = False, single_space: bool = False
) -> UInt32[Array, "*n words"]:
    """Format like "%20.12e", or like "%24.16e" if `is_lossless`.

    Magnitudes must be below 9e99. Those below 1e-99 become zero.
    """
    xp, values = get_namespace(values), prevent_fusion(values)
    is_zero = abs(values) < 1e-99
    magnitude = xp.where(is_zero, 1.0, abs(values))
    # 78913 / 2**18 is log10(2), so this is the index of the decimal exponent or of the one before it.
    binary_exponent = (magnitude.view(np.int64) >> 52).astype(np.int32) - 1023
    exponent_index = xp.maximum((binary_exponent * 78913 >> 18) - _EXPONENTS.start, 0)
    exponent_index = prevent_fusion(exponent_index + (magnitude >= _look_up(_THRESHOLDS, exponent_index)))
    if is_lossless:
        mantissa, word_count = _round_to_17_digits(magnitude, exponent_index), 4
    else:
        scaled = xp.rint(magnitude * _look_up(_SCALES, exponent_index))
        mantissa, word_count = xp.clip(scaled, 1e12, 1e13 - 1).astype(np.int64), 3
    mantissa = prevent_fusion(xp.where(is_zero, 0, mantissa))
    signs = "+-" if single_space else " -"
    prefixes = encode_text("".join(f" {sign}{digit}." for sign in signs for digit in range(10)))
    first_digit, decimals = format_digits(mantissa, word_count)
    columns = [
        _look_up(prefixes, xp.where(values <= -1e-99, first_digit + 10, first_digit))[..., None],
        *decimals,
        _look_up(_build_table("e%+03d", _EXPONENTS), exponent_index)[..., None],
    ]
    return prevent_fusion(xp.concatenate(columns, axis=-1))
