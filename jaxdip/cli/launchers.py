"""A task's rank and GPUs, from the environment variables that `srun` or `mpirun` sets.

The tasks of a run never communicate, so a slow or failed task cannot affect the others.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from jaxdip.errors import CardError

type Environment = Mapping[str, str]

# The variables for the rank, the task count, the rank on this node, and the task count on this node.
_OPEN_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK",),
    ("OMPI_COMM_WORLD_SIZE",),
    ("OMPI_COMM_WORLD_LOCAL_RANK",),
    ("OMPI_COMM_WORLD_LOCAL_SIZE",),
)
_PMI_VARIABLES = (  # MPICH, Intel MPI, MVAPICH and Cray PALS
    ("PMI_RANK",),
    ("PMI_SIZE",),
    ("MPI_LOCALRANKID", "PMI_LOCAL_RANK"),
    ("MPI_LOCALNRANKS", "PMI_LOCAL_SIZE"),
)
_SLURM_VARIABLES = (("SLURM_PROCID",), ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"), ("SLURM_LOCALID",), ())
_SLURM_STEP_MARKERS = ("SLURM_STEP_ID", "SLURM_STEP_NODELIST", "SLURM_STEP_NUM_TASKS")


class Task(NamedTuple):
    """One process of a distributed run."""

    rank: int
    task_count: int
    local_rank: int  # among the tasks that see the same GPUs
    local_task_count: int


def detect_task(environment: Environment) -> Task:
    """Return this process's task, or raise CardError if no supported launcher started it."""
    # mpirun takes precedence: inside a Slurm job, its tasks inherit the Slurm variables of its daemons.
    if task := _read_task(environment, _OPEN_MPI_VARIABLES):
        return task
    pmi_task, slurm_task = _read_task(environment, _PMI_VARIABLES), _read_slurm_task(environment)
    if pmi_task and slurm_task and pmi_task[:2] == slurm_task[:2]:
        return slurm_task  # `srun --mpi=pmi2` sets both, and only Slurm's variables describe the GPUs
    if task := pmi_task or slurm_task:
        return task
    raise CardError(
        "--distributed needs to run under srun or mpirun, but found neither a Slurm job step, "
        "OMPI_COMM_WORLD_RANK nor PMI_RANK in the environment."
    )


def select_gpus(task: Task, environment: Environment, device_directory: Path = Path("/dev")) -> list[str]:
    """Return the task's entries of CUDA_VISIBLE_DEVICES, or an empty list to leave that variable unchanged.

    Tasks that see the same GPUs divide them round-robin, and share one if there are more tasks than GPUs.
    """
    if "CUDA_VISIBLE_DEVICES" in environment:
        gpus = environment["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()
    else:
        gpus = [str(index) for index, _ in enumerate(device_directory.glob("nvidia[0-9]*"))]
    if task.local_task_count == 1 or not gpus:
        return []
    return gpus[task.local_rank % len(gpus) :: task.local_task_count]


def _read_integer(environment: Environment, names: tuple[str, ...]) -> int | None:
    """Return the value of the first of `names` that is set."""
    for name in names:
        if name in environment:
            if not environment[name].isdecimal():
                raise CardError(f"{name} must be a non-negative integer, not {environment[name]!r}.")
            return int(environment[name])
    return None


def _read_task(environment: Environment, variables: tuple[tuple[str, ...], ...]) -> Task | None:
    rank, task_count, local_rank, local_task_count = (_read_integer(environment, each) for each in variables)
    if rank is None:
        return None
    if task_count is None or rank >= task_count:
        raise CardError(
            f"{variables[0][0]} is {rank}, so {variables[1][-1]} must be at least {rank + 1}, "
            f"but it is {'not set' if task_count is None else task_count}."
        )
    local_rank = local_rank or 0
    return Task(rank, task_count, local_rank, max(local_task_count or 1, local_rank + 1))


def _read_slurm_task(environment: Environment) -> Task | None:
    # A batch script also has SLURM_PROCID and SLURM_NTASKS, but runs only once: it would write one task's events.
    is_step = any(name in environment for name in _SLURM_STEP_MARKERS)
    if not is_step or not (task := _read_task(environment, _SLURM_VARIABLES)):
        return None
    if _has_slurm_gpu_binding(environment):
        return task._replace(local_rank=0, local_task_count=1)
    return task._replace(local_task_count=max(task.local_task_count, _count_slurm_node_tasks(environment)))


def _has_slurm_gpu_binding(environment: Environment) -> bool:
    """Return whether `--gpus-per-task` or `--gpu-bind` has already restricted the visible GPUs to this task's."""
    binding = environment.get("SLURM_GPU_BIND", "")
    if match := re.search(r"gpu:([^+]*)", environment.get("SLURM_TRES_BIND", "")):
        binding = match[1]
    if binding:
        return "none" not in binding
    return "SLURM_GPUS_PER_TASK" in environment or "gpu" in environment.get("SLURM_TRES_PER_TASK", "")


def _count_slurm_node_tasks(environment: Environment) -> int:
    """Return the number of tasks on this node. Slurm writes three nodes with 2 tasks and one with 1 as "2(x3),1"."""
    layout = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment.get("SLURM_TASKS_PER_NODE", "")
    node_index = _read_integer(environment, ("SLURM_NODEID",)) or 0
    for task_count, repeat_count in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout):
        node_index -= int(repeat_count or 1)
        if node_index < 0:
            return int(task_count)
    return 1
