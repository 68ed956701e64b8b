"""Resolves the options of loading a model, from arguments, variables and defaults."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Self

from . import defaults, machine, registry
from .artifact.manifest import is_digest
from .artifact.stores import RetryingStore, open_store
from .contracts.settings import Setting
from .discovery import Registry
from .errors import InvalidRequest, QuickthawError

if TYPE_CHECKING:
    from .contracts.backend import Backend
    from .graph.ir import Kernel

Use = Mapping[str, str | Sequence[str]]

WEIGHT_CACHE_GB = Setting("IMAGES_GB", 20.0)
LEASE_SECONDS = Setting("LEASE_SECONDS", 20.0, least=1)

USABLE: dict[str, Registry[Any]] = {
    "page_policy": registry.page_policies,
    "sampler": registry.samplers,
    "tool_parser": registry.tool_parsers,
    "kernel": registry.kernels,
    "logits_processor": registry.logits_processors,
    "preprocessor": registry.preprocessors,
}

_ONLY_ONE = ("page_policy", "sampler", "tool_parser")
_MOST_THREADS = 1024


def quant(given: str | None) -> str | None:
    """Returns the registered name of a quantization or preset: `Q4_K` gives `q4k`."""
    if not (typed := Setting("QUANT", "").get(given)):
        return None
    return registered_name(typed, [*registry.quantizations.names(), *registry.presets.names()])


def registered_name(typed: str, names: list[str]) -> str:
    """Finds a quantization among `names`, whatever its case and underscores."""
    for name in (names := [*names, defaults.KEEP]):
        if name.lower().replace("_", "") == typed.strip().lower().replace("_", ""):
            return name
    from .contracts.quantization import can_write

    known = registry.quantizations
    if (member := typed.strip().lower()) in known:  # of a family, such as grouped-4-64-nl-f16
        return member
    usable = (name for name in names if name not in known or can_write(known[name]))
    raise QuickthawError(f"unknown quantization {typed!r}; use one of {', '.join(usable)}")


def store(given: str | os.PathLike[str] | None) -> RetryingStore:
    return open_store(os.fspath(given) if given else Setting("STORE", "").get())


def threads(given: int | None) -> int:
    if given is not None and given not in range(1, _MOST_THREADS + 1):
        raise InvalidRequest(f"{given!r} threads is impossible; use 1 to {_MOST_THREADS}")
    return given or machine.cores()


def kv_type(given: str | None) -> str:
    name = str(Setting("KV_TYPE", "").get(given) or "auto").strip().lower()
    if name not in (known := ("auto", "float16", "int8")):
        raise InvalidRequest(f"unknown type of KV cache {name!r:.40}; use {', '.join(known)}")
    return name


def backend_name(given: str | None) -> str:
    name = (Setting("BACKEND", "").get(given) or "auto").strip().lower()
    if name not in (known := ["auto", *registry.backends.names()]):
        raise InvalidRequest(f"unknown backend {name!r}; use {', '.join(known)}")
    return name


def pin(given: str | None) -> str | None:
    return _digest(Setting("PIN", "").get(given), "is no manifest's digest", "quickthaw pin")


def _digest(typed: str, fault: str, command: str) -> str | None:
    if (digest := typed.strip().lower()) and not is_digest(digest):
        raise InvalidRequest(
            f"the pin {digest!r:.80} {fault}; give the 64 hex digits that `{command}` prints"
        )
    return digest or None


def overrides(given: Mapping[str, Any]) -> dict[str, str]:
    """Returns the build options, as far as they are set."""
    names = {each: Setting(each.upper(), "").get(given.get(each)) for each in defaults.OVERRIDES}
    if any(names[each] != "" for each in defaults.CALIBRATING):
        names |= registry.builders[defaults.CALIBRATION_OPTIONS](names, given)
    return {option: os.fspath(name) for option, name in names.items() if name}


def _context(given: int | None) -> int | None:
    return given if given is not None else Setting("CONTEXT", 0, least=1).get() or None


def _devices(given: str | None) -> str:
    if not isinstance(given or "", str):
        raise InvalidRequest(f"devices is {given!r:.60}; give text, such as 'cuda:0,cuda:1'")
    return Setting("DEVICES", "").get(given or None).strip()


def _kernels(given: str | None) -> str | None:
    typed = Setting("KERNELS", "").get(given)
    return _digest(typed, "is no digest of kernels", "quickthaw build --gpu")


def use(given: Use | None) -> dict[str, list[str]]:
    """Returns the chosen names of each kind. What is given for a kind replaces QUICKTHAW_USE's."""
    chosen = {kind: list[str]() for kind in USABLE}
    chosen |= {"page_policy": [defaults.PAGE_POLICY], "sampler": [defaults.SAMPLER]}
    for kind, value in {**parse_use(Setting("USE", "").get()), **(given or {})}.items():
        if kind not in USABLE:
            raise InvalidRequest(f"{kind!r} cannot be chosen; use {', '.join(USABLE)}")
        chosen[kind] = names = [value] if isinstance(value, str) else list(value)
        if kind in _ONLY_ONE and len(names) != 1:
            raise InvalidRequest(f"{len(names)} are chosen as the {kind}; choose one")
        for name in names:
            USABLE[kind].claim(name)
    return chosen


def parse_use(text: str) -> dict[str, list[str]]:
    """Parses entries of the form `KIND=NAME`, with commas between them."""
    chosen: dict[str, list[str]] = {}
    for entry in filter(str.strip, text.split(",")):
        kind, equals, name = entry.partition("=")
        if not equals:
            raise InvalidRequest(f"{entry.strip()!r} names no kind of part; write KIND=NAME")
        chosen.setdefault(kind.strip().replace("-", "_"), []).append(name.strip())
    return chosen


def kernels_by_op(names: Sequence[str], backend: str) -> dict[str, "Kernel"]:
    """Returns the plugins' kernels that replace a backend's own."""
    from .ops import REPLACEABLE

    found: dict[str, Kernel] = {}
    for name in names:
        if (kernel := registry.kernels[name]).op not in REPLACEABLE:
            raise InvalidRequest(
                f"the kernel {name} is for {kernel.op!r}; use one of {', '.join(REPLACEABLE)}"
            )
        if backend in kernel.backends and found.setdefault(kernel.op, kernel) is not kernel:
            raise InvalidRequest(f"two kernels are chosen for {kernel.op}; choose one")
    for name in names:
        if registry.kernels[name].op not in found:
            raise InvalidRequest(f"the kernel {name} is not for {backend}; change --backend")
    return found


@dataclass(frozen=True)
class LoadConfig:
    """Holds the options of `quickthaw.load`, checked. A field's `read` function resolves it."""

    quant: str | None = field(metadata={"read": quant})
    build: bool = field(metadata={"read": Setting("BUILD", True).get})
    store: RetryingStore = field(metadata={"read": store})
    backend: str = field(metadata={"read": backend_name})
    use: Mapping[str, Sequence[str]] = field(metadata={"read": use})
    threads: int = field(metadata={"read": threads})
    context: int | None = field(metadata={"read": _context})
    devices: str = field(metadata={"read": _devices})
    kernels: str | None = field(metadata={"read": _kernels})
    kv_type: str = field(metadata={"read": kv_type})
    draft: str | os.PathLike[str] = field(metadata={"read": Setting("DRAFT", "").get})
    pin: str | None = field(metadata={"read": pin})
    revision: str | None
    token: str | None = field(repr=False)
    overrides: Mapping[str, str]
    given_overrides: Sequence[str]  # those that do not come from variables

    @classmethod
    def read(cls, **given: Any) -> Self:
        """Resolves each option. Keywords that name no option are ignored."""
        readers = {each.name: each.metadata.get("read", lambda x: x) for each in fields(cls)}
        values: dict[str, Any] = {name: read(given.get(name)) for name, read in readers.items()}
        values["overrides"] = overrides(given)
        values["quant"] = None if "size" in values["overrides"] else values["quant"]
        values["given_overrides"] = [name for name in defaults.OVERRIDES if given.get(name)]
        return cls(**values)

    def set_up_backend(self) -> "Backend":
        """Returns the backend to run on. For `auto`, that is the first that suits the machine."""
        from .contracts.backend import Setup

        setup = Setup(False, self.devices, self.overrides.get("topology"), self.kernels, self.store)
        names = defaults.BACKENDS if self.backend == "auto" else ()
        chosen = next(filter(None, (registry.backends[n].set_up(setup) for n in names)), None)
        if not chosen:
            backend = registry.backends[name := defaults.PLAIN_BACKEND if names else self.backend]
            if obstacle := backend.obstacle():
                raise QuickthawError(f"the {name} backend cannot run: {obstacle}")
            chosen = backend.set_up(setup._replace(is_chosen=True)) or backend
        return chosen if self.kv_type == "auto" else chosen.with_kv_type(self.kv_type)
