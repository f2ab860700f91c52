"""A persistent compilation cache that writes atomically and replaces damaged entries.

JAX's own cache writes in place and never overwrites, so an entry truncated by a killed job or a full disk
would make every later job compile that program again.
"""

import hashlib
import os
import secrets
import struct
import sys
import threading
import warnings
import zlib
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np
from jax._src import compilation_cache as jax_cache  # JAX has no public way to supply a cache

# An entry ends with a CRC-32, because a corrupted executable can still decompress. It is stored as a Zstandard
# skippable frame (magic number, payload size, payload), so that JAX's own cache can share the directory.
_CHECKSUM_HEADER = struct.pack("<II", 0x184D2A50, 4)
_CHECKSUM_FRAME_SIZE = len(_CHECKSUM_HEADER) + 4


def _build_checksum_frame(value: bytes) -> bytes:
    return _CHECKSUM_HEADER + struct.pack("<I", zlib.crc32(value))


class CompilationCache:
    """JAX's `CacheInterface`, with one file for each compiled program. Concurrent jobs need no lock."""

    def __init__(self, directory: Path) -> None:
        self._path = directory  # JAX reads this attribute
        self._found_keys: set[str] = set()
        self._warning_lock = threading.Lock()

    def get(self, key: str) -> bytes | None:
        """Return the entry, or None if it is missing, unreadable or fails its checksum."""
        path = self._path / f"{key}-cache"
        if not os.path.lexists(path):
            return None
        self._found_keys.add(key)
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        value, frame = entry[:-_CHECKSUM_FRAME_SIZE], entry[-_CHECKSUM_FRAME_SIZE:]
        if not frame.startswith(_CHECKSUM_HEADER):
            return entry or None  # written by JAX's own cache, or truncated, which JAX detects
        return value if frame == _build_checksum_frame(value) else None

    def put(self, key: str, value: bytes) -> None:
        """Store the entry if the directory is writable. JAX calls this after a miss or a failed load."""
        temporary_path = self._path / f".{secrets.token_hex(8)}.part"
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            temporary_path.write_bytes(value + _build_checksum_frame(value))
            temporary_path.replace(self._path / f"{key}-cache")
            outcome = "They are being replaced."
        except OSError as error:
            outcome = f"They cannot be replaced ({error.strerror}), so each job compiles them again."
        finally:
            with suppress(OSError):
                temporary_path.unlink()
        # The lock is never released, so that a job warns once.
        if key in self._found_keys and self._warning_lock.acquire(blocking=False):
            print(
                f"jaxdip: warning: the compilation cache {self._path} has damaged entries. {outcome}",
                file=sys.stderr,
            )


def enable_compilation_cache() -> None:
    """Cache every compiled program, in JAX_COMPILATION_CACHE_DIR or else in the user's cache directory."""
    if jax.config.jax_compilation_cache_dir is None:
        # Compiled code is specific to a CPU's instruction set, and unlike nodes may share a home directory.
        features = hashlib.sha256(repr(np.show_config("dicts")["SIMD Extensions"]).encode()).hexdigest()[:8]
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        jax.config.update("jax_compilation_cache_dir", str(cache_home / "jaxdip" / features))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    # Only JAX's own cache supports remote storage and a size limit.
    if "://" not in jax.config.jax_compilation_cache_dir and jax.config.jax_compilation_cache_max_size == -1:
        jax_cache.get_file_cache = lambda path: (CompilationCache(Path(path)), path)  # type: ignore[assignment,return-value]
        # `CompilationCache.put` reports this in one line.
        warnings.filterwarnings("ignore", "Error reading persistent compilation cache")
