"""SIGTERM and SIGINT in each phase of a job."""

import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

import jaxdip
from jaxdip.api import generate as generate_module
from jaxdip.signals import handle_sigterm
from tests.cli.jobs import (
    build_loopback_environment,
    build_slurm_environment,
    find_loopback_address,
    start_endless_job,
)


@pytest.mark.parametrize(("signal_number", "expected_code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_signal_during_generation(generator_directory, tmp_path, signal_number, expected_code):
    output = tmp_path / "1-events.lhe"
    output.write_text("older")
    job = start_endless_job(
        generator_directory, tmp_path, "--distributed", environment=build_slurm_environment(1, 2)
    )
    job.send_signal(signal_number)
    try:
        assert "Traceback" not in job.communicate(timeout=60)[1] and job.returncode == expected_code
    finally:
        job.kill()
    assert output.read_text() == "older"
    new_paths = [path for path in tmp_path.iterdir() if path != output]
    assert len(new_paths) == (signal_number == signal.SIGTERM)
    for path in new_paths:
        assert path.name == f"partial-{len(jaxdip.read_events(path))}-1-events.lhe"


# Set-up is replaced by a long native call, during which Python runs no signal handler, as in an XLA compilation.
BLOCKED_SETUP_SCRIPT = """
import hashlib, os, signal, sys, threading, jax, jaxdip.api.generate
def block_in_native_code(*_):
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
jaxdip.api.generate.ensure_generator = block_in_native_code
"""


def test_sigterm_during_setup_of_the_command(tmp_path):
    script = BLOCKED_SETUP_SCRIPT + "import jaxdip.__main__"
    arguments = ["generate", "g g > t t~", "-o", tmp_path / "events.lhe", "--distributed"]
    environment = build_loopback_environment() | build_slurm_environment(0, 2)
    job = subprocess.run([sys.executable, "-c", script, *arguments], env=environment, timeout=120)
    assert job.returncode == 143 and not any(tmp_path.iterdir())


def test_sigterm_during_setup_under_jax_distributed(tmp_path):
    """JAX's own handler is suspended during the call, and is back in place after an earlier call."""
    script = f"""{BLOCKED_SETUP_SCRIPT}
jax.distributed.initialize(sys.argv[1], 1, 0, coordinator_bind_address=sys.argv[1])
try:
    jaxdip.generate("g g > t t~", 0)
except jaxdip.JaxdipError:
    signal.raise_signal(signal.SIGTERM)
    print("survived", flush=True)
jaxdip.generate_file("g g > t t~", 10, sys.argv[2])
"""
    job = subprocess.run(
        [sys.executable, "-c", script, find_loopback_address(), tmp_path / "events.lhe"],
        env=build_loopback_environment(),
        stdout=subprocess.PIPE,
        text=True,
        timeout=120,
    )
    assert (job.returncode, job.stdout) == (-signal.SIGTERM, "survived\n") and not any(tmp_path.iterdir())


def test_terminated_runs_keep_earlier_partial_files(generator_directory, tmp_path, monkeypatch):
    @contextmanager
    def open_terminating_progress_bar(*_):
        yield lambda _: signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(generate_module, "open_progress_bar", open_terminating_progress_bar)
    for _ in range(2):
        with pytest.raises(jaxdip.Terminated, match="partial-"):
            jaxdip.generate_file(generator_directory, 1e9, tmp_path / "events.h5", seed=1)
    first, second = sorted(tmp_path.iterdir())
    count = len(jaxdip.read_events(first))
    assert (first.name, second.name) == (f"partial-{count}-events.h5", f"partial-{count}.2-events.h5")
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_user_handler_takes_precedence():
    received = []
    previous = signal.signal(signal.SIGTERM, lambda *_: received.append("user"))
    try:
        with handle_sigterm(lambda *_: received.append("jaxdip")):
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert received == ["user"]
