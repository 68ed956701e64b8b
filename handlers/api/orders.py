"""From a request's body to an order for the engine. Refuses all that it can without a model."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, cast

from quickthaw import InvalidRequest
from quickthaw.engine import options as engine_options
from quickthaw.engine.messages import BOUNDS, Prompt, images_of, plain_messages
from quickthaw.engine.options import Options

from . import image_urls, limits

Body = Mapping[str, Any]

# Fields that would change the answer, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "best_of": (1,),
    "continue_final_message": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "grammar": ("",),
    "guided_grammar": (),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "suffix": ("",),
    "web_search_options": (),
}
_VLLM_FORMS = {"json": "json_schema", "regex": "regex", "choice": "choice"}
_SEED_STEP = 0x9E3779B97F4A7C15  # so that one seed's second choice is not the next seed's first


class Vectors(NamedTuple):
    """How an order's prompts are to be embedded."""

    dimensions: int | None
    truncates: bool
    is_base64: bool


class Order(NamedTuple):
    is_chat: bool
    prompts: Sequence[Prompt]
    n: int
    options: Options
    is_streamed: bool = False
    has_usage_chunk: bool = False
    echoes: bool = False
    outline: dict[str, Any] | None = None  # for the Responses API: a response with no output
    vectors: Vectors | None = None

    @property
    def choices(self) -> int:
        return 1 if self.vectors else self.n * len(self.prompts)

    def choice(self, index: int) -> tuple[Prompt, Options]:
        prompt, nth = divmod(index, self.n)
        if (seed := self.options.get("seed")) is None:
            return self.prompts[prompt], self.options
        return self.prompts[prompt], self.options | {"seed": (seed + nth * _SEED_STEP) % 2**64}


def parse_json(content: bytes, name: str = "the body") -> Body:
    too_deep = InvalidRequest(f"{name} is nested more than {limits.NESTING} deep; flatten it")
    try:
        body = json.loads(content, parse_constant=_refuse_constant)
    except UnicodeDecodeError:
        raise InvalidRequest(f"{name} is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise InvalidRequest(f"{name} is not valid JSON ({error}); correct it") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(body, dict):
        raise InvalidRequest(f"{name} must be a JSON object")
    level: list[Any] = [body]
    for _ in range(limits.NESTING):
        inside = (each.values() if type(each) is dict else each for each in level)
        level = [item for items in inside for item in items if type(item) in (dict, list) and item]
    if level:
        raise too_deep
    return body


def chat_order(body: Body) -> Order:
    if isinstance(messages := body.get("messages"), list) and len(messages) > limits.MESSAGES:
        raise InvalidRequest(f"there are over {limits.MESSAGES:,} messages; leave out the oldest")
    if (body.keys() | object_at(body, "mm_processor_kwargs").keys()) & {*BOUNDS}:
        raise InvalidRequest(
            "min_pixels and max_pixels belong in each image's part; move them there"
        )
    options = _options(body)
    options["logprobs"] = body.get("top_logprobs") or 0 if flag(body, "logprobs") else None
    if body.get("top_logprobs") and options["logprobs"] is None:
        raise InvalidRequest('top_logprobs needs "logprobs": true; add it')
    if body.get("reasoning_effort") == "none":
        given = object_at(body, "chat_template_kwargs")
        options["chat_template_kwargs"] = {"enable_thinking": False, **given}
    image_urls.check(images_of(plain := plain_messages(messages)))
    return _order(body, True, [plain], options)


def completion_order(body: Body) -> Order:
    prompt = body.get("prompt")
    is_many = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    prompts = cast(list[Any], prompt if is_many else [prompt])
    for each in prompts:
        is_ids = isinstance(each, list) and all(type(index) is int for index in each)
        if not each or not (is_ids or isinstance(each, str)):
            raise InvalidRequest("prompt must be text or token ids, or a list of either; give one")
    order = _order(body, False, prompts, _options(body))
    if order.options.get("tools"):
        raise InvalidRequest("tools need messages; use /v1/chat/completions")
    if order.echoes and body.get("logprobs") is not None:
        raise InvalidRequest("a prompt's own logprobs are not supported; leave out echo")
    return order


def _order(body: Body, is_chat: bool, prompts: Sequence[Prompt], options: dict[str, Any]) -> Order:
    n = 1 if body.get("n") is None else body["n"]
    if type(n) is not int or not 1 <= n <= limits.CHOICES:
        raise InvalidRequest(f"n must be a whole number from 1 to {limits.CHOICES}; correct it")
    engine_options.check(checked := cast(Options, options))
    usage = flag(object_at(body, "stream_options"), "include_usage")
    echoes = not is_chat and flag(body, "echo")
    return Order(is_chat, prompts, n, checked, flag(body, "stream"), usage, echoes)


def _options(body: Body) -> dict[str, Any]:
    for name, harmless in _UNSUPPORTED.items():
        if body.get(name) is not None and body[name] not in harmless:
            remedy = "use tools and tool_choice" if name.startswith("func") else "leave it out"
            raise InvalidRequest(f'"{name}" is not supported; {remedy}')
    options = {name: body[name] for name in Options.__annotations__ if body.get(name) is not None}
    if body.get("max_completion_tokens") is not None:
        options["max_tokens"] = body["max_completion_tokens"]
    for name in options.keys() & {"max_tokens", "top_k", "seed"}:
        if isinstance(options[name], float) and options[name].is_integer():  # JSON has no integers
            options[name] = int(options[name])
    for name, form in _forms(body):
        if options.setdefault(name, form) != form:
            raise InvalidRequest(f"the request has more than one {name}; choose one")
    return options


def _forms(body: Body) -> list[tuple[str, Any]]:
    structured = {k: v for k, v in object_at(body, "structured_outputs").items() if v is not None}
    if unknown := structured.keys() - _VLLM_FORMS.keys():
        raise InvalidRequest(f"structured_outputs has no {min(unknown)!r:.40}; leave it out")
    forms = [
        (ours, form)
        for theirs, ours in _VLLM_FORMS.items()
        for form in (structured.get(theirs), body.get(f"guided_{theirs}"))
        if form is not None
    ]
    match body.get("response_format"):
        case None | {"type": "text"}:
            return forms
        case {"type": "json_object", **rest} if not rest:
            return [*forms, ("json_schema", {"type": "object"})]
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return [*forms, ("json_schema", schema)]
    raise InvalidRequest(
        'response_format must be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}'
    )


def flag(body: Body, name: str) -> bool:
    if not isinstance(body.get(name), bool | None):
        raise InvalidRequest(f"{name} must be true or false, not {body[name]!r:.40}")
    return bool(body.get(name))


def object_at(body: Body, name: str) -> Body:
    if not isinstance(body.get(name), dict | None):
        raise InvalidRequest(f"{name} must be an object; correct it")
    return body.get(name) or {}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no number")
