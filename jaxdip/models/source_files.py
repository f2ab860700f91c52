"""Reading a model's text files, and parsing Python 2 or Python 3 source into a syntax tree."""

import ast
import re
import warnings
from pathlib import Path

from jaxdip.errors import ModelError

MAX_FILE_BYTES = 32 << 20

# An unterminated string extends to the end of its line or file, so that scanning takes linear time.
_STRING = "|".join(
    [rf"{q * 3}(?:[^\\{q}]|\\[\s\S]|{q}(?!{q * 2}))*+(?:{q * 3})?" for q in "'\""]
    + [rf"{q}(?:[^\\{q}\n]|\\[\s\S])*+{q}?" for q in "'\""]
)
_PYTHON_2_TOKEN = re.compile(
    rf"""(?P<comment>\#.*)
    |(?P<prefix>\b[uUbB]?[rR]?)?(?P<string>{_STRING})
    |(?P<indentation>^[ \t]++)
    |(?P<keyword>\b(?:print|exec)(?=[ \t]*+[\w'"`\[{{\\]))
    |(?P<raise>\braise(?=[ \t]++[\w.]++[ \t]*+,))
    |(?P<except>\bexcept[ \t]*+(?:[\w.]++|\([\w., \t]*+\))[ \t]*+),
    |(?<![\w.])(?<![eE][+-])(?:0++(?P<octal>[0-7]++)[lL]?|(?P<long>\d++|0[xX][\da-fA-F]++)[lL])(?![\w.])
    |`(?P<backticks>[^`\n]*+)`
    |(?P<inequality><>)""",
    re.VERBOSE | re.MULTILINE,
)


def read_text(path: Path) -> str:
    """Return a file's text, with "\\n" as its line ending. Bytes that are not UTF-8 become U+FFFD."""
    try:
        if not path.is_file():
            raise ModelError(f"The file {str(path)!r} does not exist.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ModelError(
                f"The file {str(path)!r} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB."
            )
        return path.read_text("utf-8-sig", "replace")
    except OSError as error:
        raise ModelError(f"The file {str(path)!r} cannot be read: {error.strerror}.") from None


def _translate_token(match: re.Match[str]) -> str:
    kind = match.lastgroup or ""
    text = match[kind]
    if kind == "string":
        if "r" in (match["prefix"] or "").lower():
            return "r" + text
        # \u, \U and \N are no escape sequences in a Python 2 string.
        return re.sub(r"(\\\\)|\\(?=[uUN])", r"\\\\", text)
    if kind == "indentation":
        return text.expandtabs(8)
    # `print x` and `exec x` become tuples, and `raise E, x` becomes two statements.
    templates = {
        "keyword": "{},",
        "raise": "{};",
        "except": "{} as ",
        "octal": "0o{}",
        "backticks": "repr({})",
    }
    return "!=" if kind == "inequality" else templates.get(kind, "{}").format(text)


def parse_source(path: Path) -> ast.Module:
    """Return the syntax tree of a Python 2 or Python 3 file, with the file's line numbers."""
    text = read_text(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            try:
                return ast.parse(text)
            except SyntaxError:
                return ast.parse(_PYTHON_2_TOKEN.sub(_translate_token, text))
    except SyntaxError as error:
        raise ModelError(
            f"{path}, line {error.lineno or 1}: the file cannot be parsed: {error.msg}."
        ) from None
    except (RecursionError, MemoryError):
        raise ModelError(f"{path}: the file is nested too deeply.") from None
