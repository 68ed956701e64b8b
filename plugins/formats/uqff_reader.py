"""Finds the tensors in UQFF shards and their residual."""

from collections.abc import Sequence
from pathlib import Path

from quickthaw import Parts, QuickthawError, Tensor

from . import uqff_codes as codes
from .container import Entry, dense_tensor, read_entries

_GGML_NAMES = {code: name for name, code in codes.GGML_CODES.items()}


def read_tensors(shards: Sequence[Path], residual: Path) -> dict[str, Tensor]:
    entries = read_entries([*shards, residual], may_repeat=("uqff.",))
    _check_version(entries, shards[0])
    tensors = {}
    for name in [
        name.removesuffix(".format") for name in entries if name.endswith("weight.format")
    ]:
        try:
            tensors[name] = _take_layer(entries, name)
        except (KeyError, ValueError, TypeError, ZeroDivisionError) as error:
            raise QuickthawError(
                f"the UQFF entries of {name} are incomplete or corrupt ({error}); "
                "download every shard again"
            ) from error
    rest = {name: entry for name, entry in entries.items() if not name.startswith("uqff.")}
    return tensors | {name: dense_tensor(entry) for name, entry in rest.items()}


def _check_version(entries: dict[str, Entry], shard: Path) -> None:
    fields = [entries.get(f"uqff.version.{field}") for field in ("major", "minor")]
    version = [e.values().item() for e in fields if e and (e.dtype, e.shape) == ("U32", ())]
    newest = [codes.VERSION["major"], codes.VERSION["minor"]]
    if len(version) != 2 or not [newest[0], 0] <= version <= newest:
        found = ".".join(map(str, version)) or "0.x"
        raise QuickthawError(
            f"{shard} is UQFF {found}, and 1.0 to 1.{newest[1]} are supported; "
            "use the model that it was made from"
        )


def _take_layer(entries: dict[str, Entry], name: str) -> Tensor:
    """Removes the entries that it understands, so that any others show up as unexpected."""
    family = entries.pop(f"{name}.format").values().item()
    weight = entries.pop(name)
    if family == codes.DENSE_FAMILY:
        return dense_tensor(weight)
    if family not in (codes.GGML_FAMILY, codes.PLUGIN_FAMILY):
        raise QuickthawError(
            f"{name} has the unknown quantization {codes.OTHER_FAMILIES.get(family, family)}, "
            "and only GGML's types are supported; use the model that it was made from"
        )
    rows, columns = map(int, entries.pop(f"{name}.shape").values())
    if family == codes.PLUGIN_FAMILY:
        encoding = entries.pop(f"{name}.encoding").values().tobytes().decode()
        prefix = f"{name}.parts."
        extras = [key for key in entries if key.startswith(prefix)]
        parts = {"weight": weight} | {key.removeprefix(prefix): entries.pop(key) for key in extras}
    else:
        code = entries.pop(f"{name}.dtype").values().item()
        encoding, parts = _GGML_NAMES.get(code, f"GGML type {code}"), {"weight": weight}
    types = {part: entry.numpy_dtype for part, entry in parts.items()}
    if any(entry.size % rows or not entry.size for entry in parts.values()):
        raise ValueError(f"its bytes do not make {rows} rows")

    def read(start: int, stop: int) -> Parts:
        return {key: each.rows(rows, start, stop).view(types[key]) for key, each in parts.items()}

    return Tensor((rows, columns), encoding, read)
