"""From a model's name to a running model, by the shortest road: image, store, or build."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from . import defaults, machine, nodes, registry, weights
from .artifact import image, refs
from .artifact.image import Image
from .artifact.manifest import Manifest
from .artifact.origin import Origin
from .artifact.recipe import canonical_quant
from .engine.prompt import Prompter
from .engine.scheduler import Scheduler
from .errors import InvalidRequest, NotFound, QuickthawError
from .graph import Graph
from .model import Cache, Model
from .step import PAGE_TOKENS, Backend
from .store import Store, open_store

_LEAST_CONTEXT = 256
_MOST_THREADS = 1024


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
    if context is not None and context < 1:
        raise InvalidRequest(f"the context must be at least 1 token, not {context}")
    quant = quant_setting(quant)
    loader = _Loader(store_setting(store), _backend(backend), thread_setting(threads), context)
    name = os.fspath(model)
    if is_artifact_key(name):
        found, cache = loader.restore(read_artifact(loader.store, name))
    else:
        found, cache = loader.find_or_build(Origin.parse(name, revision, token), quant)

    graph, context = loader.fit(found.documents, found.tensors, found.weights.size)
    found.page_in()
    pages = -(-context // PAGE_TOKENS)
    runner = loader.backend.start(graph, found.tensors, pages, loader.threads)
    policy = registry.page_policies[defaults.PAGE_POLICY](pages, PAGE_TOKENS)
    prompter = Prompter(found.documents)
    return Model(
        Scheduler(runner, policy),
        prompter,
        vocabulary=graph.vocabulary,
        context=context,
        artifact=found.artifact,
        cache=cache,
    )


def quant_setting(quant: str | None) -> str | None:
    return canonical_quant(quant or os.environ.get("QUICKTHAW_QUANT"))


def store_setting(store: str | os.PathLike[str] | None) -> Store:
    return open_store(os.fspath(store) if store else os.environ.get("QUICKTHAW_STORE"))


def thread_setting(threads: int | None) -> int:
    if threads is not None and not 1 <= threads <= _MOST_THREADS:
        raise InvalidRequest(f"threads must be from 1 to {_MOST_THREADS}, not {threads}")
    return threads or machine.cores()


def is_artifact_key(name: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{32}", name))


def read_artifact(store: Store, key: str) -> Manifest:
    try:
        return Manifest.read(store, key)
    except NotFound:
        raise QuickthawError(
            f"{store.url} has no artifact {key}; `quickthaw ls` lists those that it has"
        ) from None


def _backend(name: str | None) -> Backend:
    name = (name or os.environ.get("QUICKTHAW_BACKEND") or "auto").lower()
    if name == "auto":
        suitable = (each for each in defaults.BACKENDS if registry.backends[each].suits_machine())
        name = next(suitable, defaults.PLAIN_BACKEND)
    if obstacle := registry.backends[name].obstacle():
        raise QuickthawError(f"the {name} back end cannot run: {obstacle}")
    return registry.backends[name]


@dataclass(frozen=True)
class _Loader:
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
            return self.restore(manifest)
        _, graph = weights.describe(build.documents)
        self.fit(build.documents, (), build.expected_size(graph))
        return self.restore(build.publish(self.store, self.threads))[0], "miss"

    def restore(self, manifest: Manifest) -> tuple[Image, Cache]:
        if found := image.find(manifest.digest, self.backend):
            return found, "local"

        from .artifact import restore

        documents = restore.fetch_documents(self.store, manifest)
        self.fit(documents, manifest.tensors, image.expected_size(manifest, self.backend))
        slabs = restore.fetch_packed(self.store, manifest, self.backend, self.threads)
        return image.write(manifest, self.backend, documents, slabs), "store"

    def fit(
        self, documents: Mapping[str, str], tensors: Collection[str], weight_bytes: int
    ) -> tuple[Graph, int]:
        """The graph and its context, or a refusal if memory cannot hold them."""
        architecture, graph = weights.describe(documents, tensors)
        longest = architecture.context_length
        if self.context and self.context > longest:
            raise InvalidRequest(
                f"the model's context is {longest} tokens, not {self.context}; lower --context"
            )
        limit, overhead = self.backend.memory(), self.backend.overhead
        token_bytes = sum(2 * c.width * self.backend.kv_item_bytes for c in nodes.caches(graph))
        least = self.context or min(longest, _LEAST_CONTEXT)
        if (needed := weight_bytes + overhead + least * token_bytes) > limit.size:
            raise QuickthawError(
                f"the model needs {_mb(needed)} of memory ({_mb(weight_bytes)} of weights, "
                f"{_mb(least * token_bytes)} for {least} tokens of context, {_mb(overhead)} to "
                f"run), but {limit.owner} has {_mb(limit.size)}; give it more memory, or choose "
                "a smaller --quant or --context"
            )
        affordable = (limit.size - weight_bytes - overhead) // max(1, token_bytes)
        return graph, self.context or min(longest, affordable)

    def _follow(self, ref: refs.Ref) -> tuple[Image, Cache] | None:
        if found := image.find(ref.manifest, self.backend):
            return found, "local"
        try:
            manifest = Manifest.read(self.store, ref.artifact)
        except NotFound:
            return None  # the artifact was deleted, so this is a miss
        if manifest.digest != ref.manifest:
            raise QuickthawError(
                f"the artifact {ref.artifact} in {self.store.url} is not the one that was "
                f"published for {ref.name.model}; replace it with `quickthaw build MODEL --force`"
            )
        return self.restore(manifest)


def _mb(size: int) -> str:
    return f"{size / 2**20:,.0f} MB"  # as Lambda and container runtimes count them
