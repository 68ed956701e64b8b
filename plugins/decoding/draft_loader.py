"""Finds the artifact that `--draft` names, and restores a multi-token prediction head's."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import cast

from quickthaw import QuickthawError, Store, defaults, registry
from quickthaw.artifact.finder import BuildOptions, Finder, NameFinder, Permit, Publisher
from quickthaw.artifact.manifest import Manifest, is_key
from quickthaw.artifact.origin import Origin
from quickthaw.config import LoadConfig
from quickthaw.contracts.step import Packed
from quickthaw.loading import Loader
from quickthaw.restore.download import Download
from quickthaw.restore.packed_model import PackedModel
from quickthaw.restore.restore import Restore

from .mtp import MTP


def draft_loader(model: str, config: LoadConfig, permit: Permit = lambda _: None) -> Loader:
    """Returns the loader of a model's draft, without the options that describe only the model."""
    devices = dict.fromkeys(re.findall(r"cpu|cuda(?:[:\[]\d+]?)?", config.devices.lower()))
    own = replace(
        config,
        devices=",".join(devices),
        draft="",
        context=None,
        kernels=None,
        pin=None,
        overrides={},
        given_overrides=(),
    )
    if config.draft == MTP:
        return _MtpLoader(model, own, permit)
    return Loader(os.fspath(config.draft), replace(own, revision=None), permit)


def head_of(model: str, revision: str | None, token: str | None) -> Origin:
    """Returns the origin of a model's head, whose name in the store is `MODEL --draft mtp`."""
    if is_key(model):
        raise QuickthawError(
            "a key names no checkpoint to take the head from; give --draft the key that "
            "`quickthaw build MODEL --draft mtp` prints for the head"
        )
    return replace(Origin.parse(model, revision, token), settings=(("draft", MTP),))


def publisher(
    store: Store, draft: str, model: str, revision: str | None, token: str | None, quant: str | None
) -> Publisher:
    """Returns the publisher of the artifact that a model would load for `--draft`."""
    if draft == MTP:
        from .mtp_building import MtpPublisher

        return MtpPublisher(store, head_of(model, revision, token), quant)
    make = registry.builders[defaults.BUILDER]
    return cast(Publisher, make(store, Origin.parse(draft, token=token), quant))


class _MtpLoader(Loader):
    """Finds the head of the model that it is given, and builds it if that is allowed."""

    def _finder(self, model: str, permit: Permit) -> Finder:
        config = self.config
        options = BuildOptions(config.threads, lambda *_: None, str(bool(config.token)), permit)
        origin = head_of(model, config.revision, config.token)
        return _MtpFinder(config.store, origin, config.quant, options if config.build else None)


class _MtpFinder(NameFinder):
    @cached_property
    def _publisher(self) -> Publisher:
        from .mtp_building import MtpPublisher

        return MtpPublisher(self._store, self._origin, self._name.quant)


def restore_head(loader: Loader, manifest: Manifest) -> tuple[Mapping[str, str], dict[str, Packed]]:
    """Returns a head's documents and its packed weights, from the weight cache or the store."""
    manifest._replace(recipe={}).check_plugins()  # which would refuse a head as no model
    packed, file = PackedModel(manifest, loader.backend()), loader.disk.weight_file(manifest)
    download = Download(loader.store, manifest, loader.finder.repair)
    try:
        file.prepare()
        mapped = file.open(packed, verify=False)
        documents = mapped.documents if mapped else download.documents()
        restored = mapped or Restore(packed, documents, download, file, None)
        restored.progress.wait()
    except BaseException:
        file.discard()
        raise
    finally:
        download.close()
    return documents, packed.tensors(restored.content)
