"""The routes /v1/audio/transcriptions and /v1/audio/translations."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NotRequired, Required, TypedDict

from msgspec import Meta

from quickthaw import InvalidRequest, Results, Setting, TaskCall, TaskRoute, registered, span

from ..scoring import operation_span
from .replies import ModelReply
from .requests import Json, ModelName
from .unsupported import AUDIO, Unsupported, refuse_unsupported

_MAX_MB = Setting("MAX_AUDIO_MB", 25, least=1)  # as at OpenAI
_MAX_SECONDS = Setting("MAX_AUDIO_SECONDS", 4 * 3600.0, least=1)
_TEXT = "text/plain; charset=utf-8"
_TEXT_FORMATS = {"text": _TEXT, "srt": _TEXT, "vtt": "text/vtt; charset=utf-8"}
_SERVER_FIELDS = {"webhook", "background", "metadata", "prompt_cache_key", "cache_salt"}


class AudioRequest(TypedDict, total=False):
    file: Required[bytes]
    model: ModelName
    language: Annotated[str, Meta(description="What is spoken, such as en; by default, detected")]
    languages: Annotated[list[str], Meta(description="At most one, in place of language")]
    prompt: Annotated[str, Meta(description="Text that precedes the recording, to guide spelling")]
    response_format: Literal["json", "text", "srt", "verbose_json", "vtt"]
    timestamp_granularities: list[Literal["word", "segment"]]
    temperature: Annotated[float, Meta(ge=0, le=1)]
    seed: Annotated[int, Meta(ge=0)]
    stream: bool
    user: str


class AudioUsage(TypedDict):
    type: Literal["duration"]
    seconds: int


class AudioSegment(TypedDict):
    id: int
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class AudioWord(TypedDict):
    word: str
    start: float
    end: float


class Transcript(ModelReply):
    text: str
    usage: AudioUsage
    task: NotRequired[Annotated[str, Meta(description="With the rest, only in verbose_json")]]
    language: NotRequired[str]
    duration: NotRequired[float]
    segments: NotRequired[list[AudioSegment]]
    words: NotRequired[list[AudioWord]]


class TranscriptionRoute(TaskRoute):
    """Writes down the speech in a recording."""

    task, Body, Reply = "transcribe", AudioRequest, Transcript
    translates = False

    def __init__(self) -> None:
        self.max_file_bytes = _MAX_MB.get() << 20

    def claims(self, body: Mapping[str, Any]) -> bool:
        return "file" in body and not self.translates

    def parse(self, body: Mapping[str, Any]) -> TaskCall:
        unknown = body.keys() - AudioRequest.__annotations__.keys() - _SERVER_FIELDS
        refuse_unsupported(body, dict.fromkeys(unknown, Unsupported()) | AUDIO)
        kind, stream = body.get("response_format", "json"), body.get("stream", False)
        wants_words = "word" in body.get("timestamp_granularities", ())
        if wants_words and kind != "verbose_json":
            raise InvalidRequest(
                "timestamp_granularities needs response_format=verbose_json; set it"
            )
        if stream and kind not in ("json", "text"):
            raise InvalidRequest(f"{kind} cannot be streamed; leave out stream or response_format")
        request = {
            "audio": body["file"],
            "max_seconds": _MAX_SECONDS.get(),
            "language": _language(body),
            "translate": self.translates,
            "word_timestamps": wants_words,
            "prompt": body.get("prompt"),
            # At OpenAI, 0 too means that a window which fails is tried at higher temperatures.
            "temperature": body.get("temperature") or None,
            "seed": body.get("seed"),
        }
        # Opening it refuses a bad file before a model is loaded, or a job is accepted.
        read = registered("audio_readers")["standard"]
        with read(request["audio"], max_seconds=request["max_seconds"]):
            return TaskCall(request, stream)

    def content_type(self, body: AudioRequest) -> str:
        return _TEXT_FORMATS.get(body.get("response_format", "json"), super().content_type(body))

    def reply(self, body: AudioRequest, results: Results) -> Json | str:
        with operation_span(self.task, results):
            whole = deque(results, maxlen=1)[0].transcription
        match kind := body.get("response_format"):
            case "text":
                return f"{whole.text}\n"
            case "srt":
                return str(whole.to_srt())
            case "vtt":
                return str(whole.to_vtt())
        return {
            **(self._details(body, whole) if kind == "verbose_json" else {}),
            "object": "transcription",
            "text": whole.text,
            "usage": {"type": "duration", "seconds": math.ceil(whole.duration)},
            "model": results.model,
            "system_fingerprint": results.runtime.artifact,
            "quickthaw": results.report(),
        }

    def events(self, body: AudioRequest, results: Results) -> Iterator[Json | bytes]:
        # The server has already waited for the first window, and the span must cover that too.
        sent, waited = "", results.report()["timings"]["prefill"]
        facts = {"gen_ai.operation.name": self.task, "quickthaw.first_result_seconds": waited}
        with span(self.task, **facts):
            for delta in results:
                if len(text := delta.transcription.text) > len(sent):
                    yield {"type": "transcript.text.delta", "delta": text[len(sent) :]}
                    sent = text
        read, written = results.context.prompt_tokens, results.context.completion_tokens
        tokens = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        yield {"type": "transcript.text.done", "text": sent, "usage": {"type": "tokens", **tokens}}
        yield b"data: [DONE]\n\n"

    def _details(self, body: AudioRequest, whole: Any) -> Json:
        """Returns the fields that only `verbose_json` has."""
        details = {
            "task": "translate" if self.translates else "transcribe",
            "language": "english" if self.translates else whole.language_name,
            "duration": whole.duration,
        }
        granularities = body.get("timestamp_granularities") or ["segment"]
        if "segment" in granularities:
            names = AudioSegment.__annotations__
            details["segments"] = [{n: getattr(each, n) for n in names} for each in whole.segments]
        if "word" in granularities:
            details["words"] = [
                AudioWord(word=each.word.strip(), start=each.start, end=each.end)
                for each in whole.words
            ]
        return details


class TranslationRoute(TranscriptionRoute):
    """Writes down the speech in a recording, in English."""

    translates = True


def _language(body: Mapping[str, Any]) -> str | None:
    named: set[str] = set(filter(None, [body.get("language"), *body.get("languages", ())]))
    if len(named) > 1:
        raise InvalidRequest(
            "language and languages name more than one; give one, or none to have it detected"
        )
    return named.pop() if named else None
