"""`quickthaw transcribe` writes down a recording, as text, JSON or subtitles."""

import dataclasses
import io
import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from quickthaw import Command, InvalidRequest, defaults, registry
from quickthaw.errors import printable, writing_to

from .load_flags import OPTIONS_WITHOUT_DRAFT
from .one_request import fill_weight_cache, load_model

_TASK = defaults.TRANSCRIBE
_FORMATS = ("text", "json", "srt", "vtt")
_OPTIONS = (
    "language",
    "translate",
    "prompt",
    "temperature",
    "max_tokens",
    "seed",
    "word_timestamps",
)


class TranscribeCommand(Command):
    summary = "write down the speech in a recording, as text, JSON or subtitles"
    load_options = OPTIONS_WITHOUT_DRAFT

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.set_defaults(lora=None)
        parser.add_argument("file", metavar="FILE", help="audio or video; - reads a pipe")
        parser.add_argument("--out", metavar="FILE", help="default: standard output")
        parser.add_argument("--format", choices=_FORMATS, help="default: by --out's name, or text")
        parser.add_argument("--language", metavar="CODE", help="such as en; default: detect it")
        parser.add_argument("--translate", action="store_true", help="write English")
        parser.add_argument("--prompt", metavar="TEXT", help="guides the style and the spelling")
        parser.add_argument(
            "--word-timestamps", action="store_true", help="time each word, in JSON"
        )
        parser.add_argument(
            "--temperature", type=float, help="default: 0, and higher if that fails"
        )
        parser.add_argument("--max-tokens", type=int, metavar="N", help="stop after this much text")
        parser.add_argument("--seed", type=int, metavar="N", help="for temperatures over 0")

    def run(self, arguments: Namespace) -> None:
        audio = sys.stdin.buffer if arguments.file == "-" else Path(arguments.file).expanduser()
        out = None if arguments.out is None else Path(arguments.out).expanduser()
        _check_files(audio, out)
        kind = _format(arguments, out)
        request = {"audio": audio, **{name: getattr(arguments, name) for name in _OPTIONS}}
        model, _ = load_model(arguments, lambda: registry.tasks[_TASK].validate(request))
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        prints_lines = kind == "text" and not out
        whole = _follow(model.run(_TASK, request), prints_lines)
        if out:
            with writing_to(out.parent, "choose another --out"):
                out.write_text(_document(whole, kind, model.artifact), "utf-8")
        elif not prints_lines:
            print(_document(whole, kind, model.artifact), end="")
        fill_weight_cache(model)


def _check_files(audio: object, out: Path | None) -> None:
    """Refuses what would otherwise fail only after a download, or after the whole recording."""
    if isinstance(audio, Path) and (not audio.exists() or audio.is_dir()):
        raise InvalidRequest(f"there is no file {audio}; give a recording after MODEL")
    if out and (out.is_dir() or not out.parent.is_dir()):
        raise InvalidRequest(f"{out} cannot be written; name a file in a folder that exists")
    if out and out.exists() and isinstance(audio, Path) and out.samefile(audio):
        raise InvalidRequest("--out would overwrite the recording; name another file")


def _format(arguments: Namespace, out: Path | None) -> str:
    if arguments.json and arguments.format not in (None, "json"):
        raise InvalidRequest(f"--json and --format {arguments.format} contradict each other")
    suffix = out.suffix.lower()[1:] if out else ""
    kind = "json" if arguments.json else arguments.format or suffix
    if arguments.word_timestamps and kind != "json":
        raise InvalidRequest("only JSON has room for --word-timestamps; add --json")
    return kind if kind in _FORMATS else "text"


def _follow(deltas: Iterable[Any], prints_lines: bool) -> Any:
    """Shows the progress in a terminal, and any new lines. Returns the whole transcription."""
    try:
        _show_progress("transcribing")
        for delta in deltas:
            if prints_lines:
                _show_progress("")
                print(_lines(delta.segments), end="", flush=True)
            total = max(delta.total_seconds, done := delta.transcription.duration)
            _show_progress(f"transcribed {done:,.0f} of {total:,.0f} s ({done / total:.0%})")
    finally:
        _show_progress("")
    return delta.transcription


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)


def _lines(segments: Iterable[Any]) -> str:
    return "".join(f"{printable(each.text).strip()}\n" for each in segments)


def _document(whole: Any, kind: str, artifact: str) -> str:
    if kind == "json":
        fields = {"text": whole.text, "token_ids": whole.token_ids, **dataclasses.asdict(whole)}
        return json.dumps(fields | {"artifact": artifact}) + "\n"
    if kind == "text":
        return _lines(whole.segments)
    return str(whole.to_srt() if kind == "srt" else whole.to_vtt())
