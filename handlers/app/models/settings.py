"""Makes the catalog that a command's flags, or else the environment, ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from quickthaw import QuickthawError, Setting
from quickthaw.config import LoadConfig

from .catalog import Catalog, Entry, ListedCatalog

STORE = "store"  # the value of --models that serves all that is promoted in the store

_MODEL, _MODELS, _LORA = Setting("MODEL", ""), Setting("MODELS", ""), Setting("LORA", "")


class SharedContext(int):
    """A --context for several models, which `budget.fit` changes for one that cannot have it."""

    is_shared = True


def has_models() -> bool:
    """Says whether the environment names anything to serve."""
    return bool(_MODEL.get() or _MODELS.get())


def read_catalog(
    names: Sequence[str] = (),
    models: str | None = None,
    loras: Sequence[str] = (),
    options: Mapping[str, Any] = {},
) -> Catalog:
    """Takes MODEL arguments, `--models`, `--lora` and the keywords of `quickthaw.load`."""
    if not names and not models:
        names, models = [_MODEL.get()] if _MODEL.get() else [], _MODELS.get()
    loras = loras or [each for each in _LORA.get().split(",") if each.strip()]
    if names and models:
        raise QuickthawError(
            "both MODEL and --models are set (or QUICKTHAW_MODEL and QUICKTHAW_MODELS); "
            "leave one out"
        )
    if not names and not models:
        raise QuickthawError(
            "no model is named; give MODEL, or set QUICKTHAW_MODEL or QUICKTHAW_MODELS"
        )
    config = LoadConfig.read(**options)
    if len(names) != 1:
        _refuse_options_of_one_model(config, loras)
        config = replace(config, context=config.context and SharedContext(config.context))
    if models == STORE:
        from .store_catalog import StoreCatalog

        return StoreCatalog(config)
    if models:
        from .models_file import read_entries

        return ListedCatalog(read_entries(models, options, config))
    entries = [Entry(name, name, config) for name in names]
    return ListedCatalog([*entries, *(_adapter(each, entries[0]) for each in loras)])


def _refuse_options_of_one_model(config: LoadConfig, loras: Sequence[str]) -> None:
    """Refuses options that cannot mean the same for each model: a pin would make them all one."""
    own = {"pin": config.pin, "revision": config.revision, "lora": loras, "draft": config.draft}
    own |= config.overrides
    for name in filter(own.get, own):
        variable = "" if name == "revision" else f" (QUICKTHAW_{name.upper()})"
        raise QuickthawError(
            f"--{name.replace('_', '-')}{variable} is for one model; with several, give it to "
            "its model in a --models file"
        )


def _adapter(typed: str, base: Entry) -> Entry:
    name, _, source = map(str.strip, typed.partition("="))
    if not name or not source:
        raise QuickthawError(
            f"--lora {typed!r:.80} needs a name and a source; write NAME=DIR_OR_HUB_ID"
        )
    return Entry(name, source, base.config, base)
