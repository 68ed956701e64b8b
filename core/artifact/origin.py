"""From a model's name to its source and its checkpoint."""

import os
from dataclasses import dataclass, field
from typing import Self

from .. import defaults, registry
from ..checkpoint import Checkpoint, Snapshot, Source
from ..errors import QuickthawError


@dataclass(frozen=True)
class Origin:
    source: Source
    name: str
    revision: str | None
    token: str | None = field(repr=False)

    @classmethod
    def parse(cls, model: str, revision: str | None = None, token: str | None = None) -> Self:
        if not model.strip():
            raise QuickthawError("no model was named; give a Hub id or a folder")
        scheme, _, rest = model.partition(":")
        if not rest or scheme not in registry.sources.names():
            is_path = model.startswith(("/", ".", "~")) or os.path.lexists(model)
            scheme = defaults.LOCAL_SOURCE if is_path else defaults.REMOTE_SOURCE
        source = registry.sources[scheme]
        return cls(source, source.canonical(model), revision, token)

    def open(self) -> tuple[Snapshot, Checkpoint]:
        snapshot = self.source.open(self.name, self.revision, self.token)
        for name in registry.formats.names():
            if checkpoint := registry.formats[name].open(snapshot):
                return snapshot, checkpoint
        raise QuickthawError(
            f"{self.name} holds no weights in a known format "
            f"({', '.join(registry.formats.names())}); check the name, or convert the model"
        )
