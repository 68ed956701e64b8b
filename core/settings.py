"""Each setting, from the caller's value, else the environment, else its default."""

import os

from . import defaults, machine, registry
from .artifact.recipe import canonical_quant
from .errors import InvalidRequest, QuickthawError
from .step import Backend
from .store import Store, open_store

_MOST_THREADS = 1024


def quant(given: str | None) -> str | None:
    return canonical_quant(given or os.environ.get("QUICKTHAW_QUANT"))


def store(given: str | os.PathLike[str] | None) -> Store:
    return open_store(os.fspath(given) if given else os.environ.get("QUICKTHAW_STORE"))


def threads(given: int | None) -> int:
    if given is not None and given not in range(1, _MOST_THREADS + 1):
        raise InvalidRequest(f"{given!r} threads is impossible; use 1 to {_MOST_THREADS}")
    return given or machine.cores()


def backend(given: str | None) -> Backend:
    name = (given or os.environ.get("QUICKTHAW_BACKEND") or "auto").strip().lower()
    if name == "auto":
        suitable = (each for each in defaults.BACKENDS if registry.backends[each].suits_machine())
        name = next(suitable, defaults.PLAIN_BACKEND)
    if name not in registry.backends.names():
        known = ", ".join(registry.backends.names())
        raise InvalidRequest(f"unknown back end {name!r}; use auto, {known}")
    if obstacle := registry.backends[name].obstacle():
        raise QuickthawError(f"the {name} back end cannot run: {obstacle}")
    return registry.backends[name]
