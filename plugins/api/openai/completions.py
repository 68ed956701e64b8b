"""The route /v1/completions."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, cast

from quickthaw import Completion, Delta, InvalidRequest, Results, TaskCall

from ..generation import GenerationRoute, Json, JsonArray
from .choices import ChoicesBuilder
from .options import generation_call, generation_options
from .replies import TextCompletion
from .requests import CompletionRequest

_LOGPROB_FIELDS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class CompletionBuilder(ChoicesBuilder):
    id_prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Mapping[str, Any], results: Results) -> None:
        super().__init__(body, results)
        self._logprobs = [{name: JsonArray() for name in _LOGPROB_FIELDS} for _ in self.completions]
        self._tokenizer = tokenizer = cast(Any, results.runtime.tokenizer)
        skips = body.get("skip_special_tokens", True)
        self._echoes = [
            each if isinstance(each, str) else tokenizer.decode(each, skip_special_tokens=skips)
            for each in (results.request["prompts"] if body.get("echo") else ())
        ]
        self._echoes_logprobs = bool(self._echoes) and self.has_logprobs
        self._offsets = [len(self._echo(index)) for index in range(len(self.completions))]

    def add(self, index: int, delta: Delta) -> None:
        super().add(index, delta)
        if self.is_streamed:
            return
        tokens = self._prompt_fields(index, delta) if delta.prompt_logprobs else ()
        if delta.logprob:
            tokens = chain(tokens, [_logprob_fields(delta.logprob, self._offsets[index])])
            self._offsets[index] += _characters(delta.logprob["bytes"])
        for fields in tokens:
            for name, value in fields.items():
                self._logprobs[index][name].append(value)

    def whole_fields(self, index: int, completion: Completion) -> Json:
        logprobs = {name: each.take() for name, each in self._logprobs[index].items()}
        return {
            "text": self._echo(index) + completion.text,
            "logprobs": logprobs if self.has_logprobs else None,
            **self.prompt_logprobs(completion),
        }

    def first_fields(self, index: int) -> Json | None:
        is_due = self._echoes and not self._echoes_logprobs
        return {"text": self._echo(index), "logprobs": None} if is_due else None

    def events_for(self, index: int, delta: Delta | None) -> bytes:
        echo = b""
        if delta and delta.prompt_logprobs and self._echoes_logprobs:
            tokens = list(self._prompt_fields(index, delta))
            logprobs = {name: [each[name] for each in tokens] for name in _LOGPROB_FIELDS}
            echo = self.open_choice_event(index, {"text": self._echo(index), "logprobs": logprobs})
        return echo + super().events_for(index, delta)

    def delta_fields(self, index: int, delta: Delta | None) -> Json:
        text = delta.text_of("text") if delta else ""
        if not delta or not delta.logprob:
            return {"text": text, "logprobs": None}
        offset = len(self._echo(index)) + len(self.completions[index].text) - len(text)
        fields = _logprob_fields(delta.logprob, offset)
        return {"text": text, "logprobs": {name: [value] for name, value in fields.items()}}

    def _echo(self, index: int) -> str:
        return self._echoes[index // self.results.request["n"]] if self._echoes else ""

    def _prompt_fields(self, index: int, delta: Delta) -> Iterable[Json]:
        """Yields the logprobs of each of the prompt's tokens, with its offset in the echo."""
        text, start, offset = self._echo(index).encode(), 0, 0
        for entry in delta.prompt_logprobs if self._echoes_logprobs else ():
            top = entry["top_logprobs"][: self.body["logprobs"]]
            yield _logprob_fields(entry | {"top_logprobs": top}, offset)
            spelling = bytes(entry["bytes"])
            if not text.startswith(spelling, start):  # the tokenizer added a BOS or a space
                spelling = self._tokenizer.decode([entry["id"]]).encode()
            offset += _characters(text[start : start + len(spelling)])
            start += len(spelling)


class CompletionRoute(GenerationRoute):
    """Serves /v1/completions. A prompt is text or token ids, and a request may have many."""

    Body, Reply, builder = CompletionRequest, TextCompletion, CompletionBuilder

    def claims(self, body: Mapping[str, Any]) -> bool:
        return "prompt" in body and not body.keys() & {"messages", "input", "file"}

    def parse(self, body: CompletionRequest) -> TaskCall:
        prompt = body["prompt"]
        is_many = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        prompts: list[Any] = list(prompt) if is_many else [prompt]
        for each in prompts:
            is_ids = isinstance(each, list) and all(type(index) is int for index in each)
            if not each or not (is_ids or isinstance(each, str)):
                raise InvalidRequest(
                    "prompt must be text or token ids, or a list of either; give one"
                )
        options = generation_options(body)
        if options.get("tools"):
            raise InvalidRequest("tools need messages; use /v1/chat/completions")
        if body.get("echo") and "logprobs" in body:
            if "truncate_prompt_tokens" in body:
                raise InvalidRequest(
                    "echo with logprobs scores the whole prompt; leave out truncate_prompt_tokens"
                )
            options["prompt_logprobs"] = max(body["logprobs"], body.get("prompt_logprobs", 0))
        return generation_call(body, prompts, options)


def _logprob_fields(entry: Json, offset: int) -> Json:
    """Returns one token's item for each array of logprobs. `offset` counts characters."""
    top: dict[str, float] = {}
    for each in (*entry["top_logprobs"], entry):
        top.setdefault(each["token"], each["logprob"])  # of tokens with one spelling, the likeliest
    values = entry["token"], entry["logprob"], None if entry["logprob"] is None else top, offset
    return dict(zip(_LOGPROB_FIELDS, values, strict=True))


def _characters(content: Iterable[int]) -> int:
    """Counts the characters that begin in some UTF-8, where a continuation byte begins none."""
    return sum(byte >> 6 != 2 for byte in content)
