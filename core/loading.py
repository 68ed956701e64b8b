"""From a model's name to a running model. Reads leave first, and all that is slow loads meanwhile.

So this module, and all that it imports at the top, must not import numpy or anything as heavy.
"""

from __future__ import annotations

import os
import time
from contextlib import ExitStack, suppress
from functools import cache, partial
from threading import Event, Thread
from typing import TYPE_CHECKING

from . import lifecycle, machine, settings, timeline
from .artifact import needs, records
from .artifact.manifest import Manifest, is_digest, is_key
from .artifact.origin import Origin
from .catalog import pins
from .catalog.finding import Builder, Finder, NameFinder, Permit
from .errors import InvalidRequest
from .kit import Choices, Kit
from .thaw import image_folder
from .thaw.download import Download

if TYPE_CHECKING:
    from .artifact.build import Build
    from .catalog.leases import Lease
    from .model import Model

Location = str | os.PathLike[str]

_LEAST_OVERHEAD = 100 << 20  # of any back end; the exact sum needs the imports and the config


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
    revision: str | None = None,
    token: str | None = None,
    pin: str | None = None,
    build: bool | None = None,
    adapter: Location | None = None,
    tokenizer: Location | None = None,
    chat_template: Location | None = None,
    topology: Location | None = None,
    use: Choices | None = None,
    wait: bool = True,
) -> Model:
    """Restore a model from the store, building it first if the store lacks it.

    `model` is a Hub id, a folder, a file or an artifact's key. `revision` and `token` are for the
    Hub. With `pin`, a manifest's digest, only that artifact runs. `adapter` and `tokenizer` are
    folders or Hub ids, and `chat_template` and `topology` are files; all four go into the artifact.
    On a GPU, `devices` places the layers, and `kernels` pins compiled ones by their digest.
    With `kv_type="int8"`, a context takes about half the memory.
    `use` names plugins' parts for the engine, as in `{"sampler": "mine"}`.
    All but `threads`, `revision` and `token` default to their `QUICKTHAW_` variables.

    With `wait=False` this returns while the weights arrive, and the first prompt runs behind them.
    """
    loader = Loader(
        os.fspath(model),
        quant=quant,
        store=store,
        backend=backend,
        devices=devices,
        kernels=kernels,
        threads=threads,
        context=context,
        kv_type=kv_type,
        revision=revision,
        token=token,
        pin=pin,
        build=build,
        adapter=adapter,
        tokenizer=tokenizer,
        chat_template=chat_template,
        topology=topology,
        use=use,
    )
    loaded = loader.start(loader.finder.find())
    if wait:
        loaded.wait()
    return loaded


class Loader:
    """`load` in its two steps: find a manifest, and start it."""

    def __init__(
        self,
        model: str,
        *,
        quant: str | None = None,
        store: Location | None = None,
        backend: str | None = None,
        devices: str | None = None,
        kernels: str | None = None,
        threads: int | None = None,
        context: int | None = None,
        kv_type: str | None = None,
        revision: str | None = None,
        token: str | None = None,
        pin: str | None = None,
        build: bool | None = None,
        use: Choices | None = None,
        permit: Permit = lambda _: None,
        **amendments: Location | None,
    ) -> None:
        quant, may_build = settings.quant(quant), settings.may_build(build)
        self._name, self.store = model, settings.store(store)
        self.has_begun = Event()  # any first reads of weights have left
        self._backend, self._kit = settings.backend_name(backend), Kit.of(use)
        self._threads, self._context = settings.threads(threads), settings.context(context)
        setup = settings.setup(self.store, devices, kernels, amendments)
        kv_type = settings.kv_type(kv_type)
        self._set_up = cache(partial(settings.backend, self._backend, setup, kv_type))
        if digest := settings.pin(pin):
            pinned = cache(lambda: pins.find(self.store, digest, record=may_build))
            self.finder = Finder(digest, pinned)
        elif is_digest(model):
            raise InvalidRequest(f"{model} is a manifest's digest; give it as the pin")
        elif is_key(model):
            for option in filter(amendments.get, amendments):
                raise InvalidRequest(
                    f"a key's artifact is already built, and takes no {option}; name its model"
                )
            self.finder = Finder(model, cache(lambda: Manifest.read(self.store, model)))
        else:
            memory = machine.memory().size >> 27  # roughly, since machines of one type differ
            facts = (self._backend, repr(self._context), memory, bool(token), setup.devices)

            def permit_here(lease: Lease | None) -> None:
                self._set_up()  # whose failure is this machine's, and must not count as the build's
                permit(lease)

            builder = Builder(self._threads, self.vet_build, records.digest(*facts), permit_here)
            origin = Origin.parse(model, revision, token, settings.amendments(amendments))
            self.finder = NameFinder(self.store, origin, quant, builder if may_build else None)

    def start(self, manifest: Manifest) -> Model:
        """Returns while the weights arrive."""
        needs.check(manifest)
        context = lifecycle.RestoreContext(self._name, manifest.key, manifest.size, time.time())
        download = Download(self.store, manifest, self.finder.mend)
        draft = image_folder.Draft(manifest.digest)
        try:
            may_fit = manifest.size + _LEAST_OVERHEAD < machine.memory().size
            if may_fit and not image_folder.has_any(manifest.digest) and draft.claim():
                download.start()
            self.has_begun.set()
            with ExitStack() as hooks:
                hooks.enter_context(lifecycle.around("restore", context))
                model = self._assemble(manifest, download, draft)
                context.cache = model.cache
                if lifecycle.listeners("restore", "around"):
                    Thread(target=_leave, args=(hooks.pop_all(), model), daemon=True).start()
            return model
        except BaseException:
            download.close()
            draft.discard()
            raise

    def _assemble(self, manifest: Manifest, download: Download, draft: image_folder.Draft) -> Model:
        with timeline.span("import"):
            from .thaw.assembly import assemble

            backend = self._set_up()
        return assemble(
            manifest,
            download,
            draft,
            backend,
            threads=self._threads,
            context=self._context,
            kit=self._kit,
            has_built=self.finder.has_built,
        )

    def vet(self, manifest: Manifest) -> None:
        """Refuses an artifact that this process could not run, without reading its weights."""
        needs.check(manifest)
        from . import budget
        from .thaw.image import Image

        backend = self._set_up()
        documents = Download(self.store, manifest, weights=False).documents()
        budget.fit(
            documents, manifest.tensors, Image(manifest, backend).sizes, backend, self._context
        )

    def vet_build(self, job: Build) -> None:
        """The same, for one that is yet to be built."""
        from . import budget, weights

        size = job.expected_size(weights.describe(job.documents)[1])
        budget.fit(job.documents, (), size, self._set_up(), self._context)


def _leave(hooks: ExitStack, model: Model) -> None:
    with suppress(Exception), hooks:  # whoever uses the model hears of a failure too
        model.wait()
