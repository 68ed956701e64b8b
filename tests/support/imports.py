"""Reads which of quickthaw's modules import which, including inside functions and for types."""

import ast
from functools import cache
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import quickthaw

ROOT = Path(__file__).parents[2]
FOLDERS = ("handlers", "infra", "kernels", "plugins")

# Each may import only from its own group and the groups before it.
CORE_LAYERS = [
    "errors defaults machine timeline",
    "hooks",
    "discovery",
    "graph",
    "contracts",
    "ops registry lifecycle",
    "artifact",
    "config",
    "engine",
    "restore",
    "model",
    "loading",
]
# The plugins that may use the core's private modules.
PRIVATE_USERS = tuple(
    f"quickthaw.plugins.{name}"
    for name in (
        *("architectures.with_head", "build", "lora", "prefixes"),
        *("decoding.encoder", "decoding.encoder_batching", "decoding.state_caching"),
        *("decoding.draft_model", "decoding.draft_runner", "decoding.speculator"),
        *("decoding.draft_checks", "decoding.draft_loader"),
        *("decoding.mtp_building", "decoding.mtp_runner"),
        *("stores.baked", "stores.on_demand", "stores.weight_cache"),
    )
)
# An adapter and an MTP head are published as a model is.
BUILD_USERS = ("quickthaw.plugins.lora", "quickthaw.plugins.decoding.mtp_building")
HANDLER_LAYERS = ["addresses bridge process", "app", "jobs", "api"]  # and then all the others


@cache
def modules():
    """Returns each module's file, by its name."""
    found = {}
    for folder in ("core", *FOLDERS):
        # A stub stands for a compiled module.
        for path in (*(ROOT / folder).rglob("*.py"), *(ROOT / folder).rglob("*.pyi")):
            parts = path.relative_to(ROOT).with_suffix("").parts
            parts = [each for each in parts[folder == "core" :] if each != "__init__"]
            found[".".join(["quickthaw", *parts])] = path
    return found


@cache
def imports():
    """Returns (importer, imported module, name) for each import from within quickthaw."""
    found = []
    for module, path in modules().items():
        package = module if path.name == "__init__.py" else module.rpartition(".")[0]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found += [(module, alias.name, "") for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package)
                for alias in node.names:
                    is_module = f"{base}.{alias.name}" in modules()
                    target = f"{base}.{alias.name}" if is_module else base
                    found.append((module, target, "" if is_module else alias.name))
    return [each for each in found if each[1].partition(".")[0] == "quickthaw"]


def cycle(edges):
    """Returns the modules of one import cycle, or nothing."""
    sorter = TopologicalSorter()
    for importer, imported, _ in edges:
        sorter.add(importer, imported)
    try:
        sorter.prepare()
    except CycleError as error:
        return error.args[1]
    return []


def is_allowed(importer, imported, name):
    own, other = ([*each.split("."), "", ""][1:3] for each in (importer, imported))
    is_public = name in quickthaw.__all__ if not other[0] else other[0] == "ops"
    if own[0] not in FOLDERS:
        is_lower = other[0] and _rank(CORE_LAYERS, other[0]) <= _rank(CORE_LAYERS, own[0])
        return other[0] not in FOLDERS and (not own[0] or bool(is_lower))
    if own[0] == "plugins":
        is_private = importer.startswith(PRIVATE_USERS) and other[0] not in FOLDERS
        builds = importer.startswith(BUILD_USERS) and other == ["plugins", "build"]
        return is_public or own == other or is_private or builds
    if own[0] == other[0] == "handlers":
        return _rank(HANDLER_LAYERS, other[1]) <= _rank(HANDLER_LAYERS, own[1])
    if own[0] == "handlers" and other == ["plugins", "build"]:
        return own[1] in ("cli", "sdk")
    if own == ["handlers", "cli"] and other == ["plugins", "triggers"]:  # to check templates
        return True
    usable = (own[0], "infra") if own[0] == "handlers" else (own[0],)
    return other[0] in usable or other[0] not in FOLDERS


def _rank(layers, name):
    return next((index for index, each in enumerate(layers) if name in each.split()), len(layers))
