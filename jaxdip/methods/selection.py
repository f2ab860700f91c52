"""Resolve the keywords `sampler` and `surrogate` into one choice for each subprocess."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxdip.config.user_functions import match_subprocesses
from jaxdip.errors import CardError
from jaxdip.integrands.subprocess_integrand import SubprocessIntegrand
from jaxdip.processes.subprocesses import Subprocess

type Provider[Method] = Method | Callable[[SubprocessIntegrand], Method | None]
type Providers[Method] = Provider[Method] | Mapping[str, Provider[Method] | None] | None

_REQUIRED_METHODS = {"sampler": ("sample", "density"), "surrogate": ("__call__",)}


class Choice(NamedTuple):
    """A user's object or factory for one subprocess."""

    keyword: str  # "sampler" or "surrogate"
    provider: Any
    leg_order: tuple[int, ...]  # for each of the object's legs, its index in the subprocess

    def create_method(self, integrand: SubprocessIntegrand) -> Any:
        """Return the user's object, or None if a factory keeps the generator's own method."""
        if not _is_factory(self.provider):
            return self.provider
        if (method := self.provider(integrand)) is not None:
            _check_protocol(self.keyword, method)
        return method


def _is_factory(provider: Any) -> bool:
    """A surrogate is a callable too, so a function is a factory only if its first parameter is named `integrand`."""
    if inspect.isroutine(provider) or isinstance(provider, functools.partial):
        return list(inspect.signature(provider).parameters)[:1] == ["integrand"]
    return inspect.isclass(provider)


def _check_protocol(keyword: str, method: Any) -> None:
    if missing := [name for name in _REQUIRED_METHODS[keyword] if not callable(getattr(method, name, None))]:
        raise CardError(
            f"`{keyword}` must be a jaxdip.{keyword.title()}, or a factory: a class, or a function whose first "
            f"parameter is named `integrand`. This {type(method).__name__} has no method {missing[0]}."
        )


def assign_providers(keyword: str, providers: Any, subprocesses: Sequence[Subprocess]) -> dict[int, Choice]:
    """Return the choices by subprocess index. A subprocess without one keeps the generator's own method."""
    if isinstance(providers, Mapping):
        orders = [(match_subprocesses(name, subprocesses), each) for name, each in providers.items()]
    else:
        orders = [
            ({index: tuple(range(len(each.pdg))) for index, each in enumerate(subprocesses)}, providers)
        ]
    choices: dict[int, Choice] = {}
    for orders_by_index, provider in orders:
        if provider is None:
            continue
        if not (is_factory := _is_factory(provider)):
            _check_protocol(keyword, provider)
        for index, order in orders_by_index.items():
            if index in choices:
                raise CardError(
                    f"`{keyword}` has two entries for the subprocess {subprocesses[index].name!r}."
                )
            choices[index] = Choice(keyword, provider, tuple(sorted(order)) if is_factory else order)
    return choices
