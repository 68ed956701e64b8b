"""Each setting, from the caller's value, else the environment, else its default."""

import math
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from . import defaults, machine, registry
from .artifact.manifest import is_digest
from .artifact.origin import Origin
from .errors import InvalidRequest, QuickthawError
from .store import Store, open_store

if TYPE_CHECKING:
    from .backend import Backend

_MOST_THREADS = 1024
_SWITCH = {"1": True, "true": True, "yes": True, "on": True}
_SWITCH |= {"0": False, "false": False, "no": False, "off": False}


def quant(given: str | None) -> str | None:
    """The registered spelling of what the user typed: `Q4_K` is `q4k`."""
    if not (typed := given or variable("QUANT")):
        return None
    return _spelled(typed, [*registry.quantizations.names(), *registry.mixes.names()])


def quants(given: str | None) -> list[str | None]:
    """As `quant`, for a list with commas."""
    typed = (given or variable("QUANT")).replace(",", " ").split()
    return list(dict.fromkeys(map(quant, typed))) or [None]


def encoding(typed: str) -> str:
    """As `quant`, where a mix will not do."""
    return _spelled(typed, registry.quantizations.names())


def _spelled(typed: str, names: list[str]) -> str:
    for name in (names := [*names, defaults.KEEP]):
        if name.lower().replace("_", "") == typed.strip().lower().replace("_", ""):
            return name
    from .layout import can_write

    known = registry.quantizations
    usable = (name for name in names if name not in known or can_write(known[name]))
    raise QuickthawError(f"unknown quantization {typed!r}; use one of {', '.join(usable)}")


def amendments(given: Mapping[str, Any]) -> dict[str, str]:
    """The build options that are set, of those that name files. Other keys are ignored."""
    names = {each: given.get(each) or variable(each.upper()) for each in defaults.AMENDMENTS}
    return {option: os.fspath(name) for option, name in names.items() if name}


def store(given: str | os.PathLike[str] | None) -> Store:
    return open_store(os.fspath(given) if given else variable("STORE"))


def threads(given: int | None) -> int:
    if given is not None and given not in range(1, _MOST_THREADS + 1):
        raise InvalidRequest(f"{given!r} threads is impossible; use 1 to {_MOST_THREADS}")
    return given or machine.cores()


def context(given: int | None) -> int | None:
    if given is not None or not (typed := variable("CONTEXT")):
        return given
    if not typed.isdecimal():
        raise QuickthawError(f"QUICKTHAW_CONTEXT is {typed!r}; set it to a number of tokens")
    return int(typed)


def kv_type(given: str | None) -> str:
    name = str(given or variable("KV_TYPE") or "auto").strip().lower()
    if name not in (known := ("auto", "float16", "int8")):
        raise InvalidRequest(f"unknown type of KV cache {name!r:.40}; use {', '.join(known)}")
    return name


def backend_name(given: str | None) -> str:
    name = (given or variable("BACKEND") or "auto").strip().lower()
    if name not in (known := ["auto", *registry.backends.names()]):
        raise InvalidRequest(f"unknown back end {name!r}; use {', '.join(known)}")
    return name


class Setup(NamedTuple):
    """What a back end is told before it sees a model."""

    is_chosen: bool = False  # by name, and not by `auto`
    devices: str = ""  # as typed
    topology: Callable[[], str] = str  # its devices, in the same form
    kernels: str | None = None  # the digest of those in the store that may run
    store: Store | None = None


def setup(
    store: Store, devices: str | None, kernels: str | None, options: Mapping[str, Any]
) -> Setup:
    if not isinstance(devices or "", str):
        raise InvalidRequest(f"devices is {devices!r:.60}; give text, such as 'cuda:0,cuda:1'")
    digest = _digest(
        kernels or variable("KERNELS"), "is no digest of kernels", "quickthaw build --gpu"
    )
    topology = partial(_devices_of, amendments(options).get("topology"))
    return Setup(False, (devices or variable("DEVICES")).strip(), topology, digest, store)


def _devices_of(topology: str | None) -> str:
    if not topology or not (origin := Origin.parse(topology)).is_at_hand:
        return ""
    rules: Any = registry.amendments["topology"](origin.source.open(origin.name, None, None))
    return str(rules.devices())


def backend(name: str, setup: Setup, kv_type: str = "auto") -> "Backend":
    chosen = _chosen_backend(name, setup)
    return chosen if kv_type == "auto" else chosen.with_kv_type(kv_type)


def _chosen_backend(name: str, setup: Setup) -> "Backend":
    if name == "auto":
        for each in defaults.BACKENDS:
            if suitable := registry.backends[each].set_up(setup):
                return suitable
        name = defaults.PLAIN_BACKEND
    if obstacle := registry.backends[name].obstacle():
        raise QuickthawError(f"the {name} back end cannot run: {obstacle}")
    return registry.backends[name].set_up(setup._replace(is_chosen=True)) or registry.backends[name]


def pin(given: str | None) -> str | None:
    return _digest(given or variable("PIN"), "is no manifest's digest", "quickthaw pin")


def _digest(typed: str, fault: str, command: str) -> str | None:
    if (digest := typed.strip().lower()) and not is_digest(digest):
        raise InvalidRequest(
            f"the pin {digest!r:.80} {fault}; give the 64 hex digits that `{command}` prints"
        )
    return digest or None


def may_build(given: bool | None) -> bool:
    return switch("BUILD", default=True) if given is None else given


def image_bytes() -> float:
    return number("IMAGES_GB", 20, least=0) * 1e9


def lease_seconds() -> float:
    return number("LEASE_SECONDS", 20, least=1)


def drain_seconds() -> float:
    return number("DRAIN_SECONDS", 8, least=0)  # Cloud Run kills 10 s after SIGTERM


def refresh_seconds() -> float:
    return number("REFRESH_SECONDS", 60, least=0)


def switch(name: str, default: bool = False) -> bool:
    if (typed := variable(name).lower()) and typed not in _SWITCH:
        raise QuickthawError(f"QUICKTHAW_{name} is {typed!r}; set it to on or off")
    return _SWITCH.get(typed, default)


def number(name: str, default: float, least: float) -> float:
    try:
        value = float(variable(name) or default)
    except ValueError:
        value = math.nan
    if not least <= value < math.inf:
        raise QuickthawError(
            f"QUICKTHAW_{name} is {variable(name)!r}; set it to a number, {least} or more"
        )
    return value


def variable(name: str) -> str:
    return os.environ.get(f"QUICKTHAW_{name}", "").strip()
