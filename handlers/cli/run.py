"""`quickthaw run` answers one prompt, or chats in the terminal."""

from __future__ import annotations

import io
import json
import os
import sys
import time
from argparse import ArgumentParser, Namespace
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from quickthaw import Command, InvalidRequest, defaults, registry
from quickthaw.contracts.generation import Options

from . import report
from .load_flags import ALL_OPTIONS
from .one_request import (
    add_lora_flag,
    draft_warnings_last,
    fill_weight_cache,
    load_model,
    piped_text,
    read_json,
)

if TYPE_CHECKING:
    from quickthaw import Lora, Model, Stream


class RunCommand(Command):
    summary = "answer a prompt, or chat; builds the model if it must"
    load_options = ALL_OPTIONS

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "prompt", metavar="PROMPT", nargs="?", help="default: read a pipe, or chat"
        )
        add_lora_flag(parser)
        _add_generation_flags(parser)

    def run(self, arguments: Namespace) -> None:
        given = vars(arguments) | {"json_schema": _schema(arguments.json_schema)}
        options = cast(
            Options, {name: given[name] for name in Options.__annotations__ if name in given}
        )
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        system = [] if arguments.system is None else [_message("system", arguments.system)]
        images = [Path(each).expanduser() for each in arguments.image or ()]
        for path in images:
            if arguments.raw or not os.path.exists(path):  # noqa: PTH110 (Path's may raise)
                cause = "--raw takes no image" if arguments.raw else f"there is no file {path}"
                raise InvalidRequest(f"{cause}; correct --image")
        if arguments.prompt is None and sys.stdin and sys.stdin.isatty():
            if arguments.json or arguments.raw or images:
                raise InvalidRequest("--json, --raw and --image are for one prompt; give PROMPT")
            return _chat(*_load(arguments, options), system, options)

        is_piped = arguments.prompt is None and sys.stdin
        text = piped_text("prompt") if is_piped else arguments.prompt or ""
        if not (text if arguments.raw else text.strip()):
            raise InvalidRequest("the prompt is empty; give PROMPT, or pipe it in")
        started = time.perf_counter()
        model, lora = _load(arguments, options)
        load_seconds = time.perf_counter() - started
        parts = [
            *(
                {"type": "image", "image": each, "max_pixels": arguments.max_pixels}
                for each in images
            ),
            {"type": "text", "text": text},
        ]
        chat: list[Any] = [*system, {"role": "user", "content": parts}]
        stream = model.stream(text if arguments.raw else chat, lora=lora, **options)
        if not arguments.json:
            _print(stream)
            return fill_weight_cache(model)
        completion = stream.finish()
        result = {
            "text": completion.text,
            "reasoning": completion.reasoning,
            "token_ids": completion.token_ids,
            "finish_reason": completion.finish_reason,
            "usage": completion.usage,
            "artifact": model.artifact,
            "digest": model.digest,
            **({"lora": lora.artifact} if lora else {}),
            "cache": model.cache,
            "timings": {"load": load_seconds, **completion.timings},
        }
        print(json.dumps(result))
        fill_weight_cache(model)


def _add_generation_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("generation (defaults come from the model)")
    style = group.add_mutually_exclusive_group()
    style.add_argument("--system", metavar="TEXT", help="the system message")
    style.add_argument("--raw", action="store_true", help="continue PROMPT, with no chat template")
    group.add_argument("--image", action="append", metavar="FILE", help="or a PDF; may be repeated")
    group.add_argument("--max-pixels", type=int, metavar="N", help="scale each image to fit this")
    group.add_argument("--stop", action="append", metavar="TEXT", help="end here; may be repeated")
    structured = group.add_mutually_exclusive_group()
    structured.add_argument(
        "--json-schema", metavar="FILE_OR_JSON", help="answer in JSON that fits this"
    )
    structured.add_argument("--regex", metavar="PATTERN", help="answer with text that matches this")
    structured.add_argument(
        "--choice", action="append", metavar="TEXT", help="answer with one of these"
    )
    for flag, kind, summary in (
        ("--max-tokens", int, "the longest answer"),
        ("--temperature", float, "0 always takes the likeliest token"),
        ("--top-k", int, "draw from this many tokens"),
        ("--top-p", float, "draw from the tokens that make up this probability"),
        ("--min-p", float, "drop tokens less likely than this share of the likeliest"),
        ("--repetition-penalty", float, "above 1 discourages tokens of the prompt and answer"),
        ("--presence-penalty", float, "taken from the logits of tokens in the answer"),
        ("--frequency-penalty", float, "the same, once for each time that they appeared"),
        ("--reasoning-budget", int, "the most tokens that a thinking model may reason for"),
        ("--seed", int, "makes the draws repeatable"),
    ):
        group.add_argument(flag, type=kind, metavar="N" if kind is int else "X", help=summary)


def _load(arguments: Namespace, options: Options) -> tuple[Model, Lora | None]:
    """Starts to load the model and any adapter, and checks the generation options."""

    def validate() -> None:
        # Only the kind of the prompt matters here, and an interactive chat has none yet.
        prompt = "Hi" if arguments.raw else [_message("user", "Hi")]
        registry.tasks[defaults.GENERATE].validate({"prompts": [prompt], "options": options})

    return load_model(arguments, validate)


def _chat(model: Model, lora: Lora | None, system: list[dict[str, str]], options: Options) -> None:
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
                stream = model.stream(asked, lora=lora, **options)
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
    """Reads the user's next line. Returns None at the end of the input."""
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
    """Prints an answer as it is generated, with its reasoning on standard error."""
    with draft_warnings_last(), closing(stream):
        try:
            for delta in stream.deltas:
                print(delta.text_of("reasoning"), end="", file=sys.stderr, flush=True)
                text = delta.text_of("text")
                if text and text == stream.completion.text and stream.completion.reasoning:
                    print(file=sys.stderr)  # the answer begins, so the reasoning's line ends
                print(text, end="", flush=True)
        finally:
            if stream.completion.token_ids:
                print(flush=True)


def _schema(given: str | None) -> Any:
    """Reads the value of `--json-schema`, which is JSON or the name of a JSON file."""
    if given is None:
        return None
    schema = read_json(given, "the schema", "--json-schema")
    match schema:
        case {"json_schema": {"schema": dict(inner)}} | {"schema": dict(inner)}:
            return inner  # the JSON is OpenAI's response_format
    return False if schema is None else schema  # None would mean that no schema was given


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
