"""Loads a model by its name. The download starts first, and slow imports run beside it.

So this module, and all that it imports at the top, must not import numpy or anything as heavy.
"""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cache
from threading import Event, Thread
from typing import TYPE_CHECKING, Any, cast

from . import defaults, lifecycle, machine, registry, timeline
from .artifact import records
from .artifact.finder import BuildOptions, Finder, NameFinder, Permit
from .artifact.manifest import Manifest, is_digest, is_key
from .artifact.origin import Origin
from .config import LoadConfig, Use
from .contracts.contexts import RestoreContext
from .contracts.settings import Setting
from .errors import InvalidRequest
from .restore.download import Download
from .restore.weight_cache import LocalDisk, WeightFile

if TYPE_CHECKING:
    from .model import LoraLoader, Model

Location = str | os.PathLike[str]

_LEAST_OVERHEAD = 100 << 20  # bytes that any backend needs; the exact figure needs numpy


def load(
    model: Location,
    *,
    quant: str | None = None,
    store: Location | None = None,
    backend: str | None = None,
    devices: str | None = None,
    kernels: str | None = None,
    threads: int | None = None,
    context: int | None = None,
    kv_type: str | None = None,
    draft: Location | None = None,
    revision: str | None = None,
    token: str | None = None,
    pin: str | None = None,
    build: bool | None = None,
    adapter: Location | None = None,
    tokenizer: Location | None = None,
    chat_template: Location | None = None,
    topology: Location | None = None,
    calibrate: Location | bool | None = None,
    imatrix: Location | None = None,
    size: str | int | None = None,
    prefix: Location | None = None,
    use: Use | None = None,
    wait: bool = True,
) -> Model:
    """Restores a model from the store, building it first if the store lacks it.

    `model` is a Hub id, a folder, a file or an artifact's key. `revision` and `token` are for the
    Hub. With `pin`, a manifest's digest, only that artifact runs. `adapter` and `tokenizer` are
    folders or Hub ids, and `chat_template` and `topology` are files; all four go into the artifact.
    `calibrate` (True, or a file of text or chats) and `imatrix` (llama.cpp's file) lower the error
    of `quant`. `size`, such as "800MB", calibrates and chooses the types in place of `quant`.
    `prefix` is a JSON file of messages and tools, whose KV cache goes into the artifact too.
    On a GPU, `devices` places the layers, and `kernels` pins compiled ones by their digest.
    With `kv_type="int8"`, a context takes about half the memory.
    `draft` names a small model for speculative decoding, which loads after the first token.
    `use` names plugins' parts for the engine, as in `{"sampler": "mine"}`.
    All but `threads`, `revision` and `token` default to their `QUICKTHAW_` variables.

    With `wait=False` this returns while the weights arrive, and the first prompt runs behind them.
    """
    config = LoadConfig.read(**locals())
    loader = Loader(os.fspath(model), config)
    loaded = loader.start(loader.finder.find())
    if wait:
        loaded.wait()
        if loaded.cache == "local":  # a function's first start is also the last on its disk
            cast(Any, loaded.tokenizer).save_index()
    return loaded


class Loader:
    """Does `load` in its two steps: `finder` finds a manifest, and `start` restores it."""

    def __init__(self, model: str, config: LoadConfig, permit: Permit = lambda _: None) -> None:
        self.disk: LocalDisk = registry.engine_parts[defaults.LOCAL_DISK](config.store)
        self.name, self.config, self.store = model, config, self.disk.store
        self.has_begun = Event()  # set once any first reads of weights have left
        self.backend = cache(config.set_up_backend)
        self.finder: Finder = self.disk.finder(self._finder(model, permit))

    def _finder(self, model: str, permit: Permit) -> Finder:
        config, store = self.config, self.config.store
        if digest := config.pin:
            find = registry.builders[defaults.PIN_FINDER]
            return Finder(digest, cache(lambda: find(store, digest, record=config.build)))
        if is_digest(model):
            raise InvalidRequest(f"{model} is a manifest's digest; give it as the pin")
        if is_key(model):
            if given := config.given_overrides:
                raise InvalidRequest(
                    f"a key's artifact is already built, and takes no {given[0]}; name its model"
                )
            return Finder(model, cache(lambda: Manifest.read(store, model)))

        def permit_here(lease: object) -> None:
            self.backend()  # a failure here is this machine's, and must not count as the build's
            permit(lease)

        memory = machine.memory().size >> 27  # roughly, since machines of one type differ
        facts = [config.backend, repr(config.context), memory, bool(config.token), config.devices]
        circumstances = records.digest(*facts, Setting("GENERATION_CONFIG", "").get())
        options = BuildOptions(config.threads, self.check_size, circumstances, permit_here)
        origin = Origin.parse(model, config.revision, config.token, config.overrides)
        return NameFinder(store, origin, config.quant, options if config.build else None)

    def lora(self, source: str, permit: Permit = lambda _: None) -> LoraLoader:
        """Returns the loader of one adapter of this model, from a source or an artifact's key."""
        return cast("LoraLoader", registry.engine_parts[defaults.LORA_LOADER](self, source, permit))

    def start(self, manifest: Manifest) -> Model:
        """Returns the model while its weights still arrive."""
        manifest.check_plugins()
        context = RestoreContext(self.name, manifest.key, manifest.size, time.time())
        download = Download(self.store, manifest, self.finder.repair)
        file = self.disk.weight_file(manifest)
        try:
            may_fit = manifest.size + _LEAST_OVERHEAD < machine.memory().size
            if may_fit and file.prepare():
                download.start()
            self.has_begun.set()
            with ExitStack() as hooks:
                hooks.enter_context(lifecycle.around("restore", context))
                model = self._assemble(manifest, download, file)
                context.cache = model.cache
                if lifecycle.find_hook("around_restore"):
                    Thread(target=_leave, args=(hooks.pop_all(), model), daemon=True).start()
            return model
        except BaseException:
            download.close()
            file.discard()
            raise

    def _assemble(self, manifest: Manifest, download: Download, file: WeightFile) -> Model:
        with timeline.span("import"):
            from .engine.tracing import main_task
            from .model import Model
            from .restore.assembly import assemble

            backend = self.backend()
        runtime, wait, origin = assemble(manifest, download, file, backend, self.config)
        if self.config.draft:
            runtime.scheduler.speculator.use_draft_model(runtime, wait, self)
        origin = "miss" if self.finder.has_built else origin
        model = Model(runtime, manifest.digest, origin, wait, self.lora)
        with timeline.span("tokenizer and template"):
            model.task(main_task(runtime.architecture))
        return model

    def check_size(self, documents: Mapping[str, str], sizes: Mapping[str, int] | int) -> None:
        from .restore import budget

        names = () if isinstance(sizes, int) else sizes
        budget.fit(documents, names, sizes, self.backend(), self.config.context)


def _leave(hooks: ExitStack, model: Model) -> None:
    with suppress(Exception), hooks:  # whoever uses the model hears of a failure too
        model.wait()
