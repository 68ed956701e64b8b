"""Opens GGUF checkpoints, of one file or numbered parts. A `Dialect` maps each architecture."""

import json
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from quickthaw import Checkpoint, Dialect, Format, QuickthawError, Snapshot, Tensor, registered

from .documents import DENSE, LFS_POINTER, TEMPLATE, TOOL_TEMPLATE, lfs_pointer
from .gguf_defaults import defaults_document, template_warning
from .gguf_heads import classifier_keys, pooling_document, with_head_names

if TYPE_CHECKING:
    from .gguf_file import Header

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_TYPE = re.compile(r"b?f\d\d|q\d_\w+", re.IGNORECASE)
_IMAGE_PAD = "<|image_pad|>"  # the image token, unless a dialect spells another
_OTHER_FORMATS = (".json", ".safetensors", ".uqff")
_NO_MODEL = re.compile("mmproj|^imatrix|imatrix.gguf$", re.IGNORECASE)


class Gguf(Format):
    def open(self, snapshot: Snapshot) -> Checkpoint | None:
        outline = snapshot.outline()
        if not (first := _first_file(outline)):
            return None
        files = _parts(first)
        metadata, listed = _joined(outline, files, vocabulary=False)
        with _naming_file(first):
            architecture = metadata["general.architecture"]
            if architecture == "clip" or metadata.get("general.type", "model") != "model":
                raise QuickthawError(f"{first} is a projector or an adapter; give the model's file")
            dialect, prefix = Dialect.named(f"gguf:{architecture}"), f"{architecture}."
            naming_plugin = partial(_naming_plugin, first, f"gguf:{architecture}")
            settings = {key.removeprefix(prefix): value for key, value in metadata.items()}
            beside = _projectors(outline) if dialect.takes_projector else {}
            joined = {
                name: (vision.metadata | settings, {**listed, **vision.tensors})
                for name, vision in beside.items()
            }
            with naming_plugin():
                projector = [
                    name for name in joined if "vision_config" in dialect.config(*joined[name])
                ]
            if projector[1:]:
                raise QuickthawError(
                    f"{snapshot.name} has several projectors beside it ({', '.join(projector)}); "
                    "keep its own"
                )
            settings, listed = joined[projector[0]] if projector else (settings, listed)
            with naming_plugin():
                config = dialect.config(settings, listed)
            pooled = pooling_document(settings, listed)
            config |= classifier_keys(settings, listed, config)
        if pooled and "attention.causal" in settings:
            config["is_causal"] = settings["attention.causal"]
        if projector:
            config.setdefault("image_token_id", _IMAGE_PAD)
            config = _with_token_ids(config, _joined(outline, files).metadata)
        documents = {"config.json": json.dumps(config, indent=2), **pooled}
        documents |= defaults_document(metadata, snapshot)
        for name, suffix in ((TEMPLATE, ""), (TOOL_TEMPLATE, ".tool_use")):
            if isinstance(template := metadata.get(f"tokenizer.chat_template{suffix}"), str):
                documents[name] = template

        def tokenizer() -> dict[str, str]:
            from .gguf_tokenizer import tokenizer_documents

            stated = _joined(outline, files).metadata
            if stated.get("tokenizer.ggml.model") == "bert":
                from .gguf_wordpiece import wordpiece_documents

                return wordpiece_documents(stated)
            return tokenizer_documents({**dialect.tokenizer_defaults, **stated})

        def tensors() -> dict[str, Tensor]:
            whole = _joined(snapshot, files)
            # A source can check only a whole file against its hash.
            if repr(whole.metadata) != repr(_joined(outline, files).metadata):
                raise QuickthawError(f"{first} changed while being read; try again")
            with _naming_file(first):
                seen = _joined(snapshot, projector).tensors if projector else {}
                with naming_plugin():
                    renamed = dialect.tensors(config, {**whole.tensors, **seen})
                return with_head_names(renamed)

        def derived() -> dict[str, str]:
            found = tokenizer() | template_warning(snapshot, TEMPLATE in documents)
            if beside and not projector:
                found["mmproj.warning"] = f"skipping {', '.join(beside)}, which is another model's"
            return found

        is_dense = all(tensor.encoding in DENSE for tensor in listed.values())
        return Checkpoint(
            documents,
            files + projector,
            tensors,
            "q8_0" if is_dense else "none",
            dialect.revision,
            derived,
        )


def _projectors(snapshot: Snapshot) -> dict[str, "Header"]:
    """Reads the mmproj files beside a model. Of several precisions, it picks the largest file."""
    names = [n for n in snapshot.files if "mmproj" in n.lower() and n.lower().endswith(".gguf")]
    by_stem = {_TYPE.sub("", n): n for n in sorted(names, key=lambda name: snapshot.files[name])}
    return {name: _joined(snapshot, [name]) for name in by_stem.values()}


def _with_token_ids(config: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Looks up the image tokens that a config spells out, since GGUF has no keys for their ids."""
    tokens, result = list(metadata.get("tokenizer.ggml.tokens", ())), {}
    for key, value in config.items():
        if not (key.endswith("_token_id") and isinstance(value, str)):
            result[key] = value
        elif value in tokens:
            result[key] = tokens.index(value)
    return result


def _first_file(snapshot: Snapshot) -> str | None:
    if chosen := snapshot.chosen:
        return _parts(chosen)[0] if _is_gguf(snapshot, chosen) else None
    if "config.json" in snapshot.files and any(
        n.endswith(_OTHER_FORMATS[1:]) for n in snapshot.files
    ):
        return None  # any GGUF file here is a conversion of that checkpoint
    names = (name for name in snapshot.files if name.lower().endswith(".gguf"))
    firsts = sorted({_parts(name)[0] for name in names if not _NO_MODEL.search(name)})
    if len(firsts) > 1:
        raise QuickthawError(
            f"{snapshot.name} holds several models; name one of {', '.join(firsts)}"
        )
    return firsts[0] if firsts and _is_gguf(snapshot, firsts[0]) else None


def _is_gguf(snapshot: Snapshot, name: str) -> bool:
    """Says whether a file starts like GGUF or is named .gguf, so that a damaged one is reported."""
    is_named_so = name.lower().endswith(".gguf")
    if name.endswith(_OTHER_FORMATS) or name not in snapshot.files:
        return is_named_so
    with snapshot.fetch(name).open("rb") as file:
        start = file.read(len(LFS_POINTER))
    if is_named_so and start == LFS_POINTER.encode():
        raise lfs_pointer(name)
    return is_named_so or start.startswith(b"GGUF")


def _parts(name: str) -> list[str]:
    if not (match := _PART.fullmatch(name)) or not int(match[2]):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{index + 1:05}-of-{count}{suffix}" for index in range(int(count))]


def _joined(snapshot: Snapshot, files: Sequence[str], vocabulary: bool = True) -> "Header":
    from .gguf_file import Header, read_header

    for name in files:
        if name not in snapshot.files:
            raise QuickthawError(f"{name} is missing from {snapshot.name}; download every part")
    headers = [read_header(snapshot.fetch(name), vocabulary) for name in files]
    for index, (name, (metadata, _)) in enumerate(zip(files, headers, strict=True)):
        number, count = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if (number, count) != (index, len(files)):
            raise QuickthawError(
                f"{name} has split.no {number} of {count} parts, which its name does not say; keep "
                "the parts together, named NAME-00001-of-0000N.gguf and so on"
            )
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    listed = sum(len(header.tensors) for header in headers)
    if not len(tensors) == listed == headers[0].metadata.get("split.tensors.count", listed):
        raise QuickthawError(f"the parts of {files[0]} do not belong together; download them again")
    return Header(headers[0].metadata, tensors)


@contextmanager
def _naming_file(file: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise QuickthawError(f"{file} lacks {error}; convert the model again") from error
    except (TypeError, ValueError, ArithmeticError) as error:
        raise QuickthawError(
            f"quickthaw cannot run {file}: {error}; use the original model or, if the file is "
            "valid, write a plugin from docs/decoders.md, and give `--plugin FILE`"
        ) from error


@contextmanager
def _naming_plugin(file: str, dialect: str) -> Iterator[None]:
    """Reports an error in a third party's dialect with its line, since the file may be valid."""
    try:
        yield
    except (LookupError, NameError, TypeError, ValueError, ArithmeticError, AttributeError) as e:
        if not (package := registered("dialects").third_party(dialect)):
            raise
        places = [
            f" (at {frame.f_code.co_filename}:{line})"
            for frame, line in traceback.walk_tb(e.__traceback__)
            if frame.f_globals.get("__name__", "").partition(".")[0] != "quickthaw"
        ]
        raise QuickthawError(
            f"the plugin {package} fails on {file} with {type(e).__name__}: {e}"
            f"{places[-1] if places else ''}; if the file is valid, mend the plugin"
        ) from e


FORMAT = Gguf()
