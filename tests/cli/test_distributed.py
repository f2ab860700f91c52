"""Runs that the tasks of a launcher share. tests/validation/test_farm.py covers `jax.distributed`."""

import json
import os
from unittest import mock

import numpy as np
import pytest

import jaxdip
from jaxdip import workers
from jaxdip.cli.launchers import Task, detect_task, select_gpus
from jaxdip.cli.startup import configure_distributed_task
from tests.cli.jobs import build_slurm_environment

OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": "5",
    "OMPI_COMM_WORLD_SIZE": "8",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "4",
}
HYDRA = {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "4"}
SLURM = build_slurm_environment(5, 8, SLURM_LOCALID="1", SLURM_NODEID="1", SLURM_STEP_TASKS_PER_NODE="4(x2)")
# mpirun starts one daemon on each node with srun, and its tasks inherit the daemon's variables.
SLURM_DAEMON = build_slurm_environment(1, 2, SLURM_GPUS_PER_TASK="1")


@pytest.mark.parametrize(
    "environment",
    [
        pytest.param(OPEN_MPI | {"OMPI_MCA_orte_hnp_uri": "1.0;tcp://127.0.0.1:1"}, id="Open MPI 4"),
        pytest.param(OPEN_MPI | {"OMPI_VERSION": "5.0.8", "PMIX_RANK": "5"}, id="Open MPI 5"),
        pytest.param(HYDRA, id="MPICH"),
        pytest.param(SLURM, id="srun"),
        pytest.param(SLURM | {"PMI_RANK": "5", "PMI_SIZE": "8"}, id="srun --mpi=pmi2"),
        pytest.param(SLURM | {"SLURM_NTASKS": "64", "SLURM_STEP_NUM_TASKS": "8"}, id="part of an allocation"),
        pytest.param(
            SLURM | {"SLURM_STEP_TASKS_PER_NODE": "1(x2),4,2", "SLURM_NODEID": "2"}, id="uneven nodes"
        ),
        pytest.param(SLURM_DAEMON | OPEN_MPI, id="Open MPI in a Slurm job"),
        pytest.param(SLURM_DAEMON | HYDRA, id="MPICH in a Slurm job"),
    ],
)
def test_launcher_variables_identify_the_task(environment):
    assert detect_task(environment) == Task(rank=5, task_count=8, local_rank=1, local_task_count=4)


@pytest.mark.parametrize(
    ("environment", "expected_message"),
    [
        pytest.param({}, "under srun or mpirun", id="no launcher"),
        pytest.param(
            {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, "under srun or mpirun", id="sbatch without srun"
        ),
        ({"PMI_RANK": "1"}, "PMI_SIZE must be at least 2, but it is not set"),
        (OPEN_MPI | {"OMPI_COMM_WORLD_SIZE": "5"}, "OMPI_COMM_WORLD_SIZE must be at least 6, but it is 5"),
        (SLURM | {"SLURM_PROCID": "-1"}, "SLURM_PROCID must be a non-negative integer"),
        (SLURM, "at least the number of processes, 8"),
    ],
)
def test_invalid_launch_prints_one_line(run_command, tmp_path, environment, expected_message):
    code, stdout, stderr = run_command(
        "generate", "g g > t t~", "-n", 7, "--distributed", environment=environment
    )
    assert (code, stdout) == (1, "") and expected_message in stderr and len(stderr.splitlines()) == 1
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("visible", "variables", "expected"),
    [
        pytest.param("0,1,2,3", {}, ["0,1,2,3"], id="one task on the node"),
        pytest.param("4,5", {}, ["4", "5"], id="as many tasks as GPUs"),
        pytest.param("0,1,2,3", {}, ["0,2", "1,3"], id="fewer tasks than GPUs"),
        pytest.param("GPU-a,GPU-b", {}, ["GPU-a", "GPU-b", "GPU-a"], id="more tasks than GPUs"),
        pytest.param("0", {"SLURM_GPUS_PER_TASK": "1"}, ["0", "0"], id="--gpus-per-task=1"),
        pytest.param("0,1", {"SLURM_GPUS_PER_TASK": "2"}, ["0,1", "0,1"], id="--gpus-per-task=2"),
        pytest.param("0,1", {"SLURM_TRES_PER_TASK": "gres/gpu=2"}, ["0,1", "0,1"], id="--tres-per-task"),
        pytest.param("0,1", {"SLURM_TRES_BIND": "gres/gpu:per_task:2"}, ["0,1", "0,1"], id="--tres-bind"),
        pytest.param("0,1", {"SLURM_GPUS_PER_TASK": "1", "SLURM_GPU_BIND": "none"}, ["0", "1"], id="unbound"),
        pytest.param("", {}, ["", ""], id="no GPU"),
    ],
)
def test_gpus_visible_to_each_task(visible, variables, expected):
    for rank, expected_gpus in enumerate(expected):
        environment = build_slurm_environment(rank, len(expected), CUDA_VISIBLE_DEVICES=visible, **variables)
        with mock.patch.dict(os.environ, environment), mock.patch.object(workers, "_launcher_rank", None):
            configure_distributed_task()
            assert os.environ["CUDA_VISIBLE_DEVICES"] == expected_gpus
            assert (workers.get_process_index(), workers.get_process_count()) == (rank, len(expected))


def test_gpus_are_counted_without_cuda_visible_devices(tmp_path):
    task = Task(rank=3, task_count=4, local_rank=1, local_task_count=2)
    assert select_gpus(task, {}, tmp_path) == []
    for name in ("nvidia0", "nvidia1", "nvidia2", "nvidia5", "nvidiactl", "nvidia-uvm"):
        (tmp_path / name).touch()
    assert select_gpus(task, {}, tmp_path) == ["1", "3"]


@pytest.mark.parametrize("seed_option", [(), ("--seed", 1)])
def test_tasks_are_independent(run_command, generator_directory, seed_option):
    """Tasks 2 and 0 run one after the other and task 1 never starts, so no task can rely on another."""
    arguments = ("generate", generator_directory, "-n", 301, "-o", "events.lhe", "--distributed", "--json")
    for rank, expected_count in ((2, 100), (0, 101)):
        code, stdout, _ = run_command(*arguments, *seed_option, environment=build_slurm_environment(rank, 3))
        summary = json.loads(stdout)
        assert code == 0 and summary["output"] == f"{rank}-events.lhe"
        assert (summary["process_index"], summary["events"]) == (rank, expected_count)
    code, stdout, _ = run_command("merge", "0-events.lhe", "2-events.lhe", "-o", "all.lhe", "--json")
    assert code == 0 and json.loads(stdout)["output"] == "all.lhe"
    assert np.unique(jaxdip.read_events("all.lhe").momenta[:, 0, 0]).size == 201
