"""Names spans, attributes and metrics by OpenTelemetry's conventions for GenAI (0.1.0) and HTTP."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from http import HTTPMethod
from typing import TYPE_CHECKING, Any, NamedTuple

from .phase import Phase

if TYPE_CHECKING:
    from quickthaw import RequestContext

Attributes = dict[str, Any]

OPERATION, PROVIDER, MODEL = "gen_ai.operation.name", "gen_ai.provider.name", "gen_ai.request.model"
_OPERATIONS = {
    "/v1/chat/completions": "chat",
    "/v1/responses": "chat",
    "/v1/completions": "text_completion",
    "/v1/embeddings": "embeddings",
    # The conventions have no names for these, and allow one's own.
    "/v1/rerank": "rerank",
    "/v2/rerank": "rerank",
    "/v1/classify": "classify",
    "/v1/systemone": "decide",
    "/v1/audio/transcriptions": "transcribe",
    "/v1/audio/translations": "transcribe",
}
_GENERATING = ("chat", "text_completion")
_INPUT_USAGE = "gen_ai.usage.input_tokens"
_TOKEN_BUCKETS = tuple(4**power for power in range(14))
_WHOLE_OPTIONS = ("max_tokens", "seed", "top_k")
_REAL_OPTIONS = ("temperature", "top_p", "frequency_penalty", "presence_penalty")


class Histogram(NamedTuple):
    name: str
    unit: str
    description: str
    buckets: Sequence[float]


INPUT_TOKENS = Histogram(
    "gen_ai.client.inference.operation.input_tokens",
    "{token}",
    "Tokens in a prompt",
    _TOKEN_BUCKETS,
)
OUTPUT_TOKENS = Histogram(
    "gen_ai.client.inference.operation.output_tokens",
    "{token}",
    "Tokens in an answer",
    _TOKEN_BUCKETS,
)
EMBEDDED_TOKENS = Histogram(
    "gen_ai.client.embeddings.operation.input_tokens",
    "{token}",
    "Tokens in all the texts of a request to embed",
    _TOKEN_BUCKETS,
)
DURATION = Histogram(
    "gen_ai.server.request.duration",
    "s",
    "From a request's arrival to its end",
    tuple(0.01 * 2**power for power in range(14)),
)
FIRST_TOKEN = Histogram(
    "gen_ai.server.time_to_first_token",
    "s",
    "From a request's arrival to its first token",
    (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
)
PER_TOKEN = Histogram(
    "gen_ai.server.time_per_output_token",
    "s",
    "An answer's mean time for each token after its first",
    (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5),
)
HISTOGRAMS = (INPUT_TOKENS, OUTPUT_TOKENS, EMBEDDED_TOKENS, DURATION, FIRST_TOKEN, PER_TOKEN)


def request(context: RequestContext) -> Phase:
    method = context.method if context.method in HTTPMethod.__members__ else None
    attributes = {"http.request.method": method or "_OTHER", "quickthaw.request.id": context.id}
    if context.route:
        attributes["http.route"] = context.route
    if operation := _OPERATIONS.get(context.route):
        attributes |= _labels(operation, context.model)
    name = f"{method or 'HTTP'} {context.route}".strip()
    return Phase(name, attributes, headers=context.headers)


def of_reply(context: RequestContext) -> Attributes:
    facts = {
        "http.response.status_code": context.status,
        "faas.coldstart": context.is_cold,
        "quickthaw.caller": context.caller,
        MODEL: context.model if context.route in _OPERATIONS else None,  # which its body has chosen
    }
    return {name: value for name, value in facts.items() if value is not None}


def name_generation(phase: Phase, prompt: object, model: str) -> None:
    is_chat = isinstance(prompt, Sequence) and bool(prompt) and isinstance(prompt[0], Mapping)
    operation = "chat" if is_chat else "text_completion"
    phase.name, phase.attributes = f"{operation} {model}", _labels(operation, model)


def name_operation(phase: Phase, request: Phase) -> None:
    """Names and labels `phase` as the span of the request's operation, if it records that."""
    if (operation := request.attributes.get(OPERATION)) and (
        phase.attributes.get(OPERATION) == operation
    ):
        model = request.attributes[MODEL]
        phase.name = f"{operation} {model}"
        phase.attributes |= _labels(operation, model)
        # A route gets a stream only once it has its first result.
        phase.start -= int(phase.attributes.get("quickthaw.first_result_seconds", 0) * 1e9)


def of_options(options: Mapping[str, Any]) -> Attributes:
    """Returns the span attributes of a request's validated sampling options.

    Only numbers are reported, since the other options hold the caller's text.
    """
    return {
        f"gen_ai.request.{name}": kind(value)
        for kind, names in ((int, _WHOLE_OPTIONS), (float, _REAL_OPTIONS))
        for name in names
        if (value := options.get(name)) is not None and value < 2**63  # the most that OTLP holds
    }


def of_span(phase: Phase) -> Attributes:
    attributes = phase.attributes | ({"error.type": phase.error} if phase.error else {})
    if (completion := phase.completion) and completion.token_ids:
        attributes |= {
            _INPUT_USAGE: completion.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": completion.cached_tokens,
            "gen_ai.usage.output_tokens": len(completion.token_ids),
        }
        if completion.finish_reason:
            attributes["gen_ai.response.finish_reasons"] = [completion.finish_reason]
    return attributes


def measurements(root: Phase, end: int) -> Iterator[tuple[Histogram, float, Attributes]]:
    """Yields the histogram samples of a request, or of a generation started from Python."""
    if OPERATION not in root.attributes:
        return
    labels = {name: root.attributes[name] for name in (OPERATION, PROVIDER, MODEL)}
    status = root.attributes.get("http.response.status_code", 0)
    error = str(status) if status >= 400 else root.error
    outcome = labels | ({"error.type": error} if error else {})
    yield DURATION, (end - root.start) / 1e9, outcome
    # The conventions count every failure too, with 0 where no usage is known.
    if labels[OPERATION] == "embeddings":
        tokens = sum(each.attributes.get(_INPUT_USAGE, 0) for each in root.children)
        if tokens or error:  # or else it has only become a job
            yield EMBEDDED_TOKENS, tokens, outcome
    if labels[OPERATION] not in _GENERATING:
        return
    generations = [root] if root.completion else root.children
    if error and not any(each.completion for each in generations):
        yield from ((each, 0, outcome) for each in (INPUT_TOKENS, OUTPUT_TOKENS))

    first_tokens = []
    for generation in generations:
        if not (completion := generation.completion):
            continue
        count = len(completion.token_ids)
        yield INPUT_TOKENS, completion.prompt_tokens if count else 0, outcome
        yield OUTPUT_TOKENS, count, outcome
        if count:
            first_tokens += [each.end for each in generation.children if each.name == "prefill"]
        if count > 1 and not error:
            yield PER_TOKEN, completion.timings["decode"] / (count - 1), labels
    if not error and (first := min(filter(None, first_tokens), default=None)):
        yield FIRST_TOKEN, (first - root.start) / 1e9, labels


def _labels(operation: str, model: str) -> Attributes:
    return {OPERATION: operation, PROVIDER: "quickthaw", MODEL: model}
