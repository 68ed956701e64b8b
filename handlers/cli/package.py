"""`quickthaw package` makes a Lambda zip or an image's build context, and its SAM template."""

import json
import os
import re
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml

from quickthaw import Command, InvalidRequest, NotFound, QuickthawError, Setting, config, defaults
from quickthaw.artifact.finder import NameFinder
from quickthaw.artifact.manifest import Manifest, is_key
from quickthaw.artifact.origin import Origin
from quickthaw.artifact.refs import Name
from quickthaw.engine.tracing import trace_model
from quickthaw.errors import writing_to
from quickthaw.graph.ir import Graph
from quickthaw.graph.nodes import Custom
from quickthaw.infra import container, routes, template, wheel
from quickthaw.infra import package as packaging
from quickthaw.infra.target import Target
from quickthaw.plugins.build import pinning
from quickthaw.plugins.build.build import Build
from quickthaw.plugins.build.commands.naming import NAME_OPTIONS, named_quant
from quickthaw.plugins.build.inputs import Inputs
from quickthaw.restore.download import Download

from ..app.models.catalog import Entry, ListedCatalog
from ..app.models.settings import STORE
from . import baking
from .model_flags import add_model_flags, catalog_of

USE = Setting("USE", "")

_MODELS_FILE = "quickthaw-models.yaml"  # in the package, whose root is the working folder
_TEMPLATES_FILE = "quickthaw-uploads.json"
_UPLOAD_TEMPLATES = "Resources.Watcher.Properties.Environment.Variables.QUICKTHAW_BUCKET_TEMPLATES"
_OWN_HEAD = "mtp"  # the value of --draft that names no other model
_PYAV = "av>=17.1"  # as in the extra `audio`
_LEAST_SHARE = 0.9  # of an estimated size, so that only a model that surely cannot fit is refused
_VARIABLES = "Globals.Function.Environment.Variables"


class PackageCommand(Command):
    summary = "make a zip and a template for AWS Lambda, or a container image's files"
    load_options = ("token", *NAME_OPTIONS, "draft", "use")

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.epilog = (
            "The function has a store of its own: --store is only to look the model up in."
        )
        add_model_flags(parser)
        parser.add_argument(
            "--out",
            required=True,
            metavar="FILE",
            help="such as function.zip; with --bake, a folder gets an image's build context",
        )
        parser.add_argument(
            "--bake",
            action="store_true",
            help="include the weights, so that a start needs no store",
        )
        parser.add_argument(
            "--on-upload",
            metavar="FILE",
            help="the request templates, as JSON, for objects that land in the stack's bucket",
        )
        parser.add_argument("--python", metavar="3.N", help="Lambda's runtime, from 3.12")
        parser.add_argument("--arch", default="x86_64", help="x86_64 (the default) or arm64")
        parser.add_argument(
            "--with",
            dest="requirements",
            action="append",
            default=[],
            metavar="PACKAGE",
            help="include this too, as pip names it; installed plugins come by themselves",
        )

    def run(self, arguments: Namespace) -> None:
        out, target = (
            Path(arguments.out).expanduser(),
            Target.parse(arguments.python, arguments.arch),
        )
        if is_image := arguments.bake and out.suffix.lower() != ".zip":
            container.check_folder(out := out.resolve())
        elif out.suffix != ".zip" or out.is_dir() or not out.parent.is_dir():
            raise InvalidRequest(
                f"{out} cannot be the zip; name a .zip file in a folder that exists"
            )
        if arguments.revision:
            raise InvalidRequest(
                "a function names no revision; build it, promote its key to a name, "
                "and package that"
            )
        on_upload = _upload_templates(arguments.on_upload)
        use = ",".join(arguments.use or ()) or USE.get()
        catalog = catalog_of(arguments)
        entries = catalog.entries() if isinstance(catalog, ListedCatalog) else ()
        if arguments.bake:
            baking.check(entries)
        sizes, has_audio = _check_models(entries, arguments.requirements if is_image else ())
        requirements = [*arguments.requirements, *([_PYAV] if has_audio else [])]
        added = sum(sizes) + has_audio * routes.AUDIO_BYTES  # to the code, if it is baked
        if arguments.bake and not is_image and not routes.fits_zip(round(added * _LEAST_SHARE)):
            raise packaging.too_large(routes.CODE_BYTES + added, is_baked=True)
        options, texts = {}, {}
        if catalog.is_single and not entries[0].fields:
            origin = _origin(entries[0])
            name = origin.name if origin else entries[0].source
            naming = template.naming(name, draft=_draft_name(entries[0]))
            options = _build_options(origin)
        elif entries:
            naming, texts = template.naming("", _MODELS_FILE), {_MODELS_FILE: _models_file(entries)}
        else:
            naming = template.naming("", STORE)
        texts |= {_TEMPLATES_FILE: on_upload} if on_upload else {}
        values = {
            **naming,
            _UPLOAD_TEMPLATES: _TEMPLATES_FILE if on_upload else "",
            f"{_VARIABLES}.QUICKTHAW_QUANT": named_quant(arguments) or "",
            "Globals.Function.Architectures": [target.architecture],
            f"{_VARIABLES}.QUICKTHAW_USE": use,
            **{
                f"{_VARIABLES}.QUICKTHAW_{o.upper()}": options.get(o, "")
                for o in defaults.OVERRIDES
            },
        }
        contents = _Contents(target, requirements, texts, entries if arguments.bake else ())
        size, template_file = (_write_context if is_image else _write_zip)(out, contents, values)
        plugins = sorted({each.package for each in packaging.third_party_plugins()})
        if arguments.bake:
            _say("the weights are baked in, so a new release of a model needs a new deployment")
        elif any(map(_has_local_files, entries)):
            _say(
                "on AWS the function cannot reach files here, so after deploying run "
                "`quickthaw build` with this model and these options, and with the stack's --store"
            )
        elif any(map(_calibrates, entries)):
            _say(
                "calibrating may take longer than a function's 15 minutes, so after deploying run "
                "`quickthaw build` with this model and these options, and with the stack's --store"
            )
        is_zip = not is_image if arguments.bake else routes.fits_zip(added)
        comparison = routes.compare(*sizes, is_zip=is_zip) if sizes else None
        if arguments.json:
            paths = {"context" if is_image else "zip": str(out), "template": str(template_file)}
            facts = {"bytes": size, "plugins": plugins, "cold_start": comparison}
            return print(json.dumps({**paths, **facts}))
        extras = f", with {', '.join(plugins)}" if plugins else ""
        _say(
            f"{size / 1e6:,.0f} MB unpacked, for {target.runtime} on {target.architecture}{extras}"
        )
        for label, text in routes.lines(comparison) if comparison else ():
            _say(f"{label}: {text}" if label else f"  {text}")
        print(out, template_file, sep="\n")


class _Contents(NamedTuple):
    target: Target
    requirements: Sequence[str]
    texts: Mapping[str, str]
    baked: Sequence[Entry]


def _write_zip(out: Path, contents: _Contents, values: Mapping[str, Any]) -> tuple[int, Path]:
    """Writes the zip and its template. Returns the unpacked size, and the template's path."""
    target, requirements, texts, entries = contents
    if entries:
        target.interpreter()  # so that its absence is not found only after a long bake
        with _baked(entries, out.parent) as baked:
            size = packaging.make(out, target, requirements, texts, baked, _say)
    else:
        size = packaging.make(out, target, requirements, texts, report=_say)
    own = {
        "Globals.Function.CodeUri": out.name,
        "Globals.Function.Runtime": target.runtime,
        f"{_VARIABLES}.QUICKTHAW_BAKED": packaging.BAKED_FOLDER if entries else "",
    }
    return size, _write_template(template.beside(out), {**values, **own})


def _write_context(out: Path, contents: _Contents, values: Mapping[str, Any]) -> tuple[int, Path]:
    """Writes an image's build context and its template, and returns as `_write_zip` does."""
    target, requirements, texts, entries = contents
    variables = {
        name: value for path, value in values.items() if (name := path.partition(".QUICKTHAW_")[2])
    }
    with _baked(entries, out.parent) as baked:
        _say("making the wheels")
        size, edited = container.make(out, target, requirements, texts, baked, variables)
    if size > routes.IMAGE_ROOM:
        _say("with its code the image may have over 10 GB, which Lambda refuses")
    if edited:
        _say(f"the Dockerfile that was there differs, and is kept as {edited}")
    values = {**values, f"{_VARIABLES}.QUICKTHAW_BAKED": container.BAKED_PATH}
    return size, _write_template(out / container.TEMPLATE, values, template.for_image())


@contextmanager
def _baked(entries: Sequence[Entry], parent: Path) -> Iterator[Path]:
    """Yields a temporary folder with these entries baked into it."""
    wheel.check_tools()
    with writing_to(parent, "choose another --out"), tempfile.TemporaryDirectory(dir=parent) as at:
        _say("baking the weights")
        baking.bake(entries, folder := Path(at, packaging.BAKED_FOLDER))
        yield folder


def _write_template(path: Path, values: Mapping[str, Any], text: str | None = None) -> Path:
    with writing_to(path.parent):
        if edited := template.write(path, values, text):
            _say(f"the template that was there differs, and is kept as {edited}")
    return path


def _upload_templates(file: str | None) -> str | None:
    """Checks the bucket trigger's templates, and returns them as JSON."""
    from quickthaw.plugins.triggers.bucket import templates

    return file and msgspec.json.encode(templates.read(file)).decode()


def _origin(entry: Entry) -> Origin | None:
    """Returns the source of a model or an adapter, or None if it is named by an artifact's key."""
    if is_key(entry.source):
        return None
    if entry.base:
        return Origin.parse(entry.source)
    options = entry.config
    return Origin.parse(entry.source, options.revision, options.token, options.overrides)


def _draft_origin(entry: Entry) -> Origin | None:
    """Returns the source of a model's draft model, or None for no draft, a key or its own head."""
    draft = "" if entry.base else os.fspath(entry.config.draft)
    return None if draft in ("", _OWN_HEAD) or is_key(draft) else Origin.parse(draft)


def _draft_name(entry: Entry) -> str:
    origin = _draft_origin(entry)
    return origin.name if origin else os.fspath(entry.config.draft)


def _build_options(origin: Origin | None) -> dict[str, str]:
    """Returns the build options as the model's ref spells them."""
    return dict(Name.of(origin, None).amendments) if origin else {}


def _calibrates(entry: Entry) -> bool:
    return bool(_build_options(_origin(entry)).keys() & {"calibrate", "size"})


def _has_local_files(entry: Entry) -> bool:
    origin = _origin(entry)
    amendments = dict(origin.amendments).values() if origin else ()
    return any(each and each.is_at_hand for each in (origin, _draft_origin(entry), *amendments))


def _models_file(entries: Sequence[Entry]) -> str:
    """Returns a file for --models whose sources have the names that their refs have."""
    listed = {}
    for entry in entries:
        origin = _origin(entry)
        source = origin.name if origin else entry.source
        own = {"lora": source, "base": entry.base.name} if entry.base else {"model": source}
        own |= {"draft": _draft_name(entry)} if entry.config.draft and not entry.base else {}
        listed[entry.name] = {**entry.fields, **own, **_build_options(origin)}
    return yaml.safe_dump(listed, allow_unicode=True, sort_keys=False)


def _check_models(entries: Sequence[Entry], installed: Sequence[str]) -> tuple[list[int], bool]:
    """Refuses a model that the package could not run.

    Returns each one's bytes of weights, and whether any of them transcribes.
    """
    sizes, has_audio = [], False
    for entry in (each for each in entries if not each.base):
        documents, size = _outline(entry)
        kernels = config.kernels_by_op(entry.config.use["kernel"], defaults.PLAIN_BACKEND)
        architecture, graph = trace_model(documents, (), kernels)
        if not any(re.match(r"(?i)torch(?![\w.-])", each) for each in installed):
            _refuse_torch(graph)
        sizes.append(size)
        has_audio |= architecture.transcribes
    return sizes, has_audio


def _outline(entry: Entry) -> tuple[Mapping[str, str], int]:
    """Returns the config and tokenizer files and the size of the artifact, without any weights.

    If it has not been built, the files are the checkpoint's, and the size is an estimate.
    """
    store = entry.config.store

    def of_artifact(manifest: Manifest) -> tuple[Mapping[str, str], int]:
        manifest.check_plugins()
        return Download(store, manifest, weights=False).documents(), manifest.size

    if pin := entry.config.pin:
        with suppress(QuickthawError):  # it may be only in the function's own store
            return of_artifact(pinning.find(store, pin))
    if not (origin := _origin(entry)):
        return of_artifact(Manifest.read(store, entry.source))
    if not origin.is_at_hand:
        with suppress(NotFound):
            return of_artifact(NameFinder(store, origin, entry.config.quant, None).look())
    build = Build(Inputs(origin, outline=True), entry.config.quant)
    return build.documents, build.expected_size()


def _refuse_torch(graph: Graph) -> None:
    """Raises if the model has a custom op that is written in torch, which no zip can hold."""
    nodes = (*graph.nodes, *(graph.tower.nodes if graph.tower else ()))
    if names := sorted({n.name for n in nodes if isinstance(n, Custom) and n.library == "torch"}):
        raise QuickthawError(
            f"these ops are written in torch, which no zip has room for: {', '.join(names)}; "
            "write them in numpy, or deploy a container with torch, as by --bake --with torch"
        )


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
