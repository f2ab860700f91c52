"""SIGTERM handling. A batch system sends this signal shortly before it kills a job."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

SIGTERM_EXIT_CODE = 128 + signal.SIGTERM

type SignalHandler = Callable[[int, FrameType | None], object] | signal.Handlers

# These see handlers that C++ code has installed, which `signal.getsignal` reports as SIG_DFL.
_get_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


def _exit_process(*_: object) -> None:
    os._exit(SIGTERM_EXIT_CODE)


@contextmanager
def handle_sigterm(handler: SignalHandler | None = None) -> Iterator[None]:
    """Install `handler` for the duration of the block. With None, SIGTERM ends the process.

    This suspends the native handler of `jax.distributed`, which only records the signal. It does nothing if
    the user has installed a Python handler, or outside the main thread, where Python cannot install one.
    """
    previous = signal.getsignal(signal.SIGTERM)
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or previous not in (signal.SIG_DFL, _exit_process):
        yield
        return
    previous_native = _get_native_handler(signal.SIGTERM)
    signal.signal(signal.SIGTERM, handler or previous)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        _set_native_handler(signal.SIGTERM, previous_native)


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Exit at once with code 143 on SIGTERM, unless a nested `handle_sigterm` installs another handler.

    The signal's default action is not enough, because the kernel skips it for a container's first process.
    Python runs handlers only between bytecodes of the main thread, so a second thread acts on the signal
    while XLA compiles or executes.
    """
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)

    def wait_for_sigterm() -> None:
        while signal_numbers := os.read(read_descriptor, 64):
            if signal.SIGTERM in signal_numbers and signal.getsignal(signal.SIGTERM) is _exit_process:
                os._exit(SIGTERM_EXIT_CODE)
        os.close(read_descriptor)

    previous_descriptor = signal.set_wakeup_fd(write_descriptor)
    threading.Thread(target=wait_for_sigterm, name="jaxdip-sigterm", daemon=True).start()
    try:
        with handle_sigterm(_exit_process):
            yield
    finally:
        signal.set_wakeup_fd(previous_descriptor)
        os.close(write_descriptor)
