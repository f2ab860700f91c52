"""Atomic output: a file appears only when it is complete, and replaces another only with `force`."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxdip.errors import FileError


def build_temporary_path(path: Path) -> Path:
    """Return a unique hidden path in the directory of `path`, from which a rename is atomic."""
    return path.with_name(f".{path.name[:40]}.{secrets.token_hex(8)}.part")


def check_output_path(path: Path, force: bool) -> None:
    """Raise FileError unless the directory of `path` is writable, and `path` is unused or `force` is set."""
    with translate_write_errors(path):
        try:
            path.lstat()
        except FileNotFoundError:
            pass
        else:
            if path.exists() and not path.is_file():
                raise FileError(f"Cannot write {path}: it exists, and is not a regular file.")
            if not force:
                raise FileError(f"{path} exists already. Use --force to replace it.")
        if not path.parent.is_dir():
            raise FileError(f"Cannot write {path}: the directory {path.parent} does not exist.")
        tempfile.TemporaryFile(dir=path.parent).close()


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError into a FileError that names `path`."""
    try:
        yield
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def write_atomically(path: Path, force: bool) -> Iterator[Path]:
    """Yield a temporary path with the file name of `path`. On success, move that file to `path`."""
    check_output_path(path, force)
    temporary_directory = build_temporary_path(path)
    with translate_write_errors(path):
        try:
            temporary_directory.mkdir()
            yield temporary_directory / path.name
            flush_to_disk(temporary_directory / path.name)
            (temporary_directory / path.name).replace(path)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)
