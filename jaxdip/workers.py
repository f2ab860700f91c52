"""Parallelism: this process's rank in a distributed run, and its worker threads on cores or accelerators."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from jaxdip.cores import count_allowed_cores
from jaxdip.unweighting.trials import validate_count

_WORKERS_PER_ACCELERATOR = 4

# The process index and count from `set_process_rank`, which take precedence over those of `jax.distributed`.
_launcher_rank: tuple[int, int] | None = None


def is_cpu_backend() -> bool:
    return jax.default_backend() == "cpu"


def get_core_count(threads: int | float | None) -> int:
    """Return the number of cores that this process may use, at most `threads`."""
    core_count = count_allowed_cores()
    return core_count if threads is None else min(core_count, validate_count("threads", threads))


def get_worker_count(threads: int | float | None) -> int:
    """Return one worker per core on a CPU, or several per accelerator, so that it never waits for the host."""
    core_count, device_count = get_core_count(threads), jax.local_device_count()
    if is_cpu_backend():
        return core_count
    return max(device_count, min(core_count, _WORKERS_PER_ACCELERATOR * device_count))


def set_process_rank(index: int, count: int) -> None:
    """Declare this process to be rank `index` of `count` independent processes, without `jax.distributed`."""
    global _launcher_rank
    _launcher_rank = index, count


def get_process_index() -> int:
    """Return this process's rank in a distributed run, or 0."""
    return _launcher_rank[0] if _launcher_rank else jax.process_index()


def get_process_count() -> int:
    """Return the number of processes in a distributed run, or 1."""
    return _launcher_rank[1] if _launcher_rank else jax.process_count()


def broadcast_from_first_process(value: int) -> int:
    """Return process 0's `value` under `jax.distributed`, where every process must call this, or else `value`."""
    if jax.process_count() == 1:
        return value
    from jax.experimental.multihost_utils import broadcast_one_to_all

    return int(broadcast_one_to_all(value))


def map_ordered[Task, Result](
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    worker_count: int,
    max_pending: int | None = None,
) -> Iterator[Result]:
    """Yield `function(task)` in the order of `tasks`, computed on threads that use the local devices round-robin.

    At most `max_pending` tasks are submitted beyond the one whose result is yielded next; None sets no limit.
    """
    if worker_count == 1:
        yield from map(function, tasks)
        return

    def run_task(task: Task, device: jax.Device | None) -> Result:
        with jax.default_device(device):
            return function(task)

    # The default device is part of every compilation key, so it is not set if there is only one.
    devices = jax.local_devices() if jax.local_device_count() > 1 else [jax.config.jax_default_device]
    pool = ThreadPoolExecutor(worker_count, "jaxdip-worker")
    pending: deque[Future[Result]] = deque()
    try:
        for task, device in zip(tasks, itertools.cycle(devices)):
            pending.append(pool.submit(run_task, task, device))
            if max_pending is not None and len(pending) > max_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
