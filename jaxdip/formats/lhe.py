"""Les Houches event files, version 3.0 (hep-ph/0609017, arXiv:1405.1067)."""

import html
import re
from collections.abc import Buffer, Callable, Iterator
from io import BufferedIOBase

import numpy as np

from jaxdip.formats import metadata
from jaxdip.formats.blocks.arrays import get_namespace
from jaxdip.formats.blocks.fixed_width import (
    Words,
    are_short,
    encode_text,
    format_floats,
    format_integers,
    format_word,
)
from jaxdip.formats.blocks.program import STANDALONE, BlockContext, BlockProgram
from jaxdip.formats.blocks.text import Segment, Text, build_common_segment, join_columns, join_segments
from jaxdip.formats.events import (
    UNKNOWN_HELICITY,
    Events,
    RunInfo,
    compute_momentum_fractions,
    get_pdf_values,
    get_shower_scale,
    list_processes,
)
from jaxdip.formats.metadata import Trailer
from jaxdip.formats.particle_lines import (
    RESONANCE,
    ParticleLines,
    from_particle_lines,
    locate_line_rows,
    to_particle_lines,
)
from jaxdip.formats.weight_groups import build_weight_groups

# IDWTUP: weights may be negative or differ in size, and their mean is σ in pb.
WEIGHTING_STRATEGY = -4
E_PX_PY_PZ = [3, 0, 1, 2]
_CLOSING_TAG = "</LesHouchesEvents>"


class Encoder:
    """Writes the header on construction, then blocks of events, then the trailer."""

    has_block_program = True

    def __init__(self, file: BufferedIOBase, info: RunInfo, compress: Callable[[Buffer], Buffer]) -> None:
        self._file, self._compress = file, compress
        self._program = BlockProgram(_format_events, info)
        file.write(compress(_format_header(info).encode("ascii")))

    def encode_block(self, events: Events, context: BlockContext = STANDALONE) -> Buffer:
        options = choose_integer_widths(events) | {
            "uses_all_lines": bool(events.pdg.all() and events.resonances.all()),
            "has_massless_beams": not (events.momenta[:, :2, 1:3].any() or events.masses[..., :2].any()),
        }
        text = self._program(events, context.use_xla, **options)
        return self._compress(text.get_bytes(0, len(events)))

    def write_block(self, block: Buffer) -> None:
        self._file.write(block)

    def write_trailer(self, trailer: Trailer) -> None:
        record = f"<jaxdip_trailer>{metadata.encode_record(trailer)}</jaxdip_trailer>\n{_CLOSING_TAG}\n"
        self._file.write(self._compress(record.encode("ascii")))

    def close_file(self) -> None:
        """Do nothing: the caller owns the file, and there is no other resource."""


def choose_integer_widths(events: Events) -> dict[str, bool]:
    """Return the options of a text layout that say which integer columns of this block fit in one word."""
    return {
        "has_short_ids": are_short(events.pdg, events.resonances),
        "has_short_tags": are_short(events.colours),
    }


def build_init_values(info: RunInfo) -> list[int | float]:
    """Return the first line of `<init>`: beams, energies, PDF groups and sets, IDWTUP and the process count."""
    pdf_ids = [info.pdf_id if info.has_proton_beams else 0] * 2
    return [
        *info.beams,
        *map(float, info.energies),
        0,
        0,
        *pdf_ids,
        WEIGHTING_STRATEGY,
        len(list_processes(info)),
    ]


def _escape_text(text: str) -> str:
    return html.escape(metadata.escape_control_characters(text)).encode("ascii", "xmlcharrefreplace").decode()


def _escape_attribute(text: str) -> str:
    return _escape_text(text).replace("\n", "&#10;").replace("\t", "&#9;")


def _format_weight_groups(info: RunInfo) -> list[str]:
    lines = []
    for group in build_weight_groups(info):
        lines.append(f'<weightgroup combine="{_escape_attribute(group.combine)}" name="{group.name}">')
        for weight in group.weights:
            attributes = "".join(f'{key}="{value}" ' for key, value in weight.attributes.items())
            lines.append(f'<weight {attributes}id="{weight.id}"> {_escape_attribute(weight.label)} </weight>')
        lines.append("</weightgroup>")
    return lines


def _enable_susy_decays(card: str) -> str:
    """Return an MSSM card in the form from which Pythia computes the decays of sparticles, and any other unchanged.

    Pythia needs the blocks MODSEL and ALPHA, and takes a DECAY line without channels to mean that there are none.
    """
    blocks = set(re.findall(r"^BLOCK (\S+)", card, re.MULTILINE))
    if not blocks >= {"NMIX", "UMIX", "VMIX"}:
        return card
    card = re.sub(r"^(?=DECAY [12]0000\d\d [^0])", "# ", card, flags=re.MULTILINE)
    if "ALPHA" not in blocks:
        card = re.sub(r"^BLOCK FRALPHA\n +1( .*\n)", r"BLOCK ALPHA\n\1\g<0>", card, flags=re.MULTILINE)
    return card if "MODSEL" in blocks else "BLOCK MODSEL\n    1 0 # general MSSM\n" + card


def _format_header(info: RunInfo) -> str:
    weights = _format_weight_groups(info)
    lines = [
        '<LesHouchesEvents version="3.0">',
        "<header>",
        f"<jaxdip_run>{metadata.encode_record(info)}</jaxdip_run>",
        "<jaxdip_card>",
        _escape_text(info.card).replace("&quot;", '"').removesuffix("\n"),
        "</jaxdip_card>",
        *(
            ["<slha>", _escape_text(_enable_susy_decays(info.slha)).removesuffix("\n"), "</slha>"]
            if info.slha
            else []
        ),
        *(["<initrwgt>", *weights, "</initrwgt>"] if weights else []),
        "</header>",
        "<init>",
        " ".join(map(str, build_init_values(info))),
        *(
            f"{process.cross_section:.12e} {process.error:.12e} {info.unit_weight:.12e} {process.id}"
            for process in list_processes(info)
        ),
        f'<generator name="jaxdip" version="{_escape_attribute(info.version)}">seed {info.seed}</generator>',
        "</init>",
    ]
    return "\n".join(lines) + "\n"


def _format_lines(
    lines: ParticleLines, has_short_ids: bool, has_short_tags: bool, is_along_z: bool
) -> Segment:
    """Return particle lines. If `is_along_z`, their px, py and mass are zero, and are written as one digit."""
    is_used = lines.pdg != 0
    numbers = format_floats(lines.kinematics[..., 2:4] if is_along_z else lines.kinematics)
    columns = [
        format_integers(lines.pdg, has_short_ids),
        format_integers(lines.status),
        format_integers(lines.mothers).reshape(*is_used.shape, -1),
        format_integers(lines.colours, has_short_tags).reshape(*is_used.shape, -1),
        encode_text(" 0 0" * is_along_z),
        numbers.reshape(*is_used.shape, -1),
        # The lifetime, which is 0, and the helicity.
        encode_text(" 0 0" if is_along_z else "0 "),
        format_word("%3d\n", lines.helicities, range(-UNKNOWN_HELICITY, UNKNOWN_HELICITY + 1)),
    ]
    return Segment(join_columns(columns, is_used.shape), is_used)


def _format_events(
    events: Events, has_short_ids: bool, has_short_tags: bool, uses_all_lines: bool, has_massless_beams: bool
) -> Text:
    """Return the text of a block of events. `encode_text` pads only where white space is insignificant."""
    xp, event_count, info = get_namespace(events.weights), len(events), events.info
    lines = to_particle_lines(events)
    incoming, others = (
        ParticleLines(*(column[:, rows] for column in lines))
        for rows in (slice(info.incoming), slice(info.incoming, None))
    )
    scalars = [events.weights, get_shower_scale(events), events.mu_f, events.mu_r, events.alpha_s]
    if info.has_proton_beams:
        scalars += [*compute_momentum_fractions(events).T, *get_pdf_values(events).T]
    weight, shower_scale, mu_f, mu_r, alpha_s, *pdf_columns = format_floats(xp.stack(scalars, dtype=float))
    head = [
        encode_text("<event>\n"),
        format_integers(sum((lines.pdg != 0).T.astype(np.int32))),
        format_integers(events.process_ids, are_short(np.array([each.id for each in list_processes(info)]))),
        *(weight, shower_scale, encode_text(f"{info.alpha_qed:20.12e}"), alpha_s, encode_text("\n")),
    ]
    tail = []
    if info.has_proton_beams:
        parton_ids = format_integers(events.pdg[:, :2], has_short_ids).reshape(event_count, -1)
        tail += [encode_text("#pdf"), parton_ids, *pdf_columns[:2], mu_f, *pdf_columns[2:], encode_text("\n")]
    tail += [encode_text('<scales muf="'), mu_f, encode_text('" mur="'), mu_r, *_format_event_end(events)]
    return join_segments(
        [
            build_common_segment(head, event_count),
            _format_lines(incoming, has_short_ids, has_short_tags, has_massless_beams),
            _format_lines(others, has_short_ids, has_short_tags, False),
            build_common_segment(tail, event_count),
        ],
        uses_all_lines,
    )


def _format_event_end(events: Events) -> list[Words]:
    """Return the columns that close `<scales>`, hold the variation weights and close `<event>`."""
    if not events.info.variations:
        return [encode_text('"></scales>\n</event>\n')]
    weights = sorted(weight for group in build_weight_groups(events.info) for weight in group.weights)
    tags = [f'<wgt id="{weight.id}">' for weight in weights]
    tag_width = max(map(len, tags))
    columns = [
        np.stack([encode_text(tag.ljust(tag_width), tag_width) for tag in tags]),
        format_floats(events.variations.astype(float)),
        encode_text("</wgt>\n"),
    ]
    return [
        encode_text('"></scales>\n<rwgt>\n'),
        join_columns(columns, events.variations.shape).reshape(len(events), -1),
        encode_text("</rwgt>\n</event>\n", len("</rwgt>")),
    ]


def read_records(file: BufferedIOBase) -> tuple[RunInfo, Trailer]:
    return metadata.find_records(file, b"<jaxdip_run>", b"<jaxdip_trailer>", _CLOSING_TAG.encode())


def read_events(file: BufferedIOBase, info: RunInfo, trailer: Trailer) -> Iterator[Events]:
    for chunk in metadata.iter_text_chunks(file, b"</event>"):
        if (start := chunk.find(b"<event>")) >= 0:
            yield _parse_events(chunk[start:], info, trailer)


def _parse_events(chunk: bytes, info: RunInfo, trailer: Trailer) -> Events:
    """Parse complete `<event>` elements: strip the markup, then locate each value by its offset."""
    leg_count, slot_count = len(trailer.masses), trailer.resonance_slots
    variation_count = len(info.variations)
    # Files of format 1 have no #pdf lines.
    pdf_size = 7 if b"\n#pdf " in chunk else 0
    for markup in (b"#pdf", b'<scales muf="', b'" mur="', b'"></scales>'):
        chunk = chunk.replace(markup, b" ")
    values = np.fromstring(re.sub(rb"<[^>]*>", b" ", chunk), sep=" ")
    # An event has 6 numbers (the particle count first), 13 for each particle, the #pdf line, 2 scales, and weights.
    offsets = [0]
    while offsets[-1] < len(values):
        particle_count = values.item(offsets[-1])
        if not info.incoming < particle_count <= leg_count + slot_count:
            raise ValueError("an event is corrupt")
        offsets.append(offsets[-1] + 8 + 13 * int(particle_count) + pdf_size + variation_count)
    starts, ends = np.array(offsets[:-1]), np.array(offsets[1:])
    line_counts, slots = values[starts].astype(int), info.incoming + np.arange(slot_count)
    statuses = values.take(starts[:, None] + 7 + 13 * slots, mode="clip")
    resonance_counts = np.sum((statuses == RESONANCE) & (slots < line_counts[:, None]), 1)
    rows = locate_line_rows(line_counts, resonance_counts, info.incoming, trailer)
    table = values[(starts[:, None] + 6 + 13 * rows)[..., None] + np.arange(13)]
    table[rows < 0] = 0
    labels, momenta = table[..., :6].astype(int), table[..., 6:][..., E_PX_PY_PZ]
    scales_and_weights = values[ends[:, None] + np.arange(-variation_count - 2, 0)]
    return Events(
        **from_particle_lines(
            labels[..., 0],
            labels[..., 2],
            labels[..., 4:],
            momenta,
            table[..., 10],
            table[..., 12].astype(int),
            info.incoming,
            trailer,
        ),
        process_ids=values[starts + 1].astype(int),
        weights=values[starts + 2],
        mu_r=scales_and_weights[:, 1],
        mu_f=scales_and_weights[:, 0],
        alpha_s=values[starts + 5],
        variations=scales_and_weights[:, 2:],
        info=info,
        pdf_values=values[ends[:, None] - variation_count - [[4, 3]]] if pdf_size else None,
    )
