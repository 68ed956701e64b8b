"""From a model's name to a running model, by the shortest road: image, store, or build."""

import os
from contextlib import suppress
from dataclasses import dataclass

from . import budget, defaults, registry, settings, weights
from .artifact import image, records, refs
from .artifact.image import Image
from .artifact.manifest import Manifest, is_key
from .artifact.origin import Origin
from .engine.prompt import Prompter
from .engine.scheduler import Scheduler
from .errors import NotFound, QuickthawError
from .model import Cache, Model
from .step import PAGE_TOKENS, Backend
from .store import Store


def load(
    model: str | os.PathLike[str],
    *,
    quant: str | None = None,
    store: str | os.PathLike[str] | None = None,
    backend: str | None = None,
    threads: int | None = None,
    context: int | None = None,
    revision: str | None = None,
    token: str | None = None,
) -> Model:
    """Restore a model from the store, building it first if the store lacks it.

    `model` is a Hub id, a folder, a file or an artifact's key. `quant`, `store` and `backend`
    default to `QUICKTHAW_QUANT`, `QUICKTHAW_STORE` and `QUICKTHAW_BACKEND`. `revision` and
    `token` are for the Hub.
    """
    name, quant = os.fspath(model), settings.quant(quant)
    finder = _Finder(
        settings.store(store), settings.backend(backend), settings.threads(threads), context
    )
    if is_key(name):
        found, cache = finder.restore(Manifest.read(finder.store, name))
    else:
        found, cache = finder.find_or_build(Origin.parse(name, revision, token), quant)

    graph, context, pages = budget.fit(
        found.documents, found.tensors, found.weights.size, finder.backend, context
    )
    found.page_in()
    runner = finder.backend.start(graph, found.tensors, pages, finder.threads)
    policy = registry.page_policies[defaults.PAGE_POLICY](pages, PAGE_TOKENS)
    return Model(
        Scheduler(runner, policy),
        Prompter(found.documents),
        vocabulary=graph.vocabulary,
        context=context,
        artifact=found.artifact,
        cache=cache,
    )


@dataclass(frozen=True)
class _Finder:
    """Checks that the model will fit before it fetches any weights."""

    store: Store
    backend: Backend
    threads: int
    context: int | None

    def find_or_build(self, origin: Origin, quant: str | None) -> tuple[Image, Cache]:
        if not origin.source.is_at_hand(origin.name):
            ref = refs.read(self.store, refs.Name(origin.name, origin.revision, quant))
            if ref and (found := self._follow(ref)):
                return found

        from .artifact.build import Build

        build = Build(origin, quant)
        if manifest := build.find(self.store):
            with suppress(QuickthawError):  # the store may be read-only
                build.write_refs(self.store, manifest)
            return self.restore(manifest)
        size = build.expected_size(weights.describe(build.documents)[1])
        budget.fit(build.documents, (), size, self.backend, self.context)
        return self.restore(build.publish(self.store, self.threads))[0], "miss"

    def restore(self, manifest: Manifest) -> tuple[Image, Cache]:
        if found := image.find(manifest.digest, self.backend):
            return found, "local"

        from .artifact import restore

        documents = restore.fetch_documents(self.store, manifest)
        size = image.expected_size(manifest, self.backend)
        budget.fit(documents, manifest.tensors, size, self.backend, self.context)
        slabs = restore.fetch_packed(self.store, manifest, self.backend, self.threads)
        return image.write(manifest, self.backend, documents, slabs), "store"

    def _follow(self, ref: refs.Ref) -> tuple[Image, Cache] | None:
        if found := image.find(ref.manifest, self.backend):
            return found, "local"
        try:
            manifest = Manifest.read(self.store, ref.artifact)
        except NotFound:
            return None  # the artifact was deleted, so this is a miss
        if manifest.digest != ref.manifest:
            raise records.Damaged(
                f"the artifact {ref.artifact} in {self.store.url} is not the one that was "
                f"published for {ref.name.model}; {records.REBUILD}"
            )
        return self.restore(manifest)
