"""Convert the text of another program's Les Houches file to `Events`, through pylhe.

Real headers are often not well-formed XML, so pylhe receives only the weight declarations, `<init>` and the events.
"""

import hashlib
import html
import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxdip.errors import import_extra
from jaxdip.formats.events import UNKNOWN_HELICITY, Events, ProcessInfo, RunInfo, Variation
from jaxdip.formats.foreign.blocks import ENCODING, EVENT_PATTERN, find_element, format_weight_group
from jaxdip.formats.particle_lines import INCOMING, OUTGOING, RESONANCE

_MAX_LEG_COUNT = 62  # `Events.daughters` has one bit for each leg
_FORTRAN_EXPONENT = re.compile(r"[dD](?=[+-]\d)(?<=[\d.].)")
# The elements of an event that pylhe reads, and its `#pdf` line.
_EVENT_EXTRAS = re.compile(r"<(rwgt|weights)\b.*?</\1>|<scales\b[^>]*>", re.DOTALL)
_PDF_LINE = re.compile(r"^[ \t]*#pdf [^\n<&]*", re.MULTILINE)


def _get_content(text: str, tag: str) -> str:
    span = find_element(text, tag)
    return text[span] if span else ""


def _select_numbers(text: str, count_index: int) -> str:
    """Return the first lines of numbers in the content of `<init>` or `<event>`, without comments and other text.

    The value at `count_index` in the first line is the number of further lines.
    """
    lines = re.sub(r"(?s:<!--.*?-->)|#.*", "", text).partition("<")[0].splitlines()
    lines = list(filter(str.strip, lines))
    if not lines:
        raise ValueError("an event or the <init> block is empty")
    count = int(float(lines[0].split()[count_index]))
    if not 0 <= count < len(lines):
        raise ValueError(f"an event or the <init> block announces {count} lines, but has {len(lines) - 1}")
    return _FORTRAN_EXPONENT.sub("e", "\n".join(["", *lines[: 1 + count], ""]))


def _clean_event(match: re.Match[str]) -> str:
    extras = (re.sub("^(<scales.*?)/?>$", r"\1/>", each[0]) for each in _EVENT_EXTRAS.finditer(match[2]))
    pdf_line = "".join(_PDF_LINE.findall(match[2])[:1])
    return f"{match[1]}{_select_numbers(match[2], 0)}{pdf_line}\n{''.join(extras)}</event>"


def _parse_variation(weight: Any) -> Variation:
    """Return a declared weight's description. Programs give its scales and PDF as attributes or in its text."""
    text = " ".join([weight.name, *(f"{key}={value}" for key, value in weight.extra_attributes.items())])
    values = dict(re.findall(r"\b(mur|muf|pdf)\s*=\s*(\d+\.?\d*(?:e[+-]?\d+)?)", text.lower()))
    return Variation(
        weight.id, float(values.get("mur", 1)), float(values.get("muf", 1)), int(float(values.get("pdf", 0)))
    )


def _read_scales(event: Any) -> tuple[float, float, float, float]:
    """Return μR, μF, and x·f of both beams or zeros."""
    pdf = [float(word) for line in event.optional for word in line.split()[5:8]] + [0.0] * 3
    scales = {key: float(event.attributes.get(f"{key}2", 0)) ** 0.5 for key in ("mur", "muf")} | event.scales
    default = event.eventinfo.scale
    return scales["mur"] or default, scales["muf"] or pdf[0] or default, pdf[1], pdf[2]


def _arrange_particles(particles: Sequence[Any]) -> tuple[list[Any], list[tuple[int, int]]]:
    """Return the legs, with the +z beam's first, and each resonance's PDG id and mask of descendant legs."""
    incoming = sorted((each for each in particles if each.status == INCOMING), key=lambda each: -each.pz)
    legs = incoming + [each for each in particles if each.status == OUTGOING]
    if len(legs) > _MAX_LEG_COUNT:
        raise ValueError(f"an event has {len(legs)} external particles, and the limit is {_MAX_LEG_COUNT}")
    masks = [0] * len(particles)
    for leg, ancestor in enumerate(legs[len(incoming) :], len(incoming)):
        while 0 <= (index := ancestor.mother1 - 1) < len(particles) and not masks[index] >> leg & 1:
            ancestor = particles[index]
            masks[index] |= 1 << leg
    return legs, [
        (each.id, mask)
        for each, mask in zip(particles, masks, strict=True)
        if each.status == RESONANCE and mask
    ]


def _pad_rows(rows: Sequence[Sequence[Any]], field_count: int, dtype: type) -> np.ndarray:
    """Return [rows, longest row, fields], padded with zeros."""
    lengths = np.array(list(map(len, rows)))
    table: np.ndarray = np.zeros((len(rows), lengths.max(), field_count), dtype)
    entries = np.array([entry for row in rows for entry in row], dtype)
    table[np.arange(lengths.max())[None] < lengths[:, None]] = entries.reshape(-1, field_count)
    return table


class Parser:
    """Parses the events of one file.

    Attributes:
        info: the description of the run. It has no card.
        strategy: the weighting strategy IDWTUP.
        declared_names: the ids of the declared weights, including any that the events lack.
        missing_declarations: a `<weightgroup>` for the weights of the first event that `<initrwgt>` lacks.
    """

    def __init__(self, head: str, first_block: str) -> None:
        self._pylhe = import_extra("pylhe", extra="lhe")
        first_event = EVENT_PATTERN.search(first_block)
        if not first_event:
            raise ValueError("it holds no events")
        init, declarations = _get_content(head, "init"), _get_content(head, "initrwgt")
        self.missing_declarations = ""
        if "<weight" not in declarations:
            names = re.findall(r"""<weightinfo\s[^>]*?name=["'](.*?)["']""", head)
            names += map(str, range(len(names), len(_get_content(first_event[2], "weights").split())))
            names += re.findall(r"""<wgt\s[^>]*?id=["'](.*?)["']""", first_event[2])
            self.missing_declarations = format_weight_group("undeclared", list(map(html.unescape, names)))
        # Groups are dropped, because pylhe refuses one without a name.
        declarations = re.sub(r"</?weightgroup\b[^>]*>", "", declarations + self.missing_declarations)
        declarations = re.sub(r"&(?!#?\w+;)|<(?!/?weight\b|!)", " ", declarations)
        self._head = (
            f'<LesHouchesEvents version="3.0"><header><initrwgt>{declarations}</initrwgt></header>'
            f"<init>{_select_numbers(init, 9)}</init>"
        )
        file = self._parse_text(first_event[0])
        beams, processes, (event,) = file.init.initInfo, file.init.procInfo, file.events
        self.strategy = beams.weightingStrategy
        digest = hashlib.sha256(head.encode(ENCODING)).hexdigest()[:16]
        self.info = RunInfo(
            (beams.beamA, beams.beamB),
            (beams.energyA, beams.energyB),
            pdf_id=max(beams.PDFsetA, 0) if beams.PDFgroupA <= 0 else 0,
            incoming=sum(each.status == INCOMING for each in event.particles),
            cross_section=math.fsum(each.xSection for each in processes),
            error=math.hypot(*(each.error for each in processes)),
            unit_weight=abs(event.eventinfo.weight),
            alpha_qed=event.eventinfo.aqed,
            card="",
            seed=0,
            version="",
            physics=digest,
            generator=digest,
            variations=tuple(map(_parse_variation, file.header.initrwgt.weights_by_id().values())),
            slha=html.unescape(re.sub(r"<!\[CDATA\[|\]\]>", "", _get_content(head, "slha"))).strip(),
            processes=tuple(ProcessInfo(each.procId, each.xSection, each.error, 0) for each in processes),
        )
        # MadGraph declares weights that it failed to compute.
        present = tuple(each for each in self.info.variations if each.name in event.weights)
        self.declared_names = {each.name for each in self.info.variations}
        self.info = replace(self.info, variations=present)

    def _parse_text(self, block: str) -> Any:
        events = "".join(map(_clean_event, EVENT_PATTERN.finditer(block)))
        with warnings.catch_warnings(
            action="error", category=RuntimeWarning
        ):  # pylhe's sign of malformed XML
            try:
                return self._pylhe.LHEFile.fromstring(
                    f"{self._head}{events}</LesHouchesEvents>", generator=False
                )
            except RuntimeWarning as warning:
                raise ValueError(f"an event or a weight is malformed ({warning})") from None

    def parse_block(self, block: str) -> Events | None:
        """Return the events in `block`, with the weights as the file has them, or None if it has no events."""
        if not (events := self._parse_text(block).events):
            return None
        if any(
            sum(each.status == INCOMING for each in event.particles) != self.info.incoming for event in events
        ):
            raise ValueError("its events differ in their number of incoming particles")
        if self.info.incoming not in (1, 2):
            raise ValueError(f"its events have {self.info.incoming} incoming particles")
        legs, resonances = zip(*(_arrange_particles(event.particles) for event in events), strict=True)
        fields = [
            [(p.e, p.px, p.py, p.pz, p.m, p.id, p.color1, p.color2, p.spin) for p in row] for row in legs
        ]
        table, slots = _pad_rows(fields, 9, float), _pad_rows(resonances, 2, int)
        names = [variation.name for variation in self.info.variations]
        weights = np.array(
            [
                [event.eventinfo.weight, *(event.weights.get(name, np.nan) for name in names)]
                for event in events
            ]
        )
        scales = np.array([(*_read_scales(event), event.eventinfo.aqcd) for event in events])
        if not (np.isfinite(table).all() and np.isfinite(weights[:, 0]).all()):
            raise ValueError("an event holds a number that is not finite")
        return Events(
            momenta=table[..., :4],
            weights=weights[:, 0],
            pdg=table[..., 5].astype(int),
            colours=table[..., 6:8].astype(int),
            masses=table[..., 4],
            mu_r=scales[:, 0],
            mu_f=scales[:, 1],
            alpha_s=scales[:, 4],
            resonances=slots[..., 0],
            daughters=slots[..., 1],
            variations=weights[:, 1:],
            info=self.info,
            pdf_values=scales[:, 2:4] if scales[:, 2:4].any() else None,
            helicities=np.where(np.isin(table[..., 8], (-1, 0, 1)), table[..., 8], UNKNOWN_HELICITY).astype(
                int
            ),
            process_ids=np.array([event.eventinfo.pid for event in events]),
        )
