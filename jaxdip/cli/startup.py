"""Process-wide settings. The command line chooses them; the library leaves them to its caller."""

import atexit
import gc
import os

from jaxdip.cli.launchers import detect_task, select_gpus
from jaxdip.cores import count_allowed_cores


def configure_garbage_collector() -> None:
    """Collect less often. Scanning the long-lived objects of imports and tracing takes a quarter of a short job."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def configure_jax(threads: int | None = None) -> None:
    """Set XLA's options and enable the compilation cache. Call this before JAX's first operation."""
    from jaxdip.cli.compilation_cache import enable_compilation_cache

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # so that jobs can share a GPU
    # Autotuning is slow, and can choose kernels that round differently from one job to the next.
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false")
    # NPROC is the size of XLA's thread pool, which otherwise follows only the affinity mask.
    user_limit = int(value) if (value := os.environ.get("NPROC", "")).isdecimal() else None
    os.environ["NPROC"] = str(min(filter(None, (count_allowed_cores(), threads, user_limit))))
    enable_compilation_cache()


def configure_distributed_task() -> None:
    """Take this task's rank and GPUs from the launcher. Call this before JAX's first operation."""
    task = detect_task(os.environ)
    if gpus := select_gpus(task, os.environ):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    from jaxdip.workers import set_process_rank

    set_process_rank(task.rank, task.task_count)
