"""Bakes the models of `quickthaw package --bake` into a folder."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from quickthaw import InvalidRequest, Setting, registry
from quickthaw.artifact.manifest import is_key
from quickthaw.artifact.origin import Origin
from quickthaw.artifact.refs import Name
from quickthaw.errors import writing_to
from quickthaw.loading import Loader

from ..app.models.catalog import Entry
from ..app.models.deployment import DRAFT_LOADER

_WRITER, _DRAFT_CHECK = "baked", "draft-check"


def check(entries: Sequence[Entry]) -> None:
    """Refuses what cannot be baked, before any work."""
    if not entries:
        raise InvalidRequest(
            "--models store serves whatever is promoted later, so it cannot be baked; "
            "name the models, or leave out --bake"
        )
    if Setting("BAKED", "").get():
        raise InvalidRequest("QUICKTHAW_BAKED hides the store's models from --bake; unset it")


def bake(entries: Sequence[Entry], folder: Path) -> None:
    """Writes each model, draft and adapter into a new folder, and builds any that is missing."""
    writer = registry.builders[_WRITER](folder)
    unpinned = {_subject(each) for each in entries if not each.base and not each.config.pin}
    with writing_to(folder.parent, "choose another --out"):
        for entry in entries:
            model = entry.base or entry
            loader = Loader(model.source, model.config)
            finder = loader.lora(entry.source).finder if entry.base else loader.finder
            subjects = [finder.subject]
            # QUICKTHAW_PIN chooses what to bake, and the function then asks for it by its name.
            if not entry.base and entry.config.pin and _subject(entry) not in unpinned:
                subjects.append(_subject(entry))
            manifest = finder.find()
            writer.add(_description(entry), subjects, loader.store, manifest, finder.repair)
            if model.config.draft and not entry.base:
                draft = registry.engine_parts[DRAFT_LOADER](model.source, model.config)
                name, finder, own = model.config.draft, draft.finder, draft.finder.find()
                writer.add(f"the draft {name}", [finder.subject], draft.store, own, finder.repair)
                registry.builders[_DRAFT_CHECK](draft.store, manifest, name, own)
        writer.finish()


def _description(entry: Entry) -> str:
    """Returns the name and the build options that a function must ask for, for messages."""
    if entry.base:
        return f"the adapter {entry.source}"
    if is_key(entry.source):
        return entry.source
    config = entry.config
    origin = Origin.parse(entry.source, config.revision, config.token, config.overrides)
    name = Name.of(origin, config.quant)
    return str(name) if name.flags else f"{name} with no --quant or other build option"


def _subject(entry: Entry) -> str:
    """Returns what a function looks a model up by, if it has no pin."""
    return Loader(entry.source, dataclasses.replace(entry.config, pin=None)).finder.subject
