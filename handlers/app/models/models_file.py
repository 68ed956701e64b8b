"""Reads the YAML file of `--models`, which gives each model a name and its own options."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from quickthaw import QuickthawError, config, defaults
from quickthaw.config import LoadConfig

from .catalog import Entry

Fields = dict[str, Any]

_LARGEST = 4 << 20
_PATHS = ("model", "lora", "draft", *filter(defaults.OVERRIDES.get, defaults.OVERRIDES))
_NUMBERS = ("context", "threads")
_LISTS = ("callers", "use")
_MODEL_KEYS = (
    *("model", "callers", "quant", "revision", "pin", "backend", "devices", "kernels", "kv_type"),
    *("draft", "use", *_NUMBERS, *defaults.OVERRIDES),
)
_ADAPTER_KEYS = ("lora", "base", "callers")


def read_entries(name: str, options: Mapping[str, Any], shared: LoadConfig) -> list[Entry]:
    """Returns the file's entries in its order. `options` are the defaults of each model's own."""
    listed, entries = _read_fields(name), dict[str, Entry]()
    for own, fields in sorted(listed.items(), key=lambda each: "lora" in each[1]):
        with _naming_the_place(f"{own!r} in {name}"):
            if "lora" in fields:
                entries[own] = _adapter(own, fields, entries)
            else:
                entries[own] = _model(own, fields, options, shared)
    return [entries[own] for own in listed]


def _read_fields(name: str) -> dict[str, Fields]:
    """Returns each entry's checked fields by its name, with paths made absolute."""
    path, listed = Path(name).expanduser().absolute(), {}
    with _naming_the_place(f"the models file {name}"):
        nodes = _mapping(_compose(path), "write a line such as `chat: MODEL` for each model")
        if isinstance(nodes.get("models"), yaml.CollectionNode):
            raise QuickthawError("it needs no `models:`; put each name at the top of the file")
    for own, node in nodes.items():
        with _naming_the_place(f"{own!r} in {name}"):
            listed[own] = _fields(node, path.parent)
    return listed


def _compose(path: Path) -> yaml.Node | None:
    """Parses a file into nodes, in which `1.10` and `no` stay text, and no key is lost."""
    try:
        with path.open("rb") as file:
            if len(content := file.read(_LARGEST + 1)) > _LARGEST:
                raise QuickthawError(f"it has over {_LARGEST >> 20} MB; use --models store")
        node: yaml.Node | None = yaml.compose(content, yaml.BaseLoader)
        return node
    except OSError as error:
        raise QuickthawError(f"{error.strerror}; name a YAML file, or give `store`") from None
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise QuickthawError(f"it is not YAML in UTF-8 ({cause}); correct it") from None


def _fields(node: yaml.Node, folder: Path) -> Fields:
    is_short = isinstance(node, yaml.ScalarNode)
    nodes = {"model": node} if is_short else _mapping(node, "give it a model, or keys with values")
    is_adapter = bool(nodes.keys() & {"lora", "base"})
    known, needed = (_ADAPTER_KEYS, ("lora", "base")) if is_adapter else (_MODEL_KEYS, ("model",))
    fields: Fields = {}
    for typed, value in nodes.items():
        if (key := typed.replace("-", "_")) not in known:
            raise QuickthawError(f"{typed!r:.40} is unknown here; use {', '.join(known)}")
        if key in fields:
            raise QuickthawError(f"it has {key} twice; remove one")
        fields[key] = _value(key, value, folder)
    if missing := [key for key in needed if key not in fields]:
        raise QuickthawError(f"it has no {missing[0]}; give one")
    return fields


def _value(key: str, node: yaml.Node, folder: Path) -> Any:
    if key in _LISTS:
        if not (items := node.value if isinstance(node, yaml.SequenceNode) else [node]):
            raise QuickthawError(f"{key} is empty; fill it, or leave it out")
        return [word.strip() for each in items for word in _text(key, each).split(",")]
    text = _text(key, node)
    if key in _NUMBERS:
        if not (text.isascii() and text.isdecimal() and len(text) < 10):
            raise QuickthawError(f"{key} is {text!r:.40}; give a whole number")
        return int(text)
    is_beside = key in _PATHS and (text.startswith(".") or os.path.lexists(folder / text))
    return os.path.normpath(folder / text) if is_beside else text


def _mapping(node: yaml.Node | None, remedy: str) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode) or not node.value:
        raise QuickthawError(f"it has no `key: value` entries; {remedy}")
    found: dict[str, yaml.Node] = {}
    for key, value in node.value:
        if (name := _text("a key", key)) in found:
            raise QuickthawError(f"it has {name!r:.80} twice; remove one")
        found[name] = value
    return found


def _text(subject: str, node: yaml.Node) -> str:
    is_null = isinstance(node, yaml.ScalarNode) and not node.style and node.value in ("~", "null")
    if not isinstance(node, yaml.ScalarNode) or is_null or not node.value.strip():
        raise QuickthawError(
            f"{subject} on line {node.start_mark.line + 1} is empty or is not text; correct it"
        )
    return str(node.value).strip()


def _model(name: str, fields: Fields, options: Mapping[str, Any], shared: LoadConfig) -> Entry:
    use = {**(options.get("use") or {}), **config.parse_use(",".join(fields.get("use", ())))}
    if "size" in fields:  # which takes the place of a --quant for all the models
        options = {**options, "quant": None}
    own = LoadConfig.read(**{**options, **fields, "use": use})
    own = dataclasses.replace(own, store=shared.store)  # so that they share its connections
    if "context" not in fields:
        own = dataclasses.replace(own, context=shared.context)
    callers = frozenset(fields["callers"]) if "callers" in fields else None
    return Entry(name, fields["model"], own, callers=callers, fields=fields)


def _adapter(name: str, fields: Fields, entries: Mapping[str, Entry]) -> Entry:
    if not (base := entries.get(fields["base"])) or base.base:
        raise QuickthawError(f"its base {fields['base']!r:.80} is no model of this file; name one")
    callers = frozenset(fields["callers"]) if "callers" in fields else base.callers
    return Entry(name, fields["lora"], base.config, base, callers, fields=fields)


@contextmanager
def _naming_the_place(place: str) -> Iterator[None]:
    try:
        yield
    except QuickthawError as error:
        raise QuickthawError(f"{place}: {error}") from None
