"""Defines the flags of the load options, which a `Command` asks for in its `load_options`."""

import os
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Collection
from typing import Any

from quickthaw import QuickthawError, Setting, config, defaults

MODEL = Setting("MODEL", "")

_TEXT_FILES = (".txt", ".json", ".jsonl", ".ndjson", ".md", ".raw")
_MODEL_FILES = (".safetensors", ".uqff")


def calibration_file_fault(typed: str, may_be_positional: bool) -> str | None:
    """Says what is wrong with the FILE of --calibrate, which may be a MODEL or a PROMPT.

    A file need not exist, since a deployment only looks its name up in the store.
    """
    from quickthaw.plugins.build.calibration_options import is_switch

    if is_switch(typed):
        return None
    path = os.path.expanduser(typed)  # noqa: PTH111 (Path's methods raise on a long prompt)
    own_text = "to calibrate on the model's own text, put --calibrate last, or write --calibrate=on"
    fault = f"{typed!r:.80} is no file of text or chats"
    if path.lower().endswith(".gguf"):
        imatrix = f"{fault}; give llama.cpp's importance matrix as --imatrix"
        return f"{imatrix}; {own_text}" if may_be_positional else imatrix
    if not may_be_positional:
        return None
    if os.path.lexists(f"{path}/.") or path.lower().endswith(_MODEL_FILES):
        return f"{fault}; {own_text}"
    if path.startswith("/") or os.path.lexists(path) or path.lower().endswith(_TEXT_FILES):
        return None
    return f"{fault}; {own_text}; for a file that is no longer here, write --calibrate=FILE"


# The keywords of `add_argument` for each field of `LoadConfig`, with `overrides` spelled out.
LOAD_FLAGS: dict[str, dict[str, Any]] = {
    "quant": {"help": "such as q4_0, Q4_K_M, q8_0 (the default) or none (QUICKTHAW_QUANT)"},
    "store": {"help": "a folder, or an s3:// or gs:// URL (QUICKTHAW_STORE)"},
    "revision": {"help": "a branch, tag or commit on the Hub"},
    "token": {"help": "for the Hub (HF_TOKEN)"},
    "backend": {"help": "auto, cpu, triton or torch (QUICKTHAW_BACKEND)"},
    "devices": {"help": "such as 0-8=cpu,8-32=cuda:0 (QUICKTHAW_DEVICES)"},
    "kernels": {"metavar": "DIGEST", "help": "that `build --gpu` printed (QUICKTHAW_KERNELS)"},
    "threads": {"type": int, "metavar": "N", "help": "default: every available core"},
    "context": {"type": int, "metavar": "N", "help": "default: what fits (QUICKTHAW_CONTEXT)"},
    "kv_type": {
        "metavar": "TYPE",
        "help": "the KV cache's: auto, float16 or int8 (QUICKTHAW_KV_TYPE)",
    },
    "draft": {
        "metavar": "MODEL",
        "help": "for speculative decoding: a small model with the same tokenizer, or `mtp` for "
        "the checkpoint's own multi-token prediction head (QUICKTHAW_DRAFT)",
    },
    "use": {"action": "append", "metavar": "KIND=NAME", "help": "a plugin's part (QUICKTHAW_USE)"},
    "pin": {"metavar": "DIGEST", "help": "run only this manifest (QUICKTHAW_PIN)"},
    "build": {
        "action": BooleanOptionalAction,
        "help": "build what is missing or damaged; on by default (QUICKTHAW_BUILD)",
    },
    "adapter": {"metavar": "DIR_OR_HUB_ID", "help": "a PEFT LoRA to merge (QUICKTHAW_ADAPTER)"},
    "tokenizer": {
        "metavar": "DIR_OR_HUB_ID",
        "help": "take the tokenizer, template and stop ids from here (QUICKTHAW_TOKENIZER)",
    },
    "chat_template": {
        "metavar": "FILE",
        "help": "a Jinja template to use instead (QUICKTHAW_CHAT_TEMPLATE)",
    },
    "topology": {
        "metavar": "FILE",
        "help": "YAML that gives some layers other types (QUICKTHAW_TOPOLOGY)",
    },
    "calibrate": {
        "nargs": "?",
        "const": defaults.OWN_TEXT[1],
        "metavar": "FILE",
        "help": "quantize with less error, on the model's own text or on this text or these "
        "chats (QUICKTHAW_CALIBRATE)",
    },
    "imatrix": {
        "metavar": "FILE",
        "help": "quantize with llama.cpp's importance matrix (QUICKTHAW_IMATRIX)",
    },
    "size": {
        "help": "such as 800MB: calibrate, and choose the best types that fit (QUICKTHAW_SIZE)",
    },
    "prefix": {
        "metavar": "FILE",
        "help": "JSON of messages and tools, whose KV cache is stored (QUICKTHAW_PREFIX)",
    },
}
ALL_OPTIONS = ("model", *LOAD_FLAGS)
OPTIONS_WITHOUT_DRAFT = tuple(name for name in ALL_OPTIONS if name != "draft")


def add_load_flags(parser: ArgumentParser, names: Collection[str]) -> None:
    """Adds a flag for each of the named options. "model" adds the positional MODEL."""
    if unknown := [name for name in names if name not in ALL_OPTIONS]:
        raise QuickthawError(
            f"`{parser.prog}` has {unknown[0]!r} in its load_options, which is no option of "
            f"quickthaw.load; use {', '.join(ALL_OPTIONS)}"
        )
    if "model" in names:
        kinds = "a Hub id, a path, an s3:// URL, ollama:NAME or an artifact's key"
        parser.add_argument("model", metavar="MODEL", nargs="?", help=f"{kinds} (QUICKTHAW_MODEL)")
    overrides = parser.add_argument_group("build options (part of the model's name in the store)")
    for name, keywords in LOAD_FLAGS.items():
        if name in names:
            group = overrides if name in defaults.OVERRIDES else parser
            group.add_argument(f"--{name.replace('_', '-')}", **keywords)


def load_options(arguments: Namespace, names: Collection[str] = ALL_OPTIONS) -> dict[str, Any]:
    """Returns the values of the named options' flags, as keywords for `quickthaw.load`."""
    options = {name: getattr(arguments, name) for name in LOAD_FLAGS if name in names}
    if "use" in options:
        options["use"] = config.parse_use(",".join(options["use"] or ()))
    return options
