"""HepMC3 text files (arXiv:1912.08005). They are written in fixed-width columns, and read with pyhepmc."""

import re
from collections.abc import Buffer, Callable, Iterator
from io import BufferedIOBase
from itertools import batched
from typing import Any

import numpy as np

from jaxdip.errors import import_extra
from jaxdip.formats import metadata
from jaxdip.formats.blocks.arrays import Array, get_namespace
from jaxdip.formats.blocks.fixed_width import (
    Words,
    are_short,
    encode_text,
    format_digits,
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
    list_processes,
)
from jaxdip.formats.lhe import E_PX_PY_PZ, choose_integer_widths
from jaxdip.formats.metadata import Trailer
from jaxdip.formats.particle_lines import (
    INCOMING,
    RESONANCE,
    ParticleLines,
    from_particle_lines,
    locate_line_rows,
    to_particle_lines,
)

# Status codes. HepMC reserves 11 to 200 for generators; 21 and 22 follow Pythia's convention.
_BEAM, _FINAL, _PARTON, _INTERMEDIATE = 4, 1, 21, 22
_CLOSING_LINE = "HepMC::Asciiv3-END_EVENT_LISTING"


class Encoder:
    """Holds back the latest event, because the trailer is stored as an attribute of the last one."""

    has_block_program = True

    def __init__(self, file: BufferedIOBase, info: RunInfo, compress: Callable[[Buffer], Buffer]) -> None:
        self._file, self._compress = file, compress
        self._pending_event = b""
        self._program = BlockProgram(_format_events, info)
        self._run_attributes = encode_text(
            f"\nA 0 GenCrossSection {info.cross_section:.12e} {info.error:.12e} -1 -1"
            f"\nA 0 alphaQED {info.alpha_qed:.16e}"
        )
        # HepMC joins the entries of a list with an escaped line break.
        names = ["Nominal", *(_escape_name(variation.name) for variation in info.variations)]
        self._write_lines(
            "HepMC::Version 3.02.05",
            "HepMC::Asciiv3-START_EVENT_LISTING",
            "W " + r"\|".join(names),
            "T " + r"\|".join(["jaxdip", _escape_name(info.version), f"seed {info.seed}"]),
            f"A jaxdip_run {_encode_record(info)}",
        )

    def encode_block(self, events: Events, context: BlockContext = STANDALONE) -> tuple[Buffer, bytes]:
        """Return the compressed text of all events but the last, and the plain text of that one."""
        text = self._program(
            events,
            context.use_xla,
            context.first_index,
            self._run_attributes,
            **choose_integer_widths(events),
        )
        last_index = len(events) - 1
        return self._compress(text.get_bytes(0, last_index)), bytes(text.get_bytes(last_index, len(events)))

    def write_block(self, block: tuple[Buffer, bytes]) -> None:
        self._file.write(self._compress(self._pending_event))
        compressed, self._pending_event = block
        self._file.write(compressed)

    def write_trailer(self, trailer: Trailer) -> None:
        # After the particles, HepMC3 3.3 would take it for an attribute of the next run.
        attribute = f"\nA 0 jaxdip_trailer {_encode_record(trailer)}\nA "
        self._write_lines(self._pending_event.decode().replace("\nA ", attribute, 1) + _CLOSING_LINE, "")

    def close_file(self) -> None:
        """Do nothing: the caller owns the file, and there is no other resource."""

    def _write_lines(self, *lines: str) -> None:
        self._file.write(self._compress("".join(f"{line}\n" for line in lines).encode()))


def _encode_record(record: RunInfo | Trailer) -> str:
    return metadata.encode_record(record).replace("\\", "\\\\")


def _escape_name(name: str) -> str:
    """Replace white space, at which HepMC splits names, and backslashes with underscores."""
    return re.sub(r"[\s\\]", "_", metadata.escape_control_characters(name))


def _count_hadron_beams(info: RunInfo) -> int:
    """Return the number of beam particles that precede the incoming legs. Lepton beams are the legs themselves."""
    return 2 if info.has_proton_beams else 0


def _format_events(
    events: Events, first_index: Array, run_attributes: Words, has_short_ids: bool, has_short_tags: bool
) -> Text:
    """Return the text of a block of events.

    HepMC's reader needs exactly one space between the fields of E, V and P lines, GenCrossSection and GenPdfInfo.
    It accepts any white space around weights and other attribute values, and at the end of a P line.
    """
    xp, event_count, info = get_namespace(events.weights), len(events), events.info
    lines, beam_count = to_particle_lines(events), _count_hadron_beams(info)
    is_used = lines.pdg != 0
    particle_ids = beam_count + xp.cumsum(is_used, axis=1, dtype=np.int32)
    # Each hadron beam, the hard process and each resonance with a daughter has a vertex.
    slot_numbers = info.incoming + 1 + np.arange(events.resonances.shape[1])
    has_vertex = (is_used[..., None] & (lines.mothers[..., :1] == slot_numbers[None, None])).any(1)
    high_digits, low_digits = format_digits(first_index + 1 + xp.arange(event_count), 2)
    head = [
        format_word("E %02d", high_digits),
        *low_digits,
        format_integers(beam_count + 1 + has_vertex.sum(1), single_space=True),
        format_integers(particle_ids[:, -1], single_space=True),
        encode_text("\nU GEV MM\nW "),
        *_format_attributes(events, run_attributes, has_short_ids),
    ]
    flow_columns = [
        format_word("A %02d", particle_ids[..., None]),
        np.stack([encode_text(" flow1  "), encode_text(" flow2  ")]),
        format_integers(lines.colours, has_short_tags),
        encode_text("\n"),
    ]
    flows = join_columns(flow_columns, lines.colours.shape).reshape(event_count, 2 * is_used.shape[1], -1)
    particles = _format_particles(lines, particle_ids, info, has_short_ids)
    initial_state = [particles[:, : info.incoming].reshape(event_count, -1)]
    if beam_count:
        initial_state.insert(0, encode_text(_format_beams(info), -1))
    if info.incoming == 2:
        vertex = f"V {-beam_count - 1} 0 [{beam_count + 1},{beam_count + 2}]\n"
        initial_state.append(encode_text(vertex, -1))
    return join_segments(
        [
            build_common_segment(head, event_count),
            Segment(format_integers(lines.helicities), is_used),
            build_common_segment([xp.asarray(encode_text("\n"))], event_count),
            Segment(flows, (is_used[..., None] & (lines.colours != 0)).reshape(event_count, -1)),
            build_common_segment(initial_state, event_count),
            Segment(particles[:, info.incoming :], is_used[:, info.incoming :]),
        ]
    )


def _format_attributes(events: Events, run_attributes: Words, has_short_ids: bool) -> list[Words]:
    """Return the columns of the weights and the event attributes, up to the helicities of the hadron beams."""
    xp, event_count, info = get_namespace(events.weights), len(events), events.info
    scalars = xp.column_stack([events.alpha_s, events.mu_f, events.mu_r, events.weights, events.variations])
    words = format_floats(scalars.astype(float), is_lossless=True)
    columns = [words[:, 3:].reshape(event_count, -1), run_attributes]
    for index, name in enumerate(("alphaQCD", "event_scale", "mu_r")):
        columns += [encode_text(f"\nA 0 {name}"), words[:, index]]
    columns += [
        encode_text("\nA 0 signal_process_id"),
        format_integers(events.process_ids, are_short(np.array([each.id for each in list_processes(info)]))),
    ]
    if not info.has_proton_beams:
        return [*columns, encode_text("\nA 0 helicities")]
    pdf_values = xp.column_stack([compute_momentum_fractions(events), events.mu_f, get_pdf_values(events)])
    return [
        *columns,
        encode_text("\nA 0 GenPdfInfo"),
        format_integers(events.pdg[:, :2], has_short_ids, single_space=True).reshape(event_count, -1),
        format_floats(pdf_values, single_space=True).reshape(event_count, -1),
        encode_text(f" {info.pdf_id} {info.pdf_id}\nA 0 helicities" + f"{UNKNOWN_HELICITY:4d}" * 2, -8),
    ]


def _format_beams(info: RunInfo) -> str:
    """Return the P lines of two hadron beams."""
    return "".join(
        f"P {index + 1} 0 {pdg} 0 0 {(-1) ** index * energy:.12e} {energy:.12e} 0 {_BEAM}\n"
        for index, (pdg, energy) in enumerate(zip(info.beams, info.energies, strict=True))
    )


def _format_particles(lines: ParticleLines, particle_ids: Array, info: RunInfo, has_short_ids: bool) -> Words:
    """Return the P lines, as [n, lines, words]. A parent is a particle's id, or the negative id of a vertex."""
    xp, beam_count = get_namespace(lines.pdg), _count_hadron_beams(info)
    first_mother, last_mother = lines.mothers[..., 0], lines.mothers[..., 1]
    parents = xp.where(first_mother == last_mother, first_mother + beam_count, -beam_count - 1)
    is_incoming = lines.status == INCOMING
    parents = xp.where(is_incoming, particle_ids - beam_count if beam_count else 0, parents)
    status = xp.where(lines.status == RESONANCE, _INTERMEDIATE, _FINAL)
    columns = [
        format_word("P %02d", particle_ids),
        format_integers(parents, single_space=True),
        format_integers(lines.pdg, has_short_ids, single_space=True),
        format_floats(lines.kinematics, single_space=True).reshape(*lines.pdg.shape, -1),
        format_word(" %-2d\n", xp.where(is_incoming, _PARTON if beam_count else _BEAM, status)),
    ]
    return join_columns(columns, lines.pdg.shape)


def read_records(file: BufferedIOBase) -> tuple[RunInfo, Trailer]:
    return metadata.find_records(file, b"A jaxdip_run ", b"A 0 jaxdip_trailer ", _CLOSING_LINE.encode())


def read_events(file: BufferedIOBase, info: RunInfo, trailer: Trailer) -> Iterator[Events]:
    hepmc = import_extra("pyhepmc", extra="hepmc")
    beam_count = _count_hadron_beams(info)
    stream = hepmc.io.pyiostream(file, 2**16)
    for block in batched(hepmc.io.ReaderAscii(stream), 1024):
        particles = [_read_particles(event, beam_count) for event in block]
        line_counts, all_lines = np.array([len(rows) for rows in particles]), np.concatenate(particles)
        starts = np.cumsum(line_counts) - line_counts
        resonance_counts = np.add.reduceat(all_lines[:, 9] == _INTERMEDIATE, starts, dtype=int)
        rows = locate_line_rows(line_counts, resonance_counts, info.incoming, trailer)
        table = all_lines[starts[:, None] + rows]
        table[rows < 0] = 0
        labels, momenta = table[..., :4].astype(int), table[..., 4:][..., E_PX_PY_PZ]
        weights = np.array([event.weights for event in block])
        mu_f, mu_r, alpha_s = (
            np.array([event.attributes[name].astype(float) for event in block])
            for name in ("event_scale", "mu_r", "alphaQCD")
        )
        # Files of format 1 have no process numbers, helicities or GenPdfInfo.
        process_ids, pdf_values = np.ones(len(block), int), None
        if "signal_process_id" in block[0].attributes:
            process_ids[:] = [event.attributes["signal_process_id"].astype(int) for event in block]
        if "GenPdfInfo" in block[0].attributes:
            pdf_values = np.array([(event.pdf_info.xf1, event.pdf_info.xf2) for event in block])
        yield Events(
            **from_particle_lines(
                labels[..., 0],
                labels[..., 1],
                labels[..., 2:],
                momenta,
                table[..., 8],
                table[..., 10].astype(int),
                info.incoming,
                trailer,
            ),
            weights=weights[:, 0],
            mu_r=mu_r,
            mu_f=mu_f,
            alpha_s=alpha_s,
            variations=weights[:, 1:],
            info=info,
            pdf_values=pdf_values,
            process_ids=process_ids,
        )


def _read_particles(event: Any, beam_count: int) -> list[list[int | float]]:
    """Return the values of `_read_particle`, the status and the helicity of each particle after the hadron beams."""
    particles, attributes = event.particles, event.attributes
    helicities = [UNKNOWN_HELICITY] * len(particles)
    if "helicities" in attributes:
        helicities = list(map(int, attributes["helicities"].astype(str).split()))
    return [
        [*_read_particle(particle, beam_count), particle.status, helicity]
        for particle, helicity in zip(particles[beam_count:], helicities[beam_count:], strict=True)
    ]


def _read_particle(particle: Any, beam_count: int) -> list[int | float]:
    """Return the PDG id, first mother, colour, anticolour, px, py, pz, E and mass."""
    attributes, parents = particle.attributes, particle.parents
    flows = [attributes[name].astype(int) if name in attributes else 0 for name in ("flow1", "flow2")]
    return [
        particle.pid,
        parents[0].id - beam_count if parents else 0,
        *flows,
        *particle.momentum,
        particle.generated_mass,
    ]
