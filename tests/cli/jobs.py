"""Helpers that run `jaxdip` as a batch job does, in a process of its own."""

import os
import socket
import subprocess
import sys
import time

import jaxdip
from tests import references

JAXDIP = [sys.executable, "-m", "jaxdip"]
# A shell's background job inherits an ignored SIGINT, so this restores the default handler.
_INTERRUPTIBLE_SCRIPT = (
    "import signal as s; s.signal(s.SIGINT, s.default_int_handler); import jaxdip.__main__"
)


def prepare_generator(parent_directory):
    directory = parent_directory / "prepared"
    jaxdip.prepare(references.get_card_path("uux_ttx"), 10_000, output=directory, seed=1)
    return directory


def start_endless_job(generator_directory, output_directory, *options, environment=None):
    """Start `jaxdip generate` for 1e9 events, and return once it has written 1 MB of them."""
    existing = set(output_directory.iterdir())
    arguments = [
        "generate",
        generator_directory,
        "-n",
        "1e9",
        "-o",
        output_directory / "events.lhe",
        "--force",
    ]
    job = subprocess.Popen(
        [sys.executable, "-c", _INTERRUPTIBLE_SCRIPT, *arguments, *options],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | (environment or {}),
    )
    while job.poll() is None and not any(
        path.stat().st_size > 1e6 for path in set(output_directory.glob(".*.part")) - existing
    ):
        time.sleep(0.05)
    return job


def build_slurm_environment(rank, task_count, **variables):
    """Return the variables that `srun` sets for one of `task_count` tasks on one node."""
    return {
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_NTASKS": str(task_count),
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(rank),
        "SLURM_NODEID": "0",
        "SLURM_STEP_TASKS_PER_NODE": str(task_count),
    } | variables


def find_loopback_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def build_loopback_environment():
    """Return an environment for `jax.distributed` on this host: no proxy, and no GPU to compete for."""
    variables = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    return variables | {"JAX_PLATFORMS": "cpu"}
