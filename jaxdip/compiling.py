"""`jax.jit` with the compiler options that the performance-critical kernels need."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import jax

from jaxdip.control_flow import is_traced


def compile_with_wide_vectors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jit `function` with 512-bit SIMD vectors on CPUs that have them, instead of XLA's default of 256 bits.

    JAX accepts compiler options only on an outermost jit, so the result cannot be called from another one.
    """

    @cache  # deferred to the first call: querying the backend initialises it, which an import must not do
    def get_jitted_function() -> Any:
        options = {"xla_cpu_prefer_vector_width": 512} if jax.default_backend() == "cpu" else None
        return jax.jit(function, compiler_options=options)

    return wraps(function)(lambda *arguments: get_jitted_function()(*arguments))


class LastCallCache[Argument, Result]:
    """Caches a function of an immutable pytree on each device, for the last argument object. Tracers bypass it."""

    def __init__(self, function: Callable[[Argument], Result]) -> None:
        self._function = function
        self._entries: dict[Any, tuple[Argument, Result]] = {}

    def __call__(self, argument: Argument) -> Result:
        entry = self._entries.get(device := jax.config.jax_default_device)
        if entry is None or entry[0] is not argument:
            if is_traced(argument):
                return self._function(argument)
            with jax.ensure_compile_time_eval():
                entry = self._entries[device] = argument, jax.device_put(self._function(argument))
        return entry[1]
