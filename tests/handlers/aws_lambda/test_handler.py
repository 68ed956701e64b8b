"""Each kind of event, through the handler."""

import base64
import json
import shutil
import threading
import time
from functools import partial
from types import SimpleNamespace

import httpx2
import openai
import pytest

import quickthaw
from quickthaw.handlers import aws_lambda, hosting
from quickthaw.handlers.app.response import Response
from quickthaw.handlers.app.routing import RouteTable, match
from support import HELLO, cli, hosts, models, openai_cases, servers
from support import lambda_events as events
from support.hosts import SPELL

every_trigger = pytest.mark.parametrize("trigger", events.TRIGGERS)


def client_of(invoke):
    """OpenAI's own, whose requests become a Function URL's events."""

    def send(request):
        result = invoke(events.function_url(request.read(), request.url.path, request.headers))
        return httpx2.Response(result["statusCode"], headers=result["headers"], text=result["body"])

    transport = httpx2.Client(transport=httpx2.MockTransport(send), trust_env=False)
    base = f"{servers.nowhere()}/v1"
    return openai.OpenAI(base_url=base, api_key=events.KEY, http_client=transport, max_retries=0)


@pytest.mark.hub
def test_a_cold_function_serves_the_openai_client_from_the_store_alone(s3_store, tmp_path):
    cli("build", models.MEDIUM, "--quant", "q4_0", "--store", s3_store)
    with servers.lambda_function(
        tmp_path,
        QUICKTHAW_MODEL=models.MEDIUM,
        QUICKTHAW_QUANT="q4_0",
        QUICKTHAW_STORE=s3_store,
        QUICKTHAW_API_KEYS=events.KEY,
        QUICKTHAW_CACHE=str(tmp_path / "empty"),
        HF_HOME=str(tmp_path / "no hub cache"),
        HF_ENDPOINT=servers.nowhere(),
    ) as invoke:
        for case in openai_cases.CASES:
            case(client_of(invoke))
        assert "Paris" in invoke(openai_cases.ASK)["choices"][0]["message"]["content"]


def test_a_cold_function_restores_onto_the_triton_kernels(checkpoint, s3_store, tmp_path):
    pytest.importorskip("triton")
    reference = quickthaw.load(checkpoint, quant="q4_0", store=s3_store, backend="torch")
    shutil.rmtree(checkpoint)
    with servers.lambda_function(
        tmp_path,
        QUICKTHAW_MODEL=str(checkpoint),
        QUICKTHAW_QUANT="q4_0",
        QUICKTHAW_STORE=s3_store,
        QUICKTHAW_BACKEND="triton",
        QUICKTHAW_CACHE=str(tmp_path / "empty"),
    ) as invoke:
        reply = invoke({"messages": HELLO, "max_tokens": 8, "temperature": 1, "seed": 1})
    expected = reference.chat(HELLO, max_tokens=8, temperature=1, seed=1)
    assert reply["choices"][0]["message"]["content"] == expected.text
    assert reply["usage"].items() >= expected.usage.items()
    assert reply["system_fingerprint"] == reference.artifact


@pytest.fixture
def handler(qwen2, monkeypatch):
    monkeypatch.setenv("QUICKTHAW_API_KEYS", events.KEY)
    with hosts.in_this_process(qwen2, monkeypatch):
        yield aws_lambda.handler


def context(seconds):
    return SimpleNamespace(aws_request_id="r-1", get_remaining_time_in_millis=lambda: seconds * 1e3)


def body_of(result, status=200):
    assert result["statusCode"] == status, result
    return json.loads(result["body"])


def test_a_direct_chat_accepts_text_parts_and_null_fields(handler, qwen2):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello there"}]}]
    unset = dict.fromkeys(["temperature", "stop", "tools", "max_tokens"])
    reply = handler(
        {"model": "other/model", "messages": parts, "max_completion_tokens": 5, **unset}
    )
    (choice,) = reply["choices"]
    assert choice["message"]["content"] == quickthaw.load(qwen2).chat(HELLO, max_tokens=5).text
    assert (choice["finish_reason"], reply["model"]) == ("length", str(qwen2))


def test_a_direct_prompt_is_a_completion(handler):
    reply = handler({"prompt": "Hi", "max_tokens": 3, "logit_bias": SPELL["logit_bias"]})
    assert (reply["object"], reply["choices"][0]["text"]) == ("text_completion", "AAA")


def test_a_bad_direct_request_returns_an_error(handler):
    for event, message in [
        ("text", "JSON object"),
        ({"key1": "value1"}, "no known kind"),
        ({"messages": []}, "messages must be"),
        ({"messages": HELLO, "temperature": "hot"}, "temperature"),
        ({"messages": HELLO, "stream": True}, "cannot stream"),
    ]:
        error = handler(event)["error"]
        assert (message in error["message"], error["type"]) == (True, "invalid_request_error")


def test_an_event_of_another_service_is_raised_so_that_its_queue_keeps_it(handler):
    with pytest.raises(quickthaw.QuickthawError, match="no known kind"):
        handler({"Records": [{"EventSource": "aws:sns", "Sns": {"Message": json.dumps(SPELL)}}]})


def test_a_fault_of_the_deployment_is_raised_but_not_told_to_a_stranger(handler, monkeypatch):
    monkeypatch.delenv("QUICKTHAW_MODEL")
    with pytest.raises(quickthaw.QuickthawError, match="QUICKTHAW_MODEL is not set"):
        handler(SPELL)
    assert "QUICKTHAW" not in str(body_of(handler(events.function_url(SPELL)), 500))


@every_trigger
def test_a_trigger_reaches_the_api(handler, qwen2, trigger):
    greeting = [{"role": "user", "content": "Grüß dich"}]
    sent = json.dumps({"messages": greeting, "max_tokens": 6, "seed": 1}, ensure_ascii=False)
    reply = body_of(handler(trigger(sent.encode())))
    assert reply["choices"] == handler(json.loads(sent))["choices"]

    streamed = handler(trigger(SPELL | {"stream": True}))["body"]
    deltas = [each["choices"][0]["delta"] for each in events.chunks_of(streamed)]
    assert "".join(each.get("content", "") for each in deltas) == "A" * 8
    assert streamed.endswith("data: [DONE]\n\n")

    encoded = f"/v1/models/{str(qwen2).replace('/', '%2F')}"
    assert body_of(handler(trigger(path=encoded)))["id"] == str(qwen2)
    assert body_of(handler(trigger(SPELL, headers={})), 401)["error"]["code"] == "invalid_api_key"
    assert body_of(handler(trigger(path="/v2/models")), 404)["error"]["code"] == "unknown_url"


def test_a_reply_has_the_form_of_headers_that_its_trigger_takes(handler):
    single = handler(events.load_balancer(path="/healthz"), context(60))
    assert (single["headers"]["X-Request-Id"], single["statusDescription"]) == ("r-1", "200 OK")
    lists = handler(events.load_balancer_with_lists(path="/healthz"), context(60))
    assert lists["multiValueHeaders"]["X-Request-Id"] == ["r-1"]
    assert ("multiValueHeaders" in single, "headers" in lists) == (False, False)
    # A REST API answers 502 to any other field.
    gateway = handler(events.rest_api(path="/healthz") | {"httpMethod": "HEAD"})
    assert gateway.keys() == {"statusCode", "headers", "body", "isBase64Encoded"}
    assert (gateway["statusCode"], gateway["body"]) == (200, "")


def test_a_stage_may_be_named_as_the_path_begins(handler):
    for path in ("/v1/models", "/models"):
        assert body_of(handler(events.http_api(path=path, stage="v1")))["object"] == "list"


@pytest.mark.parametrize("body", ["not base64!", base64.b64encode(b"\xff{").decode(), None])
def test_a_broken_body_is_the_callers_fault(handler, body):
    assert body_of(handler(events.function_url(SPELL) | {"body": body}), 400)["error"]


@pytest.mark.parametrize(("anonymous", "status"), [("", 403), ("on", 200)])
def test_with_no_key_set_only_a_setting_opens_http(handler, monkeypatch, anonymous, status):
    monkeypatch.delenv("QUICKTHAW_API_KEYS")
    monkeypatch.setenv("QUICKTHAW_ANONYMOUS", anonymous)
    assert {handler(each(SPELL))["statusCode"] for each in events.TRIGGERS} == {status}
    assert handler(SPELL)["choices"]


def test_a_reply_too_large_for_a_load_balancer_is_an_error_that_is_not_retried(handler):
    wordy = SPELL | {"max_tokens": 200, "n": 4, "logprobs": True, "top_logprobs": 20}
    assert len(handler(events.function_url(wordy))["body"]) > 10**6
    assert body_of(handler(events.load_balancer(wordy)), 400)["error"]["code"] == "reply_too_large"
    result = handler(events.load_balancer(wordy | {"stream": True}))
    assert 0.9e6 < len(json.dumps(result)) < 1e6
    assert events.chunks_of(result["body"])[-1]["error"]["code"] == "reply_too_large"


@pytest.mark.parametrize(
    ("event", "remaining", "setting", "seconds"),
    [
        (lambda: SPELL, 300, "", 299),
        (lambda: SPELL, 2, "", 1.5),
        (lambda: events.function_url(SPELL, age=5), 300, "", 299),
        (lambda: events.rest_api(SPELL, age=5), 300, "", 23),
        (lambda: events.rest_api(SPELL, age=5), 10, "", 9),
        (lambda: events.rest_api(SPELL, age=5), 300, "120", 114),
        (lambda: events.rest_api(SPELL, age=10**8), 300, "", 28),  # a sample from the console
        (lambda: events.rest_api(SPELL, age=5) | {"version": "1.0"}, 300, "", 24),
        (lambda: events.http_api(SPELL, age=5), 300, "", 24),
        (lambda: events.load_balancer(SPELL, age=5), 300, "", 54),
    ],
)
def test_the_earlier_deadline_holds(monkeypatch, event, remaining, setting, seconds):
    requests = []

    def record(request):
        requests.append(request)
        return Response.of({}).encode()

    app = SimpleNamespace(
        limits=SimpleNamespace(seconds=float(setting or 0)),
        routes=RouteTable(),
        target=lambda body, context: RouteTable().target(body),
        execute=lambda path, body, context, method: record(context),
    )
    service = SimpleNamespace(app=app, handle=record, match=partial(match, app.routes.names))
    monkeypatch.setattr(hosting, "service", lambda: service)
    monkeypatch.setattr(time, "time", lambda: 2e9)
    aws_lambda.handler(event(), context(remaining))
    assert [(each.deadline - 2e9, each.may_freeze) for each in requests] == [(seconds, True)]


def test_work_that_meets_the_deadline_returns_what_it_has(handler, plugin, monkeypatch):
    released, clock = threading.Event(), time.time

    class Stall:
        @quickthaw.hookimpl
        def quickthaw_on_token(self, context):
            if len(context.completion.token_ids) == 4:
                monkeypatch.setattr(time, "time", lambda: clock() + 29)
            elif len(context.completion.token_ids) > 4:
                released.wait(60)

    handler(SPELL)
    plugin(Stall())
    try:
        (choice,) = body_of(handler(events.rest_api(SPELL), context(300)))["choices"]
    finally:
        released.set()
    assert (choice["finish_reason"], choice["stop_reason"]) == ("length", "deadline")
    assert "AAAA".startswith(choice["message"]["content"])
