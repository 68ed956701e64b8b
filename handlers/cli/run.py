"""`quickthaw run`: one answer, or a chat."""

from __future__ import annotations

import io
import json
import sys
import time
from argparse import Namespace
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import quickthaw
from quickthaw import InvalidRequest, defaults, kit
from quickthaw.engine.options import Options, check
from quickthaw.engine.output import deltas_of

from . import report

if TYPE_CHECKING:
    from quickthaw import Model, Stream

_LONGEST_INPUT = 16 << 20


def load(arguments: Namespace) -> Model:
    return quickthaw.load(arguments.model, **load_options(arguments), wait=False)


def load_options(arguments: Namespace) -> dict[str, Any]:
    names = ["quant", "store", "backend", "threads", "context", "revision", "token", "pin", "build"]
    names += ["devices", "kernels", "kv_type"]
    options = {name: getattr(arguments, name) for name in (*names, *defaults.AMENDMENTS)}
    return options | {"use": kit.parse(",".join(arguments.use or ()))}


def run(arguments: Namespace) -> None:
    given = vars(arguments) | {"json_schema": _schema(arguments.json_schema)}
    options = cast(
        Options, {name: given[name] for name in Options.__annotations__ if name in given}
    )
    check(options)  # a wrong flag should not wait for a download
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    system = [] if arguments.system is None else [_message("system", arguments.system)]
    for path in (images := [Path(each).expanduser() for each in arguments.image or ()]):
        if arguments.raw or not path.exists():
            cause = "--raw takes no image" if arguments.raw else f"there is no file {path}"
            raise InvalidRequest(f"{cause}; correct --image")
    if arguments.prompt is None and sys.stdin and sys.stdin.isatty():
        if arguments.json or arguments.raw or images:
            raise InvalidRequest("--json, --raw and --image are for one prompt; give PROMPT")
        return _chat(load(arguments), system, options)

    text = _piped_text() if arguments.prompt is None and sys.stdin else arguments.prompt or ""
    if not (text if arguments.raw else text.strip()):
        raise InvalidRequest("the prompt is empty; give PROMPT, or pipe it in")
    started = time.perf_counter()
    model = load(arguments)
    load_seconds = time.perf_counter() - started
    parts = [
        *({"type": "image", "image": each, "max_pixels": arguments.max_pixels} for each in images),
        {"type": "text", "text": text},
    ]
    chat: list[Any] = [*system, {"role": "user", "content": parts}]
    stream = model.stream(text if arguments.raw else chat, **options)
    if not arguments.json:
        return _print(stream)
    completion = stream.finish()
    result = {
        "text": completion.text,
        "reasoning": completion.reasoning,
        "token_ids": completion.token_ids,
        "finish_reason": completion.finish_reason,
        "usage": completion.usage,
        "artifact": model.artifact,
        "digest": model.digest,
        "cache": model.cache,
        "timings": {"load": load_seconds, **completion.timings},
    }
    print(json.dumps(result))


def _chat(model: Model, system: list[dict[str, str]], options: Options) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` editing and history)

    print(
        "Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D leaves.", file=sys.stderr
    )
    history = system
    while (line := _next_line()) is not None and line.strip() != "/exit":
        if line.strip() == "/clear":
            history = system
        elif line.strip():
            asked = [*history, _message("user", line)]
            try:
                stream = model.stream(asked, **options)
                with suppress(KeyboardInterrupt):
                    _print(stream)
                if stream.completion.usage["total_tokens"] == model.context:
                    print("(the context is full; /clear starts afresh)", file=sys.stderr)
                history = [*asked, _message("assistant", stream.completion.text)]
            except InvalidRequest as error:
                report(InvalidRequest(f"{error} (/clear forgets the chat so far)"))
            except KeyboardInterrupt:
                print(file=sys.stderr)


def _next_line() -> str | None:
    while True:
        try:
            if sys.stdout.isatty():
                return input("> ")
            print("> ", end="", file=sys.stderr, flush=True)  # standard output is for answers
            return input()
        except KeyboardInterrupt:
            print(file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return None


def _print(stream: Stream) -> None:
    with closing(stream):
        try:
            for delta in deltas_of(stream):
                print(delta.text_of("reasoning"), end="", file=sys.stderr, flush=True)
                if (text := delta.text_of("text")) == stream.completion.text != "":
                    print(end="\n" * bool(stream.completion.reasoning), file=sys.stderr)
                print(text, end="", flush=True)
        finally:
            if stream.completion.token_ids:
                print(flush=True)


def _schema(given: str | None) -> Any:
    """JSON, or the name of a file of it."""
    if given is None:
        return None
    try:
        is_inline = given.lstrip().startswith("{")
        schema = json.loads(given if is_inline else Path(given).expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidRequest(
            f"cannot read the schema ({error}); give --json-schema JSON, or a file of it"
        ) from None
    match schema:
        case {"json_schema": {"schema": dict(inner)}} | {"schema": dict(inner)}:
            return inner  # of OpenAI's response_format
    return False if schema is None else schema  # which would pass for no schema at all


def _piped_text() -> str:
    try:
        text = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig").read(_LONGEST_INPUT + 1)
    except UnicodeDecodeError:
        raise InvalidRequest("the piped prompt is not UTF-8 text; save it as UTF-8") from None
    if len(text) > _LONGEST_INPUT:
        raise InvalidRequest(f"the prompt is too long: over {_LONGEST_INPUT:,} characters; cut it")
    return text.removesuffix("\n")  # the one that `echo` or an editor added


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
