"""Progress bars on stderr."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn


@contextmanager
def open_progress_bar(
    description: str, total: int | float, show_progress: bool
) -> Iterator[Callable[[float], None]]:
    """Display a bar with a time estimate if `show_progress`, and yield a function that advances it by an amount."""
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    progress = Progress(*columns, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False)
    task_id = progress.add_task(description.ljust(24), total=total)
    if show_progress:
        progress.start()
    try:
        yield lambda amount: progress.advance(task_id, amount)
    finally:
        if show_progress:
            progress.stop()
