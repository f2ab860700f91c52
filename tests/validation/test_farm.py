"""Jobs that are killed, fill the disk, share one read-only generator, or run under `jax.distributed`."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import jaxdip
from tests import references
from tests.cli.jobs import (
    JAXDIP,
    build_loopback_environment,
    build_slurm_environment,
    find_loopback_address,
    prepare_generator,
    start_endless_job,
)

NOBODY_UID = 65534


@pytest.fixture(scope="module")
def generator_directory(tmp_path_factory):
    return prepare_generator(tmp_path_factory.mktemp("farm"))


def list_visible_files(directory):
    return sorted(path.name for path in directory.iterdir() if not path.name.startswith("."))


def test_sigkill_during_generate(generator_directory, tmp_path):
    output = tmp_path / "events.lhe"
    command = [*JAXDIP, "generate", generator_directory, "-n", "100", "-o", output, "--force"]
    subprocess.run(command, check=True)
    for index, delay in enumerate(np.random.default_rng(1).uniform(0, 1.5, 10)):
        previous_contents = output.read_bytes()
        # Half of the jobs are killed during start-up, and half while they write.
        if index % 2:
            job = start_endless_job(generator_directory, tmp_path)
        else:
            job = subprocess.Popen([*command, "-n", "1e9"])
        time.sleep(delay)
        job.kill()
        job.communicate()
        assert list_visible_files(tmp_path) == ["events.lhe"] and output.read_bytes() == previous_contents
        subprocess.run(command, check=True)
        assert len(jaxdip.read_events(output)) == 100
        for path in tmp_path.glob(".*.part"):
            path.unlink()


def test_killed_task_does_not_affect_the_others(generator_directory, tmp_path):
    """Task 0, which would host a coordinator, is killed while task 1 writes."""
    jobs = [
        start_endless_job(
            generator_directory, tmp_path, "--distributed", environment=build_slurm_environment(rank, 2)
        )
        for rank in range(2)
    ]
    for job, signal_number in zip(jobs, (signal.SIGKILL, signal.SIGTERM), strict=True):
        job.send_signal(signal_number)
        job.communicate()
    assert [job.returncode for job in jobs] == [-signal.SIGKILL, 143]
    (name,) = list_visible_files(tmp_path)
    assert name == f"partial-{len(jaxdip.read_events(tmp_path / name))}-1-events.lhe"


# The job kills itself just before its k-th rename within the output's directory, the operation that commits a
# checkpoint or the generator.
SELF_KILLING_SCRIPT = """
import os, signal, sys
from jaxdip.cli.main import main
remaining, directory = int(sys.argv.pop(1)), os.path.dirname(sys.argv[-1])
def kill_at_rename(event, arguments):
    global remaining
    if event == "os.rename" and os.path.dirname(os.fspath(arguments[1])) == directory:
        remaining -= 1
        if not remaining:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill_at_rename)
main()
"""


def test_sigkill_at_each_checkpoint_of_prepare(tmp_path):
    """Whenever `prepare` is killed, the same command completes with the result of an uninterrupted run."""
    card = references.get_card_path("uux_ttx")
    expected = jaxdip.prepare(card, 100, settings={"surrogate.model": "default"}, seed=1).calibrations
    for rename_index in itertools.count(1):
        output = tmp_path.resolve() / str(rename_index) / "generator"
        output.parent.mkdir()
        arguments = [
            "prepare",
            card,
            "-n",
            "100",
            "--seed",
            "1",
            "--set",
            "surrogate.model=default",
            "-o",
            output,
        ]
        job = subprocess.run([sys.executable, "-c", SELF_KILLING_SCRIPT, str(rename_index), *arguments])
        if job.returncode == 0:
            break
        assert job.returncode == -signal.SIGKILL and not output.exists()
        subprocess.run([*JAXDIP, *arguments], check=True)
        assert list_visible_files(output.parent) == ["generator"]
        assert jaxdip.prepare(output).calibrations == expected
    assert rename_index > 3


@pytest.mark.parametrize("subcommand", ["generate", "prepare"])
def test_full_disk(generator_directory, tmp_path, subcommand):
    """A limit on the file size makes writes fail, as a full disk does."""
    command = [*JAXDIP, subcommand, generator_directory, "-o", tmp_path / "output.lhe"]
    job = subprocess.run(
        ["sh", "-c", 'ulimit -f 100; exec "$@"', "sh", *command], capture_output=True, text=True
    )
    assert job.returncode == 1 and "Cannot write" in job.stderr and "Traceback" not in job.stderr
    assert not any(tmp_path.iterdir())
    subprocess.run(command, check=True)


def test_four_jobs_share_a_read_only_generator_and_cache(generator_directory):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        shared_directory = shutil.copytree(generator_directory, root / "shared")
        root.chmod(0o777)
        for path in [shared_directory, *shared_directory.rglob("*")]:
            path.chmod(0o555 if path.is_dir() else 0o444)
        # Unresolved paths may pass through a home directory that another user cannot enter.
        python_path = os.pathsep.join(map(os.path.realpath, [Path(jaxdip.__file__).parents[1], *sys.path]))
        environment = os.environ | {
            "JAX_COMPILATION_CACHE_DIR": str(shared_directory),
            "PYTHONPATH": python_path,
        }
        options = {"env": environment, "user": None if os.getuid() else NOBODY_UID, "cwd": root}
        command = [
            os.path.realpath(sys.executable),
            "-m",
            "jaxdip",
            "generate",
            shared_directory,
            "-n",
            "2e4",
        ]
        jobs = [
            subprocess.Popen(
                [*command, "-o", f"{seed}.lhe", "--seed", str(seed), "--json"],
                stdout=subprocess.PIPE,
                **options,
            )
            for seed in range(4)
        ]
        for summary in [json.loads(job.communicate()[0]) for job in jobs]:
            assert (
                abs(
                    references.compute_pull(
                        "uux_ttx", summary["run_cross_section_pb"], summary["run_error_pb"]
                    )
                )
                < 4
            )
        momenta = [jaxdip.read_events(root / f"{seed}.lhe").momenta[:, 2] for seed in range(4)]
        assert len(np.unique(np.concatenate(momenta), axis=0)) == 80_000


HOST_SCRIPT = """
import sys, jax
address, index, source, output = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
import jaxdip
jaxdip.generate_file(source, 4001, output)
"""


def test_jax_distributed_with_two_devices_on_each_of_two_hosts(generator_directory, tmp_path):
    address, environment = find_loopback_address(), build_loopback_environment()
    hosts = [
        subprocess.Popen(
            [
                sys.executable,
                "-c",
                HOST_SCRIPT,
                address,
                str(index),
                generator_directory,
                tmp_path / "events.h5",
            ],
            env=environment,
        )
        for index in range(2)
    ]
    assert [host.wait(300) for host in hosts] == [0, 0]
    summary = jaxdip.merge(sorted(tmp_path.glob("*-events.h5")), tmp_path / "all.h5")
    events = jaxdip.read_events(tmp_path / "all.h5")
    assert np.unique(events.momenta[:, 0, 0]).size == len(events) == 4001
    assert (
        abs(references.compute_pull("uux_ttx", summary["run_cross_section_pb"], summary["run_error_pb"])) < 4
    )
    assert abs(references.compute_pull("uux_ttx", events.cross_section, events.error)) < 4
    # A launcher's task 1, with one device and the first host's seed, generates the second host's events.
    seed = jaxdip.read_events(tmp_path / "0-events.h5").info.seed
    options = [
        "-n",
        "4001",
        "-o",
        tmp_path / "task.h5",
        "--seed",
        str(seed),
        "--threads",
        "1",
        "--distributed",
    ]
    subprocess.run(
        [*JAXDIP, "generate", generator_directory, *options],
        env=environment | build_slurm_environment(1, 2),
        check=True,
    )
    np.testing.assert_array_equal(jaxdip.read_events(tmp_path / "1-task.h5").momenta, events.momenta[2001:])
