"""Damaged, shared and read-only compilation caches."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jaxdip.cli.compilation_cache import CompilationCache

# It compiles one program for each kind of damage, and prints the number of cache hits.
JOB_SCRIPT = """
import sys, jax, numpy as np
from jaxdip.cli.startup import configure_jax
if sys.argv[1] == "jaxdip":
    configure_jax()
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
for factor in range(2, 7):
    assert float(jax.jit(lambda x: factor * x)(np.float64(3))) == 3 * factor
print(events.count("/jax/compilation_cache/cache_hits"))
"""
DAMAGES = (
    lambda entry: entry[:100],
    lambda entry: b"",
    lambda entry: b"garbage" * 100,
    lambda entry: bytes(len(entry)),
    lambda entry: entry[:-30] + bytes([entry[-30] ^ 1]) + entry[-29:],
)


def test_damaged_entries_are_replaced(tmp_path):
    def run_job(cache_implementation):
        job = subprocess.run(
            [sys.executable, "-c", JOB_SCRIPT, cache_implementation],
            env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "XLA_FLAGS": ""},
            capture_output=True,
            text=True,
            check=True,
        )
        return int(job.stdout), [line for line in job.stderr.splitlines() if "cache" in line]

    assert run_job("jaxdip") == (0, [])
    for path, damage in zip(sorted(tmp_path.glob("*-cache")), DAMAGES, strict=True):
        path.write_bytes(damage(path.read_bytes()))
    warning = (
        f"jaxdip: warning: the compilation cache {tmp_path} has damaged entries. They are being replaced."
    )
    assert run_job("jaxdip") == (0, [warning])
    assert run_job("jaxdip") == (len(DAMAGES), [])
    assert run_job("jax") == (len(DAMAGES), [])


@pytest.mark.parametrize("error_number", [errno.EROFS, errno.ENOSPC])
def test_failed_writes_leave_the_cache_unchanged(tmp_path, monkeypatch, capsys, error_number):
    """The error is injected, because permissions do not restrict root."""
    cache = CompilationCache(tmp_path)
    cache.put("intact", b"program")
    for key in ("first", "second"):
        (tmp_path / f"{key}-cache").touch()
    original_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def fail_to_write(path, _):
        if error_number == errno.ENOSPC:
            path.write_text("truncated")
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(Path, "write_bytes", fail_to_write)
    assert cache.get("intact") == b"program" and cache.get("missing") is None
    cache.put("missing", b"program")
    assert capsys.readouterr().err == ""
    for key in ("first", "second"):
        assert cache.get(key) is None
        cache.put(key, b"program")
    (warning,) = capsys.readouterr().err.splitlines()
    assert f"cannot be replaced ({os.strerror(error_number)})" in warning
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_contents
