"""Copies of the toy UFO model with edits, and mutations of text for fuzzing."""

import contextlib
import re
import shutil
from pathlib import Path

from hypothesis import strategies as st

import jaxdip
from jaxdip.models.slha import format_param_card

TOY = Path(__file__).parents[1] / "data" / "ufo" / "toy"

_SOURCE_TOKENS = """
None True 0 -1 1e999 2j 10**400 99999999999999999999999 1L 0777 '' 'x' 'ZERO' '(' '%s' b'x' ... [] () {} [[]] {0:0}
(0,0) [0] * ** % + - / , : = += . ( ) [ ] { } ' \\ # ` @ not if else in is lambda: del print raise import try:
Param Param.ZERO P P.g P.u.anti() C L Particle Parameter Vertex Coupling .anti() .name .fields len str int
"""
SOURCE_TOKENS = (*_SOURCE_TOKENS.split(), "\n", "\t", " ", "\0", "\r", "é", "\ufeff", "'\\ud800'")
CARD_TOKENS = (
    *["BLOCK", "DECAY", "MASS", "Auto", "nan", "1D3", "1e999", "0", "1", "-1", "Q=", "#"],
    *"\n\t\0²٣ ",
)


def copy_toy(directory, **appended_sources):
    """Return a copy of the toy model, with text or bytes appended to the modules that the keywords name."""
    path = Path(shutil.copytree(TOY, directory / "edited"))
    for module, source in appended_sources.items():
        with (path / f"{module}.py").open("ab") as file:
            file.write(source if isinstance(source, bytes) else source.encode())
    return path


@st.composite
def mutate_text(draw, text, tokens):
    """Replace, delete or insert up to three tokens."""
    parts = re.findall(r"""'[^'\n]*'|"[^"\n]*"|[\d.]+|\w+|\s+|.""", text)
    random = draw(st.randoms(use_true_random=True))
    for _ in range(random.randint(1, 3)):
        # Replacing a value keeps the syntax valid more often than other mutations do.
        values = [index for index, part in enumerate(parts) if part[:1] in "'\"0123456789"]
        index = random.choice(values if values and random.random() < 0.6 else range(len(parts)))
        token = random.choice(random.choice([tokens, tokens[:24], parts]))
        parts[index] = random.choice([token, token, "", token + parts[index]])
    return "".join(parts)


def exercise_model(name, param_card=None):
    """Load a model, write its card and evaluate its couplings. Only ModelError may be raised."""
    with contextlib.suppress(jaxdip.ModelError):
        model = jaxdip.load_model(name, param_card)
        assert model.digest and format_param_card(model, {}).isascii()
        evaluate = model.build_evaluator({})
        for coupling in model.couplings.values():
            evaluate(coupling.expression)
