"""`quickthaw build` quantizes a model into a store or a folder."""

import json
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import cast

from quickthaw import Command, InvalidRequest, NotFound, Setting, Store, config, registry
from quickthaw.artifact import refs
from quickthaw.artifact.finder import NameFinder
from quickthaw.artifact.manifest import Manifest, is_digest, is_key
from quickthaw.engine.tracing import trace_model
from quickthaw.restore.download import Download
from quickthaw.restore.packed_model import PackedModel

from ..build import ArtifactFormat, Build
from ..default_names import ARTIFACT_FORMAT, DRAFT_BUILDER, DRAFT_CHECK, GPU_BACKEND, LORA_BUILDER
from ..gpu import compiling_backend
from ..inputs import Inputs
from ..publishing import Publisher
from .naming import SOURCE_OPTIONS, named_origin, named_quant

_LORA_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")  # as a Hub id, so that `promote` reads it


class BuildCommand(Command):
    summary = "quantize a model into the store"
    load_options = (*SOURCE_OPTIONS, "threads")

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--out", metavar="DIR", help="write the artifact here instead")
        parser.add_argument(
            "--gpu",
            action="append",
            metavar="sm_89,sm_90",
            help="compile its kernels for these too",
        )
        parser.add_argument(
            "--lora",
            action="append",
            default=[],
            metavar="NAME=DIR_OR_HUB_ID",
            help="publish a PEFT LoRA for this model, and promote it as NAME; may be repeated",
        )
        parser.add_argument(
            "--draft",
            metavar="MODEL",
            help="build this draft model too, or with `mtp` the head (QUICKTHAW_DRAFT)",
        )
        parser.add_argument("--force", action="store_true", help="build even if the store has it")
        parser.add_argument(
            "--no-promote", dest="promote", action="store_false", help="leave the model's ref alone"
        )

    def run(self, arguments: Namespace) -> None:
        """Prints the artifact's key, any kernels' digest, and any draft's and adapters' keys."""
        loras = _parse_loras(arguments.lora)
        if is_key(arguments.model) and not (arguments.gpu or loras):
            raise InvalidRequest(
                "a key names no source to build from; give the model that `ls` shows"
            )
        in_store = arguments.store, arguments.force, arguments.gpu, loras, arguments.draft
        if arguments.out and any(in_store):
            raise InvalidRequest(
                "--out writes a new folder; leave out --store, --force, --gpu, --lora and --draft"
            )
        quant, threads = named_quant(arguments), config.threads(arguments.threads)
        kernels, adapters, draft = {}, {}, None
        if place := arguments.out:
            build = Build(Inputs(named_origin(arguments)), quant)
            manifest, has_built = build.export(Path(place).expanduser(), threads), True
        else:
            store = config.store(arguments.store)
            compile_kernels = arguments.gpu and _compiler(store, ",".join(arguments.gpu))
            place, (name, manifest, has_built) = (
                store.url,
                _publish(store, arguments, quant, threads),
            )
            kernels = {"kernels": compile_kernels(manifest)} if compile_kernels else {}
            if named := Setting("DRAFT", "").get(arguments.draft):
                draft = _publish_draft(store, named, arguments, quant, threads)
                registry.builders[DRAFT_CHECK](store, manifest, named, draft[0])
            if loras:
                release = registry.builders[LORA_BUILDER](store, name, manifest)
                options = {"force": arguments.force, "promote": arguments.promote}
                for each, source in loras.items():
                    adapters[each] = release.publish(each, source, arguments.token, **options)
        if arguments.json:
            facts = _facts(manifest, has_built) | kernels
            facts |= {"draft": _facts(*draft)} if draft else {}
            listed = {"loras": {each: _facts(*built) for each, built in adapters.items()}}
            return print(json.dumps(facts | (listed if loras else {})))
        print(_summary(manifest, has_built, place), file=sys.stderr)
        if types := _unportable(manifest):
            print(f"mistral.rs cannot open it, since it uses {', '.join(types)}", file=sys.stderr)
        print(manifest.key)
        for digest in kernels.values():
            print(f"QUICKTHAW_KERNELS={digest}")
        for each, (other, is_new) in [*([("draft", draft)] if draft else []), *adapters.items()]:
            print(f"{each}: {_summary(other, is_new, place)}", file=sys.stderr)
            print(f"{each}={other.key}")


def _parse_loras(given: list[str]) -> dict[str, str]:
    """Returns each adapter's source by its name."""
    loras: dict[str, str] = {}
    for entry in given:
        name, _, source = entry.partition("=")
        if not source or not _LORA_NAME.fullmatch(name) or is_key(name) or is_digest(name):
            raise InvalidRequest(
                f"--lora {entry!r:.80} needs a plain name and a source, as in sql=./sql-adapter"
            )
        if loras.setdefault(name, source) != source:
            raise InvalidRequest(f"two adapters are named {name}; rename one")
    return loras


def _publish(
    store: Store, arguments: Namespace, quant: str | None, threads: int
) -> tuple[refs.Name, Manifest, bool]:
    """Returns the model's name in the store, its manifest, and whether it had to be built."""
    if is_key(arguments.model):
        return refs.Name(arguments.model, None, quant), Manifest.read(store, arguments.model), False
    origin = named_origin(arguments)
    name = refs.Name.of(origin, quant)
    if arguments.lora and not arguments.force:  # publishing an adapter must not move its base
        with suppress(NotFound):
            return name, NameFinder(store, origin, quant, None).look(), False
    publisher = Publisher(store, origin, quant)
    manifest = publisher.build(threads, force=arguments.force, promote=arguments.promote)
    return name, manifest, publisher.has_built


def _publish_draft(
    store: Store, draft: str, arguments: Namespace, quant: str | None, threads: int
) -> tuple[Manifest, bool]:
    """Returns the manifest of what --draft names, and whether it had to be built."""
    if is_key(draft):
        return Manifest.read(store, draft), False
    named = draft, arguments.model, arguments.revision, arguments.token
    publisher = registry.builders[DRAFT_BUILDER](store, *named, quant)
    manifest = publisher.build(threads, force=arguments.force, promote=arguments.promote)
    return manifest, publisher.has_built


def _facts(manifest: Manifest, has_built: bool) -> dict[str, object]:
    facts = {"artifact": manifest.key, "digest": manifest.digest, "bytes": manifest.size}
    return facts | {"cache": "miss" if has_built else "store"}


def _unportable(manifest: Manifest) -> list[str]:
    """Lists the artifact's types that mistral.rs does not know."""
    writer = cast(ArtifactFormat, registry.formats[ARTIFACT_FORMAT])
    return writer.unportable(each.encoding for each in manifest.tensors.values())


def _summary(manifest: Manifest, has_built: bool, place: str) -> str:
    return f"{manifest.size / 1e6:,.1f} MB, {'built into' if has_built else 'already in'} {place}"


def _compiler(store: Store, targets: str) -> Callable[[Manifest], str]:
    """Returns a function that compiles and stores an artifact's GPU kernels.

    The targets are checked here, so that a mistyped one fails before the build.
    """
    backend = registry.backends[GPU_BACKEND]
    publish = compiling_backend().compiler(targets)

    def compile_kernels(manifest: Manifest) -> str:
        documents = Download(store, manifest, weights=False).documents()
        graph = trace_model(documents, manifest.tensors)[1]
        return publish(store, graph, PackedModel(manifest, backend).layouts)

    return compile_kernels
