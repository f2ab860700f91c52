"""Archives: directories that hold one encoded document, and an index with the checksum of each file.

An archive is written under a temporary name, read back, and then renamed, so it is complete or absent. It holds no
path, so it can be moved. Reading an archive executes none of its contents, and writes nothing to it.
"""

import hashlib
import json
import os
import shutil
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdip.atomic_output import build_temporary_path
from jaxdip.errors import FileError
from jaxdip.storage import format_1
from jaxdip.storage.schema import FORMAT_VERSION, Document, decode_document, encode_document
from jaxdip.version import __version__

INDEX_FILE = "jaxdip.json"
_TREE_FILE, _ARRAY_FILE, _CARD_FILE = "contents.json", "arrays.npz", "card.toml"
_OWN_NAMES = {INDEX_FILE, _TREE_FILE, _ARRAY_FILE, _CARD_FILE, format_1.ARRAY_DIRECTORY}


class ArchiveIndex(NamedTuple):
    """What an archive holds (such as "generator"), its format version, and the release that wrote it."""

    kind: str
    format_version: int
    release: str


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_target(directory: Path, force: bool) -> None:
    """Raise FileError unless an archive can be written to `directory`. `force` replaces archives only."""
    parent = directory.absolute().parent
    if not os.access(parent, os.W_OK) or not parent.is_dir():
        raise FileError(f"Cannot write {directory}: its parent directory is missing or read-only.")
    if not os.path.lexists(directory) or (directory.is_dir() and not any(directory.iterdir())):
        return
    if not (directory / INDEX_FILE).is_file():
        raise FileError(f"{directory} exists and was not written by jaxdip. Choose another name.")
    if not force:
        raise FileError(f"{directory} exists. Use --force (force=True) to replace it.")
    if foreign_names := {path.name for path in directory.iterdir()} - _OWN_NAMES:
        raise FileError(
            f"{directory} also holds {min(foreign_names)!r}, which replacing it would destroy. Move that first."
        )


def _write_files(directory: Path, kind: str, contents: Any, card: str | None) -> None:
    tree, pools = encode_document(contents)
    directory.mkdir(parents=True)
    (directory / _TREE_FILE).write_text(json.dumps(tree))
    np.savez(directory / _ARRAY_FILE, allow_pickle=False, **pools)
    if card is not None:
        (directory / _CARD_FILE).write_text(card, "utf-8")
    checksums = {path.name: _compute_checksum(path) for path in sorted(directory.iterdir())}
    index = {"kind": kind, "format_version": FORMAT_VERSION, "jaxdip": __version__, "sha256": checksums}
    (directory / INDEX_FILE).write_text(json.dumps(index, indent=1))


def write_archive(directory: Path, kind: str, contents: Any, force: bool, card: str | None = None) -> None:
    """Store `contents` as an archive of this `kind`. `card` is TOML text, stored for people to read."""
    check_target(directory, force)
    final_path = directory.resolve()
    temporary_path = build_temporary_path(final_path)
    new_path, backup_path = temporary_path / "new", temporary_path / "old"
    try:
        _write_files(new_path, kind, contents, card)
        read_archive(new_path, kind)
        check_target(directory, force)
        if final_path.exists():
            final_path.rename(backup_path)
        new_path.rename(final_path)
    except OSError as error:
        raise FileError(f"Cannot write {directory}: {error.strerror or error}.") from error
    finally:
        if backup_path.exists() and not final_path.exists():
            backup_path.rename(final_path)
        shutil.rmtree(temporary_path, ignore_errors=True)


def read_index(directory: Path) -> ArchiveIndex:
    """Return an archive's index, after verifying its format version and every checksum."""
    try:
        entries = json.loads((directory / INDEX_FILE).read_bytes())
        index = ArchiveIndex(str(entries["kind"]), entries["format_version"], str(entries["jaxdip"]))
        if index.format_version > FORMAT_VERSION:
            raise FileError(
                f"{directory} has format version {index.format_version}, from jaxdip {index.release}. "
                f"This release, {__version__}, reads up to version {FORMAT_VERSION}: upgrade jaxdip."
            )
        for name, checksum in entries["sha256"].items():
            if _compute_checksum(directory / name) != checksum:
                raise FileError(f"{directory} is damaged: {name} does not match its checksum.")
        return index
    except OSError as error:
        raise FileError(
            f"{directory} is not a complete jaxdip directory: {error.filename}: {error.strerror}."
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise FileError(f"{directory} is damaged: {INDEX_FILE} is not a valid index.") from None


def read_archive(directory: Path, kind: str) -> Any:
    """Return the contents of an archive of this `kind`, converted to the current format."""
    index = read_index(directory)
    if index.kind != kind:
        raise FileError(f"{directory} holds a {index.kind}, not a {kind}.")
    try:
        if index.format_version == 1:
            return decode_document(format_1.read_document(directory, kind))
        with np.load(directory / _ARRAY_FILE, allow_pickle=False) as pools:
            return decode_document(Document(json.loads((directory / _TREE_FILE).read_bytes()), dict(pools)))
    except (OSError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise FileError(f"{directory} is damaged: {error!r:.200}.") from None
